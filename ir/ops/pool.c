// Pools, global pools and LRN.
#include "ir/ops/common.h"
#include "ir/ops/position.h"
#include "ir/ops/window.h"
#include "ir/scratch.h"

#include <math.h>

typedef enum meaning { AVERAGE, MAX, NORM, QUANTISED } meaning;

enum { X, X_SCALE, X_ZERO_POINT, Y_SCALE, Y_ZERO_POINT };
enum { INDICES = 1 };

static int first_position(const osh_node *node) {
    return osh_get_int(node, "channels_last", 0) ? 1 : 2;
}

static uint32_t positions_of(const osh_node *node) {
    int rank = osh_required(node, X)->rank;
    if (rank < 3)
        osh_reject(node, "its input has %d dimensions, and needs at least 3", rank);
    return osh_dims_between(first_position(node), first_position(node) + rank - 2);
}

static osh_window read_axis(const osh_node *node, int axis) {
    return osh_read_window(node, first_position(node) + axis, axis, osh_input(node, X)->rank - 2,
                           osh_get_int_at(node, "kernel_shape", axis, 0), false);
}

// ONNX Runtime's AveragePool ends the windows of one axis by the padding of another. Under SAME that is negative where
// a stride exceeds its kernel, and this many positions at the end of the input may then be left out.
static int64_t most_left_out(const osh_node *node) {
    int64_t most = 0;
    for (int axis = 0; axis < osh_input(node, X)->rank - 2; axis++)
        most = OSH_MAX(most, read_axis(node, axis).stride - osh_get_int_at(node, "kernel_shape", axis, 0));
    return node->op->variant == AVERAGE && osh_pads_to_same(node) ? most : 0;
}

static osh_window read_window(const osh_node *node, int dim) {
    osh_window window = read_axis(node, dim - first_position(node));
    window.after += most_left_out(node);
    if (!window.before && !window.after && !window.loose && !osh_pads_to_same(node))
        window.form = OSH_CLIPPED;
    return window;
}

static osh_window window_of(const osh_factor *factor) {
    osh_window window = read_window(factor->rule->node, factor->tag);
    window.count = factor->size;
    return window;
}

static bool infer_pool(osh_node *node) {
    uint32_t positions = positions_of(node);
    const osh_value *x = osh_input(node, X);
    osh_value *y = osh_result(node, x->type, x->rank, x->dims);
    for (int dim = 0; dim < x->rank; dim++) {
        if (positions >> dim & 1)
            y->dims[dim] = read_window(node, dim).count;
        if (y->dims[dim]->facts.high < 0)
            osh_reject(node, "its kernel is longer than its input along dimension %d", dim);
    }
    if (osh_output(node, INDICES))
        osh_set_type(node->cx, osh_output(node, INDICES), OSH_INT64, y->rank, y->dims);
    return true;
}

// How far the last window reaches past the input.
static osh_expr overhang_of(osh_context *cx, const osh_window *window) {
    int64_t first_end = window->span - window->before;
    return osh_sub(cx, osh_affine(cx, window->count, window->stride, first_end - window->stride), window->size);
}

// The padding at the end that a node which rounds up was given.
static int64_t given_after(const osh_window *window) {
    return window->after - (window->stride - 1);
}

static bool drops_window(const osh_node *node, int axis) {
    osh_window window = read_window(node, 2 + axis);
    osh_expr overhang = overhang_of(node->cx, &window);
    return osh_is_const(overhang) && osh_const_value(overhang) < given_after(&window);
}

// More padding at the end does what rounding up does, unless padding counts or the kernel does not allow so much.
static bool pad_instead_of_rounding_up(osh_node *node, int axes) {
    int64_t pads[2 * OSH_MAX_RANK];
    for (int axis = 0; axis < axes; axis++) {
        osh_window window = read_window(node, 2 + axis);
        int64_t given = given_after(&window), after = OSH_MIN(window.after, window.span - 1);
        osh_expr overhang = overhang_of(node->cx, &window);
        if (osh_is_const(overhang))
            after = OSH_MAX(osh_const_value(overhang), given);
        if (after != given &&
            (after >= osh_get_int_at(node, "kernel_shape", axis, 0) || osh_get_int(node, "count_include_pad", 0)))
            return false;
        pads[axis] = window.before, pads[axes + axis] = after;
    }
    osh_set_ints(node, "pads", pads, 2 * axes);
    osh_remove_attr(node, "ceil_mode");
    osh_remove_attr(node, "auto_pad");
    return true;
}

// What one step along `dim` adds to MaxPool's index into `x`.
static osh_expr index_step(const osh_node *node, const osh_value *x, int dim) {
    bool reversed = dim >= 2 && osh_get_int(node, "storage_order", 0);
    return osh_elements_in(node->cx, x, reversed ? osh_dims_between(2, dim) : osh_dims_between(dim + 1, x->rank));
}

static osh_expr diagonal_step(const osh_node *node, const osh_value *x) {
    osh_expr step = node->cx->zero;
    for (int dim = 2; dim < x->rank; dim++)
        step = osh_add(node->cx, step, index_step(node, x, dim));
    return step;
}

static osh_value *emit_with_size(osh_builder *builder, const char *op_type, osh_value *x, osh_expr size) {
    return OSH_EMIT(builder, op_type, x, osh_size_scalar(builder->cx, size));
}

// 1 where an index lies before its own plane of `x`. For a window with nothing above the type's lowest value, the CPU
// kernel of ONNX Runtime 1.24 reports position (-1, -1, ...); later releases and CUDA report the window's first
// element.
static osh_value *emit_not_found(osh_builder *builder, const osh_value *x, osh_value *indices) {
    osh_context *cx = builder->cx;
    osh_expr dims[OSH_MAX_RANK] = {x->dims[0], x->dims[1]}, plane_size = cx->one;
    for (int dim = 2; dim < x->rank; dim++)
        dims[dim] = cx->one, plane_size = osh_mul(cx, plane_size, x->dims[dim]);
    osh_value *planes = osh_emit_count_from(builder, cx->zero, osh_mul(cx, dims[0], dims[1]), 0, 1);
    osh_value *starts = emit_with_size(builder, "Mul", osh_emit_reshape(builder, planes, x->rank, dims), plane_size);
    return osh_emit_cast(builder, OSH_EMIT(builder, "Less", indices, starts), OSH_INT64);
}

// A pool's indices on `x`, which is a larger input from `begin` on along `dim`.
typedef struct pooled_part {
    const osh_value *x;
    int dim;
    osh_expr begin;
    osh_value *indices;
} pooled_part;

// Turns indices into the part into indices into the whole.
static osh_value *emit_whole_indices(osh_builder *builder, const osh_node *node, const osh_value *whole,
                                     pooled_part pooled) {
    osh_context *cx = builder->cx;
    const osh_value *part = pooled.x;
    osh_value *indices = pooled.indices;
    int dim = pooled.dim;
    osh_expr step = index_step(node, whole, dim), offset = osh_mul(cx, step, pooled.begin);
    osh_expr held = osh_mul(cx, step, part->dims[dim]), all = osh_mul(cx, step, whole->dims[dim]);
    osh_value *missing = emit_not_found(builder, part, indices);
    indices = OSH_EMIT(builder, "Add", indices, emit_with_size(builder, "Mul", missing, diagonal_step(node, part)));
    osh_value *laps = emit_with_size(builder, "Div", indices, osh_max(cx, held, cx->one));
    indices = OSH_EMIT(builder, "Add", indices, emit_with_size(builder, "Mul", laps, osh_sub(cx, all, held)));
    osh_expr back = osh_add(cx, diagonal_step(node, whole), dim >= 2 ? offset : cx->zero);
    return OSH_EMIT(builder, "Sub", emit_with_size(builder, "Add", indices, offset),
                    emit_with_size(builder, "Mul", missing, back));
}

// Makes the node's outputs from a copy of it that reads the last of `inputs`, which are cut along one more axis each.
static void restore_indices(osh_builder *builder, osh_node *node, osh_value *const *inputs, int axes) {
    osh_value *y = osh_output(node, 0), *result = osh_output(node, INDICES);
    osh_node *pool = osh_node_copy(node);
    osh_add_output(pool, osh_value_like(builder->cx, y));
    osh_add_output(pool, osh_value_like(builder->cx, result));
    osh_append_node(builder, pool);
    osh_value *indices = osh_output(pool, INDICES);
    for (int axis = axes - 1; axis >= 0; axis--)
        if (inputs[axis + 1] != inputs[axis])
            indices = emit_whole_indices(builder, pool, inputs[axis],
                                         (pooled_part){inputs[axis + 1], 2 + axis, builder->cx->zero, indices});
    osh_node *values = OSH_DRAFT(builder, "Identity", osh_output(pool, 0));
    osh_add_output(values, y);
    osh_append_node(builder, values);
    *node = *OSH_DRAFT(builder, "Identity", indices);
    osh_add_output(node, result);
}

// Takes away the padding and the input that lie past the last window, which leaves nothing to round up.
static void end_at_last_window(osh_builder *builder, osh_node *node, int axes) {
    osh_context *cx = builder->cx;
    osh_value *inputs[OSH_MAX_RANK] = {osh_input(node, X)};
    int64_t pads[2 * OSH_MAX_RANK];
    for (int axis = 0; axis < axes; axis++) {
        osh_window window = read_window(node, 2 + axis);
        int64_t after = drops_window(node, axis) ? osh_const_value(overhang_of(cx, &window)) : given_after(&window);
        osh_range kept = {cx->zero, osh_affine(cx, window.size, 1, OSH_MIN(after, 0))};
        inputs[axis + 1] = osh_emit_slice(builder, inputs[axis], 2 + axis, kept);
        pads[axis] = window.before, pads[axes + axis] = OSH_MAX(after, 0);
    }
    osh_set_input(node, X, inputs[axes]);
    osh_set_ints(node, "pads", pads, 2 * axes);
    osh_remove_attr(node, "auto_pad");
    if (osh_output(node, INDICES) && inputs[axes] != inputs[0]) // they count the positions of the whole input
        restore_indices(builder, node, inputs, axes);
}

// Before opset 22, ONNX's inference counts a last window that starts past the input, which the kernel leaves out, and
// ONNX Runtime then reuses buffers of the wrong size.
static void mind_dropped_windows(osh_builder *builder, osh_node *node) {
    int axes = osh_input(node, X)->rank - 2;
    bool drops = false;
    if (!osh_get_int(node, "ceil_mode", 0) || builder->cx->opset >= 22 || osh_pads_to_same(node))
        return;
    for (int axis = 0; axis < axes; axis++)
        drops |= drops_window(node, axis);
    if (drops && !pad_instead_of_rounding_up(node, axes))
        end_at_last_window(builder, node, axes);
}

static osh_tile reach(const osh_factor *factor, int input, osh_range owned) {
    (void)input;
    osh_window window = window_of(factor);
    return osh_window_tile(factor->rule->cx, &window, owned);
}

static void localize_pool(osh_site *site) {
    osh_range owned = osh_cut_range(site->cx, site->cut), made = owned, covered = owned;
    if (site->factor->kind == OSH_WINDOW) {
        osh_window window = window_of(site->factor);
        made = osh_window_outputs(site->cx, &window, owned);
        covered = reach(site->factor, X, owned).covered;
    }
    osh_node *node = osh_site_draft(site);
    osh_append_on_tile(site, node, made);
    osh_value *y = osh_emit_owned(site, osh_output(node, 0), made), *indices = osh_output(node, INDICES);
    if (indices) {
        pooled_part part = {site->inputs[X], site->factor->tag, covered.begin, osh_emit_owned(site, indices, made)};
        osh_site_yield(site, INDICES, emit_whole_indices(site->builder, site->node, osh_input(site->node, X), part));
    }
    osh_site_yield(site, 0, y);
}

static void add_batch_and_channels(osh_rule *rule) {
    osh_parallel_except(rule, positions_of(rule->node));
    rule->factors.items[0]->name = "batch";
    rule->factors.items[1]->name = "channels";
}

static void pool_rule(osh_rule *rule, const osh_node *node) {
    add_batch_and_channels(rule);
    for (int dim = 0; dim < osh_input(node, X)->rank; dim++) {
        if (!(positions_of(node) >> dim & 1))
            continue;
        osh_window window = read_window(node, dim);
        window.count = osh_output(node, 0)->dims[dim];
        osh_add_window_factor(rule, dim, &window, reach, localize_pool)->spatial = true;
    }
    for (int i = 0; osh_output(node, INDICES) && i < rule->factors.count; i++) {
        rule->factors.items[i]->demands = OSH_CONTIGUOUS;
        rule->factors.items[i]->localize = localize_pool;
    }
}

static bool infer_global(osh_node *node) {
    uint32_t positions = positions_of(node);
    const osh_value *x = osh_input(node, X);
    osh_value *y = osh_result(node, x->type, x->rank, x->dims);
    for (int dim = 0; dim < x->rank; dim++)
        y->dims[dim] = positions >> dim & 1 ? node->cx->one : x->dims[dim];
    return true;
}

static osh_value *emit_sum(osh_site *site, osh_value *x) {
    return osh_emit_reduce(site->builder, "ReduceSum", x, positions_of(site->node), true);
}

static osh_value *emit_area(osh_site *site, osh_dtype type) {
    osh_expr area = osh_elements_in(site->cx, osh_input(site->node, X), positions_of(site->node));
    return osh_emit_count(site->builder, area, type);
}

static osh_value *emit_wide_input(osh_site *site) {
    return osh_emit_cast(site->builder, site->inputs[X], osh_accumulator_type(site->inputs[X]->type));
}

static void localize_average(osh_site *site) {
    osh_value *sum = emit_sum(site, emit_wide_input(site));
    osh_yield_cast(site, 0, OSH_EMIT(site->builder, "Div", sum, emit_area(site, sum->type)));
}

static void localize_norm(osh_site *site) {
    osh_builder *builder = site->builder;
    double p = (double)osh_get_int(site->node, "p", 2);
    osh_value *x = OSH_EMIT(builder, "Abs", emit_wide_input(site));
    osh_value *sum = emit_sum(site, OSH_EMIT(builder, "Pow", x, osh_emit_scalar(builder, x->type, p)));
    sum = osh_site_all_reduce(site, sum, OSH_SUM);
    osh_yield_cast(site, 0, OSH_EMIT(builder, "Pow", sum, osh_emit_scalar(builder, x->type, 1 / p)));
}

// Sums in integers and rounds once, as the whole operator does.
static void localize_quantised(osh_site *site) {
    osh_builder *builder = site->builder;
    osh_value **inputs = site->inputs;
    osh_value *x = osh_emit_cast(builder, inputs[X], OSH_INT32);
    x = OSH_EMIT(builder, "Sub", x, osh_emit_cast(builder, inputs[X_ZERO_POINT], OSH_INT32));
    osh_value *sum = osh_emit_cast(builder, osh_site_all_reduce(site, emit_sum(site, x), OSH_SUM), OSH_FLOAT32);
    osh_value *divisor = OSH_EMIT(builder, "Mul", inputs[Y_SCALE], emit_area(site, OSH_FLOAT32));
    osh_value *mean = OSH_EMIT(builder, "Mul", sum, OSH_EMIT(builder, "Div", inputs[X_SCALE], divisor));
    osh_value *zero_point = osh_emit_reshape(builder, inputs[Y_ZERO_POINT], 0, NULL);
    osh_node *round = OSH_DRAFT(builder, "QuantizeLinear", mean, osh_emit_scalar(builder, OSH_FLOAT32, 1), zero_point);
    osh_site_yield(site, 0, osh_finish_as(builder, round, zero_point->type, mean->rank, mean->dims));
}

static void global_rule(osh_rule *rule, const osh_node *node) {
    meaning what = (meaning)node->op->variant;
    add_batch_and_channels(rule);
    for (int dim = 0; dim < osh_input(node, X)->rank; dim++) {
        if (!(positions_of(node) >> dim & 1))
            continue;
        osh_factor *factor = osh_dim_factor(rule, "positions", OSH_REDUCTION, X, dim);
        factor->reduction = what == MAX ? OSH_MAXIMUM : OSH_SUM;
        factor->localize = what == AVERAGE ? localize_average : NULL;
        if (what == NORM || what == QUANTISED)
            osh_couple(factor, positions_of(node), 1, what == NORM ? localize_norm : localize_quantised);
        for (int i = X_SCALE; what == QUANTISED && i <= Y_ZERO_POINT; i++)
            osh_required(node, i);
    }
}

// LRN's window runs along the channels.
static osh_window channel_window(const osh_node *node) {
    int64_t size = osh_get_int(node, "size", 1);
    osh_expr channels = osh_input(node, X)->dims[1];
    if (size < 1 || size > INT32_MAX)
        osh_reject(node, "its size is out of range");
    return (osh_window){OSH_TRIMMED, channels, channels, 1, size, (size - 1) / 2, size / 2};
}

static osh_tile reach_channels(const osh_factor *factor, int input, osh_range owned) {
    (void)input;
    osh_window window = channel_window(factor->rule->node);
    return osh_window_tile(factor->rule->cx, &window, owned);
}

static void localize_channels(osh_site *site) {
    osh_window window = channel_window(site->node);
    osh_yield_from_tile(site, osh_site_draft(site),
                        osh_window_outputs(site->cx, &window, osh_cut_range(site->cx, site->cut)));
}

static void lrn_rule(osh_rule *rule, const osh_node *node) {
    osh_parallel_except(rule, ~positions_of(node) & ~1U);
    osh_window window = channel_window(node);
    osh_add_window_factor(rule, 1, &window, reach_channels, localize_channels)->name = "channels";
}

static void widened_scratch(osh_scratch *scratch) {
    osh_take(scratch, osh_local_elements(scratch, 0, 0) * sizeof(float));
}

const osh_op osh_pool_ops[] = {
    {"AveragePool", NULL, OSH_NO_EMPTY_PLANE, AVERAGE, infer_pool, mind_dropped_windows, pool_rule,
     .splits = "batch, channels; positions, with halos"},
    {"MaxPool", NULL, OSH_NO_EMPTY_PLANE, MAX, infer_pool, mind_dropped_windows, pool_rule},
    {"LpPool", NULL, OSH_NO_EMPTY_PLANE, NORM, infer_pool, mind_dropped_windows, pool_rule},
    {"QLinearAveragePool", OSH_MICROSOFT, 0, QUANTISED, infer_pool, NULL, pool_rule, .scratch = widened_scratch},
    {"GlobalAveragePool", NULL, OSH_NO_EMPTY_PLANE, AVERAGE, infer_global, NULL, global_rule,
     .splits = "batch, channels, positions"},
    {"GlobalMaxPool", NULL, OSH_NO_EMPTY_PLANE, MAX, infer_global, NULL, global_rule, .of_nothing = -INFINITY},
    {"GlobalLpPool", NULL, OSH_NO_EMPTY_PLANE, NORM, infer_global, NULL, global_rule},
    {"QLinearGlobalAveragePool", OSH_MICROSOFT, 0, QUANTISED, infer_global, NULL, global_rule},
    {"LRN", NULL, OSH_NO_EMPTY_PLANE, 0, osh_infer_like_input, NULL, lrn_rule,
     .splits = "batch, positions; channels, with halos", .scratch = osh_take_copy},
    {0},
};
