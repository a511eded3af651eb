// Keeps what one pipeline stage runs: whatever its outputs and its Sends need.
#include "ir/clone.h"
#include "ir/ops/internal.h"
#include "passes/passes.h"

static bool is_elsewhere(const osh_value *value, osh_axis axis, int stage) {
    for (const osh_step *step = value ? value->steps : NULL; step; step = step->previous)
        if (step->axis.index == axis.index && step->layout.kind == OSH_ON)
            return step->layout.coord != stage;
    return false;
}

static void drop_those_elsewhere(osh_values *values, osh_axis axis, int stage) {
    OSH_EACH (value, *values)
        *value = is_elsewhere(*value, axis, stage) ? NULL : *value;
}

static bool is_transfer(const osh_node *node) {
    return node->op->flags & OSH_COLLECTIVE && osh_collective_of(node) == OSH_TRANSFER;
}

// Leaves out the nodes that surely belong to other stages, so that a long pipeline is not copied once for each.
static osh_graph *copy_candidates(const osh_plan *plan, int stage) {
    osh_context *cx = plan->model->cx;
    osh_graph candidates = *plan->graph;
    candidates.nodes = (__typeof__(candidates.nodes)){0};
    OSH_EACH (node, plan->graph->nodes)
        if (is_transfer(*node) || !is_elsewhere(osh_output(*node, 0), plan->stages, stage))
            OSH_PUSH(cx->arena, &candidates.nodes, *node);
    return osh_graph_clone(cx, &candidates);
}

// Appends the stage's half of a transfer, if it has one.
static void resolve_transfer(osh_builder *builder, osh_node *node, int stage) {
    int64_t from = osh_get_int(node, "from", 0), to = osh_get_int(node, "to", 0);
    if (stage != from && stage != to)
        return;
    osh_node *half = osh_collective_node(builder, stage == from ? OSH_SEND : OSH_RECV, (osh_axis){0},
                                         stage == from ? osh_input(node, 0) : NULL);
    half->mesh_axes = node->mesh_axes;
    half->cause = node->cause;
    half->purpose = node->purpose;
    half->attrs = node->attrs;
    osh_remove_attr(half, "from");
    osh_remove_attr(half, "to");
    osh_set_int(half, "peer", stage == from ? to : from);
    if (stage == to) {
        osh_set_int(half, "dtype", osh_output(node, 0)->type);
        osh_set_int(half, "dimensions", osh_output(node, 0)->rank);
        osh_add_output(half, osh_output(node, 0));
    }
    osh_append_node(builder, half);
}

osh_graph *osh_extract_stage(const osh_plan *plan, int stage) {
    osh_context *cx = plan->model->cx;
    osh_graph *graph = copy_candidates(plan, stage), before = *graph;
    osh_builder builder = {cx, graph};
    int coords[OSH_MAX_AXES] = {0};
    coords[plan->stages.index] = stage;
    graph->nodes = (__typeof__(graph->nodes)){0};
    OSH_EACH (each, before.nodes) {
        osh_node *node = *each;
        osh_expr unless = osh_kept_unless(node);
        unless = unless ? osh_substitute(cx, unless, 1U << plan->stages.index, coords) : cx->zero;
        if (is_transfer(node))
            resolve_transfer(&builder, node, stage);
        else if (osh_is_const(unless) && unless != cx->zero)
            osh_emit_fill_as(&builder, osh_output(node, 0), 0);
        else
            osh_append_node(&builder, node);
    }
    drop_those_elsewhere(&graph->inputs, plan->stages, stage);
    drop_those_elsewhere(&graph->outputs, plan->stages, stage);
    osh_remove_dead(cx, graph);
    return graph;
}
