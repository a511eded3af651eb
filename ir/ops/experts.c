// Mixtures of experts: MoE and QMoE. Routing sees every expert, so each rank takes a part of each expert's width.
#include "ir/ops/common.h"
#include "ir/scratch.h"

enum { X, ROUTER };
enum { PLAIN, QUANTISED };
enum { UP, DOWN, GATE, LAYERS };
enum { NONE = 15 }; // an input that neither operator has

// The inputs of one layer of the experts. The weights are [experts, outputs, inputs].
typedef struct layer {
    int weights, scales, bias, zero_points;
} layer;

static const layer layers[][LAYERS] = {
    [PLAIN] = {{2, NONE, 3, NONE}, {4, NONE, 5, NONE}, {6, NONE, 7, NONE}},
    [QUANTISED] = {{2, 3, 4, 11}, {5, 6, 7, 12}, {8, 9, 10, 13}},
};

static int64_t codes_per_byte(const osh_node *node) {
    int64_t bits = osh_get_int(node, "expert_weight_bits", 4);
    return node->op->variant == QUANTISED && (bits == 2 || bits == 4) ? 8 / bits : 1;
}

// Places the factor in a dimension that holds `outer` runs of it, whatever the grain.
static void place_evenly(osh_factor *factor, int input, int dim, int64_t outer) {
    osh_context *cx = factor->rule->cx;
    const osh_value *value = osh_input(factor->rule->node, input);
    if (!value || dim >= value->rank)
        return;
    osh_expr grain = osh_div_exact(cx, value->dims[dim], osh_affine(cx, factor->size, outer, 0));
    if (grain)
        osh_place_within(factor, input, dim, osh_const(cx, outer), grain);
    else
        factor->fixed = "its blocks or bytes do not divide the width of an expert";
}

// ONNX Runtime misreads the scales of a row that has a single block.
static bool leaves_two_blocks(const osh_factor *factor, const osh_cut *cut) {
    const osh_place *place = osh_find_place(factor, layers[QUANTISED][DOWN].scales);
    return !place || osh_cut_at_place(factor, place, cut)->local_size->facts.low >= 2;
}

static void limit_quantised(osh_factor *factor, const osh_node *node, osh_expr width) {
    const layer *down = &layers[QUANTISED][DOWN];
    const osh_value *scales = osh_required(node, down->scales), *zero_points = osh_input(node, down->zero_points);
    int64_t block_size = osh_get_int(node, "block_size", 0), codes = codes_per_byte(node);
    factor->accepts = leaves_two_blocks;
    if (scales->rank == 3 && (osh_affine(node->cx, scales->dims[2], block_size, 0) != width ||
                              (zero_points && osh_affine(node->cx, factor->size, codes, 0) != scales->dims[2])))
        factor->fixed = "its last block, or byte of zero points, is not full";
    if (codes == 2 && !zero_points && block_size != 16 && block_size != 32)
        factor->fixed = "with these blocks, the parts from ONNX Runtime's kernel do not add up to its whole";
    if (node->cx->provider == OSH_PROVIDER_CUDA && osh_get_int(node, "weights_prepacked", -1))
        factor->fixed = "CUDA reads its weights in an interleaved layout unless weights_prepacked is 0";
}

static void add_width(osh_rule *rule, const osh_node *node) {
    enum { INTERLEAVED = 1, CONCATENATED };
    osh_context *cx = rule->cx;
    const layer *at = layers[node->op->variant];
    const osh_value *x = osh_input(node, X), *up = osh_required(node, at[UP].weights),
                    *down = osh_required(node, at[DOWN].weights);
    int64_t codes = codes_per_byte(node), fusion = osh_get_int(node, "swiglu_fusion", 0);
    osh_expr width = down->rank == 3 ? osh_affine(cx, down->dims[2], codes, 0) : NULL;
    if (!width || width == cx->zero || up->rank != 3 || down->dims[1] != x->dims[x->rank - 1] ||
        (up->dims[1] != width && (!fusion || up->dims[1] != osh_affine(cx, width, 2, 0)))) {
        rule->limit = "its weights are not in a form that is known";
        return;
    }
    // The unit is an element of whatever is coarsest along the width: a byte of zero points, a block or a byte.
    osh_expr units = down->dims[2];
    for (int i = 0; i < 2; i++) {
        const osh_value *parameter = osh_input(node, i ? at[DOWN].zero_points : at[DOWN].scales);
        units = parameter && parameter->rank == 3 ? parameter->dims[2] : units;
    }
    if (units == cx->zero)
        return;
    osh_factor *factor = osh_add_factor(rule, "expert width", OSH_REDUCTION, units);
    for (int i = 0; i < LAYERS; i++) {
        int64_t runs = i == UP && fusion == CONCATENATED && up->dims[1] != width ? 2 : 1;
        const int inputs[] = {at[i].weights, at[i].scales, at[i].bias, at[i].zero_points};
        for (int j = 0; j < OSH_COUNT(inputs); j++)
            place_evenly(factor, inputs[j], i == DOWN ? 2 : 1, runs);
    }
    factor->added_once = 1U << at[DOWN].bias;
    if (node->op->variant == QUANTISED)
        limit_quantised(factor, node, width);
}

static void experts_rule(osh_rule *rule, const osh_node *node) {
    const osh_value *x = osh_input(node, X);
    if (x->rank < 2 || node->inputs.count >= NONE)
        return;
    osh_parallel_except(rule, 1U << (x->rank - 1));
    for (int dim = 0; dim < x->rank - 1; dim++) {
        osh_factor *tokens = rule->factors.items[dim];
        tokens->name = "tokens";
        osh_place_within(tokens, ROUTER, 0, osh_elements_in(rule->cx, x, osh_dims_between(0, dim)),
                         osh_elements_in(rule->cx, x, osh_dims_between(dim + 1, x->rank - 1)));
    }
    add_width(rule, node);
}

static double experts_work(osh_valuation *at, const osh_node *node) {
    const osh_value *router = osh_required(node, ROUTER);
    double codes = 0;
    for (int i = 0; i < LAYERS; i++) {
        const osh_value *weights = osh_input(node, layers[node->op->variant][i].weights);
        codes += weights ? osh_typical_elements(at, weights) * (double)codes_per_byte(node) : 0;
    }
    double experts = router->rank == 2 ? osh_evaluate(at, router->dims[1]) : 0;
    return experts > 0 ? 2 * osh_evaluate(at, router->dims[0]) * (double)osh_get_int(node, "k", 1) * codes / experts
                       : 0;
}

// One expert at a time, which may get every token, adds to a copy of the output. A quantised one is dequantised first.
static void experts_scratch(osh_scratch *scratch) {
    const layer *own = layers[scratch->node->op->variant];
    double hidden = OSH_MAX(osh_local_size(scratch, own[DOWN].weights, 1), 1);
    double codes = (double)codes_per_byte(scratch->node), tokens = osh_local_elements(scratch, X, 0) / hidden;
    double widths = osh_local_size(scratch, own[UP].weights, 1) + osh_local_size(scratch, own[DOWN].weights, 2) * codes;
    osh_take(scratch, tokens * hidden * sizeof(float));
    osh_take(scratch, tokens * (2 * hidden + widths) * sizeof(float));
    if (scratch->node->op->variant == QUANTISED && scratch->node->cx->provider == OSH_PROVIDER_CPU)
        osh_take(scratch, widths * hidden * sizeof(float));
}

const osh_op osh_experts_ops[] = {
    {"MoE", OSH_MICROSOFT, OSH_DEVICE_SCRATCH, PLAIN, osh_infer_like_input, NULL, experts_rule, NULL, experts_work,
     1 << 2 | 1 << 4 | 1 << 6, .splits = "tokens; the width of each expert, which leaves a partial sum",
     .scratch = experts_scratch},
    {"QMoE", OSH_MICROSOFT, OSH_DEVICE_SCRATCH, QUANTISED, osh_infer_like_input, NULL, experts_rule, NULL, experts_work,
     1 << 2 | 1 << 5 | 1 << 8, .scratch = experts_scratch},
    {0},
};
