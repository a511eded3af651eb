// The buffers that ONNX Runtime's kernel takes while it runs a node, beside the node's inputs and outputs.
#ifndef OSH_IR_SCRATCH_H
#define OSH_IR_SCRATCH_H

#include "ir/rule.h"

enum { OSH_MOST_BUFFERS = 8 };

struct osh_scratch {
    osh_valuation *at;
    const osh_node *node;
    const osh_strategy *strategy; // NULL runs the node as it stands
    double bytes;                 // of all buffers
    int count;
    double buffers[OSH_MOST_BUFFERS];
};

osh_scratch osh_measure_scratch(osh_valuation *at, const osh_node *node, const osh_strategy *strategy);

// For an operator's `scratch` hook.
void osh_take(osh_scratch *scratch, double bytes);
// Of input 0.
void osh_take_copy(osh_scratch *scratch);
// Of the part of an operand that the strategy leaves to a rank. A dimension that it lacks is 1, and an omitted operand
// has no elements.
double osh_local_size(const osh_scratch *scratch, int operand, int dim);
double osh_local_elements(const osh_scratch *scratch, int operand, int first_dim);
double osh_local_bytes(const osh_scratch *scratch, int operand);
double osh_element_bytes(const osh_scratch *scratch, int operand);

#endif
