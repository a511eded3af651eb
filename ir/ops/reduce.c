// The Reduce operators.
#include "ir/ops/common.h"
#include "ir/ops/cuda_kernels.h"

#include <math.h>

typedef enum meaning { SUM, SUM_OF_MAPPED, MEAN, MAX, MIN, PRODUCT, NORM, LOG_SUM, LOG_SUM_EXP } meaning;

static bool reduced_dims(const osh_node *node, uint32_t *dims) {
    int rank = osh_required(node, 0)->rank;
    if (!osh_axes_mask(node, 1, rank, dims))
        return false;
    if (!*dims && !osh_get_int(node, "noop_with_empty_axes", 0))
        *dims = osh_dims_between(0, rank);
    return true;
}

static bool keeps_dims(const osh_node *node) {
    return osh_get_int(node, "keepdims", 1);
}

static void fold_vector(const osh_node *node, osh_value *result) {
    osh_context *cx = node->cx;
    const osh_value *x = osh_input(node, 0);
    meaning what = (meaning)node->op->variant;
    if (!x->contents || x->rank != 1 || x->type != OSH_INT64 || (what != SUM && what != PRODUCT))
        return;
    osh_expr total = what == SUM ? cx->zero : cx->one;
    for (int i = 0; i < osh_contents_count(x); i++) {
        // ONNX Runtime's own result wraps or rounds beyond this.
        if ((1 + fabs((double)total->facts.low)) * fabs((double)x->contents[i]->facts.low) > 0x1p52)
            return;
        total = what == SUM ? osh_add(cx, total, x->contents[i]) : osh_mul(cx, total, x->contents[i]);
    }
    result->contents = osh_size_scalar(cx, total)->contents;
}

static bool infer_reduce(osh_node *node) {
    const osh_value *x = osh_required(node, 0);
    uint32_t reduced;
    osh_expr dims[OSH_MAX_RANK];
    int rank = 0;
    if (!reduced_dims(node, &reduced)) {
        osh_result(node, x->type, keeps_dims(node) ? x->rank : -1, NULL);
        return true;
    }
    for (int dim = 0; dim < x->rank; dim++)
        if (!(reduced >> dim & 1) || keeps_dims(node))
            dims[rank++] = reduced >> dim & 1 ? node->cx->one : x->dims[dim];
    osh_value *result = osh_result(node, x->type, rank, dims);
    if (reduced)
        fold_vector(node, result);
    return true;
}

osh_value *osh_emit_reduce(osh_builder *builder, const char *op_type, osh_value *x, uint32_t dims, bool keep_dims) {
    int64_t axes[OSH_MAX_RANK] = {0};
    int count = 0;
    for (int dim = 0; dim < x->rank; dim++)
        if (dims >> dim & 1)
            axes[count++] = dim;
    osh_node *node = OSH_DRAFT(builder, op_type, x);
    if (builder->cx->opset >= 18 || node->op->variant == SUM)
        osh_add_input(node, osh_ints(builder->cx, axes, count));
    else
        osh_set_ints(node, "axes", axes, count);
    osh_set_int(node, "keepdims", keep_dims);
    return osh_finish(builder, node);
}

static osh_value *emit_local(osh_site *site, const char *op_type, osh_value *x, bool keep_dims) {
    uint32_t reduced = 0;
    reduced_dims(site->node, &reduced);
    return osh_emit_reduce(site->builder, op_type, osh_emit_cast(site->builder, x, osh_accumulator_type(x->type)),
                           reduced, keep_dims);
}

// Each rank divides its sum by the whole count: a mean of means is wrong for uneven shards.
static void localize_mean(osh_site *site) {
    uint32_t reduced = 0;
    reduced_dims(site->node, &reduced);
    osh_value *sum = emit_local(site, "ReduceSum", site->inputs[0], keeps_dims(site->node));
    // ONNX Runtime's mean of nothing is 0.
    osh_expr elements = osh_max(site->cx, osh_elements_in(site->cx, osh_input(site->node, 0), reduced), site->cx->one);
    osh_value *count = osh_emit_count(site->builder, elements, sum->type);
    osh_yield_cast(site, 0, OSH_EMIT(site->builder, "Div", sum, count));
}

// Gathers one result from each rank, and reduces those.
static void localize_in_two_steps(osh_site *site) {
    const char *op_type = site->node->op_type;
    osh_value *own =
        emit_local(site, site->node->op->variant == LOG_SUM ? "ReduceSum" : op_type, site->inputs[0], true);
    osh_value *all =
        osh_emit_all_gather(site->builder, own, site->axis, site->factor->tag, osh_const(site->cx, site->axis.size));
    osh_yield_cast(site, 0, emit_local(site, op_type, all, keeps_dims(site->node)));
}

static void localize_log_sum_exp(osh_site *site) {
    osh_builder *builder = site->builder;
    osh_value *x = osh_emit_cast(builder, site->inputs[0], osh_accumulator_type(site->inputs[0]->type));
    osh_value *largest = osh_site_all_reduce(site, emit_local(site, "ReduceMax", x, true), OSH_MAXIMUM);
    osh_value *infinite = OSH_EMIT(builder, "IsInf", largest);
    osh_value *shift = OSH_EMIT(builder, "Where", infinite, osh_emit_scalar(builder, x->type, 0), largest);
    osh_value *powers = OSH_EMIT(builder, "Exp", OSH_EMIT(builder, "Sub", x, shift));
    osh_value *sum = osh_emit_all_reduce(builder, emit_local(site, "ReduceSum", powers, true), site->axis, OSH_SUM);
    osh_value *result = OSH_EMIT(builder, "Add", OSH_EMIT(builder, "Log", sum), shift);
    osh_yield_cast(site, 0, osh_emit_reshape(builder, result, site->outputs[0]->rank, site->outputs[0]->dims));
}

static void add_reduced_factor(osh_rule *rule, int dim, uint32_t reduced) {
    meaning what = (meaning)rule->node->op->variant;
    osh_factor *factor = osh_dim_factor(rule, "reduced dimension", OSH_REDUCTION, 0, dim);
    factor->reduction = what == MAX ? OSH_MAXIMUM : what == MIN ? OSH_MINIMUM : OSH_SUM;
    if (what == MEAN)
        factor->localize = localize_mean;
    if (what == LOG_SUM_EXP)
        osh_couple(factor, reduced, 2, localize_log_sum_exp);
    else if (what >= PRODUCT)
        osh_couple(factor, reduced, 1, localize_in_two_steps);
    if ((what == MEAN || what >= NORM) && !osh_dtype_is_float(osh_input(rule->node, 0)->type))
        factor->fixed = "integer results would be rounded on each rank";
}

static void reduce_rule(osh_rule *rule, const osh_node *node) {
    uint32_t reduced;
    if (!reduced_dims(node, &reduced)) {
        rule->limit = "its axes are known only at run time";
        return;
    }
    for (int dim = 0, out_dim = 0; dim < osh_input(node, 0)->rank; dim++) {
        if (reduced >> dim & 1)
            add_reduced_factor(rule, dim, reduced);
        else
            osh_place_at(osh_dim_factor(rule, "dimension", OSH_PARALLEL, 0, dim), OSH_OUT(0), out_dim);
        out_dim += !(reduced >> dim & 1) || keeps_dims(node);
    }
    if (node->op->variant == SUM)
        osh_add_linear(rule, 1, OSH_SUM);
}

bool osh_keep_empty_reduced_dims(osh_builder *builder, osh_node *node, uint32_t empty_dims) {
    uint32_t reduced;
    if (node->op->rule != reduce_rule || keeps_dims(node) || !reduced_dims(node, &reduced) || !(reduced & empty_dims))
        return false;
    osh_context *cx = builder->cx;
    const osh_value *x = osh_input(node, 0);
    osh_expr dims[OSH_MAX_RANK];
    int64_t axes[OSH_MAX_RANK];
    int axis_count = 0;
    for (int dim = 0; dim < x->rank; dim++) {
        dims[dim] = reduced >> dim & 1 ? cx->one : x->dims[dim];
        if (reduced >> dim & 1)
            axes[axis_count++] = dim;
    }
    osh_node *reduction = osh_node_copy(node);
    osh_set_int(reduction, "keepdims", 1);
    osh_value *kept = osh_finish_as(builder, reduction, x->type, x->rank, dims);
    osh_node *squeeze = OSH_DRAFT(builder, "Squeeze", kept, osh_ints(cx, axes, axis_count));
    osh_add_output(squeeze, osh_output(node, 0));
    osh_append_node(builder, squeeze);
    return true;
}

// ONNX Runtime ignores a negative axis when the input is empty.
static void make_axes_positive(osh_builder *builder, osh_node *node) {
    uint32_t listed;
    int64_t axes[OSH_MAX_RANK];
    int count = 0;
    if (!osh_axes_mask(node, 1, osh_input(node, 0)->rank, &listed) || !listed)
        return;
    for (int dim = 0; dim < OSH_MAX_RANK; dim++)
        if (listed >> dim & 1)
            axes[count++] = dim;
    if (osh_input(node, 1))
        osh_set_input(node, 1, osh_ints(builder->cx, axes, count));
    else
        osh_set_ints(node, "axes", axes, count);
}

#define REDUCE(name, flags, what, identity)                                                                            \
    {                                                                                                                  \
        name, NULL, flags, what, infer_reduce, make_axes_positive, reduce_rule,                                        \
            .of_nothing = (identity),                                                                                  \
            .splits = "any dimension; a reduced one leaves a partial result, or the ranks exchange theirs"             \
    }

const osh_op osh_reduce_ops[] = {
    REDUCE("ReduceSum", OSH_TAKES_EMPTY, SUM, 0),
    REDUCE("ReduceL1", OSH_TAKES_EMPTY, SUM_OF_MAPPED, 0),
    REDUCE("ReduceSumSquare", OSH_TAKES_EMPTY, SUM_OF_MAPPED, 0),
    REDUCE("ReduceMean", OSH_TAKES_EMPTY, MEAN, 0),
    REDUCE("ReduceMax", 0, MAX, -INFINITY),
    REDUCE("ReduceMin", 0, MIN, INFINITY),
    REDUCE("ReduceProd", 0, PRODUCT, 1),
    REDUCE("ReduceL2", 0, NORM, 0),
    REDUCE("ReduceLogSumExp", 0, LOG_SUM_EXP, -INFINITY),
    REDUCE("ReduceLogSum", 0, LOG_SUM, -INFINITY),
    {0},
};
