#include "ir/builder.h"

#include <math.h>
#include <string.h>

// A longer size gets a symbol of its own, which keeps every expression small.
enum { LONGEST_SIZE = 400 };

osh_node *osh_draft(osh_builder *builder, const char *op_type, osh_value *const *inputs, int count) {
    osh_node *node = osh_node_new(builder->cx, "", op_type);
    for (int i = 0; i < count; i++)
        osh_add_input(node, inputs[i]);
    return node;
}

void osh_append_node(osh_builder *builder, osh_node *node) {
    OSH_PUSH(builder->cx->arena, &builder->graph->nodes, node);
}

void osh_bind_unknown_sizes(osh_context *cx, osh_value *value) {
    for (int dim = 0; dim < value->rank; dim++) {
        osh_expr size = value->dims[dim];
        if (size && (size->facts.length <= LONGEST_SIZE || size->facts.axes))
            continue;
        value->dims[dim] = osh_symbol_expr(cx, NULL);
        osh_as_symbol(value->dims[dim])->abbreviates = size;
        value->binds |= 1U << dim;
    }
}

static bool inputs_have_ranks(const osh_node *node) {
    OSH_EACH (input, node->inputs)
        if (*input && ((*input)->rank < 0 || (*input)->type == OSH_UNTYPED))
            return false;
    return true;
}

static void infer(osh_node *node) {
    if (node->op->infer && (node->op->flows || inputs_have_ranks(node)) && node->op->infer(node))
        return;
    node->cx->infer_foreign(node, node->cx->loader);
}

// Whether every output is a constant now. If only some are, none is.
static bool fold(osh_node *node) {
    bool known = true;
    OSH_EACH (output, node->outputs) {
        known &= !*output || (*output)->contents;
        for (int i = 0; known && *output && i < osh_contents_count(*output); i++)
            known = (*output)->contents[i]->facts.length <= LONGEST_SIZE;
    }
    OSH_EACH (output, node->outputs) {
        if (*output && known)
            (*output)->producer = NULL;
        else if (*output)
            (*output)->contents = NULL;
    }
    return known;
}

osh_value *osh_finish(osh_builder *builder, osh_node *node) {
    if (!node->outputs.count)
        osh_add_output(node, osh_value_new(builder->cx, NULL));
    infer(node);
    if (fold(node))
        return osh_output(node, 0);
    if (node->op->simplify && (node->op->flags & OSH_ANY_INPUTS || inputs_have_ranks(node)))
        node->op->simplify(builder, node);
    osh_append_node(builder, node);
    OSH_EACH (output, node->outputs)
        if (*output)
            osh_bind_unknown_sizes(builder->cx, *output);
    return osh_output(node, 0);
}

osh_value *osh_finish_as(osh_builder *builder, osh_node *node, osh_dtype type, int rank, const osh_expr *dims) {
    osh_value *output = osh_value_new(builder->cx, NULL);
    osh_set_type(builder->cx, output, type, rank, dims);
    osh_add_output(node, output);
    osh_append_node(builder, node);
    return output;
}

osh_value *osh_finish_resized(osh_builder *builder, osh_node *node, const osh_value *like, int dim, osh_expr size) {
    osh_value *output = osh_finish_as(builder, node, like->type, like->rank, like->dims);
    output->dims[dim] = size;
    return output;
}

osh_value *osh_sizes(osh_context *cx, const osh_expr *sizes, int count) {
    osh_value *value = osh_value_new(cx, NULL);
    osh_set_type(cx, value, OSH_INT64, 1, (osh_expr[]){osh_const(cx, count)});
    value->contents = OSH_COPY(cx->arena, osh_expr, sizes, count);
    return value;
}

osh_value *osh_size_scalar(osh_context *cx, osh_expr size) {
    osh_value *value = osh_sizes(cx, &size, 1);
    value->rank = 0;
    return value;
}

osh_value *osh_ints(osh_context *cx, const int64_t *values, int count) {
    osh_expr *sizes = OSH_NEW(cx->arena, osh_expr, count);
    for (int i = 0; i < count; i++)
        sizes[i] = osh_const(cx, values[i]);
    return osh_sizes(cx, sizes, count);
}

// A scalar, or a vector of `count`.
static osh_weight *new_weight(osh_context *cx, osh_dtype type, int rank, int64_t count, const void *bytes) {
    size_t size = (size_t)count * (size_t)osh_dtype_bits(type) / 8;
    osh_weight weight = {type, rank, OSH_COPY(cx->arena, int64_t, &count, 1), osh_copy(cx->arena, bytes, size, 1),
                         size};
    return OSH_COPY(cx->arena, osh_weight, &weight, 1);
}

osh_value *osh_floats(osh_context *cx, const float *values, int count) {
    return osh_weight_value(cx, NULL, new_weight(cx, OSH_FLOAT32, 1, count, values));
}

// One element. Half precision is left to a Cast from float32.
static osh_weight *new_element(osh_context *cx, osh_dtype type, int rank, double value) {
    if (type == OSH_FLOAT64)
        return new_weight(cx, type, rank, 1, &value);
    if (osh_dtype_is_float(type) || !osh_dtype_is_ordinary(type))
        return new_weight(cx, OSH_FLOAT32, rank, 1, &(float){(float)value});
    bool is_signed = type == OSH_INT8 || type == OSH_INT16 || type == OSH_INT32 || type == OSH_INT64;
    uint64_t highest = type == OSH_BOOL ? 1 : UINT64_MAX >> (64 - osh_dtype_bits(type) + is_signed);
    uint64_t bits = !isinf(value) ? (uint64_t)(int64_t)value : value > 0 ? highest : is_signed ? ~highest : 0;
    return new_weight(cx, type, rank, 1, &bits);
}

osh_value *osh_emit_scalar(osh_builder *builder, osh_dtype type, double value) {
    return osh_emit_cast(builder, osh_weight_value(builder->cx, NULL, new_element(builder->cx, type, 0, value)), type);
}

osh_value *osh_emit_fill(osh_builder *builder, osh_dtype type, double value, int rank, const osh_expr *dims) {
    const osh_weight *element = new_element(builder->cx, type, 1, value);
    osh_node *node = OSH_DRAFT(builder, "ConstantOfShape", osh_sizes(builder->cx, dims, rank));
    osh_set_attr(node, (osh_attr){"value", OSH_ATTR_TENSOR, .tensor = element});
    return osh_emit_cast(builder, osh_finish_as(builder, node, element->type, rank, dims), type);
}

void osh_emit_fill_as(osh_builder *builder, osh_value *result, double value) {
    osh_node *fill = osh_emit_fill(builder, result->type, value, result->rank, result->dims)->producer;
    fill->outputs.count = 0;
    osh_add_output(fill, result);
}

osh_value *osh_emit_cast(osh_builder *builder, osh_value *x, osh_dtype type) {
    if (x->type == type)
        return x;
    osh_node *node = OSH_DRAFT(builder, "Cast", x);
    osh_set_int(node, "to", type);
    return osh_finish_as(builder, node, type, x->rank, x->dims);
}

osh_value *osh_emit_reshape(osh_builder *builder, osh_value *x, int rank, const osh_expr *dims) {
    if (x->rank == rank && (!rank || !memcmp(x->dims, dims, (size_t)rank * sizeof(osh_expr))))
        return x;
    osh_node *node = OSH_DRAFT(builder, "Reshape", x, osh_sizes(builder->cx, dims, rank));
    osh_set_int(node, "allowzero", 1);
    return osh_finish_as(builder, node, x->type, rank, dims);
}

osh_value *osh_emit_slice(osh_builder *builder, osh_value *x, int dim, osh_range range) {
    osh_context *cx = builder->cx;
    if (range.begin == cx->zero && range.end == x->dims[dim])
        return x;
    osh_node *node = OSH_DRAFT(builder, "Slice", x, osh_sizes(cx, &range.begin, 1), osh_sizes(cx, &range.end, 1),
                               osh_ints(cx, &(int64_t){dim}, 1));
    return osh_finish_resized(builder, node, x, dim, osh_sub(cx, range.end, range.begin));
}

osh_value *osh_emit_concat(osh_builder *builder, osh_value *const *parts, int count, int dim) {
    if (count == 1)
        return parts[0];
    osh_node *node = osh_draft(builder, "Concat", parts, count);
    osh_set_int(node, "axis", dim);
    osh_expr size = builder->cx->zero;
    for (int i = 0; i < count; i++)
        size = osh_add(builder->cx, size, parts[i]->dims[dim]);
    return osh_finish_resized(builder, node, parts[0], dim, size);
}

osh_value *osh_emit_select(osh_builder *builder, osh_value *condition, osh_value *chosen, osh_value *otherwise) {
    osh_dtype type = chosen->type, wide = type;
    if (type == OSH_BFLOAT16)
        wide = OSH_FLOAT32;
    else if (type == OSH_INT8 || type == OSH_INT16 || type == OSH_UINT16 || type == OSH_BOOL)
        wide = OSH_INT32;
    else if (type == OSH_UINT32 || type == OSH_UINT64)
        wide = OSH_INT64;
    chosen = osh_emit_cast(builder, chosen, wide);
    otherwise = osh_emit_cast(builder, otherwise, wide);
    return osh_emit_cast(builder, OSH_EMIT(builder, "Where", condition, chosen, otherwise), type);
}
