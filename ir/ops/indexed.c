// Reading and writing at computed positions: GatherElements, GatherND and the Scatter family.
#include "ir/ops/gather.h"
#include "ir/ops/position.h"

#include <string.h>

enum { DATA, INDICES, UPDATES };
// Whether an index is one number along an axis, or a tuple in the last dimension of the indices.
enum { ELEMENTS, TUPLES };

static int batch_dims(const osh_node *node) {
    return osh_checked_axis(node, osh_get_int(node, "batch_dims", 0), osh_required(node, INDICES)->rank);
}

// How many dimensions a tuple indexes, or -1 if that is unknown or impossible.
static int tuple_length(const osh_node *node) {
    const osh_value *indices = osh_required(node, INDICES);
    osh_expr length = indices->rank ? indices->dims[indices->rank - 1] : NULL;
    if (!length || !osh_is_const(length) || osh_const_value(length) > osh_required(node, DATA)->rank - batch_dims(node))
        return -1;
    return (int)osh_const_value(length);
}

// Makes the indices local along the split dimension, and returns where they fall in this rank's part. The others
// become `elsewhere`, and one that is out of range stays so.
static osh_value *localize_indices(osh_site *site, osh_expr elsewhere) {
    osh_builder *builder = site->builder;
    osh_context *cx = site->cx;
    osh_value *all = site->inputs[INDICES], *held, *parts[OSH_MAX_RANK] = {all};
    int count = 1, own = 0, last = all->rank - 1;
    if (site->node->op->variant == TUPLES) {
        count = tuple_length(site->node);
        own = site->factor->tag - batch_dims(site->node);
        for (int i = 0; i < count; i++)
            parts[i] = osh_emit_slice(builder, all, last, (osh_range){osh_const(cx, i), osh_const(cx, i + 1)});
    }
    parts[own] = osh_localize_indices(site, parts[own], &held);
    if (elsewhere != cx->zero)
        parts[own] = OSH_EMIT(builder, "Where", held, parts[own],
                              OSH_EMIT(builder, "Add", parts[own], osh_size_scalar(cx, elsewhere)));
    site->inputs[INDICES] = osh_emit_concat(builder, parts, count, last);
    return osh_emit_reshape(builder, held, all->rank - (site->node->op->variant == TUPLES), all->dims);
}

static void localize_lookup(osh_site *site) {
    osh_value *held = localize_indices(site, site->cx->zero);
    osh_value *found = osh_finish_as(site->builder, osh_site_draft(site), site->outputs[0]->type,
                                     site->outputs[0]->rank, site->outputs[0]->dims);
    osh_site_yield(site, 0, osh_mask_lookup(site, found, held, 0));
}

static void add_looked_up(osh_rule *rule, int dim) {
    osh_factor *factor = osh_dim_factor(rule, "indexed dimension", OSH_REDUCTION, DATA, dim);
    factor->demands = OSH_CONTIGUOUS | OSH_NONEMPTY;
    factor->localize = localize_lookup;
    if (!osh_dtype_is_ordinary(osh_input(rule->node, DATA)->type))
        factor->fixed = "its element type cannot be summed";
}

static bool infer_gather_elements(osh_node *node) {
    const osh_value *indices = osh_required(node, INDICES);
    const osh_value *data = osh_required(node, DATA);
    if (data->rank != indices->rank)
        osh_reject(node, "its inputs have %d and %d dimensions", data->rank, indices->rank);
    osh_result(node, data->type, indices->rank, indices->dims);
    return true;
}

static osh_tile reach_same_range(const osh_factor *factor, int input, osh_range owned) {
    (void)factor, (void)input;
    return (osh_tile){owned, owned, true};
}

static void gather_elements_rule(osh_rule *rule, const osh_node *node) {
    const osh_value *data = osh_input(node, DATA);
    int axis = osh_axis_attr(node, 0);
    for (int dim = 0; dim < data->rank; dim++) {
        osh_factor *factor = osh_dim_factor(rule, dim == axis ? "indices" : "dimension", OSH_PARALLEL, OSH_OUT(0), dim);
        osh_place_at(factor, INDICES, dim);
        if (dim != axis && data->dims[dim] == factor->size) {
            osh_place_at(factor, DATA, dim);
        } else if (dim != axis) { // the indices may cover only the start of the data
            factor->kind = OSH_WINDOW;
            factor->reach = reach_same_range;
            osh_place_window(factor, DATA, dim);
        }
    }
    add_looked_up(rule, axis);
    osh_add_movement(rule, 1 << DATA);
}

// The factors of the dimensions that tuples leave to be taken whole. They end `slices`, the other operand that has
// them.
static bool add_slice_factors(osh_rule *rule, int slices) {
    const osh_node *node = rule->node;
    int length = tuple_length(node), rank = osh_input(node, DATA)->rank;
    if (length < 0) {
        rule->limit = "the length of its index tuples is known only at run time";
        return false;
    }
    for (int dim = batch_dims(node) + length; dim < rank; dim++) {
        osh_factor *factor = osh_dim_factor(rule, "dimension", OSH_PARALLEL, DATA, dim);
        osh_place_at(factor, slices, dim - rank);
        if (slices != OSH_OUT(0))
            osh_place_at(factor, OSH_OUT(0), dim);
    }
    return true;
}

static void gather_tuples_rule(osh_rule *rule, const osh_node *node) {
    if (!add_slice_factors(rule, OSH_OUT(0)))
        return;
    int batch = batch_dims(node);
    for (int dim = 0; dim < osh_input(node, INDICES)->rank - 1; dim++) {
        osh_factor *factor = osh_dim_factor(rule, dim < batch ? "batch" : "indices", OSH_PARALLEL, INDICES, dim);
        osh_place_at(factor, OSH_OUT(0), dim);
        if (dim >= batch)
            continue;
        osh_place_at(factor, DATA, dim);
        // ONNX Runtime lets several batches of indices share one of the data.
        if (memcmp(osh_input(node, DATA)->dims, osh_input(node, INDICES)->dims, (size_t)batch * sizeof(osh_expr)) != 0)
            factor->fixed = "the batches of its data and its indices are not known to be equal";
    }
    for (int i = 0; i < tuple_length(node); i++)
        add_looked_up(rule, batch + i);
    osh_add_movement(rule, 1 << DATA);
}

// The updates that belong to other ranks go into a spare position at the end, which is then dropped.
static void localize_written(osh_site *site) {
    osh_builder *builder = site->builder;
    osh_context *cx = site->cx;
    int dim = site->factor->tag;
    osh_value *data = site->inputs[DATA], *shape = osh_value_like(cx, data);
    shape->dims[dim] = cx->one;
    localize_indices(site, site->cut->local_size);
    osh_value *parts[] = {data, osh_emit_fill(builder, data->type, 0, data->rank, shape->dims)};
    site->inputs[DATA] = osh_emit_concat(builder, parts, 2, dim);
    osh_value *written = osh_finish(builder, osh_site_draft(site));
    osh_site_yield(site, 0, osh_emit_slice(builder, written, dim, (osh_range){cx->zero, site->cut->local_size}));
}

static void add_written(osh_rule *rule, int dim) {
    osh_factor *factor = osh_add_positions(rule, "indexed dimension", dim, localize_written);
    if (!osh_dtype_is_ordinary(osh_input(rule->node, DATA)->type))
        factor->fixed = "its element type cannot be padded";
}

// Only updates that are added up can be shared out: the others depend on their order.
static void add_updates(osh_rule *rule, int dim) {
    osh_dtype type = osh_input(rule->node, DATA)->type;
    if (strcmp(osh_get_string(rule->node, "reduction", ""), "add") != 0 || !osh_dtype_is_ordinary(type) ||
        type == OSH_BOOL)
        return;
    osh_factor *factor = osh_dim_factor(rule, "updates", OSH_REDUCTION, INDICES, dim);
    osh_place_at(factor, UPDATES, dim);
    factor->added_once = 1 << DATA;
}

static void scatter_elements_rule(osh_rule *rule, const osh_node *node) {
    const osh_value *data = osh_input(node, DATA), *indices = osh_required(node, INDICES);
    int axis = osh_axis_attr(node, 0);
    for (int dim = 0; dim < data->rank; dim++) {
        if (dim == axis)
            continue;
        osh_factor *factor = osh_dim_factor(rule, "dimension", OSH_PARALLEL, OSH_OUT(0), dim);
        for (int input = DATA; input <= UPDATES; input++)
            osh_place_at(factor, input, dim);
        if (dim >= indices->rank || indices->dims[dim] != data->dims[dim])
            factor->fixed = "its indices may cover only a part of its data";
    }
    add_written(rule, axis);
    add_updates(rule, axis);
}

static void scatter_tuples_rule(osh_rule *rule, const osh_node *node) {
    if (!add_slice_factors(rule, UPDATES))
        return;
    for (int dim = 0; dim < tuple_length(node); dim++)
        add_written(rule, dim);
    for (int dim = 0; dim < osh_input(node, INDICES)->rank - 1; dim++)
        add_updates(rule, dim);
}

static void cache_rule(osh_rule *rule, const osh_node *node) {
    enum { CACHE, UPDATE, WRITE_INDICES };
    for (int dim = 0, axis = osh_axis_attr(node, -2); dim < osh_input(node, CACHE)->rank; dim++) {
        if (dim == axis)
            continue;
        osh_factor *factor = osh_dim_factor(rule, dim ? "dimension" : "batch", OSH_PARALLEL, CACHE, dim);
        osh_place_at(factor, UPDATE, dim);
        osh_place_at(factor, OSH_OUT(0), dim);
        if (!dim)
            osh_place_at(factor, WRITE_INDICES, 0);
    }
}

// An index counts through the whole output, and may point into any image, so every rank sees them all.
static void localize_unpool(osh_site *site) {
    osh_builder *builder = site->builder;
    osh_context *cx = site->cx;
    const osh_value *result = site->outputs[0];
    osh_expr stride = osh_elements_in(cx, result, ~osh_dims_between(0, site->factor->tag + 1));
    osh_expr given = osh_elements(cx, site->inputs[DATA]), own = osh_elements(cx, result),
             room = osh_affine(cx, own, 1, 1);
    osh_value *first = osh_size_scalar(cx, osh_mul(cx, osh_cut_range(cx, site->cut).begin, stride)),
              *spare = osh_size_scalar(cx, own), *values = osh_emit_reshape(builder, site->inputs[DATA], 1, &given);
    osh_value *indices = OSH_EMIT(builder, "Sub", osh_emit_reshape(builder, site->inputs[INDICES], 1, &given), first);
    osh_value *before = OSH_EMIT(builder, "Less", indices, osh_size_scalar(cx, cx->zero));
    osh_value *outside = OSH_EMIT(builder, "Or", before, OSH_EMIT(builder, "Greater", indices, spare));
    indices = OSH_EMIT(builder, "Where", outside, spare, indices);
    osh_value *written =
        OSH_EMIT(builder, "ScatterElements", osh_emit_fill(builder, result->type, 0, 1, &room), indices, values);
    written = osh_emit_slice(builder, written, 0, (osh_range){cx->zero, own});
    osh_site_yield(site, 0, osh_emit_reshape(builder, written, result->rank, result->dims));
}

static void unpool_rule(osh_rule *rule, const osh_node *node) {
    if (osh_input(node, 2) || osh_makes_size(node)) {
        rule->limit = "its output's shape is given apart, or known only at run time";
        return;
    }
    osh_factor *factor = osh_dim_factor(rule, "planes", OSH_PARALLEL, OSH_OUT(0), osh_leading_dim(osh_output(node, 0)));
    factor->demands = OSH_CONTIGUOUS;
    factor->localize = localize_unpool;
}

#define LOOKUP_SPLITS "any dimension of the indices or the data; an indexed one leaves a partial sum"
#define SCATTER_SPLITS "any dimension of the data, indexed ones too; the updates, if they are added"

const osh_op osh_indexed_ops[] = {
    {"GatherElements", NULL, OSH_READS_SOME, ELEMENTS, infer_gather_elements, NULL, gather_elements_rule,
     .splits = LOOKUP_SPLITS},
    {"GatherND", NULL, OSH_READS_SOME, TUPLES, NULL, NULL, gather_tuples_rule, .splits = LOOKUP_SPLITS},
    {"ScatterElements", NULL, OSH_TAKES_EMPTY, ELEMENTS, osh_infer_like_input, NULL, scatter_elements_rule,
     .splits = SCATTER_SPLITS},
    {"ScatterND", NULL, OSH_TAKES_EMPTY, TUPLES, osh_infer_like_input, NULL, scatter_tuples_rule,
     .splits = SCATTER_SPLITS},
    {"TensorScatter", .flags = OSH_TAKES_EMPTY, .infer = osh_infer_like_input, .rule = cache_rule,
     .splits = "any dimension but the sequence"},
    {"MaxUnpool", .rule = unpool_rule, .splits = "the output's first dimension above 1"},
    {0},
};
