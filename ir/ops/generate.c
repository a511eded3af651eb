// Operators that read a shape, or make a tensor from one.
#include "ir/extent.h"
#include "ir/ops/common.h"

static int clamp_dim(int64_t dim, int rank) {
    return (int)OSH_MIN(OSH_MAX(dim < 0 ? dim + rank : dim, 0), rank);
}

static bool infer_shape(osh_node *node) {
    const osh_value *x = osh_required(node, 0);
    int start = clamp_dim(osh_get_int(node, "start", 0), x->rank),
        end = clamp_dim(osh_get_int(node, "end", x->rank), x->rank);
    const osh_value *sizes = osh_sizes(node->cx, x->dims + start, OSH_MAX(end - start, 0));
    osh_result(node, OSH_INT64, 1, sizes->dims)->contents = sizes->contents;
    return true;
}

static bool infer_size(osh_node *node) {
    osh_result(node, OSH_INT64, 0, NULL)->contents =
        osh_size_scalar(node->cx, osh_elements(node->cx, osh_required(node, 0)))->contents;
    return true;
}

// The shape operand, whose index is the variant, becomes the local shape.
static void localize_shape_operand(osh_site *site) {
    site->inputs[site->node->op->variant] = osh_sizes(site->cx, site->outputs[0]->dims, site->outputs[0]->rank);
    osh_site_copy(site);
}

static bool infer_constant_of_shape(osh_node *node) {
    const osh_value *shape = osh_required(node, 0);
    const osh_attr *element = osh_find_attr(node, "value", OSH_ATTR_TENSOR);
    if (!shape->contents || (element && osh_weight_elements(element->tensor) != 1))
        return false;
    osh_value *result =
        osh_result(node, element ? element->tensor->type : OSH_FLOAT32, osh_contents_count(shape), shape->contents);
    if (element)
        osh_view_contents(node->cx, result, osh_weight_value(node->cx, NULL, element->tensor), 0,
                          (int64_t[OSH_MAX_RANK]){0});
    return true;
}

static void constant_of_shape_rule(osh_rule *rule, const osh_node *node) {
    if (!osh_input(node, 0)->contents)
        rule->limit = "its shape is known only at run time";
    for (int dim = 0; !rule->limit && dim < osh_output(node, 0)->rank; dim++)
        osh_dim_factor(rule, "dimension", OSH_PARALLEL, OSH_OUT(0), dim);
}

static bool infer_expand(osh_node *node) {
    const osh_value *x = osh_required(node, 0), *shape = osh_required(node, 1);
    if (!shape->contents)
        return false;
    osh_expr dims[OSH_MAX_RANK];
    int rank = osh_broadcast_into(node, dims, 0, x->dims, x->rank);
    rank = osh_broadcast_into(node, dims, rank, shape->contents, osh_contents_count(shape));
    osh_value *result = osh_result(node, x->type, rank, dims);
    int count = x->contents ? osh_allot_contents(node->cx, result) : 0;
    for (int i = 0; i < count; i++)
        result->contents[i] = osh_broadcast_element(x, result, i);
    return true;
}

static void expand_rule(osh_rule *rule, const osh_node *node) {
    int rank = osh_output(node, 0)->rank;
    if (!osh_input(node, 1)->contents) {
        rule->limit = "its shape is known only at run time";
        return;
    }
    for (int dim = 0; dim < rank; dim++)
        osh_place_broadcast(osh_dim_factor(rule, "dimension", OSH_PARALLEL, OSH_OUT(0), dim), 0, dim - rank);
    osh_add_movement(rule, 1);
}

// Whether Range's start, limit and step are known, and the step has a known sign.
static bool is_known_range(const osh_node *node) {
    for (int i = 0; i < 3; i++)
        if (!osh_required(node, i)->contents || osh_contents_count(osh_input(node, i)) != 1)
            return false;
    osh_expr step = osh_input(node, 2)->contents[0];
    return step->facts.low > 0 || step->facts.high < 0;
}

static osh_expr range_element(const osh_node *node, osh_expr index) {
    return osh_add(node->cx, osh_input(node, 0)->contents[0],
                   osh_mul(node->cx, index, osh_input(node, 2)->contents[0]));
}

static bool infer_range(osh_node *node) {
    osh_context *cx = node->cx;
    if (!is_known_range(node))
        return false;
    osh_expr step = osh_input(node, 2)->contents[0];
    osh_expr span = osh_sub(cx, osh_input(node, 1)->contents[0], osh_input(node, 0)->contents[0]);
    int sign = step->facts.low > 0 ? 1 : -1;
    osh_expr length =
        osh_max(cx, osh_div_ceil(cx, osh_affine(cx, span, sign, 0), osh_affine(cx, step, sign, 0)), cx->zero);
    osh_value *result = osh_result(node, osh_input(node, 0)->type, 1, &length);
    for (int i = 0, count = osh_allot_contents(cx, result); i < count; i++)
        result->contents[i] = range_element(node, osh_const(cx, i));
    return true;
}

// ONNX Runtime runs Range on vectors of one, but refuses to load it once it can see that they are vectors.
static void make_bounds_scalar(osh_builder *builder, osh_node *node) {
    OSH_EACH (bound, node->inputs)
        if (*bound && (*bound)->rank == 1)
            *bound = OSH_EMIT(builder, "Reshape", *bound, osh_sizes(builder->cx, NULL, 0));
}

static void range_rule(osh_rule *rule, const osh_node *node) {
    if (is_known_range(node))
        osh_dim_factor(rule, "positions", OSH_PARALLEL, OSH_OUT(0), 0)->demands = OSH_CONTIGUOUS;
    else
        rule->limit = "its bounds are not integers known before the run";
}

static void localize_range(osh_site *site) {
    osh_range owned = osh_cut_range(site->cx, site->cut);
    for (int i = 0; i < 2; i++) {
        site->inputs[i] = osh_size_scalar(site->cx, range_element(site->node, i ? owned.end : owned.begin));
        site->inputs[i]->type = site->outputs[0]->type;
    }
    osh_site_copy(site);
}

static void expect_shape(osh_sizer *sizer, const osh_node *node) {
    osh_expect(sizer, osh_output(node, 0), osh_shaped((osh_extent){.rank = 1, .dims = {OSH_MAX_RANK}}));
}

const osh_op osh_generate_ops[] = {
    {"Shape", NULL, OSH_VIEW | OSH_TAKES_EMPTY, .infer = infer_shape,
     .splits = "nothing: it gives the whole tensor's, with no communication", .expect = expect_shape},
    {"Size", NULL, OSH_VIEW | OSH_TAKES_EMPTY, .infer = infer_size},
    {"ConstantOfShape", NULL, OSH_TAKES_EMPTY, 0, infer_constant_of_shape, NULL, constant_of_shape_rule,
     localize_shape_operand, .splits = "any dimension"},
    {"Expand", NULL, OSH_TAKES_EMPTY, 1, infer_expand, NULL, expand_rule, localize_shape_operand,
     .splits = "any dimension"},
    {"Range", NULL, OSH_TAKES_EMPTY, 0, infer_range, make_bounds_scalar, range_rule, localize_range,
     .splits = "positions, if its bounds are integers that follow from sizes"},
    {0},
};
