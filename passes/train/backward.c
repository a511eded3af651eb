// Differentiates a partitioned graph that has its mirrors, from the loss back to the weights.
#include "ir/ops/common.h"
#include "ir/ops/wide_sums.h"
#include "ir/variance.h"
#include "passes/train/train.h"

#include <assert.h>

// Of a value that depends on those whose gradients are wanted.
typedef struct entry {
    osh_value *gradient;
    osh_parameter *parameter;
    bool is_term;           // the ranks will add their gradients of it, so those are partial sums
    const osh_node *captor; // the last node whose bodies were found to read it
} entry;

typedef struct differentiator {
    osh_builder *builder;
    const osh_mesh *mesh;

    osh_arena *scratch;
    osh_map entries;
    int forward_count; // of the graph's nodes
    int noted;         // how many of them have their variance noted
    const osh_node *visited;
    osh_values captured; // by the visited node
    bool reads_active;   // the visited node
} differentiator;

static differentiator start(osh_builder *builder, const osh_mesh *mesh) {
    int count = builder->graph->nodes.count;
    return (differentiator){builder, mesh, osh_arena_child(builder->cx->arena), {0}, count, count};
}

static entry *entry_of(const differentiator *at, const osh_value *value) {
    return osh_map_get(&at->entries, (const void *)&value, sizeof(void *));
}

static entry *activate(differentiator *at, const osh_value *value) {
    return *osh_map_slot(at->scratch, &at->entries, (const void *)&value, sizeof(void *)) =
               OSH_NEW(at->scratch, entry, 1);
}

static void note_read(const osh_value *value, void *data) {
    differentiator *at = data;
    at->reads_active |= entry_of(at, value) != NULL;
}

// A Mirror's result, or what is computed from that and from values that are the same on every rank.
static bool makes_term(const differentiator *at, const osh_node *node) {
    bool any = false, all = true;
    OSH_EACH (input, node->inputs) {
        const entry *known = entry_of(at, *input);
        any |= known && known->is_term;
        all &= !*input || (known && known->is_term) || !osh_varies(*input);
    }
    return osh_is_mirror(node) || (any && all && !node->op->flows);
}

static void spread_activity(differentiator *at) {
    OSH_EACH (node, at->builder->graph->nodes) {
        at->reads_active = false;
        osh_each_read(*node, note_read, at);
        OSH_EACH (output, (*node)->outputs)
            if (at->reads_active && osh_can_carry_gradient(*output))
                activate(at, *output)->is_term = makes_term(at, *node);
    }
}

static void note_new_nodes(differentiator *at) {
    const osh_graph *graph = at->builder->graph;
    for (; at->noted < graph->nodes.count; at->noted++)
        osh_note_variance(graph->nodes.items[at->noted], osh_node_varies(graph->nodes.items[at->noted]));
}

static osh_value *add(osh_builder *builder, osh_value *sum, osh_value *term) {
    return sum ? osh_finish_as(builder, OSH_DRAFT(builder, "Add", sum, term), sum->type, sum->rank, sum->dims) : term;
}

// A weight's terms wait to be summed along the same axes, all at once.
static void add_to_weight(const differentiator *at, osh_parameter *parameter, osh_value *term, unsigned unsummed) {
    osh_value *sum = parameter->gradient;
    if (sum) {
        if (sum->type != term->type) {
            sum = osh_widen(at->builder, sum);
            term = osh_widen(at->builder, term);
        }
        sum = osh_emit_keep_along(at->builder, at->mesh, sum, unsummed & ~parameter->unsummed);
        term = osh_emit_keep_along(at->builder, at->mesh, term, parameter->unsummed & ~unsummed);
    }
    parameter->gradient = add(at->builder, sum, term);
    parameter->unsummed |= unsummed;
}

static void add_term(const differentiator *at, const osh_value *value, osh_value *term) {
    entry *known = entry_of(at, value);
    if (!known || !term)
        return;
    osh_dtype wide = osh_partial_sum_type(at->builder->cx, value->type);
    assert(term->type == value->type || term->type == wide);
    term = osh_emit_cast(at->builder, term, known->is_term ? wide : value->type);
    term = osh_emit_reshape(at->builder, term, value->rank, value->dims);
    if (known->parameter)
        add_to_weight(at, known->parameter, term, 0);
    else
        known->gradient = add(at->builder, known->gradient, term);
}

static void require_rule(const osh_back *back) {
    const osh_node *node = back->node;
    if (!back->row->emit && !back->row->through_bodies)
        osh_lacks_gradient(node, NULL);
    for (int i = 1; i < node->outputs.count; i++)
        if (back->of_outputs[i] && !back->row->several_outputs)
            osh_lacks_gradient(node, "for outputs after its first");
    for (int operand = -node->outputs.count; operand < node->inputs.count; operand++)
        if (osh_operand(node, operand) && osh_operand(node, operand)->rank < 0)
            osh_lacks_gradient(node, OSH_UNKNOWN_RANK);
}

static void note_captured(const osh_value *value, void *data) {
    differentiator *at = data;
    entry *known = entry_of(at, value);
    if (!known || known->captor == at->visited)
        return;
    known->captor = at->visited;
    if (value->rank < 0)
        osh_lacks_gradient(at->visited, OSH_UNKNOWN_RANK);
    OSH_PUSH(at->scratch, &at->captured, (osh_value *)value);
}

static void go_back_through_bodies(differentiator *at, osh_back *back) {
    at->visited = back->node;
    at->captured.count = 0;
    osh_each_read_in_bodies(back->node, note_captured, at);
    osh_contributions results = back->row->through_bodies(back, &at->captured);
    OSH_EACH (result, results)
        add_term(at, result->of, result->gradient);
}

static bool has_wide_gradient(const differentiator *at, const osh_value *value) {
    const entry *known = entry_of(at, value);
    return known && known->is_term && osh_partial_sum_type(at->builder->cx, value->type) != value->type;
}

// Where a gradient is a partial sum in half precision, the rule is given the node as it would be in float32.
static void widen_way_back(const differentiator *at, osh_back *back) {
    const osh_node *node = back->node;
    bool is_wide = false;
    for (int operand = -node->outputs.count; operand < node->inputs.count; operand++)
        is_wide |= has_wide_gradient(at, osh_operand(node, operand));
    if (!is_wide)
        return;
    back->node = osh_node_copy(node);
    OSH_EACH (input, back->node->inputs)
        *input = osh_widen(at->builder, *input);
    for (int i = 0; i < node->outputs.count; i++) {
        OSH_PUSH(back->cx->arena, &back->node->outputs, osh_widen(at->builder, osh_output(node, i)));
        back->of_outputs[i] = osh_widen(at->builder, back->of_outputs[i]);
    }
}

static osh_differentiate differentiate_body;

static void go_back_through(differentiator *at, osh_node *node) {
    osh_context *cx = at->builder->cx;
    osh_value **of_outputs = OSH_NEW(cx->arena, osh_value *, node->outputs.count);
    bool reached = false;
    for (int i = 0; i < node->outputs.count; i++) {
        const entry *known = entry_of(at, osh_output(node, i));
        of_outputs[i] = known ? known->gradient : NULL;
        reached |= of_outputs[i] != NULL;
    }
    if (!reached)
        return;
    if (osh_is_mirror(node) && entry_of(at, osh_input(node, 0))->parameter) {
        add_to_weight(at, entry_of(at, osh_input(node, 0))->parameter, of_outputs[0], node->mesh_axes);
        return;
    }
    osh_back back = {cx, at->builder, at->mesh, node, osh_find_gradient(node), of_outputs, differentiate_body};
    require_rule(&back);
    if (!back.row->through_bodies)
        widen_way_back(at, &back);
    note_new_nodes(at);
    if (back.row->through_bodies) {
        go_back_through_bodies(at, &back);
        return;
    }
    for (int i = 0; i < node->inputs.count; i++) {
        const osh_value *input = osh_input(node, i);
        if (!entry_of(at, input) || osh_is_setting(back.row, i))
            continue;
        at->builder->cause = node->cause ? node->cause : input->original ? input->original->name : input->name;
        osh_value *term = back.row->emit(&back, i);
        if (term && term->type != osh_input(back.node, i)->type)
            osh_reject(node, "input %d cannot be %s", i, osh_dtype_name(input->type));
        add_term(at, input, term);
    }
}

static void go_back(differentiator *at) {
    for (int i = at->forward_count - 1; i >= 0; i--)
        go_back_through(at, at->builder->graph->nodes.items[i]);
}

static osh_value **differentiate_body(osh_builder *builder, const osh_values *results, osh_value *const *seeds,
                                      const osh_values *wanted) {
    static const osh_mesh alone;
    differentiator at = start(builder, &alone);
    OSH_EACH (value, *wanted)
        activate(&at, *value);
    spread_activity(&at);
    for (int i = 0; i < results->count; i++)
        add_term(&at, results->items[i], seeds[i]);
    go_back(&at);
    osh_value **gradients = OSH_NEW(builder->cx->arena, osh_value *, wanted->count);
    for (int i = 0; i < wanted->count; i++)
        gradients[i] = entry_of(&at, wanted->items[i])->gradient;
    osh_arena_free(at.scratch);
    return gradients;
}

void osh_backward(osh_trainer *trainer) {
    osh_builder *builder = &trainer->builder;
    differentiator at = start(builder, trainer->mesh);
    OSH_EACH (parameter, trainer->trained)
        activate(&at, parameter->held)->parameter = parameter;
    spread_activity(&at);
    const osh_value *loss = builder->graph->outputs.items[trainer->training->loss];
    if (!entry_of(&at, loss))
        osh_fail(at.scratch, "cannot train: the loss depends on no trained weight");
    builder->purpose = "passes its gradient back";
    // Should the ranks have worked out the loss each in its own way, one rank's copy counts.
    osh_value *one = osh_emit_fill(builder, loss->type, 1, loss->rank, loss->dims);
    add_term(&at, loss, osh_emit_keep_along(builder, trainer->mesh, one, osh_varies(loss)));
    go_back(&at);
    osh_arena_free(at.scratch);
}
