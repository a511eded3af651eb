// The element types that ONNX Runtime's CUDA kernels accept, for the operators that the partitioner inserts.
#ifndef OSH_IR_OPS_CUDA_TYPES_H
#define OSH_IR_OPS_CUDA_TYPES_H

#include "ir/graph.h"

// Runs each inserted node of `graph` that has no CUDA kernel for its element type in a wider type that holds the same
// values, between Casts. ONNX Runtime would otherwise run it on the CPU. Nodes of the original model are unchanged.
void osh_legalize_cuda_types(osh_context *cx, osh_graph *graph);

#endif
