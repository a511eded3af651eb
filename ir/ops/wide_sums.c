#include "ir/ops/wide_sums.h"

#include "ir/ops/common.h"
#include "ir/ops/wide_matmul.h"

osh_dtype osh_partial_sum_type(const osh_context *cx, osh_dtype type) {
    return cx->half_sums ? type : osh_accumulator_type(type);
}

osh_value *osh_widen(osh_builder *builder, osh_value *x) {
    return x ? osh_emit_cast(builder, x, osh_partial_sum_type(builder->cx, x->type)) : NULL;
}

static bool makes_sum(const osh_site *site, const osh_strategy *strategy, int output) {
    return osh_output(site->node, output) &&
           osh_same_layout(osh_operand_layout(strategy, OSH_OUT(output)), osh_partial(OSH_SUM));
}

// One rank has each element of its result and the others zeros, which is exact in any type.
static bool is_lookup(const osh_node *node) {
    return node && node->op->flags & OSH_READS_SOME;
}

bool osh_has_wide_parts(const osh_context *cx, const osh_value *value) {
    return osh_partial_sum_type(cx, value->type) != value->type && !is_lookup(value->producer);
}

static bool runs_wide(const osh_site *site, const osh_strategy *strategy) {
    if (strategy->factor && is_lookup(site->node))
        return false;
    for (int i = 0; i < site->node->outputs.count; i++) {
        const osh_value *output = osh_output(site->node, i);
        if (makes_sum(site, strategy, i) && osh_partial_sum_type(site->cx, output->type) != output->type)
            return true;
    }
    return false;
}

osh_upcast_method osh_choose_upcast_method(const osh_site *site, const osh_strategy *strategy, bool has_weights) {
    if (!runs_wide(site, strategy))
        return OSH_UPCAST_NOTHING;
    if (!site->cx->keeps_half_weights || !strategy->factor)
        return OSH_UPCAST_INPUTS;
    if (osh_has_wide_matmul_form(site))
        return OSH_UPCAST_PRODUCT;
    return has_weights ? OSH_UPCAST_OUTPUTS : OSH_UPCAST_INPUTS;
}

void osh_begin_upcast(osh_site *site, osh_upcast_method method) {
    for (int i = 0; i < site->node->inputs.count; i++) {
        if (method == OSH_UPCAST_INPUTS)
            site->inputs[i] = osh_widen(site->builder, site->inputs[i]);
        else if (method == OSH_UPCAST_OUTPUTS && site->inputs[i]) // a bias may be a float32 partial sum
            site->inputs[i] = osh_emit_cast(site->builder, site->inputs[i], osh_input(site->node, i)->type);
    }
    for (int i = 0; (method == OSH_UPCAST_INPUTS || method == OSH_UPCAST_PRODUCT) && i < site->node->outputs.count;
         i++) {
        osh_value *output = site->outputs[i];
        if (output)
            output->type = osh_partial_sum_type(site->cx, output->type);
    }
}

// A later axis may pass its own partial sums through, so that one collective serves both axes.
static void add_upcast_factors(osh_rule *rule, const osh_node *node) {
    (void)node;
    osh_parallel_except(rule, 0);
    osh_add_linear(rule, 1, OSH_SUM);
}

static const osh_op PARTIAL_SUM_UPCAST = {
    .name = "Cast", .flags = OSH_TAKES_EMPTY | OSH_POINTWISE | OSH_CONVERTS, .rule = add_upcast_factors};

bool osh_is_partial_sum_upcast(const osh_node *node) {
    return node->op == &PARTIAL_SUM_UPCAST;
}

// Replaces output `index` of `site` with its Cast to `type`, which takes over its name.
static void cast_output(osh_site *site, int index, osh_dtype type) {
    osh_value *source = site->outputs[index];
    site->outputs[index] = osh_value_copy(site->cx, source);
    site->outputs[index]->type = type;
    source->name = NULL;
    source->original = NULL;
    source->loaded = NULL;
    osh_yield_cast(site, index, source);
}

void osh_end_upcast(osh_site *site, const osh_strategy *strategy, osh_upcast_method method) {
    for (int i = 0; method != OSH_UPCAST_NOTHING && i < site->node->outputs.count; i++) {
        osh_value *output = site->outputs[i];
        if (!output)
            continue;
        if (output->producer->op->flags & OSH_CONVERTS) // a cast to the same type passes parts on
            osh_set_int(output->producer, "to", output->type);
        osh_dtype type = osh_output(site->node, i)->type;
        if (makes_sum(site, strategy, i))
            type = osh_partial_sum_type(site->cx, type);
        if (output->type == type)
            continue;
        cast_output(site, i, type);
        if (method == OSH_UPCAST_OUTPUTS)
            site->outputs[i]->producer->op = &PARTIAL_SUM_UPCAST;
    }
}
