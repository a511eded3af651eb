// Follows ONNX Runtime's CPU provider through repeated calls of a graph: its order of nodes, the buffers that its
// planner hands from one tensor to the next, and its arena.
#ifndef OSH_PASSES_REPLAY_H
#define OSH_PASSES_REPLAY_H

#include "passes/memory.h"

// A copy of the graph that shares its nodes.
osh_graph *osh_in_running_order(osh_arena *arena, const osh_graph *graph);

// The resident bytes of the arena after a few calls, without the graph's inputs and constants. `is_held` is by id: the
// outputs that the caller keeps until the next call has ended.
double osh_replay(const osh_census *census, const osh_graph *graph, const bool *is_held);

#endif
