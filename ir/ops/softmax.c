// Softmax and LogSoftmax.
#include "ir/ops/softmax.h"

#include "ir/ops/common.h"
#include "ir/scratch.h"

enum { PLAIN, LOGARITHM };

osh_value *osh_emit_softmax(osh_site *site, bool logarithm) {
    osh_builder *builder = site->builder;
    uint32_t axis = 1U << site->factor->tag;
    osh_value *x = osh_emit_cast(builder, site->inputs[0], osh_accumulator_type(site->inputs[0]->type));
    osh_value *largest = osh_site_all_reduce(site, osh_emit_reduce(builder, "ReduceMax", x, axis, true), OSH_MAXIMUM);
    osh_value *shifted = OSH_EMIT(builder, "Sub", x, largest), *powers = OSH_EMIT(builder, "Exp", shifted);
    osh_value *sum = osh_site_all_reduce(site, osh_emit_reduce(builder, "ReduceSum", powers, axis, true), OSH_SUM);
    return logarithm ? OSH_EMIT(builder, "Sub", shifted, OSH_EMIT(builder, "Log", sum))
                     : OSH_EMIT(builder, "Div", powers, sum);
}

static void localize_along_axis(osh_site *site) {
    osh_yield_cast(site, 0, osh_emit_softmax(site, site->node->op->variant == LOGARITHM));
}

static void softmax_rule(osh_rule *rule, const osh_node *node) {
    int axis = osh_axis_attr(node, -1);
    osh_parallel_except(rule, 1U << axis);
    osh_factor *factor = osh_dim_factor(rule, "normalised dimension", OSH_COUPLED, 0, axis);
    osh_place_at(factor, OSH_OUT(0), axis);
    osh_couple(factor, 1U << axis, 2, localize_along_axis);
}

// Any axis but the last is transposed there and back.
static void softmax_scratch(osh_scratch *scratch) {
    int64_t axis = osh_get_int(scratch->node, "axis", -1);
    if (axis == -1 || axis == osh_required(scratch->node, 0)->rank - 1)
        return;
    osh_take_copy(scratch);
    osh_take_copy(scratch);
}

const osh_op osh_softmax_ops[] = {
    {"Softmax", NULL, OSH_TAKES_EMPTY, PLAIN, osh_infer_like_input, NULL, softmax_rule,
     .splits = "any dimension; along the axis, the ranks exchange their maxima and sums", .scratch = softmax_scratch},
    {"LogSoftmax", NULL, OSH_TAKES_EMPTY, LOGARITHM, osh_infer_like_input, NULL, softmax_rule,
     .scratch = softmax_scratch},
    {0},
};
