// Which nodes launch the same kernels for all input values of the same shapes, as a captured CUDA graph requires.
#ifndef OSH_IR_OPS_GRAPH_CAPTURE_H
#define OSH_IR_OPS_GRAPH_CAPTURE_H

#include "ir/graph.h"

// Returns a sentence in `arena` that says why `graph` cannot be captured, or NULL. With `is_rank_graph`, shapes are not
// checked: a shard's shape follows from the original tensor's, and the planner leaves some of its own nodes unshaped.
const char *osh_find_capture_obstacle(osh_arena *arena, const osh_graph *graph, bool is_rank_graph);

#endif
