// QDQSelectorActionTransformer fuses an operator with the dequantisers before it and the quantiser after it. It does
// not check that their scales and zero points are ones that the fused kernel takes.
#include "ir/ops/shield.h"
#include "ir/ops/sources.h"

#include <math.h>

enum { X, SCALE, ZERO_POINT };
enum { WEIGHT = 1, BIAS };

static const char *const FUSED[] = {"Add",       "AveragePool", "Concat", "Conv",    "Gemm",    "GlobalAveragePool",
                                    "LeakyRelu", "MatMul",      "Mul",    "Sigmoid", "Softmax", "Where"};

static bool is_product(const osh_node *node) {
    return osh_is_op(node, "Conv") || osh_is_op(node, "Gemm") || osh_is_op(node, "MatMul");
}

static const osh_node *dequantizer_of(const osh_node *node, int input) {
    return osh_find_source(osh_input(node, input), "DequantizeLinear", osh_only_moves);
}

static bool may_be_fused(const osh_node *node) {
    bool fused = false;
    for (int i = 0; i < OSH_COUNT(FUSED); i++)
        fused |= osh_is_op(node, FUSED[i]);
    int end = fused && is_product(node) ? BIAS : fused ? node->inputs.count : 0;
    for (int input = osh_is_op(node, "Where"); input < end; input++)
        fused &= dequantizer_of(node, input) != NULL;
    return fused;
}

// Only Conv and MatMul always take a vector of one for a scalar.
static bool is_per_axis(const osh_node *linear, const osh_node *fused) {
    const osh_value *scale = osh_input(linear, SCALE);
    return scale->rank == 1 &&
           !(osh_has_one_element(scale) && (osh_is_op(fused, "Conv") || osh_is_op(fused, "MatMul")));
}

static int64_t count_channels(const osh_value *value) {
    return value && value->weight ? osh_weight_elements(value->weight) : 0;
}

// An element of a weight as it was before any split, which one for all channels repeats.
static bool read_channel(const osh_value *value, int64_t channel, double *number) {
    int64_t count = count_channels(value);
    return count && osh_weight_read(value->weight, channel % count, number);
}

// The kernels take a scale for each output channel, and QLinearConv one zero point for them all.
static bool takes_channels(const osh_node *product, const osh_node *weight) {
    if (osh_has_one_element(osh_input(weight, SCALE))) // a lone zero point may become a scalar, unlike its scale
        return false;
    if (osh_input(product, WEIGHT)->producer != weight) // the axis is moved along with a Transpose
        return true;
    int rank = osh_input(weight, X)->rank;
    int64_t axis = osh_get_int(weight, "axis", 1);
    bool is_conv = osh_is_op(product, "Conv");
    bool takes = (axis < 0 ? axis + rank : axis) == (is_conv || osh_get_int(product, "transB", 0) ? 0 : rank - 1);
    const osh_value *zero = osh_input(weight, ZERO_POINT);
    double first, other;
    for (int64_t channel = 1; is_conv && channel < count_channels(zero); channel++)
        takes &= !read_channel(zero, 0, &first) || !read_channel(zero, channel, &other) || first == other;
    return takes;
}

// The kernels take the scale of an int32 bias to be the product of the two others.
static void shield_bias(osh_builder *builder, osh_node *node, int input, const osh_node *product) {
    const double rounding = 1e-3;
    const osh_node *bias = dequantizer_of(node, input);
    if (!bias || osh_input(bias, X)->type != OSH_INT32)
        return;
    const osh_value *scales[] = {osh_input(dequantizer_of(product, X), SCALE),
                                 osh_input(dequantizer_of(product, WEIGHT), SCALE), osh_input(bias, SCALE)};
    bool differs = false;
    double x, weight, own;
    for (int64_t channel = 0; channel < OSH_MAX(count_channels(scales[WEIGHT]), count_channels(scales[BIAS]));
         channel++)
        differs |= read_channel(scales[X], 0, &x) && read_channel(scales[WEIGHT], channel, &weight) &&
                   read_channel(scales[BIAS], channel, &own) && fabs(x * weight - own) > rounding * fabs(own);
    if (differs)
        osh_fence_input(builder, node, input);
}

static void shield_operands(osh_builder *builder, osh_node *node) {
    if (is_product(node))
        shield_bias(builder, node, BIAS, node);
    for (int input = 0; input < (is_product(node) ? BIAS : node->inputs.count); input++) {
        const osh_node *source = dequantizer_of(node, input);
        if (source && is_per_axis(source, node) &&
            !(is_product(node) && input == WEIGHT && takes_channels(node, source)))
            osh_fence_input(builder, node, input);
    }
}

static bool rectifies(const osh_node *node) {
    return osh_is_op(node, "Relu") || osh_is_op(node, "Clip");
}

// WeightBiasQuantization would quantize each rank's shard of a float weight by that shard's own range. A MatMul and an
// Add may become a Gemm first.
static void shield_float_weight(osh_builder *builder, osh_node *node) {
    const osh_value *weight = is_product(node) || osh_is_op(node, "ConvTranspose") ? osh_input(node, WEIGHT) : NULL;
    if (weight && weight->steps && weight->type == OSH_FLOAT32 && dequantizer_of(node, X) &&
        !dequantizer_of(node, WEIGHT))
        osh_fence_input(builder, node, X);
}

void osh_shield_group(osh_builder *builder, osh_node *node) {
    shield_float_weight(builder, node);
    if (may_be_fused(node))
        shield_operands(builder, node);
    for (int side = 0; side < 2 && osh_is_op(node, "Add"); side++) { // the two may become a Gemm
        const osh_node *product = osh_find_source(osh_input(node, !side), "MatMul", NULL);
        if (product && may_be_fused(product))
            shield_bias(builder, node, side, product);
    }
    for (int i = 0; i < OSH_COUNT(FUSED) && osh_is_named(node, "QuantizeLinear"); i++) {
        const osh_node *source = osh_find_source(osh_input(node, X), FUSED[i], rectifies);
        if (may_be_fused(source) && is_per_axis(node, source))
            osh_fence_input(builder, node, X);
    }
}
