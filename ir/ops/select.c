// ArgMax, ArgMin, Hardmax and TopK. Along the axis, every rank names its best, and each then picks among them all.
// The candidates stand in the order of their positions, so ties break as in the original.
#include "ir/extent.h"
#include "ir/ops/position.h"

// How many candidates there are when each rank has `most`, or all of its share if that is less.
static osh_expr candidate_count(const osh_site *site, osh_expr most) {
    osh_context *cx = site->cx;
    osh_expr ranks = osh_const(cx, site->axis.size), grain = site->cut->segments[0].grain;
    osh_expr units = osh_div_floor(cx, site->cut->units, ranks), share = osh_mul(cx, units, grain);
    osh_expr larger_shares = osh_sub(cx, site->cut->units, osh_mul(cx, units, ranks));
    osh_expr usual = osh_min(cx, most, share), extra = osh_sub(cx, osh_min(cx, most, osh_add(cx, share, grain)), usual);
    return osh_add(cx, osh_mul(cx, ranks, usual), osh_mul(cx, larger_shares, extra));
}

static osh_value *emit_take(osh_site *site, osh_value *from, osh_value *indices) {
    osh_node *node = OSH_DRAFT(site->builder, "GatherElements", from, indices);
    osh_set_int(node, "axis", site->factor->tag);
    return osh_finish(site->builder, node);
}

typedef struct candidates {
    osh_value *values, *indices;
} candidates;

static candidates gather_candidates(osh_site *site, candidates own, osh_expr most) {
    osh_expr count = candidate_count(site, most);
    osh_value *indices = OSH_EMIT(site->builder, "Add", own.indices, osh_first_position(site));
    osh_value *values = osh_emit_all_gather(site->builder, own.values, site->axis, site->factor->tag, count);
    return (candidates){values, osh_emit_all_gather(site->builder, indices, site->axis, site->factor->tag, count)};
}

static osh_value *emit_arg(osh_site *site, const char *op_type, osh_value *x) {
    osh_node *node = OSH_DRAFT(site->builder, op_type, x);
    osh_set_int(node, "axis", site->factor->tag);
    osh_set_int(node, "select_last_index", osh_get_int(site->node, "select_last_index", 0));
    return osh_finish_resized(site->builder, node, &(osh_value){.type = OSH_INT64, .rank = x->rank, .dims = x->dims},
                              site->factor->tag, site->cx->one);
}

// Adds one candidate along `dim` if there is none.
static osh_value *emit_at_least_one(osh_site *site, osh_value *x, int dim) {
    osh_context *cx = site->cx;
    osh_expr *dims = osh_value_like(cx, x)->dims;
    dims[dim] = osh_sub(cx, cx->one, osh_min(cx, cx->one, x->dims[dim]));
    return osh_emit_concat(site->builder, OSH_VALUES(x, osh_emit_fill(site->builder, x->type, 0, x->rank, dims)), dim);
}

// The position of the extreme in the whole tensor, with the axis kept. An empty shard names no candidate.
static osh_value *emit_best(osh_site *site, const char *op_type, bool may_be_empty) {
    osh_context *cx = site->cx;
    osh_value *own = osh_emit_slice(site->builder, emit_arg(site, op_type, site->inputs[0]), site->factor->tag,
                                    (osh_range){cx->zero, osh_min(cx, cx->one, site->cut->local_size)});
    candidates all = gather_candidates(site, (candidates){emit_take(site, site->inputs[0], own), own}, cx->one);
    if (may_be_empty) {
        all.values = emit_at_least_one(site, all.values, site->factor->tag);
        all.indices = emit_at_least_one(site, all.indices, site->factor->tag);
    }
    return emit_take(site, all.indices, emit_arg(site, op_type, all.values));
}

static void localize_arg(osh_site *site) {
    const osh_value *result = site->outputs[0];
    osh_site_yield(
        site, 0,
        osh_emit_reshape(site->builder, emit_best(site, site->node->op_type, false), result->rank, result->dims));
}

static osh_factor *add_searched(osh_rule *rule, int axis, void (*localize)(osh_site *)) {
    osh_factor *factor = osh_dim_factor(rule, "searched dimension", OSH_COUPLED, 0, axis);
    factor->demands = OSH_CONTIGUOUS;
    osh_couple(factor, 1U << axis, 2, localize);
    return factor;
}

static void arg_rule(osh_rule *rule, const osh_node *node) {
    int axis = osh_axis_attr(node, 0), dropped = !osh_get_int(node, "keepdims", 1);
    for (int dim = 0; dim < osh_input(node, 0)->rank; dim++)
        if (dim != axis)
            osh_place_at(osh_dim_factor(rule, "dimension", OSH_PARALLEL, 0, dim), OSH_OUT(0),
                         dim - (dropped && dim > axis));
    add_searched(rule, axis, localize_arg);
}

static void localize_hardmax(osh_site *site) {
    osh_value *positions = osh_emit_positions(site, site->factor->tag, site->inputs[0]->rank);
    osh_value *best = emit_best(site, "ArgMax", site->factor->size->facts.low < 1);
    osh_yield_cast(site, 0, OSH_EMIT(site->builder, "Equal", best, positions));
}

static void hardmax_rule(osh_rule *rule, const osh_node *node) {
    int axis = osh_axis_attr(node, -1);
    osh_parallel_except(rule, 1U << axis);
    osh_place_at(add_searched(rule, axis, localize_hardmax), OSH_OUT(0), axis);
}

// NULL if it is known only at run time.
static osh_expr wanted_count(const osh_node *node) {
    const osh_value *k = osh_required(node, 1);
    return k->contents && osh_contents_count(k) == 1 ? k->contents[0] : NULL;
}

static bool infer_top(osh_node *node) {
    const osh_value *x = osh_required(node, 0);
    for (int i = 0; i < node->outputs.count; i++) {
        osh_value *output = osh_required(node, OSH_OUT(i));
        osh_set_type(node->cx, output, i ? OSH_INT64 : x->type, x->rank, x->dims);
        output->dims[osh_axis_attr(node, -1)] = wanted_count(node);
    }
    return true;
}

static candidates emit_top(osh_site *site, osh_value *x, osh_expr count) {
    osh_node *node = osh_site_draft(site);
    osh_set_input(node, 0, x);
    osh_set_input(node, 1, osh_sizes(site->cx, &count, 1));
    for (int i = 0; i < 2; i++)
        osh_add_output(node, osh_value_new(site->cx, NULL));
    node->name = NULL;
    osh_finish(site->builder, node);
    return (candidates){osh_output(node, 0), osh_output(node, 1)};
}

static void localize_top(osh_site *site) {
    osh_expr count = wanted_count(site->node);
    candidates own = emit_top(site, site->inputs[0], osh_min(site->cx, count, site->cut->local_size));
    candidates all = gather_candidates(site, own, count), best = emit_top(site, all.values, count);
    osh_site_yield(site, 0, best.values);
    osh_site_yield(site, 1, emit_take(site, all.indices, best.indices));
}

static void top_rule(osh_rule *rule, const osh_node *node) {
    int axis = osh_axis_attr(node, -1);
    osh_parallel_except(rule, 1U << axis);
    osh_factor *factor = add_searched(rule, axis, localize_top);
    factor->exchanged = osh_elements(rule->cx, osh_output(node, 0));
    if (!wanted_count(node))
        factor->fixed = "its count is known only at run time";
    else if (!osh_get_int(node, "sorted", 1))
        factor->fixed = "unsorted results would come in another order";
}

#define SPLITS "any dimension; along the axis, the ranks exchange their best"

const osh_op osh_select_ops[] = {
    {"ArgMax", .rule = arg_rule, .splits = SPLITS},
    {"ArgMin", .rule = arg_rule},
    {"Hardmax", .infer = osh_infer_like_input, .rule = hardmax_rule, .splits = SPLITS},
    {"TopK", .infer = infer_top, .rule = top_rule, .splits = SPLITS, .expect = osh_expect_at_most_input},
    {0},
};
