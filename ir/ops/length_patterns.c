#include "ir/ops/length_patterns.h"

#include "ir/ops/sources.h"

static bool is_index_tensor(const osh_value *value) {
    return value && (value->type == OSH_INT32 || value->type == OSH_INT64);
}

const osh_value *osh_skip_integer_copies(const osh_value *value) {
    while (is_index_tensor(value) && (osh_is_op(value->producer, "Cast") || osh_is_op(value->producer, "Identity")) &&
           is_index_tensor(osh_input(value->producer, 0)))
        value = osh_input(value->producer, 0);
    return value;
}

static const osh_value *skip_reshapes(const osh_value *value) {
    for (;;) {
        value = osh_skip_integer_copies(value);
        const osh_node *node = value ? value->producer : NULL;
        if (!osh_is_op(node, "Reshape") && !osh_is_op(node, "Squeeze") && !osh_is_op(node, "Unsqueeze") &&
            !osh_is_op(node, "Flatten"))
            return value;
        value = osh_input(node, 0);
    }
}

static bool is_single_integer(const osh_value *value, int64_t expected) {
    int64_t integers[OSH_MAX_CONTENTS];
    return osh_const_ints(value, integers) == 1 && integers[0] == expected;
}

bool osh_is_row_sum(const osh_node *node) {
    return osh_is_op(node, "ReduceSum") && is_index_tensor(osh_input(node, 0)) && osh_input(node, 0)->rank == 2 &&
           (is_single_integer(osh_input(node, 1), 1) || is_single_integer(osh_input(node, 1), -1));
}

// Returns x if `node` computes x - 1, else NULL.
static const osh_value *find_decremented_value(const osh_node *node) {
    if (osh_is_op(node, "Sub") && is_single_integer(osh_input(node, 1), 1))
        return osh_input(node, 0);
    for (int i = 0; i < 2; i++)
        if (osh_is_op(node, "Add") && is_single_integer(osh_input(node, i), -1))
            return osh_input(node, !i);
    return NULL;
}

const osh_value *osh_find_summed_mask(const osh_value *last_positions) {
    const osh_value *difference = skip_reshapes(last_positions);
    const osh_value *sums = difference ? skip_reshapes(find_decremented_value(difference->producer)) : NULL;
    return sums && osh_is_row_sum(sums->producer) ? osh_skip_integer_copies(osh_input(sums->producer, 0)) : NULL;
}

const osh_value *osh_find_shape_source(const osh_value *value) {
    return value && osh_is_op(value->producer, "Shape") && !value->producer->attrs.count ? osh_input(value->producer, 0)
                                                                                         : NULL;
}

bool osh_may_read_dimension(const osh_node *node, int input_index, int dim) {
    int64_t indices[OSH_MAX_CONTENTS];
    return !osh_is_op(node, "Gather") || input_index != 0 || osh_const_ints(osh_input(node, 1), indices) != 1 ||
           indices[0] < 0 || indices[0] == dim;
}
