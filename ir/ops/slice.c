// Slice.
#include "ir/extent.h"
#include "ir/ops/common.h"

enum { DATA, STARTS, ENDS, AXES, STEPS };

// What Slice takes of one dimension: `length` positions from `first`, `step` apart.
typedef struct selection {
    int entry;              // in the operands, or -1 for a dimension that they do not list
    osh_expr first, length; // NULL if unknown
    int64_t step;
} selection;

// A start or an end as a position within [low, high], or NULL if its sign is unknown.
static osh_expr position(osh_context *cx, osh_expr bound, osh_expr size, osh_expr low, osh_expr high) {
    const int64_t beyond_any_size = INT64_MAX / 4;
    if (bound->facts.low > beyond_any_size || bound->facts.high < -beyond_any_size)
        return bound->facts.low > 0 ? high : osh_min(cx, low, high);
    if (bound->facts.high < 0)
        return osh_clamp(cx, osh_add(cx, bound, size), low, high);
    if (bound->facts.low >= 0)
        return osh_min(cx, bound, high);
    if (bound->facts.high > 0)
        return NULL;
    // As in x[-n:], which counts from the end unless n is 0.
    osh_expr from_end = osh_min(cx, osh_sub(cx, cx->zero, bound), cx->one);
    return osh_clamp(cx, osh_mul(cx, from_end, osh_add(cx, bound, size)), low, high);
}

static void resolve(osh_context *cx, selection *taken, osh_expr size, osh_expr start, osh_expr end) {
    bool forward = taken->step > 0;
    osh_expr high = forward ? size : osh_affine(cx, size, 1, -1), low = osh_const(cx, forward ? 0 : -1);
    osh_expr first = position(cx, start, size, cx->zero, high);
    // ONNX Runtime reads the largest integer as "to the end", in either direction.
    osh_expr last =
        osh_is(end, INT32_MAX) || osh_is(end, INT64_MAX) ? (forward ? size : low) : position(cx, end, size, low, high);
    if (!first || !last)
        return;
    osh_expr span = forward ? osh_sub(cx, last, first) : osh_sub(cx, first, last);
    taken->first = first;
    taken->length = osh_div_ceil(cx, osh_max(cx, span, cx->zero), osh_const(cx, forward ? taken->step : -taken->step));
}

// False if not even the axes are known.
static bool read_selections(const osh_node *node, selection *taken) {
    const osh_value *x = osh_required(node, DATA), *starts = osh_required(node, STARTS),
                    *ends = osh_required(node, ENDS);
    int64_t axes[OSH_MAX_CONTENTS], steps[OSH_MAX_CONTENTS];
    int axis_count = osh_const_ints(osh_input(node, AXES), axes),
        step_count = osh_const_ints(osh_input(node, STEPS), steps);
    if (starts->rank != 1 || !osh_is_const(starts->dims[0]) || axis_count < 0)
        return false;
    int64_t count = osh_const_value(starts->dims[0]);
    if (count > x->rank || (axis_count && axis_count != count) || (step_count > 0 && step_count != count) ||
        (ends->contents && osh_contents_count(ends) != count))
        osh_reject(node, "its starts, ends, axes and steps do not match");
    for (int dim = 0; dim < x->rank; dim++)
        taken[dim] = (selection){-1, node->cx->zero, x->dims[dim], 1};
    for (int i = 0; i < count; i++) {
        int dim = axis_count ? osh_checked_axis(node, axes[i], x->rank) : i;
        taken[dim] = (selection){i, .step = step_count > 0 ? steps[i] : 1};
        bool usual_step =
            step_count >= 0 && taken[dim].step && taken[dim].step > INT32_MIN && taken[dim].step < INT32_MAX;
        if (starts->contents && ends->contents && usual_step)
            resolve(node->cx, &taken[dim], x->dims[dim], starts->contents[i], ends->contents[i]);
    }
    return true;
}

static bool infer_slice(osh_node *node) {
    const osh_value *x = osh_required(node, DATA);
    selection taken[OSH_MAX_RANK] = {0};
    osh_value *result = osh_result(node, x->type, x->rank, NULL);
    if (!read_selections(node, taken))
        return true;
    bool known = x->contents;
    for (int dim = 0; dim < x->rank; dim++) {
        result->dims[dim] = taken[dim].length;
        known &= taken[dim].length && osh_is_const(taken[dim].first);
    }
    if (known) {
        int64_t strides[OSH_MAX_RANK], offset = 0;
        osh_contents_strides(x, strides);
        for (int dim = 0; dim < x->rank; dim++) {
            offset += osh_const_value(taken[dim].first) * strides[dim];
            strides[dim] *= taken[dim].step;
        }
        osh_view_contents(node->cx, result, x, offset, strides);
    }
    return true;
}

static selection selection_of(const osh_factor *factor) {
    selection taken[OSH_MAX_RANK] = {0};
    read_selections(factor->rule->node, taken);
    return taken[factor->tag];
}

static void copy_with_bounds(osh_site *site, osh_expr start, osh_expr end) {
    for (int operand = STARTS; operand < site->node->inputs.count; operand++) // all must have one type
        if (site->inputs[operand])
            site->inputs[operand] =
                osh_sizes(site->cx, site->inputs[operand]->contents, osh_contents_count(site->inputs[operand]));
    int entry = selection_of(site->factor).entry;
    site->inputs[STARTS]->contents[entry] = start;
    site->inputs[ENDS]->contents[entry] = end;
    osh_site_copy(site);
}

static void localize_blocks(osh_site *site) {
    osh_context *cx = site->cx;
    osh_expr skipped = osh_div_exact(cx, selection_of(site->factor).first, site->factor->size);
    osh_expr start = osh_mul(cx, skipped, site->cut->local_size);
    copy_with_bounds(site, start, osh_add(cx, start, site->outputs[0]->dims[site->factor->tag]));
}

// A slice that takes whole blocks, such as the K of a fused QKV, is local when every block is cut alike.
static void add_blocks(osh_rule *rule, int dim, const selection *taken) {
    osh_context *cx = rule->cx;
    osh_expr size = osh_input(rule->node, DATA)->dims[dim];
    osh_expr block = osh_gcd(cx, osh_gcd(cx, size, taken->length), taken->first);
    osh_expr in_blocks = osh_div_exact(cx, size, block), out_blocks = osh_div_exact(cx, taken->length, block);
    if (!in_blocks || !out_blocks || !osh_div_exact(cx, taken->first, block))
        return;
    osh_factor *factor = osh_add_factor(rule, "blocks", OSH_PARALLEL, block);
    osh_place_within(factor, DATA, dim, in_blocks, cx->one);
    osh_place_within(factor, OSH_OUT(0), dim, out_blocks, cx->one);
    factor->tag = dim;
    factor->localize = localize_blocks;
}

static osh_tile reach(const osh_factor *factor, int input, osh_range owned) {
    (void)input;
    osh_context *cx = factor->rule->cx;
    selection taken = selection_of(factor);
    int64_t stride = taken.step > 0 ? taken.step : -taken.step;
    osh_expr length = osh_max(cx, osh_affine(cx, osh_sub(cx, owned.end, owned.begin), stride, 1 - stride), cx->zero);
    osh_expr first = osh_add(cx, taken.first, osh_affine(cx, owned.begin, taken.step, 0));
    osh_expr begin = taken.step > 0 ? first : osh_sub(cx, osh_affine(cx, first, 1, 1), length);
    osh_range range = {begin, osh_add(cx, begin, length)};
    return (osh_tile){range, range, true};
}

static void localize_window(osh_site *site) {
    bool forward = selection_of(site->factor).step > 0;
    copy_with_bounds(site, osh_const(site->cx, forward ? 0 : -1),
                     osh_const(site->cx, forward ? INT64_MAX : -INT64_MAX));
}

static void slice_rule(osh_rule *rule, const osh_node *node) {
    const osh_value *x = osh_input(node, DATA);
    selection taken[OSH_MAX_RANK] = {0};
    uint32_t sliced = 0;
    if (!read_selections(node, taken)) {
        rule->limit = "its axes are known only at run time";
        return;
    }
    for (int dim = 0; dim < x->rank; dim++)
        sliced |= (uint32_t)(taken[dim].length != x->dims[dim] || taken[dim].step != 1) << dim;
    osh_parallel_except(rule, sliced);
    for (int dim = 0; dim < x->rank; dim++) {
        if (!(sliced >> dim & 1) || !taken[dim].length)
            continue;
        if (taken[dim].step == 1)
            add_blocks(rule, dim, &taken[dim]);
        osh_factor *factor = osh_dim_factor(rule, "positions", OSH_WINDOW, OSH_OUT(0), dim);
        osh_place_window(factor, DATA, dim);
        factor->reach = reach;
        factor->localize = localize_window;
    }
    osh_add_movement(rule, 1);
}

const osh_op osh_slice_ops[] = {
    {"Slice", NULL, OSH_TAKES_EMPTY | OSH_READS_SOME, 0, infer_slice, NULL, slice_rule,
     .splits = "any dimension; a sliced one by blocks or by positions", .expect = osh_expect_at_most_input},
    {0},
};
