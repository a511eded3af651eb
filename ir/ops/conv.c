// Conv and ConvTranspose, with their quantised and fused forms.
#include "ir/ops/common.h"
#include "ir/ops/quantize.h"
#include "ir/ops/window.h"
#include "ir/scratch.h"

typedef enum meaning { PLAIN, FUSED, TRANSPOSED, INTEGER, QUANTISED } meaning;

enum { X, BIAS = 2, ADDEND = 3, OUTPUT_ZERO_POINT = 7 };

static const struct {
    int kernel;
    unsigned per_channel; // bit i: input i is a scalar, or a vector over the output channels
} OPERANDS[] = {
    [PLAIN] = {1, 1 << BIAS},
    [FUSED] = {1, 1 << BIAS},
    [TRANSPOSED] = {1, 1 << BIAS},
    [INTEGER] = {1, 1 << 3},
    [QUANTISED] = {3, 1 << 4 | 1 << 5 | 1 << 8},
};

static meaning meaning_of(const osh_node *node) {
    return (meaning)node->op->variant;
}

static const osh_value *kernel_of(const osh_node *node) {
    return osh_required(node, OPERANDS[meaning_of(node)].kernel);
}

static const osh_value *addend_of(const osh_node *node) {
    return meaning_of(node) == FUSED ? osh_input(node, ADDEND) : NULL;
}

static bool has_known_kernel(const osh_node *node) {
    const osh_value *kernel = kernel_of(node);
    if (kernel->rank < 3 || kernel->rank != osh_required(node, X)->rank)
        osh_reject(node, "its input has %d dimensions and its kernel %d", osh_input(node, X)->rank, kernel->rank);
    for (int dim = 2; dim < kernel->rank; dim++)
        if (!osh_is_const(kernel->dims[dim]) && !osh_get_int_at(node, "kernel_shape", dim - 2, 0))
            return false;
    return true;
}

static osh_window read_window(const osh_node *node, int dim) {
    const osh_value *kernel = kernel_of(node);
    int64_t size = osh_is_const(kernel->dims[dim]) ? osh_const_value(kernel->dims[dim])
                                                   : osh_get_int_at(node, "kernel_shape", dim - 2, 0);
    return osh_read_window(node, dim, dim - 2, kernel->rank - 2, size, meaning_of(node) == TRANSPOSED);
}

// Zeros can stand in for the padding unless that has a zero point, or "auto_pad" is needed for some dimension.
static osh_window window_of(const osh_node *node, int dim) {
    osh_window window = read_window(node, dim);
    bool fills = window.form != OSH_SPREAD && (meaning_of(node) < INTEGER || (!window.before && !window.after));
    for (int other = 2; other < osh_input(node, X)->rank; other++)
        fills &= !read_window(node, other).loose;
    window.form = fills ? OSH_ZERO_FILLED : window.form;
    window.count = osh_output(node, 0)->dims[dim];
    return window;
}

// NULL unless the attribute "output_shape" gives it.
static osh_expr demanded_size(const osh_node *node, int dim) {
    const osh_attr *shape = osh_find_attr(node, "output_shape", OSH_ATTR_INTS);
    int index = shape ? dim - osh_input(node, X)->rank + shape->count : -1;
    return index < 0 || meaning_of(node) != TRANSPOSED ? NULL : osh_const(node->cx, shape->ints[index]);
}

static bool infer_conv(osh_node *node) {
    if (!has_known_kernel(node))
        return false;
    const osh_value *x = osh_input(node, X), *kernel = kernel_of(node);
    meaning what = meaning_of(node);
    osh_dtype type = what == INTEGER ? OSH_INT32 : osh_required(node, what == QUANTISED ? OUTPUT_ZERO_POINT : X)->type;
    osh_value *y = osh_result(node, type, x->rank, x->dims);
    y->dims[1] =
        what == TRANSPOSED ? osh_mul(node->cx, kernel->dims[1], osh_get_size(node, "group", 1)) : kernel->dims[0];
    for (int dim = 2; dim < x->rank; dim++) {
        osh_expr demanded = demanded_size(node, dim);
        y->dims[dim] = demanded ? demanded : read_window(node, dim).count;
        if (y->dims[dim]->facts.high < 1)
            osh_reject(node, "its output would be empty along dimension %d", dim);
    }
    return true;
}

// "output_shape" would give every tile the whole size. It becomes padding, or where that is not a constant, a crop of
// the unpadded result.
static void drop_output_shape(osh_builder *builder, osh_node *node) {
    osh_context *cx = builder->cx;
    osh_value *x = osh_input(node, X);

    int axes = x->rank - 2;
    osh_node *bare = osh_node_copy(node);
    osh_remove_attr(bare, "output_shape");
    osh_remove_attr(bare, "auto_pad");
    osh_remove_attr(bare, "pads");
    osh_expr starts[OSH_MAX_RANK], ends[OSH_MAX_RANK], added[2 * OSH_MAX_RANK];
    int64_t pads[2 * OSH_MAX_RANK];
    bool constant = true;
    for (int dim = 0; dim < x->rank; dim++) {
        added[dim] = added[x->rank + dim] = starts[dim] = cx->zero;
        ends[dim] = osh_const(cx, INT64_MAX);
        if (dim < 2)
            continue;
        osh_window window = read_window(bare, dim);
        osh_expr demanded = demanded_size(node, dim), total = osh_sub(cx, window.count, demanded);
        starts[dim] = osh_max(cx, osh_padding_before(node, total), cx->zero);
        ends[dim] = osh_add(cx, starts[dim], demanded);
        added[x->rank + dim] =
            osh_max(cx, osh_div_ceil(cx, osh_affine(cx, total, -1, 0), osh_const(cx, window.stride)), cx->zero);
        constant &= osh_is_const(total) && total->facts.low >= 0;
        pads[dim - 2] = starts[dim]->facts.low;
        pads[axes + dim - 2] = constant ? total->facts.low - pads[dim - 2] : 0;
    }
    if (constant) {
        node->attrs = bare->attrs;
        osh_set_ints(node, "pads", pads, 2 * axes);
        return;
    }
    osh_set_input(bare, X, OSH_EMIT(builder, "Pad", x, osh_sizes(cx, added, 2 * x->rank)));
    osh_node *crop = OSH_DRAFT(builder, "Slice", osh_finish(builder, bare), osh_sizes(cx, starts, x->rank),
                               osh_sizes(cx, ends, x->rank));
    crop->outputs = node->outputs;
    *node = *crop;
}

// Gives `node` the padding that `source` has, but for none along the dimension `bare`.
static void spell_out_pads(osh_node *node, const osh_node *source, int bare) {
    int axes = osh_input(source, X)->rank - 2;
    int64_t pads[2 * OSH_MAX_RANK] = {0};
    for (int axis = 0; axis < axes; axis++) {
        osh_window window = axis + 2 == bare ? (osh_window){0} : read_window(source, axis + 2);
        pads[axis] = window.before;
        pads[axes + axis] = window.after;
    }
    osh_remove_attr(node, "auto_pad");
    osh_set_ints(node, "pads", pads, 2 * axes);
}

// Under SAME, ONNX Runtime infers another size than its kernel makes, and may then fail on a tile.
static void simplify_transposed(osh_builder *builder, osh_node *node) {
    if (has_known_kernel(node) && demanded_size(node, 2))
        drop_output_shape(builder, node);
    else if (has_known_kernel(node) && osh_pads_to_same(node))
        spell_out_pads(node, node, -1);
}

static osh_tile reach(const osh_factor *factor, int input, osh_range owned) {
    (void)input;
    osh_window window = window_of(factor->rule->node, factor->tag);
    return osh_window_tile(factor->rule->cx, &window, owned);
}

static void localize_positions(osh_site *site) {
    int split = site->factor->tag;
    osh_window window = window_of(site->node, split);
    osh_node *node = osh_site_draft(site);
    if (window.form == OSH_ZERO_FILLED)
        spell_out_pads(node, site->node, split);
    osh_yield_from_tile(site, node, osh_window_outputs(site->cx, &window, osh_cut_range(site->cx, site->cut)));
}

static void localize_groups(osh_site *site) {
    osh_set_size(osh_site_copy(site), "group", site->cut->local_size);
}

// The output channels are [outer, factor, grain].
static void place_output_channels(osh_factor *factor, osh_expr outer, osh_expr grain) {
    const osh_node *node = factor->rule->node;
    osh_place_within(factor, OSH_OUT(0), 1, outer, grain);
    if (addend_of(node))
        osh_place_within(factor, ADDEND, 1, outer, grain);
    for (int i = 0; i < node->inputs.count && i < 32; i++) {
        const osh_value *vector = osh_input(node, i);
        if (vector && OPERANDS[meaning_of(node)].per_channel >> i & 1 && vector->rank && !osh_is(vector->dims[0], 1))
            osh_place_within(factor, i, 0, outer, grain);
    }
}

// A kernel is [groups * outputs, inputs, ...], or transposed [groups * inputs, outputs, ...].
static void add_channel_factors(osh_rule *rule, const osh_node *node) {
    osh_context *cx = rule->cx;
    meaning what = meaning_of(node);
    int kernel = OPERANDS[what].kernel;
    bool transposed = what == TRANSPOSED;
    osh_expr groups = osh_get_size(node, "group", 1), major = osh_div_exact(cx, kernel_of(node)->dims[0], groups);
    if (!major)
        return;
    osh_expr minor = kernel_of(node)->dims[1], inputs = transposed ? major : minor,
             outputs = transposed ? minor : major;

    osh_factor *factor = osh_add_factor(rule, "groups", OSH_PARALLEL, groups);
    place_output_channels(factor, cx->one, outputs);
    osh_place_within(factor, X, 1, cx->one, inputs);
    osh_place_within(factor, kernel, 0, cx->one, major);
    factor->localize = localize_groups;

    factor = osh_add_factor(rule, "output channels", OSH_PARALLEL, outputs);
    place_output_channels(factor, groups, cx->one);
    osh_place_within(factor, kernel, transposed, transposed ? cx->one : groups, cx->one);

    if (what == FUSED || what == QUANTISED) // what follows the sum is not linear
        return;
    factor = osh_add_factor(rule, "input channels", OSH_REDUCTION, inputs);
    osh_place_within(factor, X, 1, groups, cx->one);
    osh_place_within(factor, kernel, !transposed, transposed ? groups : cx->one, cx->one);
    factor->added_once = what == INTEGER ? 0 : 1 << BIAS;
    osh_preserve_int8_pairs(factor, osh_input(node, X)); // ConvInteger multiplies the kernel by the image
}

static void conv_rule(osh_rule *rule, const osh_node *node) {
    if (!has_known_kernel(node)) {
        rule->limit = "its kernel's size is known only at run time";
        return;
    }
    osh_factor *batch = osh_dim_factor(rule, "batch", OSH_PARALLEL, X, 0);
    osh_place_at(batch, OSH_OUT(0), 0);
    if (addend_of(node))
        osh_place_at(batch, ADDEND, 0);
    add_channel_factors(rule, node);
    for (int dim = 2; dim < osh_input(node, X)->rank; dim++) {
        osh_window window = window_of(node, dim);
        osh_factor *factor = osh_add_window_factor(rule, dim, &window, reach, localize_positions);
        factor->spatial = true;
        if (!addend_of(node))
            continue;
        osh_place_at(factor, ADDEND, dim);
        if (window.form != OSH_ZERO_FILLED)
            factor->fixed = "it adds a tensor, and its padding depends on the size";
    }
}

static double conv_work(osh_valuation *at, const osh_node *node) {
    const osh_value *kernel = kernel_of(node);
    double work = 2 * osh_typical_elements(at, osh_operand(node, meaning_of(node) == TRANSPOSED ? X : OSH_OUT(0)));
    for (int dim = 1; dim < kernel->rank; dim++)
        work *= osh_evaluate(at, kernel->dims[dim]);
    return work;
}

static int64_t least_tile(const osh_node *node, int dim) {
    osh_context *cx = node->cx;
    osh_window window = window_of(node, dim);
    bool tiled = window.form == OSH_ZERO_FILLED && !window.before && !window.after &&
                 window.size == osh_tile_length(cx, &window, window.count);
    return tiled ? osh_const_value(osh_tile_length(cx, &window, cx->one)) : 0;
}

// All but float convolutions in up to three dimensions lay out the windows of one image and group as a matrix.
static void conv_scratch(osh_scratch *scratch) {
    const osh_node *node = scratch->node;
    meaning what = meaning_of(node);
    int kernel = OPERANDS[what].kernel;
    double positions = osh_local_elements(scratch, what == TRANSPOSED ? X : OSH_OUT(0), 2);
    double taps = osh_local_elements(scratch, kernel, 2);
    double columns = positions * osh_local_elements(scratch, kernel, 1) * osh_element_bytes(scratch, X);
    bool is_matrix_already = taps == 1 && positions == osh_local_elements(scratch, X, 2);
    if (what == TRANSPOSED || (what < TRANSPOSED ? osh_required(node, X)->rank > 5 : !is_matrix_already))
        osh_take(scratch, what == QUANTISED ? OSH_MAX(columns, positions * taps * sizeof(void *)) : columns);
    if (what == QUANTISED)
        osh_take(scratch, osh_local_elements(scratch, OSH_OUT(0), 1) * sizeof(int32_t));
}

#define CONV(name, domain, what, simplify, kernel)                                                                     \
    {                                                                                                                  \
        name, domain, OSH_NO_EMPTY_PLANE | ((what) == PLAIN || (what) == FUSED ? OSH_BLOCKED : 0), what, infer_conv,   \
            simplify, conv_rule, NULL, conv_work, 1 << (kernel),                                                       \
            .least_tile = least_tile, .scratch = conv_scratch,                                                         \
            .splits = (what) == FUSED || (what) == QUANTISED                                                           \
                          ? "batch, groups, output channels; positions, with halos"                                    \
                          : "batch, groups, output channels, input channels; positions, with halos"                    \
    }

const osh_op osh_conv_ops[] = {
    CONV("Conv", NULL, PLAIN, NULL, 1),
    CONV("FusedConv", OSH_MICROSOFT, FUSED, NULL, 1),
    CONV("ConvTranspose", NULL, TRANSPOSED, simplify_transposed, 1),
    CONV("ConvInteger", NULL, INTEGER, NULL, 1),
    CONV("QLinearConv", NULL, QUANTISED, NULL, 3),
    {0},
};
