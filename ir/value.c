#include "ir/extent.h"
#include "ir/graph.h"

#include <assert.h>
#include <math.h>
#include <string.h>

osh_value *osh_value_new(osh_context *cx, const char *name) {
    osh_value *value = OSH_NEW(cx->arena, osh_value, 1);
    value->name = name;
    value->rank = -1;
    return value;
}

void osh_set_type(osh_context *cx, osh_value *value, osh_dtype type, int rank, const osh_expr *dims) {
    if (rank > OSH_MAX_RANK)
        osh_fail(cx->arena, "tensor '%s' has %d dimensions; the limit is %d", value->name ? value->name : "", rank,
                 OSH_MAX_RANK);
    value->type = type;
    value->rank = rank;
    value->dims =
        dims ? OSH_COPY(cx->arena, osh_expr, dims, OSH_MAX(rank, 0)) : OSH_NEW(cx->arena, osh_expr, OSH_MAX(rank, 0));
}

osh_value *osh_value_copy(osh_context *cx, const osh_value *value) {
    osh_value *copy = OSH_COPY(cx->arena, osh_value, value, 1);
    osh_set_type(cx, copy, value->type, value->rank, value->dims);
    copy->producer = NULL;
    return copy;
}

osh_value *osh_value_like(osh_context *cx, const osh_value *value) {
    osh_value *helper = osh_value_new(cx, NULL);
    osh_set_type(cx, helper, value->type, value->rank, value->dims);
    helper->extent = value->extent;
    return helper;
}

static osh_expr *read_contents(osh_context *cx, const osh_weight *weight) {
    int64_t count = osh_weight_elements(weight);
    bool integer = weight->type == OSH_INT64 || weight->type == OSH_INT32 || weight->type == OSH_BOOL;
    if (!integer || count > OSH_MAX_CONTENTS || weight->rank > 2 || (count && !weight->bytes))
        return NULL;
    osh_expr *contents = OSH_NEW(cx->arena, osh_expr, count);
    for (int i = 0; i < count; i++) {
        int64_t exact = 0;
        double narrow = 0;
        if (weight->type == OSH_INT64)
            memcpy(&exact, (const char *)weight->bytes + i * sizeof exact, sizeof exact);
        else if (osh_weight_read(weight, i, &narrow))
            exact = weight->type == OSH_BOOL ? narrow != 0 : (int64_t)narrow;
        contents[i] = osh_const(cx, exact);
    }
    return contents;
}

osh_value *osh_weight_value(osh_context *cx, const char *name, const osh_weight *weight) {
    osh_value *value = osh_value_new(cx, name);
    osh_set_type(cx, value, weight->type, weight->rank, NULL);
    for (int i = 0; i < weight->rank; i++)
        value->dims[i] = osh_const(cx, weight->dims[i]);
    value->weight = weight;
    value->contents = read_contents(cx, weight);
    return value;
}

bool osh_is_constant(const osh_value *value) {
    return value->weight || value->contents;
}

osh_expr osh_elements(osh_context *cx, const osh_value *value) {
    assert(value->rank >= 0);
    return osh_product(cx, value->dims, value->rank);
}

int osh_contents_count(const osh_value *value) {
    int64_t count = 1;
    for (int i = 0; i < value->rank; i++)
        count *= osh_const_value(value->dims[i]);
    return (int)count;
}

void osh_visit_sizes(const osh_value *value, int first, void (*visit)(const osh_symbol *symbol, void *data),
                     void *data) {
    for (int dim = 0; dim < value->rank; dim++)
        osh_visit_symbols(value->dims[dim], first, visit, data);
    for (int i = 0; value->contents && i < osh_contents_count(value); i++)
        osh_visit_symbols(value->contents[i], first, visit, data);
}

int osh_const_ints(const osh_value *value, int64_t out[OSH_MAX_CONTENTS]) {
    if (!value || !value->contents)
        return value ? -1 : 0;
    int count = osh_contents_count(value);
    for (int i = 0; i < count; i++) {
        if (!osh_is_const(value->contents[i]))
            return -1;
        out[i] = osh_const_value(value->contents[i]);
    }
    return count;
}

double osh_typical_elements(osh_valuation *at, const osh_value *value) {
    double elements = value->rank < 0 && value->extent ? value->extent->elements : 1;
    for (int i = 0; i < value->rank; i++)
        elements *= fmax(osh_evaluate(at, value->dims[i]), 0);
    return fmin(elements, 1e18);
}

double osh_typical_bytes(osh_valuation *at, const osh_value *value) {
    int bits = value->type == OSH_UNTYPED && value->extent ? value->extent->bits : osh_dtype_bits(value->type);
    return osh_typical_elements(at, value) * bits / 8;
}
