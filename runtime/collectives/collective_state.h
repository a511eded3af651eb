// One member's state during a collective, and the steps that all backends share.
#ifndef OSH_RUNTIME_COLLECTIVES_COLLECTIVE_STATE_H
#define OSH_RUNTIME_COLLECTIVES_COLLECTIVE_STATE_H

#include "runtime/collectives/collectives.h"
#include "support/arena.h"

// The indices into a halo exchange's range.
enum { OSH_HALO_LOCAL_BEGIN, OSH_HALO_BEGIN, OSH_HALO_END, OSH_HALO_NEED_BEGIN, OSH_HALO_NEED_END };

// Arrays by member, which a rank's backends share.
typedef struct osh_workspace {
    const osh_descriptor **descriptors;
    osh_descriptor *received;
    osh_view *sources; // the data that each member contributes to this one, wherever it is readable
    osh_view *targets; // where it is copied to; empty if it is reduced
    osh_view *terms;
    osh_message *messages; // two per member
} osh_workspace;

struct osh_collective_state {
    osh_comm *comm;
    osh_workspace *workspace;
    const osh_collective_args *args;
    osh_group group; // of a Send or Recv, only those two ranks
    int member;
    size_t element_size;
    osh_descriptor descriptor;
    int result_rank;
    int64_t result_dims[OSH_MAX_RUNTIME_DIMS];
    char *result;
};

static inline bool osh_is_reduction(const osh_collective_args *args) {
    return args->kind == OSH_KIND_ALL_REDUCE || args->kind == OSH_KIND_REDUCE_SCATTER || args->accumulate;
}

// The axis along which the members' sizes may differ, or -1.
static inline int osh_get_ragged_axis(const osh_descriptor *descriptor) {
    if (descriptor->kind == OSH_KIND_ALL_TO_ALL)
        return descriptor->concat_axis;
    bool is_ragged = descriptor->kind == OSH_KIND_ALL_GATHER || descriptor->kind == OSH_KIND_HALO_EXCHANGE;
    return is_ragged ? descriptor->axis : -1;
}

// Aborts the job with a message that names the rank and the collective. Returns false.
bool osh_abort_collective(const osh_collective_state *state, const char *format, ...) OSH_PRINTF(2);
// Validates the arguments, and sets `group`, `member`, `element_size` and `descriptor`. False after an abort.
bool osh_build_descriptor(osh_collective_state *state);
// Checks that the members' descriptors agree. False after an abort.
bool osh_check_descriptors(const osh_collective_state *state);

#endif
