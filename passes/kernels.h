// What ONNX Runtime makes of a graph before it runs it, as far as that changes time or memory.
#ifndef OSH_PASSES_KERNELS_H
#define OSH_PASSES_KERNELS_H

#include "ir/op.h"

// Each is indexed by a value's id.
typedef struct osh_kernels {
    bool *folded;    // worked out once, when the model is loaded
    bool *resident;  // folded, and read on every call, so it stays in memory
    bool *blocked;   // kept in the convolutions' own order of elements
    bool *reordered; // needed in both orders
    bool *fused;     // finished by the kernel that makes one of its operands
} osh_kernels;

osh_kernels osh_find_kernels(osh_arena *arena, const osh_graph *graph, const osh_numbering *all);
// Whether the node runs once, when the model is loaded.
bool osh_is_folded(const osh_kernels *kernels, const osh_node *node);

#endif
