#include "ir/ops/input_dependencies.h"

#include "ir/ops/sources.h"

#define ALL_INPUTS (~(osh_input_set)0)

typedef struct dependency_finder {
    osh_input_set *by_value, *by_symbol;
    osh_input_set current; // of the value whose symbols are being visited
} dependency_finder;

static void add_symbol_dependencies(const osh_symbol *symbol, void *data) {
    dependency_finder *finder = data;
    finder->current |= finder->by_symbol[symbol->index];
}

static osh_input_set get_dependencies(dependency_finder *finder, const osh_value *value) {
    if (!value)
        return 0;
    finder->current = finder->by_value[value->id];
    for (int i = 0; value->contents && i < osh_contents_count(value); i++)
        osh_visit_symbols(value->contents[i], 0, add_symbol_dependencies, finder);
    return finder->by_value[value->id] = finder->current;
}

static void set_dependencies(const dependency_finder *finder, const osh_value *value, osh_input_set inputs) {
    finder->by_value[value->id] = inputs;
    for (uint32_t dims = value->binds; dims; dims &= dims - 1)
        finder->by_symbol[osh_as_symbol(value->dims[__builtin_ctz(dims)])->index] = inputs;
}

static void visit_graph(dependency_finder *finder, const osh_graph *graph);

static void visit_node(dependency_finder *finder, const osh_node *node) {
    bool is_branch = osh_is_op(node, "If");
    osh_input_set inputs = node->op->flags & OSH_RANDOM ? ALL_INPUTS : 0;
    OSH_EACH (input, node->inputs)
        inputs |= get_dependencies(finder, *input);
    OSH_EACH (attr, node->attrs) {
        if (attr->kind == OSH_ATTR_GRAPH && is_branch)
            visit_graph(finder, attr->graph);
        else if (attr->kind == OSH_ATTR_GRAPH)
            inputs = ALL_INPUTS;
    }
    for (int i = 0; i < node->outputs.count; i++) {
        osh_input_set output_inputs = inputs;
        OSH_EACH (attr, node->attrs)
            if (attr->kind == OSH_ATTR_GRAPH && is_branch && i < attr->graph->outputs.count)
                output_inputs |= get_dependencies(finder, attr->graph->outputs.items[i]);
        if (osh_output(node, i))
            set_dependencies(finder, osh_output(node, i), output_inputs);
    }
}

static void visit_graph(dependency_finder *finder, const osh_graph *graph) {
    OSH_EACH (node, graph->nodes)
        visit_node(finder, *node);
}

// Attributes each symbol to one input that has it: a floating-point one that is not state, if there is any.
static void assign_symbols(const dependency_finder *finder, const osh_values *inputs, osh_input_set float_inputs) {
    OSH_EACH (input, *inputs) {
        osh_input_set owner = finder->by_value[(*input)->id];
        for (int dim = 0; dim < (*input)->rank; dim++) {
            const osh_symbol *symbol = osh_as_symbol((*input)->dims[dim]);
            if (symbol && (!finder->by_symbol[symbol->index] || !(owner & ~float_inputs)))
                finder->by_symbol[symbol->index] = owner;
        }
    }
    OSH_EACH (input, *inputs) {
        const osh_symbol *batch = (*input)->rank > 1 ? osh_as_symbol((*input)->dims[0]) : NULL;
        if (batch && !(finder->by_value[(*input)->id] & OSH_STATE_INPUTS))
            finder->by_symbol[batch->index] = 0;
    }
}

osh_input_dependencies osh_find_input_dependencies(osh_arena *arena, const osh_model *model) {
    const osh_values *inputs = &model->graph->inputs;
    dependency_finder finder = {OSH_NEW(arena, osh_input_set, osh_number(arena, model->graph).values.count),
                                OSH_NEW(arena, osh_input_set, model->cx->symbols.count)};
    osh_input_set next_bit = 1, float_inputs = 0;
    OSH_EACH (state, model->states)
        finder.by_value[inputs->items[state->input]->id] = OSH_STATE_INPUTS;
    OSH_EACH (input, *inputs) {
        osh_input_set *own = &finder.by_value[(*input)->id];
        if (*own)
            continue;
        if (next_bit == OSH_STATE_INPUTS) {
            *own = ALL_INPUTS;
            continue;
        }
        *own = next_bit;
        float_inputs |= osh_dtype_is_float((*input)->type) ? next_bit : 0;
        next_bit <<= 1;
    }
    assign_symbols(&finder, inputs, float_inputs);
    visit_graph(&finder, model->graph);
    return (osh_input_dependencies){finder.by_value, float_inputs};
}
