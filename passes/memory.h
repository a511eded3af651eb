// The memory that a graph takes on one rank, at the typical sizes.
#ifndef OSH_PASSES_MEMORY_H
#define OSH_PASSES_MEMORY_H

#include "passes/kernels.h"
#include "passes/passes.h"

// A buffer lives from its producer to the last node that reads it or a view of it. Steps are the ids of nodes.
typedef struct osh_lifetime {
    int buffer; // the id of the value that it is a view of, or its own
    int birth;
    int last_use; // the count of nodes for the graph's inputs and outputs
    double bytes; // less those that another value stands for
} osh_lifetime;

// By id.
osh_lifetime *osh_find_lifetimes(osh_valuation *at, const osh_graph *graph, const osh_numbering *all);
// The step that makes a value, or -1.
int osh_birth(const osh_numbering *all, const osh_value *value);
// The last step in a node's bodies, or its own.
int osh_last_step(const osh_node *node);

// By id: the buffers of constants that stay in memory once the model is loaded. They include the copies that ONNX
// Runtime folds, such as the transpose of a weight, and leave out a weight that is read only through such a copy.
bool *osh_find_kept(osh_arena *arena, const osh_numbering *all, const osh_kernels *kernels, const osh_lifetime *lives);

// What is known of a numbered graph. `at` has the rank's coordinates.
typedef struct osh_census {
    osh_valuation *at;
    const osh_numbering *all;
    const osh_kernels *kernels;
    const osh_lifetime *lives;
} osh_census;

// In bytes. A limit bounds their sum.
typedef struct osh_memory {
    double weights, state, peak_activations;
} osh_memory;

osh_memory osh_count_memory(const osh_plan *plan, const osh_census *census, const osh_graph *graph);
double osh_count_weights(const osh_census *self);
// The results of the other micro-batches, which wait in memory and are then joined.
double osh_count_waiting(const osh_plan *plan, osh_valuation *at, const osh_graph *graph);

// The named values whose sizes nothing tells or bounds. Numbers the graph anew.
osh_values osh_find_uncounted(osh_arena *arena, const osh_graph *graph);

#endif
