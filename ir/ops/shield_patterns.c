// The rewrites of ONNX Runtime 1.24 that check too little, by the node at which a pattern is broken. Each comment
// starts with the rewrite's name in its source.

#include "ir/ops/shield.h"
#include "ir/ops/sources.h"
#include "ir/ops/wide_matmul.h"

#include <string.h>

static bool reshapes(const osh_node *node) {
    return osh_is_op(node, "Reshape") || osh_is_op(node, "Squeeze") || osh_is_op(node, "Unsqueeze");
}

static bool casts(const osh_node *node) {
    return osh_is_op(node, "Cast");
}

// MatmulBNFusion takes the channels for a product's columns if they are as many, whatever has moved them in between.
static void shield_batch_norm(osh_builder *builder, osh_node *node) {
    const osh_value *x = osh_input(node, 0);
    if (!osh_is_op(x->producer, "MatMul") && osh_find_source(x, "MatMul", reshapes))
        osh_fence_input(builder, node, 0);
}

// Whether a MaxPool gives the same when it skips the zeros that a Pad has added, as in the stem of a ResNet.
static bool may_skip_padding(const osh_node *pool, const osh_node *pad) {
    int64_t pads[OSH_MAX_CONTENTS];
    int rank = osh_input(pool, 0)->rank;
    if (!osh_is_op(pool, "MaxPool") || osh_get_int(pool, "ceil_mode", 0) ||
        !osh_is_op(osh_input(pad, 0)->producer, "Relu") || osh_const_ints(osh_input(pad, 1), pads) != 2 * rank)
        return false;
    for (int i = 0; i < 2 * rank; i++) // in whatever order Transposes leave the dimensions
        for (int plane = 0; plane < rank - 2; plane++)
            if (pads[i] >= osh_get_int_at(pool, "kernel_shape", plane, 0) || osh_get_int_at(pool, "pads", plane, 0) ||
                osh_get_int_at(pool, "pads", rank - 2 + plane, 0) || osh_get_int_at(pool, "dilations", plane, 1) != 1)
                return false;
    return true;
}

// PadFusion makes zeros into a pool's own padding, which a maximum skips, and which must be shorter than the window.
static void shield_pool(osh_builder *builder, osh_node *node) {
    const osh_node *pad = osh_find_source(osh_input(node, 0), "Pad", casts);
    if (pad && !may_skip_padding(node, pad))
        osh_fence_input(builder, node, 0);
}

// PadFusion takes a padded kernel or bias for a padded image.
static void shield_conv(osh_builder *builder, osh_node *node) {
    for (int input = 1; input < node->inputs.count; input++)
        if (osh_find_source(osh_input(node, input), "Pad", casts))
            osh_fence_input(builder, node, input);
}

// SkipLayerNormFusion normalises the last dimension whatever the axis, needs a scale and a bias of just that size, and
// gives no statistics.
static void shield_layer_norm(osh_builder *builder, osh_node *node) {
    const osh_value *x = osh_input(node, 0);
    if (x->rank != 3)
        return;
    int64_t axis = osh_get_int(node, "axis", -1);
    bool is_plain = (axis == 2 || axis == -1) && !osh_output(node, 1) && !osh_output(node, 2);
    for (int input = 1; input < node->inputs.count; input++) {
        const osh_value *vector = osh_input(node, input);
        is_plain &= !vector || (vector->rank == 1 && vector->dims[0] == x->dims[2]);
    }
    if (!is_plain)
        osh_fence_after(builder, node, 0, "Add");
}

// LayerNormFusion and SimplifiedLayerNormFusion take any power for a square, and drop an epsilon in double precision.
static void shield_mean(osh_builder *builder, osh_node *node) {
    const osh_node *power = osh_find_source(osh_input(node, 0), "Pow", NULL);
    double exponent;
    if (power && (osh_input(node, 0)->type == OSH_FLOAT64 || !osh_has_one_element(osh_input(power, 1)) ||
                  (osh_read_number(osh_input(power, 1), &exponent) && exponent != 2)))
        osh_fence_input(builder, node, 0);
}

// EliminateSlice overlooks the steps when no axes are given.
static void shield_slice(osh_builder *builder, osh_node *node) {
    enum { STARTS = 1, AXES = 3, STEPS };
    const osh_value *starts = osh_input(node, STARTS);
    if (osh_input(node, AXES) || !osh_input(node, STEPS) || starts->rank != 1 || !osh_is_const(starts->dims[0]))
        return;
    int64_t axes[OSH_MAX_RANK];
    int count = (int)OSH_MIN(osh_const_value(starts->dims[0]), OSH_MAX_RANK);
    for (int i = 0; i < count; i++)
        axes[i] = i;
    osh_set_input(node, AXES, osh_ints(builder->cx, axes, count));
    osh_input(node, AXES)->type = starts->type;
}

// ExpandElimination takes a size of 0 for "as it is".
static void shield_expand(osh_builder *builder, osh_node *node) {
    const osh_value *target = osh_input(node, 1);
    bool empties = false;
    for (int i = 0; target->contents && i < osh_contents_count(target); i++)
        empties |= target->contents[i] == builder->cx->zero;
    if (empties)
        osh_hide_input(builder, node, 1);
}

// EliminateDropout removes a node that has one computed input, in training too. One that the original keeps gets two.
static void shield_dropout(osh_builder *builder, osh_node *node) {
    enum { TRAINING = 2 };
    if (!node->op->variant)
        return;
    osh_hide_input(builder, node, TRAINING);
    osh_fence_input(builder, node, TRAINING);
    osh_hide_input(builder, node, 0);
    osh_fence_input(builder, node, 0);
}

// NoopElimination compares with 0 and 1 in single precision.
static void shield_precision(osh_builder *builder, osh_node *node) {
    for (int input = 0; input < 2; input++) {
        const osh_value *x = osh_input(node, input);
        double number;
        if (x->type == OSH_FLOAT64 && osh_may_be_neutral(x) &&
            !(osh_read_number(x, &number) && number == (float)number))
            osh_hide_input(builder, node, input);
    }
}

// DivMulFusion turns 1 / x * y into y / x, for integers too, and loses the dimensions of the 1.
static void shield_reciprocal(osh_builder *builder, osh_node *node) {
    const osh_value *one = osh_input(node, 0);
    if (osh_may_be_neutral(one) && (!osh_dtype_is_float(one->type) || one->rank > OSH_MAX(osh_input(node, 1)->rank, 0)))
        osh_hide_input(builder, node, 0);
}

// BiasGeluFusion's kernels divide by the length of the bias. Gelu may be spelt out, starting with arithmetic.
static void shield_gelu(osh_builder *builder, osh_node *node) {
    for (int input = 0; input < node->inputs.count; input++) {
        const osh_node *sum = osh_find_source(osh_input(node, input), "Add", NULL);
        bool may_be_empty = false;
        for (int side = 0; sum && side < 2; side++) {
            const osh_value *bias = osh_input(sum, side);
            may_be_empty |= osh_dtype_is_float(bias->type) && bias->type != OSH_FLOAT64 && bias->rank == 1 &&
                            bias->dims[0]->facts.low < 1;
        }
        if (may_be_empty)
            osh_fence_input(builder, node, input);
    }
}

// Whether a value may be left in the blocks of channels that convolutions and pools work in.
static bool may_be_blocked(const osh_value *value) {
    for (int steps = 0; value && value->rank == 4 && value->producer && steps < OSH_MOST_SOURCE_STEPS; steps++) {
        const osh_node *node = value->producer;
        if (node->op->flags & OSH_BLOCKED || strstr(node->op_type, "Pool"))
            return true;
        if (!(node->op->flags & (OSH_POINTWISE | OSH_PER_CHANNEL)) && !osh_is_op(node, "Concat") &&
            !osh_is_op(node, "Resize"))
            return false;
        value = osh_input(node, osh_is_constant(osh_input(node, 0)));
    }
    return value && value->rank == 4 && value->producer;
}

// NchwcTransformer broadcasts blocked images through a Reshape that refuses an empty batch.
static void shield_images(osh_builder *builder, osh_node *node) {
    int stretched = -1;
    for (int input = 0; input < node->inputs.count; input++) {
        if (!may_be_blocked(osh_input(node, input)))
            return;
        if (osh_output(node, 0) && !osh_same_dims(osh_input(node, input), osh_output(node, 0)))
            stretched = input;
    }
    osh_expr batch = stretched >= 0 && osh_output(node, 0)->rank == 4 ? osh_output(node, 0)->dims[0] : NULL;
    if (batch && batch->facts.low < 1 && !osh_as_symbol(batch)) // a symbol is the original's own batch
        osh_fence_input(builder, node, stretched);
}

// FuseReluClip refuses most types, and takes a rectified bound for a rectified tensor.
static void shield_clip(osh_builder *builder, osh_node *node) {
    for (int input = osh_input(node, 0)->type == OSH_FLOAT32; input < node->inputs.count; input++)
        osh_fence_after(builder, node, input, "Relu");
}

static int precision(osh_dtype type) {
    return type == OSH_BOOL ? 1 : osh_dtype_bits(type);
}

static bool narrows(const osh_node *cast) {
    osh_dtype from = osh_input(cast, 0)->type, to = (osh_dtype)osh_get_int(cast, "to", 0);
    return precision(to) < precision(from) || (osh_dtype_is_float(from) && !osh_dtype_is_float(to));
}

// RemoveDuplicateCastTransformer drops the first of two Casts that narrow, so that 0.5 becomes true by way of int32.
static void shield_cast(osh_builder *builder, osh_node *node) {
    const osh_node *first = osh_find_source(osh_input(node, 0), "Cast", NULL);
    while (first && osh_input(first, 0)->type == osh_get_int(first, "to", 0))
        first = osh_find_source(osh_input(first, 0), "Cast", NULL);
    if (first && narrows(first) && narrows(node) && osh_dtype_is_ordinary(osh_input(node, 0)->type))
        osh_fence_input(builder, node, 0);
}

// TransposeOptimizer moves a Transpose across a Pad or a Resize as if that listed no axes.
static void shield_axes(osh_builder *builder, osh_node *node) {
    enum { PAD_AXES = 3 };
    bool lists_axes =
        osh_is_op(node, "Pad") ? !!osh_input(node, PAD_AXES) : !!osh_find_attr(node, "axes", OSH_ATTR_INTS);
    if (lists_axes && osh_input(node, 0)->producer && osh_dtype_is_ordinary(osh_input(node, 0)->type))
        osh_fence_input(builder, node, 0);
}

// MatmulTransposeFusion and QuickGeluFusion make operators that have no kernel in double precision.
static void shield_doubles(osh_builder *builder, osh_node *node) {
    for (int input = 0; input < node->inputs.count; input++)
        if (osh_input(node, input)->type == OSH_FLOAT64 &&
            (osh_input(node, input)->producer || osh_is_op(node, "Sigmoid")))
            osh_fence_input(builder, node, input);
}

static bool passes_transposes(const osh_node *node) {
    return node->op->flags & OSH_POINTWISE || osh_is_op(node, "Slice");
}

// MatmulTransposeFusion moves a Cast across a Transpose of the batch, finds that the ranks differ, and leaves nodes
// that crash the next rewrite. ONNX Runtime itself casts float16.
static void shield_cast_product(osh_builder *builder, osh_node *node) {
    for (int input = 0; input < 2; input++) {
        const osh_value *x = osh_input(node, input);
        const osh_node *transpose = osh_find_source(x, "Transpose", passes_transposes);
        if (transpose && x->rank > 2 && x->rank != osh_input(node, !input)->rank &&
            osh_get_int_at(transpose, "perm", 0, 0) == 1 &&
            (x->type == OSH_FLOAT16 || osh_find_source(x, "Cast", NULL)))
            osh_fence_input(builder, node, input);
    }
}

// GatherToSliceFusion turns a Range into a Slice, which means something else by a negative number, and drops the Range
// even if it is an output.
static void shield_gather(osh_builder *builder, osh_node *node) {
    const osh_node *range = osh_find_source(osh_input(node, 1), "Range", NULL);
    if (!range)
        return;
    bool breaks = false;
    OSH_EACH (bound, range->inputs)
        breaks |= !(*bound)->contents || !osh_contents_count(*bound) || (*bound)->contents[0]->facts.low < 0;
    OSH_EACH (output, builder->graph->outputs)
        breaks |= osh_find_source(*output, "Range", NULL) == range;
    if (breaks)
        osh_fence_input(builder, node, 1);
}

static const struct {
    const char *op_type;
    void (*shields[3])(osh_builder *builder, osh_node *node);
} PATTERNS[] = {
    {"Add", {shield_precision, shield_images}},
    {"AveragePool", {shield_pool}},
    {"BatchNormalization", {shield_batch_norm}},
    {"Cast", {shield_cast}},
    {"Clip", {shield_clip}},
    {"Conv", {shield_conv}},
    {"Div", {shield_precision, shield_reciprocal, shield_gelu}},
    {"Dropout", {shield_dropout}},
    {"Expand", {shield_expand}},
    {"FastGelu", {shield_gelu}},
    {"Gather", {shield_gather}},
    {"Gelu", {shield_gelu}},
    {"LayerNormalization", {shield_layer_norm}},
    {"MatMul", {shield_doubles, shield_cast_product}},
    {"MaxPool", {shield_pool}},
    {"Mul", {shield_precision, shield_gelu}},
    {"Pad", {shield_axes}},
    {"ReduceMean", {shield_mean}},
    {"Resize", {shield_axes}},
    {"Sigmoid", {shield_doubles}},
    {"Slice", {shield_slice}},
    {"Sub", {shield_precision}},
    {"Sum", {shield_images}},
};

static void shield(osh_builder *builder, osh_node *node, const void *data) {
    (void)data;
    // Where the function is inlined, MatmulTransposeFusion would move its Casts across a Transpose of the batch.
    for (int input = 0; osh_is_wide_matmul(node) && input < 2; input++)
        if (osh_input(node, input)->rank > 2 && osh_find_source(osh_input(node, input), "Transpose", passes_transposes))
            osh_fence_input(builder, node, input);
    for (int row = 0; row < OSH_COUNT(PATTERNS); row++)
        if (osh_is_named(node, PATTERNS[row].op_type))
            for (int i = 0; i < OSH_COUNT(PATTERNS[row].shields) && PATTERNS[row].shields[i]; i++)
                PATTERNS[row].shields[i](builder, node);
}

void osh_shield_patterns(osh_context *cx, osh_graph *graph) {
    enum { SINCE_ALLOWZERO = 14 }; // nothing older is split
    if (cx->opset >= SINCE_ALLOWZERO) {
        osh_shield_each(cx, graph, shield, NULL);
        osh_shield_quantizers(cx, graph);
    }
}
