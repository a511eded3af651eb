#include "ir/ops/cpu_kernels.h"

#include "ir/op.h"
#include "ir/ops/sources.h"

#include <string.h>

static bool is_among(const osh_node *node, const char *const *names, int count) {
    for (int i = 0; i < count; i++)
        if (!strcmp(node->op_type, names[i]))
            return true;
    return false;
}

bool osh_widens_half(const osh_node *node) {
    // clang-format off
    static const char *const with_half[] = {
        "Cast", "Clip", "Compress", "Concat", "ConstantOfShape", "DequantizeLinear", "Dropout", "Expand",
        "GatherElements", "GatherND", "GroupQueryAttention", "IsInf", "IsNaN", "LayerNormalization", "MatMulNBits",
        "Max", "Min", "Mod", "QMoE", "QuantizeLinear", "RMSNormalization", "ReverseSequence", "RotaryEmbedding",
        "Round", "ScatterElements", "ScatterND", "Shrink", "Sign", "SimplifiedLayerNormalization",
        "SkipLayerNormalization", "SkipSimplifiedLayerNormalization", "Split", "Transpose"};
    // clang-format on
    return node->op->rule && !(node->op->flags & (OSH_VIEW | OSH_READS_SOME | OSH_COLLECTIVE)) &&
           !osh_is_op(node, "Attention") && !is_among(node, with_half, OSH_COUNT(with_half));
}

bool osh_may_run_in_place(const osh_node *node) {
    // clang-format off
    static const char *const in_place[] = {
        "Cast", "Celu", "Clip", "Elu", "HardSigmoid", "LeakyRelu", "LogSoftmax", "Relu", "ScatterElements", "Selu", "Shrink",
        "Sigmoid", "Softmax", "Softplus", "Softsign", "Tanh", "ThresholdedRelu", "Trilu"};
    // clang-format on
    return is_among(node, in_place, OSH_COUNT(in_place));
}
