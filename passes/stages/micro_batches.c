// A pipeline overlaps its stages by running the batch in pieces. The pieces are a data-parallel cut along an axis that
// runs through time, so they are right for the same reason that any split is; each rank loops over them.
#include "ir/ops/internal.h"
#include "passes/cut.h"
#include "support/text.h"

static bool is_cut(const osh_value *value) {
    return value->steps && value->steps->axis.index == OSH_MICRO_AXIS;
}

// Whether a node needs other micro-batches, or to know its own before the model runs.
static bool ties_pieces(const osh_node *node) {
    bool ties = node->mesh_axes >> OSH_MICRO_AXIS;
    OSH_EACH (attr, node->attrs)
        ties |= attr->kind == OSH_ATTR_SIZE && attr->size->facts.axes >> OSH_MICRO_AXIS;
    OSH_EACH (input, node->inputs)
        ties |= *input && (*input)->weight && is_cut(*input);
    OSH_EACH (output, node->outputs)
        ties |= node->op->flows && *output && is_cut(*output);
    return ties;
}

static const char *describe_tie(osh_arena *arena, const osh_numbering *all, const osh_node *node) {
    if (!(node->op->flags & OSH_COLLECTIVE))
        return osh_format(arena, "%s would differ from piece to piece", osh_node_label(node));
    OSH_EACH (reader, all->nodes)
        OSH_EACH (input, (*reader)->inputs)
            if (*input && (*input)->producer == node && (*reader)->loaded)
                return osh_format(arena, "%s needs the whole batch at once", osh_node_label(*reader));
    return osh_format(arena, "'%s' needs the whole batch at once", node->cause ? node->cause : "a result");
}

// NULL if the pieces of each output can be joined. They then share out `units`, along `dims`.
static const char *find_joins(const osh_plan *plan, const osh_graph *graph, osh_expr *units, int *dims) {
    for (int i = 0; i < graph->outputs.count; i++) {
        const osh_value *output = graph->outputs.items[i];
        const osh_cut *cut = is_cut(output) ? output->steps->layout.cut : NULL;
        const char *fault = !cut                          ? "does not follow the first dimension of an input"
                            : !osh_cut_is_contiguous(cut) ? "interleaves the samples"
                            : !osh_dtype_is_ordinary(output->type) || output->type == OSH_BFLOAT16
                                ? "has a type whose pieces ONNX Runtime cannot join"
                            : *units && *units != cut->units ? "has another batch than the outputs before it"
                            : cut->units->facts.axes         ? "is already split along the batch"
                                                             : NULL;
        if (fault)
            return osh_format(plan->model->cx->arena, "the output '%s' %s",
                              plan->model->declared_outputs.items[i]->name, fault);
        *units = cut->units;
        dims[i] = output->steps->layout.dim;
    }
    return *units ? NULL : "the model has no outputs";
}

void osh_adopt_micro_batches(osh_plan *plan, osh_graph *graph, osh_axis axis) {
    osh_context *cx = plan->model->cx;
    osh_numbering all = osh_number(cx->arena, graph);
    int *dims = OSH_NEW(cx->arena, int, graph->outputs.count);
    osh_expr units = NULL;
    const char *obstacle = plan->model->unsplittable;
    bool has_batch = false;
    OSH_EACH (input, graph->inputs)
        has_batch |= (*input)->rank > 0 && (*input)->dims[0]->facts.high > 1;
    if (!has_batch)
        obstacle = "no input has a first dimension that can be larger than 1";
    OSH_EACH (node, all.nodes)
        if (!obstacle && ties_pieces(*node))
            obstacle = describe_tie(cx->arena, &all, *node);
    plan->why_one_piece = obstacle ? obstacle : find_joins(plan, graph, &units, dims);
    if (plan->why_one_piece)
        return;
    OSH_EACH (value, all.values)
        if (is_cut(*value))
            (*value)->steps = (*value)->steps->previous;
    osh_assume_at_least(osh_share(cx, units, axis), 1); // the loop skips empty pieces
    plan->graph = graph;
    plan->micro_batches = axis.size;
    plan->micro_units = units;
    plan->micro_dims = dims;
}

// With n trips over M pieces, trip t takes piece ceil((t+1)*M/n) - 1: these are the ones that are not empty.
static osh_value *emit_coordinate(osh_builder *body, osh_value *trip, int pieces, osh_expr trips) {
    osh_context *cx = body->cx;
    osh_value *scaled = OSH_EMIT(body, "Mul", trip, osh_ints(cx, &(int64_t){pieces}, 1));
    osh_value *last = OSH_EMIT(body, "Add", scaled, osh_ints(cx, &(int64_t){pieces - 1}, 1));
    return OSH_EMIT(body, "Div", last, osh_sizes(cx, &trips, 1));
}

static osh_value *add_body_input(osh_graph *body, osh_context *cx, osh_dtype type, int rank, const osh_expr *dims) {
    osh_value *input = osh_value_new(cx, NULL);
    osh_set_type(cx, input, type, rank, dims);
    OSH_PUSH(cx->arena, &body->inputs, input);
    return input;
}

// Collects one output's pieces in a sequence, and returns the sequence as it leaves the loop.
static osh_value *collect(osh_builder *outside, osh_builder *inside, osh_node *loop, osh_value *piece) {
    osh_context *cx = outside->cx;
    osh_node *start = osh_draft(outside, "SequenceEmpty", NULL, 0);
    osh_set_int(start, "dtype", piece->type);
    osh_value *empty = osh_finish(outside, start), *before = add_body_input(inside->graph, cx, OSH_UNTYPED, -1, NULL);
    osh_value *after = osh_finish_as(inside, OSH_DRAFT(inside, "SequenceInsert", before, piece), OSH_UNTYPED, -1, NULL);
    osh_value *all = osh_value_new(cx, NULL);
    before->loaded = after->loaded = all->loaded = empty->loaded; // which holds the type
    osh_add_input(loop, empty);
    OSH_PUSH(cx->arena, &inside->graph->outputs, after);
    osh_add_output(loop, all);
    return all;
}

osh_value *osh_loop_over_micro_batches(const osh_plan *plan, osh_graph *graph) {
    osh_context *cx = plan->model->cx;
    osh_graph before = *graph;
    osh_builder outside = {cx, graph}, inside = {cx, osh_graph_new(cx, "micro_batch")};
    osh_expr trips = osh_clamp(cx, plan->micro_units, cx->one, osh_const(cx, plan->micro_batches));
    graph->nodes = (__typeof__(graph->nodes)){0};
    osh_node *loop = OSH_DRAFT(&outside, "Loop", osh_size_scalar(cx, trips), osh_emit_scalar(&outside, OSH_BOOL, 1));
    osh_value *coordinate =
        emit_coordinate(&inside, add_body_input(inside.graph, cx, OSH_INT64, 0, NULL), plan->micro_batches, trips);
    OSH_PUSH(cx->arena, &inside.graph->outputs, add_body_input(inside.graph, cx, OSH_BOOL, 0, NULL));
    OSH_EACH (node, before.nodes)
        osh_append_node(&inside, *node);

    int results = graph->outputs.count - 1;
    osh_value **pieces = OSH_NEW(cx->arena, osh_value *, results), **token = &graph->outputs.items[results];
    for (int i = 0; i < results; i++)
        pieces[i] = graph->outputs.items[i] ? collect(&outside, &inside, loop, graph->outputs.items[i]) : NULL;
    osh_add_input(loop, osh_first_token(cx));
    add_body_input(inside.graph, cx, OSH_BOOL, 1, &cx->zero);
    OSH_PUSH(cx->arena, &inside.graph->outputs, *token);
    *token = osh_value_like(cx, *token);
    osh_add_output(loop, *token);
    osh_set_attr(loop, (osh_attr){"body", OSH_ATTR_GRAPH, .graph = inside.graph});
    osh_append_node(&outside, loop);

    for (int i = 0; i < results; i++) {
        const osh_value *piece = graph->outputs.items[i];
        if (!piece)
            continue;
        osh_node *join = OSH_DRAFT(&outside, "ConcatFromSequence", pieces[i]);
        osh_set_int(join, "axis", plan->micro_dims[i]);
        graph->outputs.items[i] = osh_finish_resized(&outside, join, piece, plan->micro_dims[i], NULL);
        osh_bind_unknown_sizes(cx, graph->outputs.items[i]);
    }
    return coordinate;
}
