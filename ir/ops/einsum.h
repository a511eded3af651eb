// An Einsum's equation with nothing left implied.
#ifndef OSH_IR_OPS_EINSUM_H
#define OSH_IR_OPS_EINSUM_H

#include "ir/graph.h"

// For each input and then the output, a letter for each dimension. NULL if the equation is not understood.
const char *const *osh_spell_out_einsum(const osh_node *node);

#endif
