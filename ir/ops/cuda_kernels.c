#include "ir/ops/cuda_kernels.h"

#include "ir/ops/shield.h"
#include "ir/ops/sources.h"
#include "ir/rule.h"

static bool is_group_query_attention(const osh_node *node) {
    return osh_is_named(node, "GroupQueryAttention");
}

int osh_count_cuda_launches(const osh_node *node) {
    // It computes the sequence lengths, appends to the cache, attends, and combines the splits of the keys.
    enum { GROUP_QUERY_LAUNCHES = 4 };
    return node->op->flags & OSH_VIEW ? 0 : is_group_query_attention(node) ? GROUP_QUERY_LAUNCHES : 1;
}

bool osh_cuda_accesses_operand(const osh_node *node, int operand) {
    // The present cache shares the buffer of the past, and the rotary tables are read at the new positions.
    enum { COSINES = 7, SINES };
    return !is_group_query_attention(node) ||
           (operand != OSH_OUT(1) && operand != OSH_OUT(2) && operand != COSINES && operand != SINES);
}

double osh_get_cuda_work_fraction(osh_valuation *eval_context, const osh_node *node) {
    const osh_value *query = osh_input(node, 0), *keys = osh_output(node, 1);
    if (!is_group_query_attention(node) || !query || query->rank != 3 || !keys || keys->rank != 4)
        return 1;
    double query_count = osh_evaluate(eval_context, query->dims[1]);
    double key_count = osh_evaluate(eval_context, keys->dims[2]);
    return query_count >= 1 && key_count >= query_count ? 1 - (query_count - 1) / (2 * key_count) : 1;
}

const osh_value *osh_find_fused_sigmoid(const osh_node *node) {
    for (int i = 0; osh_is_op(node, "Mul") && i < 2; i++) {
        const osh_value *gate = osh_input(node, i);
        if (gate && osh_is_op(gate->producer, "Sigmoid") && osh_input(gate->producer, 0) == osh_input(node, !i))
            return gate;
    }
    return NULL;
}

// cuDNN accepts no dimension of 0, and the other kernels would be launched with an empty grid.
bool osh_cuda_rejects_empty(const osh_node *node) {
    bool is_variadic = osh_is_op(node, "Sum") || osh_is_op(node, "Min") || osh_is_op(node, "Max");
    return osh_is_op(node, "BatchNormalization") || osh_is_op(node, "Shrink") ||
           (is_variadic && node->inputs.count > 2);
}

// BiasSoftmax divides by the sizes of its operands.
void osh_prevent_empty_cuda_fusion(osh_builder *builder, osh_node *node) {
    if (osh_is_op(node, "Softmax"))
        osh_fence_after(builder, node, 0, "Add");
}
