// QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear.
#include "ir/ops/quantize.h"

#include "ir/ops/common.h"
#include "ir/ops/sources.h"

#include <assert.h>

enum { X, SCALE, ZERO_POINT };
enum { QUANTIZE, DEQUANTIZE };

bool osh_is_per_tensor(const osh_node *node, int input) {
    return !osh_input(node, input) || osh_is(osh_elements(node->cx, osh_input(node, input)), 1);
}

static bool infer_linear(osh_node *node) {
    const osh_value *x = osh_required(node, X), *zero_point = osh_input(node, ZERO_POINT);
    int64_t type = osh_get_int(node, "output_dtype", 0);
    if (type < 0 || type >= OSH_DTYPE_COUNT)
        osh_reject(node, "its output has an unknown type");
    if (!type)
        type = node->op->variant == DEQUANTIZE ? osh_required(node, SCALE)->type
               : zero_point                    ? zero_point->type
                                               : OSH_UINT8;
    osh_result(node, (osh_dtype)type, x->rank, x->dims);
    return true;
}

static void blocked_rule(osh_rule *rule, const osh_node *node, int64_t block_size) {
    int rank = osh_input(node, X)->rank, axis = osh_axis_attr(node, 1);
    if (rank < 2) {
        rule->limit = "ONNX Runtime refuses a vector with a single block";
        return;
    }
    for (int dim = 0; dim < rank; dim++) {
        osh_factor *factor = osh_dim_factor(rule, dim == axis ? "blocks" : "dimension", OSH_PARALLEL, SCALE, dim);
        osh_place_at(factor, ZERO_POINT, dim);
        for (int operand = OSH_OUT(0); operand <= X; operand++)
            osh_place_within(factor, operand, dim, rule->cx->one, osh_const(rule->cx, dim == axis ? block_size : 1));
    }
}

static void linear_rule(osh_rule *rule, const osh_node *node) {
    int64_t block_size = osh_get_int(node, "block_size", 0);
    if (block_size > 0) {
        blocked_rule(rule, node, block_size);
        return;
    }
    osh_parallel_except(rule, 0);
    if (osh_is_per_tensor(node, SCALE))
        return;
    osh_factor *channels = rule->factors.items[osh_axis_attr(node, 1)];
    channels->name = "channels";
    osh_place_broadcast(channels, SCALE, 0);
    osh_place_broadcast(channels, ZERO_POINT, 0);
}

// The scale keeps its shape, which fused kernels compare with the zero point's.
void osh_hide_scale(osh_builder *builder, osh_node *node) {
    osh_value *scale = osh_input(node, SCALE);
    if (osh_is_op(scale->producer, "DequantizeLinear"))
        return;
    osh_value *one = osh_emit_scalar(builder, OSH_UINT8, 1);
    if (scale->rank) {
        osh_node *vector = OSH_DRAFT(builder, "Reshape", one, osh_ints(builder->cx, &(int64_t){1}, 1));
        one = osh_finish_as(builder, vector, OSH_UINT8, 1, &builder->cx->one);
    }
    osh_node *product = OSH_DRAFT(builder, "DequantizeLinear", one, scale);
    osh_set_input(node, SCALE, osh_finish_as(builder, product, scale->type, one->rank, one->dims));
}

// ONNX Runtime moves a quantiser with a constant scale across a Slice, even to a type that Slice does not take.
static void hide_float8_scale(osh_builder *builder, osh_node *node) {
    osh_dtype type = osh_required(node, node->op->variant == QUANTIZE ? OSH_OUT(0) : X)->type;
    osh_value *scale = osh_required(node, SCALE);
    if (osh_dtype_bits(type) != 8 || osh_dtype_is_ordinary(type) || !scale->weight || !osh_is_per_tensor(node, SCALE) ||
        !osh_dtype_is_float(scale->type))
        return;
    osh_hide_scale(builder, node);
}

static void simplify_linear(osh_builder *builder, osh_node *node) {
    if (!osh_get_int(node, "block_size", 0)) {
        hide_float8_scale(builder, node);
        return;
    }
    osh_op *blocked = OSH_COPY(builder->cx->arena, osh_op, node->op, 1);
    blocked->flags &= ~(unsigned)OSH_TAKES_EMPTY;
    node->op = blocked;
}

static bool infer_dynamic(osh_node *node) {
    const osh_value *x = osh_required(node, X);
    osh_result(node, OSH_UINT8, x->rank, x->dims);
    osh_set_type(node->cx, osh_required(node, OSH_OUT(SCALE)), OSH_FLOAT32, 0, NULL);
    osh_set_type(node->cx, osh_required(node, OSH_OUT(ZERO_POINT)), OSH_UINT8, 0, NULL);
    return true;
}

// The kernel itself works out the scale and zero point, from the two extremes, so they agree to the last bit.
osh_quantized osh_emit_dynamic_quantize(osh_site *site, osh_value *x) {
    osh_builder *builder = site->builder;
    osh_context *cx = site->cx;
    osh_value *extremes[2], *signs = osh_floats(cx, (float[]){1, -1}, 2);
    for (int i = 0; i < 2; i++) {
        osh_value *extreme =
            osh_emit_reduce(builder, i ? "ReduceMin" : "ReduceMax", x, osh_dims_between(0, x->rank), false);
        extremes[i] = osh_emit_reshape(builder, extreme, 1, &cx->one);
    }
    osh_value *reach =
        OSH_EMIT(builder, "Relu", OSH_EMIT(builder, "Mul", osh_emit_concat(builder, extremes, 2, 0), signs));
    osh_node *range = OSH_DRAFT(builder, "DynamicQuantizeLinear",
                                OSH_EMIT(builder, "Mul", osh_site_all_reduce(site, reach, OSH_MAXIMUM), signs));
    for (int i = 0; i <= ZERO_POINT; i++)
        osh_add_output(range, osh_value_new(cx, NULL));
    osh_finish(builder, range);
    osh_value *scale = osh_output(range, SCALE), *zero_point = osh_output(range, ZERO_POINT);
    return (osh_quantized){OSH_EMIT(builder, "QuantizeLinear", x, scale, zero_point), scale, zero_point};
}

void osh_preserve_int8_pairs(osh_factor *reduction, const osh_value *right_operand) {
    osh_context *cx = reduction->rule->cx;
    if (cx->provider != OSH_PROVIDER_CPU || right_operand->type != OSH_INT8)
        return;
    osh_expr pair_count = osh_div_exact(cx, reduction->size, osh_const(cx, 2));
    if (!pair_count) {
        reduction->fixed = "the CPU sums int8 products in pairs, and their number may be odd";
        return;
    }
    reduction->size = pair_count;
    OSH_EACH (place, reduction->places) {
        osh_segment block = place->block_count ? *place->blocks : (osh_segment){cx->one, cx->one};
        assert(place->block_count <= 1);
        block.grain = osh_affine(cx, block.grain, 2, 0);
        place->blocks = OSH_COPY(reduction->rule->arena, osh_segment, &block, 1);
        place->block_count = 1;
    }
}

void osh_couple_by_range(osh_factor *factor, void (*localize)(osh_site *)) {
    osh_couple(factor, UINT32_MAX, 1, localize);
}

static void localize_dynamic(osh_site *site) {
    osh_quantized result = osh_emit_dynamic_quantize(site, site->inputs[X]);
    osh_site_yield(site, X, result.values);
    osh_site_yield(site, SCALE, result.scale);
    osh_site_yield(site, ZERO_POINT, result.zero_point);
}

static void dynamic_rule(osh_rule *rule, const osh_node *node) {
    for (int dim = 0; dim < osh_input(node, X)->rank; dim++) {
        osh_factor *factor = osh_dim_factor(rule, "dimension", OSH_PARALLEL, X, dim);
        osh_place_at(factor, OSH_OUT(0), dim);
        osh_couple_by_range(factor, localize_dynamic);
    }
}

#define LINEAR(name, domain, flags, variant)                                                                           \
    {                                                                                                                  \
        name, domain, OSH_TAKES_EMPTY | (flags), variant, infer_linear, simplify_linear, linear_rule,                  \
            .splits = "any dimension; a blocked one by whole blocks"                                                   \
    }

const osh_op osh_quantize_ops[] = {
    LINEAR("QuantizeLinear", NULL, OSH_QUANTISES, QUANTIZE),
    LINEAR("QuantizeLinear", OSH_MICROSOFT, OSH_QUANTISES, QUANTIZE),
    LINEAR("DequantizeLinear", NULL, OSH_DEQUANTISES | OSH_NOT_FOLDED, DEQUANTIZE),
    LINEAR("DequantizeLinear", OSH_MICROSOFT, OSH_DEQUANTISES | OSH_NOT_FOLDED, DEQUANTIZE),
    {"DynamicQuantizeLinear", NULL, OSH_QUANTISES, 0, infer_dynamic, NULL, dynamic_rule,
     .splits = "any dimension; the ranks exchange their extremes"},
    {"DynamicQuantizeLSTM", OSH_MICROSOFT, OSH_QUANTISES, .splits = "nothing"},
    {0},
};
