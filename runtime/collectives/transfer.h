// The two algorithms that move a collective's data, written over the operations of a kind of memory.
#ifndef OSH_RUNTIME_COLLECTIVES_TRANSFER_H
#define OSH_RUNTIME_COLLECTIVES_TRANSFER_H

#include "runtime/collectives/collective_state.h"

#define OSH_NOT_FINITE_MESSAGE                                                                                         \
    "a partial sum in half precision is not finite. One rank's part may overflow where the full sum does not; "        \
    "partition for the CPU provider to compute it in float32"

// Operations on views in a backend's memory. No view is empty. Each returns false after aborting the job.
typedef struct osh_memory_ops {
    // The views have the same size, but their rows may differ.
    bool (*copy)(osh_backend *backend, const osh_collective_state *state, osh_view to, osh_view from);
    bool (*clear)(osh_backend *backend, const osh_collective_state *state, osh_view view);
    // Reduces `terms` in order, as `state->args` says, into each of `targets`. All views have the same rows.
    bool (*reduce)(osh_backend *backend, const osh_collective_state *state, const osh_view *targets, int target_count,
                   const osh_view *terms, int term_count);
} osh_memory_ops;

// Messages between buffers in a backend's memory. Each function returns false or NULL after aborting the job.
typedef struct osh_message_ops {
    // A buffer of at least `size` bytes, whose contents need not survive the next call.
    char *(*reserve_scratch)(osh_backend *backend, const osh_collective_state *state, size_t size);
    bool (*exchange)(osh_backend *backend, const osh_collective_state *state, const osh_message *messages, int count);
} osh_message_ops;

// For members that can read each other's inputs and write each other's results.
bool osh_transfer_directly(osh_backend *backend, osh_collective_state *state, const osh_memory_ops *memory);
// For members that cannot. The results are bit-identical to those of osh_transfer_directly.
bool osh_transfer_by_messages(osh_backend *backend, osh_collective_state *state, const osh_memory_ops *memory,
                              const osh_message_ops *messages);

#endif
