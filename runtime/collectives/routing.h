// The range arithmetic of the collectives: which bytes each member sends to which, and where they go in the result.
// It computes addresses and never dereferences them, so it serves host and device memory alike.
#ifndef OSH_RUNTIME_COLLECTIVES_ROUTING_H
#define OSH_RUNTIME_COLLECTIVES_ROUTING_H

#include "runtime/collectives/collective_state.h"

typedef struct osh_interval {
    int64_t begin, end;
} osh_interval;

// Sets `result_rank` and `result_dims`. Except for an AllReduce, the descriptors must have been exchanged.
void osh_compute_result_shape(osh_collective_state *state);
// Sets the workspace's `sources` to views of the members' inputs, and its `targets`.
void osh_compute_routes(osh_collective_state *state);
// The view of member `sender`'s input that member `receiver` needs.
osh_view osh_get_chunk(const osh_collective_state *state, int sender, int receiver);

// The bytes of this member's input, and of its result.
size_t osh_get_input_size(const osh_collective_state *state);
size_t osh_get_result_size(const osh_collective_state *state);
// Indices `interval` of the result along `axis`.
osh_view osh_slice_result(const osh_collective_state *state, int axis, osh_interval interval);

// Whether this is an AllReduce in which each member reduces one chunk and distributes it.
bool osh_is_two_shot(const osh_collective_state *state);
// The chunk that `member` reduces, of a two-shot AllReduce's input or result at `data`.
osh_view osh_get_two_shot_chunk(const osh_collective_state *state, const void *data, int member);

// The global positions that `receiver` needs and `sender` owns in a halo exchange. It may end before it begins.
osh_interval osh_intersect_halo(const osh_descriptor *sender, const osh_descriptor *receiver);

#endif
