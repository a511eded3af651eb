// What a graph takes on one rank, at the typical sizes.
#ifndef OSH_PASSES_ESTIMATE_H
#define OSH_PASSES_ESTIMATE_H

#include "passes/memory.h"

typedef struct osh_transfer {
    int id; // once the collectives are numbered
    const char *op_type, *cause, *purpose;
    unsigned mesh_axes;
    double result, received; // bytes
} osh_transfer;

typedef struct osh_estimate {
    osh_memory memory;
    double loading; // see resident.h
    double work;    // arithmetic operations
    double compute_seconds, communication_seconds;
    double boundary_seconds; // apart from those: to split its inputs and join its outputs, while all ranks wait
    OSH_LIST(osh_transfer) transfers;
} osh_estimate;

// Numbers the graph anew, and allocates the transfers in `arena`.
osh_estimate osh_estimate_rank(osh_arena *arena, const osh_plan *plan, int rank);
// Apart, since it takes longer.
double osh_estimate_resident(const osh_plan *plan, int rank);
double osh_total_memory(const osh_estimate *estimate);
double osh_total_seconds(const osh_estimate *estimate);

// A whole call, and the largest rank, judged by the last rank of each stage.
typedef struct osh_outlook {
    double seconds, weights, memory, work;
} osh_outlook;

osh_outlook osh_estimate_plan(const osh_plan *plan);
// The same with the memory of the largest of all ranks: one in the middle has a halo on both sides.
osh_outlook osh_estimate_exactly(const osh_plan *plan);

#endif
