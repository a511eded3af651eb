// Where a value comes from once ONNX Runtime's optimiser has removed the nodes that do nothing.
#ifndef OSH_IR_OPS_SOURCES_H
#define OSH_IR_OPS_SOURCES_H

#include "ir/op.h"

enum { OSH_MOST_SOURCE_STEPS = 16 };

// Whether it is that standard operator. False for NULL.
bool osh_is_op(const osh_node *node, const char *op_type);
// Also true of a namesake in ONNX Runtime's own domain, which is rewritten alike.
bool osh_is_named(const osh_node *node, const char *op_type);
// Whether it is one of the operators that ONNX Runtime moves a quantiser across.
bool osh_only_moves(const osh_node *node);

bool osh_has_one_element(const osh_value *value);
bool osh_same_dims(const osh_value *a, const osh_value *b);
// False unless it is a weight that has one element in the original too.
bool osh_read_number(const osh_value *value, double *number);
// Whether it may become a constant that is one 0 or one 1, in single precision.
bool osh_may_be_neutral(const osh_value *value);

// The input that takes the place of a node which may be removed, or moved elsewhere. Else NULL.
const osh_value *osh_stand_in(const osh_node *node);
// The node of that type which may come to make `value`, or NULL. Unless `across` is NULL, it may also lie behind nodes
// for which that holds.
const osh_node *osh_find_source(const osh_value *value, const char *op_type, bool (*across)(const osh_node *));

#endif
