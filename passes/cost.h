// The cost model: predicted seconds on the slowest rank.
#ifndef OSH_PASSES_COST_H
#define OSH_PASSES_COST_H

#include "ir/ops/internal.h"
#include "passes/kernels.h"
#include "passes/passes.h"

double osh_node_work(osh_valuation *at, const osh_node *node);
// A kernel that only reads and writes this many bytes.
double osh_copy_seconds(const osh_machine *machine, double traffic);
// A kernel that puts a tensor of this many bytes into the convolutions' order of elements, or takes it out.
double osh_reorder_seconds(const osh_machine *machine, double bytes);
// The figures for a rank that goes through this much memory in a call: a small one finds it in the cache.
osh_machine osh_machine_as_felt(const osh_machine *machine, double memory);
// A node that does `share` of its work. `parts[i]` is the fraction that it holds of operand i - outputs.count, and NULL
// means all of each.
double osh_node_seconds(const osh_machine *machine, osh_valuation *at, const osh_kernels *kernels, const osh_node *node,
                        double share, const double *parts);

// The number of ranks in a collective's group.
int osh_group_size(const osh_mesh *mesh, const osh_node *node);
// What one of `ranks` receives, given the bytes of its input and its result. Not for a halo exchange.
double osh_received_bytes(osh_collective_kind kind, int ranks, double input, double result);
// How many positions of `needed`, within [0, size), lie outside `held`.
double osh_missing_positions(osh_valuation *at, osh_range needed, osh_range held, double size);
// `axes` is a mask of the plan's mesh axes, and of the one that is cut next.
const osh_level *osh_level_crossed(const osh_plan *plan, unsigned axes);
// `traffic` is the bytes of its input and its result together.
double osh_collective_seconds(const osh_plan *plan, unsigned axes, osh_collective_kind kind, int ranks, double received,
                              double traffic);

#endif
