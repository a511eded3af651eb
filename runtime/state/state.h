// A state as rank 0 sees it: the outputs of its last run, which describe what stayed in the ranks.
#ifndef OSH_RUNTIME_STATE_STATE_H
#define OSH_RUNTIME_STATE_STATE_H

#include "runtime/state/cache_policy.h"

// A state after one run. All zeros before the first.
typedef struct osh_state_version {
    osh_arena *arena;
    const osh_datum *outputs;
    osh_arena **output_owners; // by output: the arena of its data, if the caller may take that over
    const osh_datum *shards;   // by fetch and then rank
    bool keeps_state;          // the run had OSH_RUN_KEEP_STATE
    bool is_training;          // the optimizer's state has left its initial values, to which no call may fall back
    const osh_datum *restored; // by input: a checkpoint, until the next run
    osh_cache_layout cache;
    int64_t scatter_buffer_id; // of the TensorScatter caches; 0 unless the run updated them in place
    int64_t length;            // as osh_session_get_length returns it
} osh_state_version;

// What a CUDA graph of a run depends on.
typedef struct osh_run_signature {
    osh_arena *arena; // NULL if there is no signature
    OSH_LIST(int64_t) words;
} osh_run_signature;

struct osh_session_state {
    osh_session *session;
    int id;
    osh_arena *arena; // holds this, and the mapped checkpoints, which outputs may point into
    osh_state_version current;
    osh_run_signature last_signature, captured_signature;
};

// Adds an empty state to `session`.
osh_session_state *osh_create_state(osh_session *session);
// Makes `version` current in the selected state. The one it replaces lasts until the next call, for osh_session_undo.
void osh_advance_state(osh_session *session, osh_state_version version);
// The value that the state input `input` continues from. Absent if there is none.
osh_datum osh_get_state_value(const osh_manifest *manifest, const osh_state_version *version, int input);
// Sets `version->length` from its values.
void osh_measure_state(const osh_manifest *manifest, osh_state_version *version);

#endif
