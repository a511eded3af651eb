// Gradients of MatMul, Gemm and Einsum.
#include "ir/ops/einsum.h"
#include "ir/ops/gradients/common.h"
#include "ir/ops/wide_matmul.h"
#include "support/text.h"

#include <string.h>

static osh_value *emit_gemm(osh_builder *builder, osh_value *a, bool a_swapped, osh_value *b, bool b_swapped,
                            float alpha) {
    osh_node *node = OSH_DRAFT(builder, "Gemm", a, b);
    osh_set_int(node, "transA", a_swapped);
    osh_set_int(node, "transB", b_swapped);
    osh_set_float(node, "alpha", alpha);
    return osh_finish_product(builder, node);
}

// Of one factor of alpha * a * b, where either may be transposed first.
static osh_value *of_factor(const osh_back *back, int input, osh_value *a, osh_value *b, osh_value *g) {
    bool a_swapped = osh_get_int(back->node, "transA", 0), b_swapped = osh_get_int(back->node, "transB", 0);
    float alpha = osh_get_float(back->node, "alpha", 1);
    if (input == 0)
        return a_swapped ? emit_gemm(back->builder, b, b_swapped, g, true, alpha)
                         : emit_gemm(back->builder, g, false, b, !b_swapped, alpha);
    return b_swapped ? emit_gemm(back->builder, g, true, a, a_swapped, alpha)
                     : emit_gemm(back->builder, a, !a_swapped, g, false, alpha);
}

static osh_value *of_gemm(osh_back *back, int input) {
    osh_builder *builder = back->builder;
    osh_value *g = back->of_outputs[0];
    if (input < 2)
        return of_factor(back, input, osh_input(back->node, 0), osh_input(back->node, 1), g);
    float beta = osh_get_float(back->node, "beta", 1);
    g = osh_unbroadcast(builder, g, osh_input(back->node, input));
    return beta == 1 ? g : OSH_EMIT(builder, "Mul", g, osh_emit_scalar(builder, g->type, beta));
}

static osh_value *as_matrix(osh_builder *builder, osh_value *x, osh_expr rows, osh_expr columns) {
    return osh_emit_reshape(builder, x, 2, (osh_expr[]){rows, columns});
}

static osh_value *of_matmul(osh_back *back, int input) {
    osh_builder *builder = back->builder;
    osh_context *cx = back->cx;
    osh_value *a = osh_input(back->node, 0), *b = osh_input(back->node, 1), *g = back->of_outputs[0];
    if (b->rank <= 2) { // the batch is more rows, so a weight's gradient is one product
        osh_expr rows = osh_product(cx, a->dims, a->rank - 1), columns = b->rank == 2 ? b->dims[1] : cx->one;
        return of_factor(back, input, as_matrix(builder, a, rows, b->dims[0]),
                         as_matrix(builder, b, b->dims[0], columns), as_matrix(builder, g, rows, columns));
    }
    if (a->rank == 1) {
        osh_expr dims[OSH_MAX_RANK];
        for (int dim = 0; dim < b->rank; dim++)
            dims[dim] = dim == b->rank - 2 ? cx->one : b->dims[dim];
        a = as_matrix(builder, a, cx->one, a->dims[0]);
        g = osh_emit_reshape(builder, g, b->rank, dims);
    }
    osh_value *other = input ? a : b, *swapped = osh_emit_swap(builder, other, other->rank - 2, other->rank - 1);
    return osh_unbroadcast(
        builder, osh_finish_product(builder, OSH_DRAFT(builder, "MatMul", input ? swapped : g, input ? g : swapped)),
        input ? b : a);
}

// The gradient of the equivalent float32 MatMul, whose products become WideMatMul again where that is exact.
static osh_value *differentiate_wide_matmul(osh_back *back, int input) {
    osh_builder *builder = back->builder;
    bool is_transposed = osh_get_int(back->node, "transpose_b", 0);
    osh_value *left = osh_emit_cast(builder, osh_input(back->node, 0), OSH_FLOAT32);
    osh_value *right = osh_emit_cast(builder, osh_input(back->node, 1), OSH_FLOAT32);
    int last_dim = right->rank - 1;
    if (is_transposed)
        right = osh_emit_swap(builder, right, last_dim - 1, last_dim);
    osh_back matmul = *back;
    matmul.node = OSH_DRAFT(builder, "MatMul", left, right);
    osh_value *gradient = of_matmul(&matmul, input);
    if (input && is_transposed)
        gradient = osh_emit_swap(builder, gradient, last_dim - 1, last_dim);
    return osh_emit_cast(builder, gradient, osh_input(back->node, input)->type);
}

// 0, 1, ... along `dim` of a tensor like `x`, and stretched along the others.
static osh_value *emit_positions(osh_builder *builder, const osh_value *x, int dim) {
    osh_expr dims[OSH_MAX_RANK];
    for (int i = 0; i < x->rank; i++)
        dims[i] = i == dim ? x->dims[i] : builder->cx->one;
    return osh_emit_reshape(builder, osh_emit_indices(builder, x->dims[dim]), x->rank, dims);
}

// Where a letter is repeated, only the diagonal was read.
static osh_value *keep_diagonals(osh_builder *builder, osh_value *g, const char *letters) {
    for (int dim = 0; dim < g->rank; dim++) {
        int first = (int)(strchr(letters, letters[dim]) - letters);
        if (first == dim)
            continue;
        osh_value *read =
            OSH_EMIT(builder, "Equal", emit_positions(builder, g, first), emit_positions(builder, g, dim));
        g = osh_emit_select(builder, read, g, osh_emit_scalar(builder, g->type, 0));
    }
    return g;
}

// The output's gradient takes the input's place in the product. It is the same all along a letter that only the input
// has.
static osh_value *of_einsum(osh_back *back, int input) {
    osh_builder *builder = back->builder;
    osh_context *cx = back->cx;
    const osh_value *x = osh_input(back->node, input);
    const char *const *terms = osh_spell_out_einsum(back->node);
    if (!terms)
        osh_lacks_gradient(back->node, "with this equation");
    int count = back->node->inputs.count;
    osh_node *product = osh_draft(builder, "Einsum", back->node->inputs.items, count);
    osh_set_input(product, input, back->of_outputs[0]);
    osh_text operands = {.arena = cx->arena};
    for (int i = 0; i < count; i++)
        osh_append(&operands, "%s%s", terms[i == input ? count : i], i + 1 < count ? "," : "->");
    char kept[OSH_MAX_RANK + 1] = "";
    for (const char *letter = terms[input]; *letter; letter++)
        if (strchr(operands.bytes, *letter) && !strchr(kept, *letter))
            kept[strlen(kept)] = *letter;
    osh_set_string(product, "equation", osh_format(cx->arena, "%s%s", operands.bytes, kept));
    osh_value *g = count == 1 && !*kept ? back->of_outputs[0] : osh_finish(builder, product);

    osh_expr found[OSH_MAX_RANK], full[OSH_MAX_RANK];
    for (int dim = 0, next = 0; dim < x->rank; dim++) {
        found[dim] = kept[next] == terms[input][dim] ? g->dims[next++] : cx->one;
        full[dim] = osh_broadcast(cx, x->dims[dim], found[dim]);
    }
    g = osh_emit_expand(builder, osh_emit_reshape(builder, g, x->rank, found), x->rank, full);
    return keep_diagonals(builder, osh_unbroadcast(builder, g, x), terms[input]);
}

const osh_gradient osh_product_gradients[] = {{"MatMul", of_matmul},
                                              {"Gemm", of_gemm},
                                              {"Einsum", of_einsum},
                                              {OSH_WIDE_MATMUL, differentiate_wide_matmul, .domain = OSH_DOMAIN},
                                              {0}};
