#include "ir/ops/sources.h"

#include <string.h>

bool osh_is_op(const osh_node *node, const char *op_type) {
    return node && !strcmp(node->op_type, op_type) && !*node->domain;
}

bool osh_only_moves(const osh_node *node) {
    return osh_is_op(node, "MaxPool") || osh_is_op(node, "Reshape") || osh_is_op(node, "Slice") ||
           osh_is_op(node, "Squeeze") || osh_is_op(node, "Transpose") || osh_is_op(node, "Unsqueeze");
}

bool osh_has_one_element(const osh_value *value) {
    bool one = value && value->rank >= 0;
    for (int dim = 0; one && dim < value->rank; dim++)
        one = osh_is(value->dims[dim], 1);
    return one;
}

bool osh_same_dims(const osh_value *a, const osh_value *b) {
    return a->rank == b->rank && (a->rank < 1 || !memcmp(a->dims, b->dims, (size_t)a->rank * sizeof(osh_expr)));
}

bool osh_read_number(const osh_value *value, double *number) {
    return value && value->weight && osh_weight_elements(value->weight) == 1 &&
           osh_weight_read(value->weight, 0, number);
}

static bool is_arithmetic(const osh_node *node) {
    return osh_is_op(node, "Add") || osh_is_op(node, "Sub") || osh_is_op(node, "Mul") || osh_is_op(node, "Div");
}

bool osh_may_be_neutral(const osh_value *value) {
    double number;
    return osh_has_one_element(value) && !osh_is_op(value->producer, "DequantizeLinear") &&
           (!osh_read_number(value, &number) || (float)number == 0 || (float)number == 1);
}

const osh_value *osh_stand_in(const osh_node *node) {
    const osh_value *x = osh_input(node, 0), *y = osh_output(node, 0);
    if (is_arithmetic(node))
        return osh_may_be_neutral(osh_input(node, 1)) ? x : osh_may_be_neutral(x) ? osh_input(node, 1) : NULL;
    if (osh_is_op(node, "Cast") || osh_is_op(node, "Expand") || osh_is_op(node, "Slice"))
        return x->type == y->type && osh_same_dims(x, y) ? x : NULL;
    return osh_is_op(node, "Identity") || osh_is_op(node, "Dropout") || osh_is_op(node, "Transpose") ? x : NULL;
}

bool osh_is_named(const osh_node *node, const char *op_type) {
    return *node->op_type == *op_type && !strcmp(node->op_type, op_type) &&
           (!*node->domain || (node->op->rule && !strcmp(node->domain, OSH_MICROSOFT)));
}

const osh_node *osh_find_source(const osh_value *value, const char *op_type, bool (*across)(const osh_node *)) {
    for (int steps = 0; value && value->producer && steps < OSH_MOST_SOURCE_STEPS; steps++) {
        const osh_node *node = value->producer;
        if (osh_is_named(node, op_type))
            return node;
        value = across && across(node) ? osh_input(node, 0) : osh_stand_in(node);
    }
    return NULL;
}
