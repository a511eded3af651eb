// Makes one rank's graph: substitutes its coordinates, then drops what became dead.
#include "ir/clone.h"
#include "ir/ops/attention_scale.h"
#include "ir/ops/cuda_types.h"
#include "ir/ops/internal.h"
#include "ir/ops/shield.h"
#include "ir/verify.h"
#include "passes/targets/targets.h"

typedef struct specializer {
    osh_context *cx;
    int coords[OSH_MAX_AXES];
    osh_value **locals; // by id
} specializer;

static osh_expr substitute(const specializer *at, osh_expr a) {
    return osh_substitute(at->cx, a, ~(1U << OSH_MICRO_AXIS), at->coords);
}

static osh_value *local_value(const specializer *at, const osh_value *value) {
    if (!value || at->locals[value->id])
        return value ? at->locals[value->id] : NULL;
    osh_value *local = osh_value_copy(at->cx, value);
    for (int dim = 0; dim < value->rank; dim++)
        local->dims[dim] = substitute(at, value->dims[dim]);
    if (value->contents) {
        local->contents = OSH_NEW(at->cx->arena, osh_expr, osh_contents_count(value));
        for (int i = 0; i < osh_contents_count(value); i++)
            local->contents[i] = substitute(at, value->contents[i]);
    }
    return at->locals[value->id] = local;
}

static osh_graph *specialize_graph(const specializer *at, const osh_graph *graph);

static void specialize_attr(const specializer *at, const osh_node *node, osh_attr *attr) {
    if (attr->kind == OSH_ATTR_GRAPH)
        attr->graph = specialize_graph(at, attr->graph);
    if (attr->kind != OSH_ATTR_SIZE)
        return;
    osh_expr size = substitute(at, attr->size);
    if (!osh_is_const(size))
        osh_fail(at->cx->arena, "internal error: attribute '%s' of %s is dynamic", attr->name, osh_node_label(node));
    *attr = (osh_attr){attr->name, OSH_ATTR_INT, .integer = osh_const_value(size)};
}

static osh_value *zeros_like(osh_builder *builder, osh_value *x) {
    if (x->rank >= 0)
        return osh_emit_fill(builder, x->type, 0, x->rank, x->dims);
    osh_node *zeros = OSH_DRAFT(builder, "ConstantOfShape", OSH_EMIT(builder, "Shape", x));
    return osh_emit_cast(builder, osh_finish_as(builder, zeros, OSH_FLOAT32, -1, NULL), x->type);
}

static void specialize_node(const specializer *at, osh_builder *builder, const osh_node *node) {
    osh_node *local = osh_node_copy(node);
    OSH_EACH (input, local->inputs)
        *input = local_value(at, *input);
    OSH_EACH (attr, local->attrs)
        specialize_attr(at, node, attr);
    osh_expr unless = osh_kept_unless(local);
    if (unless) {
        osh_value *x = osh_input(local, 0);
        at->locals[osh_output(node, 0)->id] = unless == at->cx->zero ? x : zeros_like(builder, x);
        return;
    }
    OSH_EACH (output, node->outputs)
        osh_add_output(local, local_value(at, *output));
    osh_guard_empty(builder, node, local);
}

static osh_graph *specialize_graph(const specializer *at, const osh_graph *graph) {
    osh_graph *local = osh_graph_new(at->cx, graph->name);
    osh_builder builder = {at->cx, local};
    local->loaded = graph->loaded;
    OSH_EACH (input, graph->inputs)
        OSH_PUSH(at->cx->arena, &local->inputs, local_value(at, *input));
    OSH_EACH (node, graph->nodes)
        specialize_node(at, &builder, *node);
    OSH_EACH (output, graph->outputs)
        OSH_PUSH(at->cx->arena, &local->outputs, local_value(at, *output));
    return local;
}

// Each output must be a value of its own, made by a node of the graph itself.
static void own_outputs(osh_context *cx, osh_graph *graph, const osh_graph **owners) {
    osh_builder builder = {cx, graph};
    OSH_EACH (node, graph->nodes) {
        OSH_EACH (output, (*node)->outputs)
            if (*output)
                owners[(*output)->id] = graph;
        OSH_EACH (attr, (*node)->attrs)
            if (attr->kind == OSH_ATTR_GRAPH)
                own_outputs(cx, attr->graph, owners);
    }
    OSH_EACH (output, graph->outputs) {
        const osh_value *value = *output;
        if (!value)
            continue;
        if (owners[value->id] == graph) {
            owners[value->id] = NULL;
            continue;
        }
        *output =
            osh_finish_as(&builder, OSH_DRAFT(&builder, "Identity", *output), value->type, value->rank, value->dims);
        (*output)->loaded = value->weight ? NULL : value->loaded;
    }
}

// An output that is an input of the same name, or is listed twice, stays one value.
static void name_outputs(const osh_plan *plan, osh_graph *graph) {
    const osh_model *model = plan->model;
    const osh_values *generic = &plan->graph->outputs;
    osh_map named = {0};
    OSH_EACH (input, graph->inputs)
        if (*input)
            *osh_name_slot(model->cx->arena, &named, (*input)->name) = *input;
    for (int i = 0; i < graph->outputs.count; i++) {
        const osh_value *declared = i < model->declared_outputs.count ? model->declared_outputs.items[i] : NULL;
        const char *name = declared ? declared->name : i < generic->count ? generic->items[i]->name : OSH_TOKEN_NAME;
        void **slot = osh_name_slot(model->cx->arena, &named, name);
        osh_value *output = graph->outputs.items[i];
        if (!output || *slot) {
            graph->outputs.items[i] = output ? *slot : NULL;
            continue;
        }
        output->name = name;
        output->original = declared;
        output->steps = i < generic->count ? generic->items[i]->steps : NULL;
        *slot = output;
    }
}

static void drop_absent(osh_values *values) {
    int kept = 0;
    OSH_EACH (value, *values)
        if (*value)
            values->items[kept++] = *value;
    values->count = kept;
}

static void drop_unread_inputs(osh_context *cx, osh_graph *graph) {
    osh_graph reader = *graph;
    reader.inputs = (osh_values){0};
    osh_numbering read = osh_number(cx->arena, &reader);
    OSH_EACH (input, graph->inputs)
        if (*input && ((*input)->id >= read.values.count || read.values.items[(*input)->id] != *input))
            *input = NULL;
}

// Every member of a group must keep the same collectives, so they are chained before anything else is dropped.
osh_graph *osh_order_rank(const osh_plan *plan, int rank) {
    osh_context *cx = plan->model->cx;
    int coords[OSH_MAX_AXES] = {0};
    osh_mesh_coords(&plan->mesh, rank, coords);
    osh_graph *graph =
        plan->stages.size ? osh_extract_stage(plan, coords[plan->stages.index]) : osh_graph_clone(cx, plan->graph);
    if (plan->request->target != OSH_OWN_OPERATORS)
        osh_lower_collectives(plan, graph, coords);
    // A schedule orders the collectives of stages, so their token passes through none and is dropped below.
    if (osh_traits_of(plan->request->target)->staged)
        OSH_PUSH(cx->arena, &graph->outputs, osh_first_token(cx));
    else
        osh_order_collectives(cx, graph);
    return graph;
}

static void remove_dead(const osh_plan *plan, osh_graph *graph) {
    (osh_traits_of(plan->request->target)->staged ? osh_remove_dead_work : osh_remove_dead)(plan->model->cx, graph);
}

osh_graph *osh_substitute_rank(const osh_plan *plan, int rank, const osh_graph *ordered) {
    osh_context *cx = plan->model->cx;
    specializer at = {cx, .locals = OSH_NEW(cx->arena, osh_value *, osh_number(cx->arena, ordered).values.count)};
    osh_mesh_coords(&plan->mesh, rank, at.coords);
    osh_graph *graph = specialize_graph(&at, ordered);
    if (osh_traits_of(plan->request->target)->spell)
        osh_spell_collectives(cx, plan->request->target, graph);
    remove_dead(plan, graph);
    return graph;
}

void osh_finish_rank(const osh_plan *plan, osh_graph *graph) {
    osh_context *cx = plan->model->cx;
    if (cx->provider == OSH_PROVIDER_CUDA)
        osh_legalize_cuda_types(cx, graph);
    else if (cx->provider == OSH_PROVIDER_CPU)
        osh_prescale_attention_queries(cx, graph);
    osh_shield_patterns(cx, graph);
    osh_assemble_shapes(cx, graph, plan->micro_batches ? osh_loop_over_micro_batches(plan, graph) : NULL);
    own_outputs(cx, graph, OSH_NEW(cx->arena, const osh_graph *, osh_number(cx->arena, graph).values.count));
    name_outputs(plan, graph);
    graph->outputs.count -= osh_traits_of(plan->request->target)->staged;
    remove_dead(plan, graph);
    osh_shield_dequantizers(cx, graph);
    osh_shield_branches(cx, graph);
    if (plan->stages.size)
        drop_unread_inputs(cx, graph);
    drop_absent(&graph->inputs);
    drop_absent(&graph->outputs);
    if (plan->request->check_ir)
        osh_verify_graph(cx, graph, "specializing");
}

osh_graph *osh_specialize(const osh_plan *plan, int rank) {
    osh_graph *graph = osh_substitute_rank(plan, rank, osh_order_rank(plan, rank));
    osh_finish_rank(plan, graph);
    return graph;
}
