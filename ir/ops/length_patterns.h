// The nodes that derive sequence lengths from an attention mask or from a shape.
#ifndef OSH_IR_OPS_LENGTH_PATTERNS_H
#define OSH_IR_OPS_LENGTH_PATTERNS_H

#include "ir/graph.h"

// Returns the value that `value` is a copy of, through any Identity and any Cast between int32 and int64.
const osh_value *osh_skip_integer_copies(const osh_value *value);
// Whether `node` sums each row of input 0, a matrix of integers.
bool osh_is_row_sum(const osh_node *node);
// Returns the matrix whose row sums, minus 1, are the elements of `last_positions`, or NULL.
const osh_value *osh_find_summed_mask(const osh_value *last_positions);

// Returns the tensor whose complete shape `value` is, or NULL.
const osh_value *osh_find_shape_source(const osh_value *value);
// Whether `node` may read element `dim` of its input `input_index`, which is a shape.
bool osh_may_read_dimension(const osh_node *node, int input_index, int dim);

#endif
