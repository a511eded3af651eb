// MatMul and Gemm.
#include "ir/ops/matmul.h"

#include "ir/ops/common.h"
#include "ir/ops/quantize.h"
#include "ir/ops/sources.h"

#include <string.h>

static int left_inner(const osh_value *left, osh_product_operands operands) {
    return left->rank - 1 - (left->rank > 1 && operands.left_transposed);
}

static int right_inner(const osh_value *right, osh_product_operands operands) {
    return right->rank - 1 - (right->rank > 1 && !operands.right_transposed);
}

// The other one of a matrix's last two dimensions.
static int outer_dim(const osh_value *matrix, int inner) {
    return 2 * matrix->rank - 3 - inner;
}

void osh_infer_product(osh_node *node, osh_product_operands operands, osh_dtype type) {
    const osh_value *left = osh_required(node, operands.left), *right = osh_required(node, operands.right);
    if (!left->rank || !right->rank)
        osh_reject(node, "it multiplies a scalar");
    osh_expr inner[] = {left->dims[left_inner(left, operands)], right->dims[right_inner(right, operands)]};
    if (inner[0] != inner[1] && osh_is_const(inner[0]) && osh_is_const(inner[1]))
        osh_reject(node, "the inner sizes %s and %s differ", osh_expr_text(node->cx, inner[0]),
                   osh_expr_text(node->cx, inner[1]));
    osh_expr dims[OSH_MAX_RANK];
    int rank = osh_broadcast_into(node, dims, 0, left->dims, OSH_MAX(left->rank - 2, 0));
    rank = osh_broadcast_into(node, dims, rank, right->dims, OSH_MAX(right->rank - 2, 0));
    if (left->rank > 1)
        dims[rank++] = left->dims[outer_dim(left, left_inner(left, operands))];
    if (right->rank > 1)
        dims[rank++] = right->dims[outer_dim(right, right_inner(right, operands))];
    osh_result(node, type, rank, dims);
}

osh_product_factors osh_add_product_factors(osh_rule *rule, osh_product_operands operands) {
    const osh_value *left = osh_input(rule->node, operands.left), *right = osh_input(rule->node, operands.right);
    int batch_rank = OSH_MAX(OSH_MAX(left->rank, right->rank) - 2, 0);
    for (int dim = 0; dim < batch_rank; dim++) {
        osh_factor *batch = osh_dim_factor(rule, "batch", OSH_PARALLEL, OSH_OUT(0), dim);
        osh_place_broadcast(batch, operands.left, dim - batch_rank - 2);
        osh_place_broadcast(batch, operands.right, dim - batch_rank - 2);
    }
    osh_product_factors factors = {0};
    if (left->rank > 1) {
        factors.rows = osh_dim_factor(rule, "rows", OSH_PARALLEL, OSH_OUT(0), batch_rank);
        osh_place_at(factors.rows, operands.left, outer_dim(left, left_inner(left, operands)));
    }
    if (right->rank > 1) {
        factors.columns = osh_dim_factor(rule, "columns", OSH_PARALLEL, OSH_OUT(0), -1);
        osh_place_at(factors.columns, operands.right, outer_dim(right, right_inner(right, operands)));
    }
    factors.inner =
        osh_dim_factor(rule, "inner dimension", OSH_REDUCTION, operands.right, right_inner(right, operands));
    osh_place_at(factors.inner, operands.left, left_inner(left, operands));
    return factors;
}

double osh_product_work(osh_valuation *at, const osh_node *node, osh_product_operands operands) {
    const osh_value *left = osh_input(node, operands.left);
    return left->rank < 1 ? 0
                          : 2 * osh_typical_elements(at, osh_output(node, 0)) *
                                osh_evaluate(at, left->dims[left_inner(left, operands)]);
}

osh_product_operands osh_product_of(const osh_node *node, int right) {
    return (osh_product_operands){0, right, osh_get_int(node, "transA", 0) != 0, osh_get_int(node, "transB", 0) != 0};
}

void osh_place_product_bias(osh_product_factors factors, int bias) {
    if (factors.rows)
        osh_place_broadcast(factors.rows, bias, -2);
    if (factors.columns)
        osh_place_broadcast(factors.columns, bias, -1);
    factors.inner->added_once = 1U << bias;
}

static bool infer_matmul(osh_node *node) {
    osh_infer_product(node, osh_product_of(node, 1), osh_required(node, 0)->type);
    return true;
}

static void matmul_rule(osh_rule *rule, const osh_node *node) {
    enum { BIAS = 2 };
    osh_product_factors factors = osh_add_product_factors(rule, osh_product_of(node, 1));
    osh_place_product_bias(factors, BIAS);
    // ONNX Runtime fuses a product of two dequantized operands into an integer kernel.
    const osh_node *right = osh_find_source(osh_input(node, 1), "DequantizeLinear", osh_only_moves);
    if (right && osh_find_source(osh_input(node, 0), "DequantizeLinear", osh_only_moves))
        osh_preserve_int8_pairs(factors.inner, osh_input(right, 0));
}

static double matmul_work(osh_valuation *at, const osh_node *node) {
    return osh_product_work(at, node, osh_product_of(node, 1));
}

// Whether ONNX Runtime could fuse a Transpose into the reader of this value.
static bool follows_transpose(const osh_value *value) {
    enum { MOST_STEPS = 4 };
    for (int steps = 0; steps < MOST_STEPS && value->producer; steps++) {
        const osh_node *node = value->producer;
        if (!(node->op->flags & OSH_POINTWISE))
            return !strcmp(node->op_type, "Transpose");
        value = osh_input(node, osh_is_constant(osh_input(node, 0)) && osh_input(node, 1));
    }
    return false;
}

// ONNX Runtime cannot stretch a batch of 1 to a batch of 0, except where it folds the batch into the rows.
static void mind_empty_batches(osh_node *node) {
    static const osh_op stretching = {"MatMul", NULL, 0, 0, infer_matmul, NULL, matmul_rule, NULL, matmul_work, 3};
    const osh_value *left = osh_input(node, 0), *right = osh_input(node, 1);
    bool same_batch = left->rank == right->rank && left->rank > 1;
    for (int dim = 0; same_batch && dim < left->rank - 2; dim++)
        same_batch = left->dims[dim] == right->dims[dim];
    if (!same_batch && (right->rank != 2 || left->rank < 2 || follows_transpose(left)))
        node->op = &stretching;
}

// ONNX Runtime gives wrong values once it has fused a Transpose into a product with a vector on the right, and a split
// can bring the two together. So the vector becomes a column.
static void multiply_by_column(osh_builder *builder, osh_node *node) {
    osh_value *last = osh_ints(builder->cx, &(int64_t){-1}, 1), *result = osh_output(node, 0);
    osh_node *product = osh_node_copy(node);
    osh_set_input(product, 1, OSH_EMIT(builder, "Unsqueeze", osh_input(node, 1), last));
    *node = *OSH_DRAFT(builder, "Squeeze", osh_finish(builder, product), last);
    osh_add_output(node, result);
}

static void simplify_matmul(osh_builder *builder, osh_node *node) {
    if (osh_input(node, 0)->rank > 1 && osh_input(node, 1)->rank == 1 && osh_input(node, 0)->producer)
        multiply_by_column(builder, node);
    else
        mind_empty_batches(node);
}

const osh_op osh_matmul_ops[] = {
    {"MatMul", NULL, OSH_TAKES_EMPTY | OSH_JOINS_DEQUANTISER, 0, infer_matmul, simplify_matmul, matmul_rule, NULL,
     matmul_work, 3, .splits = "batch, rows, columns; the inner dimension, which leaves a partial sum"},
    {"Gemm", NULL, OSH_TAKES_EMPTY, 0, infer_matmul, NULL, matmul_rule, NULL, matmul_work, 3},
    {0},
};
