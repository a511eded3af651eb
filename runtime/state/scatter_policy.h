// Rank 0 decides, from the global inputs, whether a run updates its TensorScatter caches in place, and where.
#ifndef OSH_RUNTIME_STATE_SCATTER_POLICY_H
#define OSH_RUNTIME_STATE_SCATTER_POLICY_H

#include "runtime/session/session_internal.h"

typedef struct osh_scatter_plan {
    osh_scatter_step step;
    int64_t buffer_id;       // of the caches after the run; changes with every reallocation; 0 unless they are in place
    const osh_datum *ranges; // by input: the osh_scatter_range of each batch row of a cache, as int64[batch, 2]
    const char *obstacle;    // why the model's caches are copied, or NULL
} osh_scatter_plan;

// Plans the session's current run on `feeds` that have been checked. The result is in `arena`.
osh_scatter_plan osh_plan_scatter_step(osh_arena *arena, const osh_session *session, const osh_datum *feeds);
// Adds `plan` to each rank's command, with the ranges of that rank's batch rows.
void osh_add_scatter_step(osh_arena *arena, const osh_manifest *manifest, const osh_scatter_plan *plan,
                          osh_command *commands);

#endif
