// What a session does around one rank's graph, when it takes and returns whole tensors.
#ifndef OSH_PASSES_BOUNDARY_H
#define OSH_PASSES_BOUNDARY_H

#include "passes/passes.h"

// In bytes.
typedef struct osh_boundary {
    double copied; // on each call, by one thread for all ranks: parts of inputs, and parts of outputs to be joined
    double held;   // those copies, and the outputs of the call before, less one micro-batch of them
} osh_boundary;

// Of the ranks that have the same part of an output, the first is asked for it.
bool osh_is_fetched(const osh_plan *plan, const osh_value *output, const int *coords);
// `at` has the rank's coordinates.
osh_boundary osh_count_boundary(const osh_plan *plan, osh_valuation *at, const osh_graph *graph);

#endif
