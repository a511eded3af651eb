// Operators whose result depends on an element's position: Trilu, EyeLike, OneHot and CumSum.
#include "ir/ops/position.h"

osh_value *osh_first_position(const osh_site *site) {
    return osh_size_scalar(site->cx, osh_cut_range(site->cx, site->cut).begin);
}

osh_value *osh_emit_count_from(osh_builder *builder, osh_expr first, osh_expr count, int dim, int rank) {
    osh_context *cx = builder->cx;
    osh_node *range = OSH_DRAFT(builder, "Range", osh_size_scalar(cx, first),
                                osh_size_scalar(cx, osh_add(cx, first, count)), osh_size_scalar(cx, cx->one));
    osh_expr dims[OSH_MAX_RANK];
    for (int i = 0; i < rank; i++)
        dims[i] = i == dim ? count : cx->one;
    return osh_emit_reshape(builder, osh_finish_as(builder, range, OSH_INT64, 1, &count), rank, dims);
}

osh_value *osh_emit_positions(osh_site *site, int dim, int rank) {
    return osh_emit_count_from(site->builder, osh_cut_range(site->cx, site->cut).begin, site->cut->local_size, dim,
                               rank);
}

osh_factor *osh_add_positions(osh_rule *rule, const char *name, int dim, void (*localize)(osh_site *)) {
    osh_factor *factor = osh_dim_factor(rule, name, OSH_PARALLEL, 0, dim);
    for (int i = 0; i < rule->node->outputs.count; i++)
        osh_place_at(factor, OSH_OUT(i), dim);
    factor->demands = OSH_CONTIGUOUS;
    factor->localize = localize;
    return factor;
}

static void add_matrix_factors(osh_rule *rule, void (*localize)(osh_site *)) {
    osh_add_positions(rule, "rows", -2, localize);
    osh_add_positions(rule, "columns", -1, localize);
    osh_parallel_except(rule, ~osh_dims_between(0, osh_input(rule->node, 0)->rank - 2));
}

static void localize_triangle(osh_site *site) {
    bool by_rows = site->factor->tag == site->inputs[0]->rank - 2;
    osh_value *diagonal = osh_input(site->node, 1) ? site->inputs[1] : osh_size_scalar(site->cx, site->cx->zero);
    diagonal = OSH_EMIT(site->builder, by_rows ? "Add" : "Sub", diagonal, osh_first_position(site));
    osh_set_input(osh_site_copy(site), 1, diagonal);
}

static void triangle_rule(osh_rule *rule, const osh_node *node) {
    (void)node;
    add_matrix_factors(rule, localize_triangle);
    osh_add_movement(rule, 1);
}

// The diagonal is an attribute, which cannot follow a dynamic size, so positions are compared instead.
static void localize_eye(osh_site *site) {
    osh_context *cx = site->cx;
    const osh_expr *dims = site->outputs[0]->dims;
    int split = site->factor->tag, other = 1 - split;
    int64_t diagonal = OSH_MAX(OSH_MIN(osh_get_int(site->node, "k", 0), INT64_MAX / 4), -(INT64_MAX / 4));
    osh_value *own = osh_emit_positions(site, split, 2),
              *across = osh_emit_count_from(site->builder, osh_const(cx, split ? diagonal : -diagonal), dims[other],
                                            other, 2);
    osh_yield_cast(site, 0, OSH_EMIT(site->builder, "Equal", own, across));
}

static void eye_rule(osh_rule *rule, const osh_node *node) {
    if (osh_input(node, 0)->rank == 2)
        add_matrix_factors(rule, localize_eye);
}

enum { INDICES, DEPTH, VALUES };

static int hot_axis(const osh_node *node) {
    return osh_checked_axis(node, osh_get_int(node, "axis", -1), osh_required(node, INDICES)->rank + 1);
}

static bool infer_one_hot(osh_node *node) {
    const osh_value *indices = osh_required(node, INDICES), *depth = osh_required(node, DEPTH);
    if (!depth->contents || osh_contents_count(depth) != 1)
        return false;
    osh_value *result = osh_result(node, osh_required(node, VALUES)->type, indices->rank + 1, NULL);
    for (int dim = 0, axis = hot_axis(node); dim < result->rank; dim++)
        result->dims[dim] = dim == axis ? depth->contents[0] : indices->dims[dim - (dim > axis)];
    return true;
}

// An index past the depth turns nothing on, but a negative one counts from the end.
static void localize_depth(osh_site *site) {
    osh_builder *builder = site->builder;
    osh_value *indices = site->inputs[INDICES];
    osh_dtype type = indices->type;
    osh_value *zero = osh_emit_scalar(builder, type, 0), *depth = osh_emit_count(builder, site->factor->size, type);
    indices = osh_emit_select(builder, OSH_EMIT(builder, "Less", indices, zero),
                              OSH_EMIT(builder, "Add", indices, depth), indices);
    indices = OSH_EMIT(builder, "Sub", indices, osh_emit_cast(builder, osh_first_position(site), type));
    site->inputs[INDICES] = osh_emit_select(builder, OSH_EMIT(builder, "Less", indices, zero), depth, indices);
    site->inputs[DEPTH] = osh_emit_count(builder, site->cut->local_size, site->inputs[DEPTH]->type);
    osh_site_copy(site);
}

static void one_hot_rule(osh_rule *rule, const osh_node *node) {
    int axis = hot_axis(node);
    for (int dim = 0; dim < osh_input(node, INDICES)->rank; dim++)
        osh_place_at(osh_dim_factor(rule, "indices", OSH_PARALLEL, INDICES, dim), OSH_OUT(0), dim + (dim >= axis));
    osh_factor *depth = osh_dim_factor(rule, "depth", OSH_PARALLEL, OSH_OUT(0), axis);
    depth->demands = OSH_CONTIGUOUS;
    depth->localize = localize_depth;
    osh_dtype type = osh_input(node, INDICES)->type;
    if (osh_makes_size(node))
        depth->fixed = "its depth is known only at run time";
    else if (type != OSH_INT64 && type != OSH_INT32 && (type != OSH_FLOAT32 || depth->size->facts.high > 1 << 24))
        depth->fixed = "the type of its indices may not hold its depth";
}

// Each rank adds the totals of the ranks before it.
static void localize_running_sum(osh_site *site) {
    osh_builder *builder = site->builder;
    osh_context *cx = site->cx;
    int axis = site->factor->tag;
    osh_value *x = site->inputs[0] =
        osh_emit_cast(builder, site->inputs[0], osh_accumulator_type(site->inputs[0]->type));
    osh_expr coord = osh_coord(cx, site->axis), ranks = osh_const(cx, site->axis.size);
    osh_value *totals = osh_emit_all_gather(builder, osh_emit_reduce(builder, "ReduceSum", x, 1U << axis, true),
                                            site->axis, axis, ranks);
    osh_range before = osh_get_int(site->node, "reverse", 0) ? (osh_range){osh_affine(cx, coord, 1, 1), ranks}
                                                             : (osh_range){cx->zero, coord};
    osh_value *carried =
        osh_emit_reduce(builder, "ReduceSum", osh_emit_slice(builder, totals, axis, before), 1U << axis, true);
    osh_yield_cast(site, 0, OSH_EMIT(builder, "Add", osh_finish(builder, osh_site_draft(site)), carried));
}

static void running_sum_rule(osh_rule *rule, const osh_node *node) {
    int64_t given[OSH_MAX_CONTENTS];
    if (osh_const_ints(osh_required(node, 1), given) != 1) {
        rule->limit = "its axis is known only at run time";
        return;
    }
    int axis = osh_checked_axis(node, given[0], osh_input(node, 0)->rank);
    osh_parallel_except(rule, 1U << axis);
    osh_couple(osh_add_positions(rule, "summed dimension", axis, NULL), 1U << axis, 1, localize_running_sum);
    osh_add_linear(rule, 1, OSH_SUM);
}

const osh_op osh_position_ops[] = {
    {"Trilu", .infer = osh_infer_like_input, .rule = triangle_rule, .splits = "any dimension"},
    {"EyeLike", .rule = eye_rule, .splits = "rows, columns"},
    {"OneHot", .infer = infer_one_hot, .rule = one_hot_rule, .splits = "any dimension of the indices, depth"},
    {"CumSum", .infer = osh_infer_like_input, .rule = running_sum_rule,
     .splits = "any dimension; along the axis, the ranks exchange their totals"},
    {0},
};
