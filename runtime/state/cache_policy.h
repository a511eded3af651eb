// Rank 0 decides, from the global inputs, whether a run appends to the KV cache in place.
#ifndef OSH_RUNTIME_STATE_CACHE_POLICY_H
#define OSH_RUNTIME_STATE_CACHE_POLICY_H

#include "runtime/executor/command.h"
#include "runtime/session/manifest.h"

// What rank 0 knows of the ranks' caches. All zeros if it knows nothing.
typedef struct osh_cache_layout {
    int64_t capacity;  // 0 if the caches are dense tensors
    int64_t buffer_id; // changes with every reallocation
    // By batch row: the positions that hold keys and values, after which the cache is zeros. NULL if all may hold some.
    const int64_t *row_lengths;
    int64_t row_count;
} osh_cache_layout;

// Plans a run that keeps its state, on `feeds` that have been checked. `*layout` is updated to describe the caches
// after that run, with memory from `arena`. `unused_id` becomes the id of a new buffer.
osh_cache_step osh_plan_cache_step(osh_arena *arena, const osh_manifest *manifest, const osh_datum *feeds,
                                   osh_cache_layout *layout, int64_t unused_id);
// Zeroes each row of a global in-place cache `tensor` beyond that row's length, where a discarded run may have written.
void osh_clear_row_padding(const osh_cache_layout *layout, const osh_datum *tensor, int axis);
// Whether `step` is a decode step, whose mask may be padded to the capacity so that its shapes repeat.
bool osh_can_pad_mask(const osh_manifest *manifest, const osh_cache_step *step);
// `mask` with zeros on the right, `length` columns in all.
osh_datum osh_pad_mask(osh_arena *arena, const osh_datum *mask, int64_t length);

#endif
