// A shard may be empty, and many kernels refuse an empty tensor. Such a node is replaced by its known result where it
// is surely empty, and put under an If where that depends on the input.
#include "ir/ops/cuda_kernels.h"
#include "ir/rule.h"
#include "passes/empty_batch.h"
#include "passes/passes.h"

// The dimensions of an operand that a split can make empty, as a mask.
static uint32_t emptied_dims(const osh_node *generic, const osh_node *local, int operand) {
    const osh_value *value = osh_operand(generic, operand);
    uint32_t dims = 0;
    for (int dim = 0; value && dim < value->rank; dim++)
        if (value->dims[dim]->facts.axes && value->dims[dim]->facts.low < 1 &&
            osh_operand(local, operand)->dims[dim]->facts.low < 1)
            dims |= 1U << dim;
    return dims;
}

// The least of the node's sizes that a split can make 0, or NULL if none can be.
static osh_expr least_share(const osh_node *generic, const osh_node *local, bool with_batch) {
    osh_expr least = NULL;
    for (int operand = -generic->outputs.count; operand < generic->inputs.count; operand++) {
        bool has_batch = operand <= 0;
        uint32_t dims = emptied_dims(generic, local, operand) & (has_batch && !with_batch ? ~1U : ~0U);
        for (; dims; dims &= dims - 1) {
            osh_expr size = osh_operand(local, operand)->dims[__builtin_ctz(dims)];
            least = least ? osh_min(local->cx, least, size) : size;
        }
    }
    return least;
}

// The least of the sizes that a product sums over and a split can make 0, or NULL. Fused with a transpose or a scale,
// ONNX Runtime's MatMul leaves the result of an empty sum unwritten.
static osh_expr least_summed(const osh_node *generic, const osh_node *local) {
    const osh_value *result = osh_output(local, 0);
    osh_expr least = NULL;
    for (uint32_t dims = emptied_dims(generic, local, 0); dims; dims &= dims - 1) {
        osh_expr size = osh_input(local, 0)->dims[__builtin_ctz(dims)];
        bool kept = false;
        for (int dim = 0; dim < result->rank; dim++)
            kept |= result->dims[dim] == size;
        least = kept ? least : least ? osh_min(local->cx, least, size) : size;
    }
    return least;
}

static bool is_empty(const osh_context *cx, const osh_value *value) {
    for (int dim = 0; dim < value->rank; dim++)
        if (value->dims[dim] == cx->zero)
            return true;
    return false;
}

static bool makes_nothing(const osh_node *node) {
    OSH_EACH (output, node->outputs)
        if (*output && !is_empty(node->cx, *output))
            return false;
    return true;
}

static bool can_fill(const osh_node *node) {
    OSH_EACH (output, node->outputs)
        if (*output && ((*output)->rank < 0 || !osh_dtype_bits((*output)->type)))
            return false;
    return node->outputs.count;
}

static osh_value *emit_result_of_nothing(osh_builder *builder, const osh_node *node, const osh_value *output) {
    return osh_emit_fill(builder, output->type, node->op->of_nothing, output->rank, output->dims);
}

static void replace_with_fill(osh_builder *builder, const osh_node *node) {
    OSH_EACH (output, node->outputs) {
        if (*output) {
            osh_node *fill = emit_result_of_nothing(builder, node, *output)->producer;
            fill->outputs.count = 0;
            osh_add_output(fill, *output);
        }
    }
}

static void put_under_if(osh_builder *builder, osh_node *node, osh_expr least) {
    osh_context *cx = builder->cx;
    osh_node *test = OSH_DRAFT(builder, "Greater", osh_size_scalar(cx, least), osh_size_scalar(cx, cx->zero));
    osh_node *guard = OSH_DRAFT(builder, "If", osh_finish_as(builder, test, OSH_BOOL, 0, NULL));
    osh_builder held = {cx, osh_graph_new(cx, "held")}, empty = {cx, osh_graph_new(cx, "empty")};
    OSH_EACH (output, node->outputs) {
        if (!*output)
            continue;
        osh_value *inner = osh_value_like(cx, *output);
        OSH_PUSH(cx->arena, &held.graph->outputs, inner);
        OSH_PUSH(cx->arena, &empty.graph->outputs, emit_result_of_nothing(&empty, node, inner));
        osh_add_output(guard, *output);
        inner->producer = node;
        *output = inner;
    }
    osh_append_node(&held, node);
    osh_set_attr(guard, (osh_attr){"then_branch", OSH_ATTR_GRAPH, .graph = held.graph});
    osh_set_attr(guard, (osh_attr){"else_branch", OSH_ATTR_GRAPH, .graph = empty.graph});
    osh_append_node(builder, guard);
}

void osh_guard_empty(osh_builder *builder, const osh_node *generic, osh_node *local) {
    const osh_op *op = local->op;
    osh_expr least = op->flags & OSH_COLLECTIVE || op->flows ? NULL : least_share(generic, local, true);
    if (least && osh_makes_size(generic))
        least = NULL;
    bool device_rejects_empty = builder->cx->provider != OSH_PROVIDER_CPU && osh_cuda_rejects_empty(local);
    bool copes = op->flags & OSH_TAKES_EMPTY && !device_rejects_empty;
    // ONNX Runtime takes arithmetic with an empty constant for the identity, and may lose an output as it removes it.
    bool is_arithmetic = op->flags & OSH_POINTWISE && local->inputs.count == 2 && !osh_makes_size(generic) &&
                         osh_input(local, 0) && osh_input(local, 0)->type != OSH_BOOL; // a token is an empty bool
    bool is_known =
        ((least || is_arithmetic) && makes_nothing(local)) || (least == builder->cx->zero && (!copes || op->work));
    if (is_known && can_fill(local)) {
        replace_with_fill(builder, local);
        return;
    }
    if (least && op->flags & OSH_NO_EMPTY_PLANE) {
        uint32_t dims = emptied_dims(generic, local, 0) | emptied_dims(generic, local, OSH_OUT(0));
        if (osh_start_empty_batch(builder, generic, local, dims & ~1U))
            return;
        least = least_share(generic, local, false);
    }
    if (least && !device_rejects_empty && osh_continue_empty_batch(builder, local))
        return;
    if (least && builder->cx->provider == OSH_PROVIDER_CUDA)
        osh_prevent_empty_cuda_fusion(builder, local);
    if (least && copes && builder->cx->provider != OSH_PROVIDER_CPU &&
        osh_keep_empty_reduced_dims(builder, local, emptied_dims(generic, local, 0)))
        return;
    if (least && copes)
        least = op->work && !(op->flags & OSH_NO_EMPTY_PLANE) ? least_summed(generic, local) : NULL;
    if (least && can_fill(local))
        put_under_if(builder, local, least);
    else
        osh_append_node(builder, local);
}
