// Operators whose output's size depends on the data. Each rank filters its own range, and the finds are joined in
// order.
#include "ir/extent.h"
#include "ir/ops/position.h"
#include "ir/scratch.h"

#include <math.h>

static osh_value *gather_finds(osh_site *site, osh_value *own, int dim, osh_expr count) {
    return osh_emit_all_gather(site->builder, own, site->axis, dim, count);
}

// The node's output lists coordinates along `listed`. The one along the split dimension gets the rank's offset.
static void join_coordinates(osh_site *site, int listed) {
    osh_context *cx = site->cx;
    const osh_value *result = site->outputs[0];
    osh_value *own = osh_finish(site->builder, osh_site_draft(site));
    int count = (int)osh_const_value(result->dims[!listed]);
    osh_expr offsets[OSH_MAX_RANK];
    for (int i = 0; i < count; i++)
        offsets[i] = i == site->factor->tag ? osh_cut_range(cx, site->cut).begin : cx->zero;
    osh_value *offset = osh_sizes(cx, offsets, count);
    if (listed)
        offset = osh_emit_reshape(site->builder, offset, 2, (osh_expr[]){result->dims[0], cx->one});
    own = OSH_EMIT(site->builder, "Add", own, offset);
    osh_site_yield(site, 0, gather_finds(site, own, listed, result->dims[listed]));
}

static osh_factor *add_range(osh_rule *rule, const char *name, int dim, void (*localize)(osh_site *)) {
    osh_factor *factor = osh_dim_factor(rule, name, OSH_COUPLED, 0, dim);
    factor->demands = OSH_CONTIGUOUS;
    osh_couple(factor, 0, 1, localize);
    return factor;
}

// ONNX Runtime treats a scalar as a vector, unlike the standard.
static bool infer_nonzero(osh_node *node) {
    int rank = osh_required(node, 0)->rank;
    osh_result(node, OSH_INT64, 2, (osh_expr[]){rank ? osh_const(node->cx, rank) : NULL, NULL});
    return true;
}

static void localize_nonzero(osh_site *site) {
    join_coordinates(site, 1);
}

static void nonzero_rule(osh_rule *rule, const osh_node *node) {
    if (osh_input(node, 0)->rank)
        add_range(rule, "leading dimension", osh_leading_dim(osh_input(node, 0)), localize_nonzero);
}

static void localize_suppression(osh_site *site) {
    join_coordinates(site, 0);
}

static void suppression_rule(osh_rule *rule, const osh_node *node) {
    (void)node;
    osh_place_at(add_range(rule, "batch", 0, localize_suppression), 1, 0);
}

static void localize_unique(osh_site *site) {
    osh_value *own = osh_finish(site->builder, osh_site_draft(site));
    site->inputs[0] = gather_finds(site, own, 0, NULL);
    osh_bind_unknown_sizes(site->cx, site->inputs[0]);
    osh_site_copy(site);
}

static void unique_rule(osh_rule *rule, const osh_node *node) {
    const osh_value *x = osh_input(node, 0);
    for (int i = 1; i < node->outputs.count; i++)
        if (osh_output(node, i))
            rule->limit = "its indices and counts need all of its input";
    if (osh_find_attr(node, "axis", OSH_ATTR_INT))
        rule->limit = "it compares whole slices";
    if (!rule->limit && x->rank)
        add_range(rule, "leading dimension", osh_leading_dim(x), localize_unique);
}

static bool infer_compress(osh_node *node) {
    const osh_value *x = osh_required(node, 0);
    bool flattens = !osh_find_attr(node, "axis", OSH_ATTR_INT);
    osh_result(node, x->type, flattens ? 1 : x->rank, flattens ? NULL : x->dims)
        ->dims[flattens ? 0 : osh_axis_attr(node, 0)] = NULL;
    return true;
}

static void compress_rule(osh_rule *rule, const osh_node *node) {
    if (osh_find_attr(node, "axis", OSH_ATTR_INT))
        osh_parallel_except(rule, 1U << osh_axis_attr(node, 0));
    // The CUDA kernel fails on an empty tensor, and the node cannot be skipped, since it determines a size.
    for (int i = 0; node->cx->provider != OSH_PROVIDER_CPU && i < rule->factors.count; i++)
        rule->factors.items[i]->demands |= OSH_NONEMPTY;
    osh_add_movement(rule, 1);
}

// Each of these is expected to find all that it can.
static void expect_nonzero(osh_sizer *sizer, const osh_node *node) {
    osh_extent x = osh_extent_of(sizer, osh_input(node, 0));
    if (x.members)
        osh_expect(sizer, osh_output(node, 0),
                   osh_shaped((osh_extent){.rank = 2, .dims = {OSH_MAX(x.rank, 1), x.elements}}));
}

// The positions are listed first, and then transposed.
static void nonzero_scratch(osh_scratch *scratch) {
    osh_take(scratch, osh_local_elements(scratch, 0, 0) * osh_required(scratch->node, 0)->rank * sizeof(int64_t));
}

static void expect_suppression(osh_sizer *sizer, const osh_node *node) {
    osh_extent scores = osh_extent_of(sizer, osh_input(node, 1));
    const osh_value *most = osh_input(node, 2);
    if (scores.rank != 3)
        return;
    if (most && most->contents && osh_contents_count(most) == 1)
        scores.dims[2] = fmin(scores.dims[2], osh_evaluate(&sizer->at, most->contents[0]));
    osh_expect(sizer, osh_output(node, 0),
               osh_shaped((osh_extent){.rank = 2, .dims = {osh_shaped(scores).elements, 3}}));
}

static void expect_kept(osh_sizer *sizer, const osh_node *node) {
    OSH_EACH (output, node->outputs)
        osh_expect(sizer, *output, osh_extent_of(sizer, osh_input(node, 0)));
}

const osh_op osh_filter_ops[] = {
    {"NonZero", NULL, OSH_TAKES_EMPTY, .infer = infer_nonzero, .rule = nonzero_rule,
     .splits = "the first dimension above 1; the finds are gathered", .scratch = nonzero_scratch,
     .expect = expect_nonzero},
    {"NonMaxSuppression", NULL, OSH_TAKES_EMPTY, .rule = suppression_rule, .splits = "batch; the finds are gathered",
     .expect = expect_suppression},
    {"Unique", NULL, OSH_TAKES_EMPTY, .rule = unique_rule,
     .splits = "the first dimension above 1, if it flattens and gives values only", .expect = expect_kept},
    {"Compress", NULL, OSH_TAKES_EMPTY, .infer = infer_compress, .rule = compress_rule,
     .splits = "any dimension but the axis", .expect = expect_kept},
    {0},
};
