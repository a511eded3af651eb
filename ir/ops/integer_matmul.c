// Products of 8-bit matrices, with their scales and zero points.
#include "ir/ops/common.h"
#include "ir/ops/matmul.h"
#include "ir/ops/quantize.h"
#include "ir/scratch.h"

enum { INTEGER, QLINEAR, TO_FLOAT, DYNAMIC, QGEMM };
enum { NONE = 15 }; // an input that no form has

// Where the inputs are. Each pair is a scale and a zero point.
typedef struct form {
    int right, of_left[2], of_right[2], of_result[2], bias;
} form;

static const form forms[] = {
    [INTEGER] = {1, {NONE, 2}, {NONE, 3}, {NONE, NONE}, NONE},
    [QLINEAR] = {3, {1, 2}, {4, 5}, {6, 7}, NONE},
    [TO_FLOAT] = {1, {2, 4}, {3, 5}, {NONE, NONE}, 6},
    [DYNAMIC] = {1, {NONE, NONE}, {2, 3}, {NONE, NONE}, 4},
    [QGEMM] = {3, {1, 2}, {4, 5}, {7, 8}, 6},
};

static osh_product_operands operands_of(const osh_node *node) {
    return osh_product_of(node, forms[node->op->variant].right);
}

static bool infer_product(osh_node *node) {
    const form *at = &forms[node->op->variant];
    const osh_value *like = osh_input(node, at->of_result[1]);
    like = like ? like : osh_input(node, at->of_right[0]);
    osh_infer_product(node, operands_of(node), like ? like->type : OSH_INT32);
    return true;
}

static osh_value *local_input(const osh_site *site, int input) {
    return osh_input(site->node, input) ? site->inputs[input] : NULL;
}

// Quantises by the range of the whole left operand, which a rank's own kernel would not see.
static void localize_dynamic(osh_site *site) {
    const form *at = &forms[DYNAMIC];
    osh_quantized left = osh_emit_dynamic_quantize(site, site->inputs[0]);
    osh_value *inputs[] = {left.values,
                           site->inputs[at->right],
                           left.scale,
                           site->inputs[at->of_right[0]],
                           left.zero_point,
                           local_input(site, at->of_right[1]),
                           local_input(site, at->bias)};
    osh_node *product = osh_node_new(site->cx, OSH_MICROSOFT, "MatMulIntegerToFloat");
    for (int i = 0; i < OSH_COUNT(inputs); i++)
        if (inputs[i])
            osh_set_input(product, i, inputs[i]);
    osh_site_yield(site, 0, osh_finish(site->builder, product));
}

// Sums the integers across the ranks before the one rounding, which then is the kernel's own.
static void localize_requantised(osh_site *site) {
    osh_builder *builder = site->builder;
    const form *at = &forms[QLINEAR];
    osh_value **in = site->inputs;
    osh_value *sum = OSH_EMIT(builder, "MatMulInteger", in[0], in[at->right], in[at->of_left[1]], in[at->of_right[1]]);
    sum = osh_emit_cast(builder, osh_site_all_reduce(site, sum, OSH_SUM), OSH_FLOAT32);
    osh_value *scale = OSH_EMIT(builder, "Div", OSH_EMIT(builder, "Mul", in[at->of_left[0]], in[at->of_right[0]]),
                                in[at->of_result[0]]);
    osh_value *zero_point = osh_emit_reshape(builder, in[at->of_result[1]], 0, NULL);
    osh_site_yield(site, 0,
                   OSH_EMIT(builder, "QuantizeLinear", OSH_EMIT(builder, "Mul", sum, scale),
                            osh_emit_scalar(builder, OSH_FLOAT32, 1), zero_point));
}

// Anything else is a form that runtimes do not agree on: by row, or by element.
static bool has_usual_parameters(const osh_node *node, const form *at) {
    for (int i = 0; i < 2; i++) {
        const osh_value *of_right = osh_input(node, at->of_right[i]);
        bool by_column =
            !of_right || of_right->rank < 2 ||
            (of_right->rank == osh_input(node, at->right)->rank && osh_is(of_right->dims[of_right->rank - 2], 1));
        if (!by_column || !osh_is_per_tensor(node, at->of_left[i]) || !osh_is_per_tensor(node, at->of_result[i]))
            return false;
    }
    return true;
}

static void limit_inner(osh_factor *inner, const osh_node *node, const form *at) {
    if (!osh_input(node, at->of_result[0]))
        return;
    if (node->op->variant != QLINEAR || osh_input(node, at->of_result[0])->type != OSH_FLOAT32 ||
        osh_input(node, 0)->rank < 2 || osh_input(node, at->right)->rank < 2) {
        inner->fixed = "its result is rounded after the sum";
        return;
    }
    osh_couple(inner, 0, 1, localize_requantised);
    inner->exchanged = osh_elements(node->cx, osh_output(node, 0));
}

static void product_rule(osh_rule *rule, const osh_node *node) {
    const form *at = &forms[node->op->variant];
    if (!has_usual_parameters(node, at)) {
        rule->limit = "its scales are neither for the whole tensor nor for each column";
        return;
    }
    osh_product_factors factors = osh_add_product_factors(rule, operands_of(node));
    int batch_rank = rule->factors.count - 1 - (factors.rows != NULL) - (factors.columns != NULL);
    for (int i = 0; i < 2; i++) {
        for (int dim = 0; dim < batch_rank; dim++)
            osh_place_broadcast(rule->factors.items[dim], at->of_right[i], dim - batch_rank - 2);
        if (factors.columns)
            osh_place_broadcast(factors.columns, at->of_right[i], -1);
    }
    osh_place_product_bias(factors, at->bias);
    osh_preserve_int8_pairs(factors.inner, osh_input(node, at->right));
    limit_inner(factors.inner, node, at);
    OSH_EACH (factor, rule->factors) {
        if (node->op->variant != DYNAMIC || !osh_find_place(*factor, 0))
            continue;
        if (*factor == factors.inner)
            factors.inner->localize = localize_dynamic;
        else
            osh_couple_by_range(*factor, localize_dynamic);
    }
}

static double product_work(osh_valuation *at, const osh_node *node) {
    return osh_product_work(at, node, operands_of(node));
}

// The quantised input, or the sums before they are rounded.
static void product_scratch(osh_scratch *scratch) {
    int variant = scratch->node->op->variant;
    if (variant == DYNAMIC)
        osh_take(scratch, osh_local_elements(scratch, 0, 0));
    else if (osh_element_bytes(scratch, OSH_OUT(0)) == 1)
        osh_take(scratch, osh_local_elements(scratch, OSH_OUT(0), 0) * sizeof(int32_t));
}

#define PRODUCT(name, domain, variant, right)                                                                          \
    {                                                                                                                  \
        name, domain, (variant) == DYNAMIC ? OSH_QUANTISES : 0, variant, infer_product, NULL, product_rule, NULL,      \
            product_work, 1 | 1 << (right),                                                                            \
            .scratch = product_scratch,                                                                                \
            .splits = "batch, rows, columns; the inner dimension, unless the result is rounded"                        \
    }

const osh_op osh_integer_matmul_ops[] = {
    PRODUCT("MatMulInteger", NULL, INTEGER, 1),
    PRODUCT("QLinearMatMul", NULL, QLINEAR, 3),
    PRODUCT("MatMulIntegerToFloat", OSH_MICROSOFT, TO_FLOAT, 1),
    PRODUCT("DynamicQuantizeMatMul", OSH_MICROSOFT, DYNAMIC, 1),
    PRODUCT("QGemm", OSH_MICROSOFT, QGEMM, 3),
    {0},
};
