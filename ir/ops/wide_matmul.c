#include "ir/ops/wide_matmul.h"

#include "ir/ops/common.h"
#include "ir/ops/internal.h"
#include "ir/ops/matmul.h"
#include "ir/ops/sources.h"

enum { LEFT, RIGHT, BIAS };

static osh_product_operands get_operands(const osh_node *node) {
    return (osh_product_operands){LEFT, RIGHT, .right_transposed = osh_get_int(node, "transpose_b", 0) != 0};
}

static void add_wide_matmul_factors(osh_rule *rule, const osh_node *node) {
    osh_add_product_factors(rule, get_operands(node));
}

static double count_wide_matmul_flops(osh_valuation *eval_context, const osh_node *node) {
    return osh_product_work(eval_context, node, get_operands(node));
}

// Only the partitioner emits it, so it is not registered: a model's own function of this name keeps its meaning.
static const osh_op WIDE_MATMUL = {.name = OSH_WIDE_MATMUL,
                                   .domain = OSH_DOMAIN,
                                   .flags = OSH_TAKES_EMPTY,
                                   .rule = add_wide_matmul_factors,
                                   .work = count_wide_matmul_flops,
                                   .weight_inputs = 1 << LEFT | 1 << RIGHT};

bool osh_is_wide_matmul(const osh_node *node) {
    return node && node->op == &WIDE_MATMUL;
}

static bool is_half_precision(osh_dtype type) {
    return type == OSH_FLOAT16 || type == OSH_BFLOAT16;
}

// The kernel multiplies by one matrix, or by one for each matrix of `left`. It broadcasts in no other way.
static bool are_shapes_supported(const osh_value *left, const osh_value *right) {
    bool same_batch = left->rank == right->rank;
    for (int dim = 0; same_batch && dim < left->rank - 2; dim++)
        same_batch = left->dims[dim] == right->dims[dim];
    return left->rank > 0 && right->rank > 0 && (right->rank <= 2 || same_batch);
}

// Fills `permutation` with the identity, whose last two entries are swapped if `is_transposed`.
static void fill_permutation(int64_t *permutation, int rank, bool is_transposed) {
    for (int dim = 0; dim < rank; dim++)
        permutation[dim] = is_transposed && dim >= rank - 2 ? 2 * rank - 3 - dim : dim;
}

// Returns the input of the Transpose that makes `value` by swapping its last two dimensions, or NULL.
static osh_value *find_untransposed(const osh_value *value) {
    if (!osh_is_op(value->producer, "Transpose") || value->pin)
        return NULL;
    int64_t permutation[OSH_MAX_RANK];
    fill_permutation(permutation, value->rank, true);
    for (int dim = 0; dim < value->rank; dim++)
        if (osh_get_int_at(value->producer, "perm", dim, value->rank - 1 - dim) != permutation[dim])
            return NULL;
    osh_value *source = osh_input(value->producer, 0);
    return source->rank == value->rank ? source : NULL;
}

static osh_value *emit_matrix_transpose(osh_builder *builder, osh_value *x) {
    int64_t permutation[OSH_MAX_RANK];
    fill_permutation(permutation, x->rank, true);
    osh_node *transpose = OSH_DRAFT(builder, "Transpose", x);
    osh_set_ints(transpose, "perm", permutation, x->rank);
    return osh_finish(builder, transpose);
}

// Multiplies two operands of at least two dimensions.
static osh_value *emit_wide_matmul(osh_builder *builder, osh_value *left, osh_value *right, bool transposes_right) {
    // The kernel reads either order, so a transposed weight needs no second copy.
    for (osh_value *source; (source = find_untransposed(right)); right = source)
        transposes_right = !transposes_right;
    osh_node *node = osh_node_new(builder->cx, OSH_DOMAIN, OSH_WIDE_MATMUL);
    node->op = &WIDE_MATMUL;
    osh_add_input(node, left);
    osh_add_input(node, right);
    int64_t permutation[OSH_MAX_RANK];
    fill_permutation(permutation, right->rank, transposes_right);
    osh_set_int(node, "transpose_b", transposes_right);
    osh_set_ints(node, "b_perm", permutation, right->rank);
    return osh_finish_resized(builder, node, &(osh_value){.type = OSH_FLOAT32, .rank = left->rank, .dims = left->dims},
                              left->rank - 1, right->dims[right->rank - 1 - transposes_right]);
}

static osh_value *emit_binary(osh_builder *builder, const char *op_type, osh_value *x, osh_value *operand) {
    return osh_finish_as(builder, OSH_DRAFT(builder, op_type, x, operand), x->type, x->rank, x->dims);
}

static osh_value *emit_scale(osh_builder *builder, osh_value *x, float factor) {
    return factor == 1 ? x : emit_binary(builder, "Mul", x, osh_emit_scalar(builder, x->type, factor));
}

// Emits `alpha * left * right` in float32, with the attributes of `product`.
static osh_value *emit_scaled_product(osh_builder *builder, const osh_node *product, osh_value *left,
                                      osh_value *right) {
    osh_expr one = builder->cx->one;
    osh_product_operands operands = osh_product_of(product, RIGHT);
    bool has_rows = left->rank > 1, has_columns = right->rank > 1;
    if (!has_rows)
        left = osh_emit_reshape(builder, left, 2, (osh_expr[]){one, left->dims[0]});
    else if (operands.left_transposed)
        left = emit_matrix_transpose(builder, left);
    if (!has_columns)
        right = osh_emit_reshape(builder, right, 2, (osh_expr[]){right->dims[0], one});
    osh_value *result = emit_wide_matmul(builder, left, right, has_columns && operands.right_transposed);
    // A vector operand contributes no dimension. Without rows the result is [1, columns].
    result = osh_emit_reshape(builder, result, result->rank - !has_rows - !has_columns, result->dims + !has_rows);
    return emit_scale(builder, result, osh_get_float(product, "alpha", 1));
}

bool osh_has_wide_matmul_form(const osh_site *site) {
    const osh_node *node = site->node;
    if (!osh_is_op(node, "MatMul") && !osh_is_op(node, "Gemm") && !osh_is_named(node, "FusedMatMul") &&
        !osh_is_named(node, "FusedGemm"))
        return false;
    const osh_value *left = site->inputs[LEFT], *right = site->inputs[RIGHT];
    // ONNX Runtime fuses a dequantizer into the product, which then reads the quantized weights.
    if (node->op->flags & OSH_JOINS_DEQUANTISER && right->producer && right->producer->op->flags & OSH_DEQUANTISES)
        return false;
    // With beta = 0 the bias is not read, so an infinity in it must not become NaN.
    return is_half_precision(left->type) && left->type == right->type && are_shapes_supported(left, right) &&
           !(osh_input(node, BIAS) && osh_get_float(node, "beta", 1) == 0);
}

void osh_localize_as_wide_matmul(osh_site *site) {
    osh_builder *builder = site->builder;
    osh_value *result = emit_scaled_product(builder, site->node, site->inputs[LEFT], site->inputs[RIGHT]);
    if (osh_input(site->node, BIAS)) {
        osh_value *bias = osh_emit_cast(builder, site->inputs[BIAS], OSH_FLOAT32);
        result = emit_binary(builder, "Add", result, emit_scale(builder, bias, osh_get_float(site->node, "beta", 1)));
    }
    osh_site_yield(site, 0, result);
}

// Whether output 0 of `node` consists of elements of input 0, and `node` is cheap to emit again.
static bool is_rearrangement(const osh_node *node) {
    return osh_is_op(node, "Reshape") || osh_is_op(node, "Transpose") || osh_is_op(node, "Slice") ||
           osh_is_op(node, "Identity");
}

static bool is_all_gather(const osh_node *node) {
    return node && node->op->flags & OSH_COLLECTIVE && osh_collective_of(node) == OSH_ALL_GATHER;
}

// Returns the type that every element of `value` had before a Cast, or the type of `value` if there was none.
static osh_dtype find_source_type(const osh_value *value) {
    while (is_rearrangement(value->producer) || is_all_gather(value->producer))
        value = osh_input(value->producer, 0);
    return osh_is_op(value->producer, "Cast") ? osh_input(value->producer, 0)->type : value->type;
}

// Emits `value` in `type`, which is its source type, without reading the upcast tensor where possible.
static osh_value *emit_in_source_type(osh_builder *builder, osh_value *value, osh_dtype type) {
    const osh_node *producer = value->producer;
    if (osh_is_op(producer, "Cast"))
        return osh_input(producer, 0);
    if (!is_rearrangement(producer))
        return osh_emit_cast(builder, value, type);
    osh_node *copy = osh_node_copy(producer);
    copy->name = NULL;
    osh_set_input(copy, 0, emit_in_source_type(builder, osh_input(producer, 0), type));
    return osh_finish_as(builder, copy, type, value->rank, value->dims);
}

osh_value *osh_finish_product(osh_builder *builder, osh_node *product) {
    osh_value *left = osh_input(product, LEFT), *right = osh_input(product, RIGHT);
    osh_dtype type = find_source_type(left);
    if (!builder->cx->keeps_half_weights || left->type != OSH_FLOAT32 || !is_half_precision(type) ||
        find_source_type(right) != type || !are_shapes_supported(left, right))
        return osh_finish(builder, product);
    left = emit_in_source_type(builder, left, type);
    return emit_scaled_product(builder, product, left, emit_in_source_type(builder, right, type));
}
