// What If, Loop and Scan share.
#ifndef OSH_IR_OPS_CONTROL_H
#define OSH_IR_OPS_CONTROL_H

#include "ir/ops/common.h"

// Rejects the node if it has no such body.
osh_graph *osh_body(const osh_node *node, const char *name);
// `size` as seen from outside a body whose own symbols start at `first_symbol`: NULL if it depends on one.
osh_expr osh_size_outside(osh_expr size, int first_symbol);
// Does nothing unless both are tensors of known rank.
void osh_add_flow(osh_node *node, osh_flows *flows, osh_flow flow);
bool osh_is_tensor(const osh_value *value);
// Only the loader can hold the type of a sequence, a map or an optional.
void osh_copy_foreign_type(osh_context *cx, osh_value *from, osh_value *to);
// Whether a body, or one inside it, has a random operator.
bool osh_draws(const osh_graph *body);

#endif
