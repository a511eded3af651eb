#ifndef OSH_IR_OPS_SIGNATURES_H
#define OSH_IR_OPS_SIGNATURES_H

#include "ir/graph.h"

// Rejects one of ONNX Runtime's own operators that lacks an input which is not optional.
void osh_require_inputs(const osh_node *node);
// If such an operator has an attribute, a value of one, or an input that its row was not written for, gives it a row
// that neither infers its shapes nor shards it.
void osh_replicate_unsupported_form(osh_arena *scratch, osh_node *node);

#endif
