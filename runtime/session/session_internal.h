// The inside of a session, for the files that implement its calls.
#ifndef OSH_RUNTIME_SESSION_SESSION_INTERNAL_H
#define OSH_RUNTIME_SESSION_SESSION_INTERNAL_H

#include "runtime/executor/executor.h"
#include "runtime/session/session.h"
#include "runtime/state/state.h"

// The arguments of osh_session_run.
typedef struct osh_run_args {
    const osh_datum *inputs;
    int flags;
} osh_run_args;

struct osh_session {
    osh_arena *arena;
    osh_session_options options;
    const osh_manifest *manifest;
    osh_message_comm *processes; // NULL if the ranks are threads
    osh_executor *executor;
    bool is_ready, is_traced;
    osh_value_info *ports;
    const uint8_t **io_flags; // by rank: its response to loading
    bool *can_stay_resident;  // by fetch

    OSH_LIST(osh_session_state *) states; // by id; NULL where one was freed. The first is the default
    osh_session_state *state;             // the selected one
    OSH_LIST(int32_t) released_states;    // that the ranks have yet to free
    bool has_uncommitted_run;             // the next command tells the ranks to commit their last run
    osh_session_state *undo_state;        // that the last call advanced, or NULL
    osh_state_version undo_version;       // what that replaced
    int64_t run_count;

    const char *graph_obstacle; // why no run is captured, or NULL
    int graph_failure_count;
    char graph_status[OSH_ERROR_SIZE];

    // Of the call in progress.
    osh_arena *call_arena;   // freed at its end, unless set to NULL
    const osh_run_args *run; // NULL unless it is a run
    const char *checkpoint_path;
    int64_t rewind_length;
    char error[4 * OSH_ERROR_SIZE];
};

// Runs `body(data)`, and returns NULL or its error, made printable.
const char *osh_session_try(osh_session *session, void (*body)(void *), void *data);
// Makes the last run final, so that it can no longer be undone.
void osh_session_begin_call(osh_session *session);
// Frees `call_arena`. In lockstep, shares rank 0's `error` or result. Returns this process's error.
const char *osh_session_end_call(osh_session *session, const char *error);
// Runs `body(session)` between those two. In lockstep only rank 0 runs it.
const char *osh_session_run_call(osh_session *session, void (*body)(void *));
void osh_session_require_ready(const osh_session *session);
bool osh_session_is_in_lockstep(const osh_session *session);

// By rank: a command for the selected state, with no requests or feeds.
osh_command *osh_create_commands(const osh_session *session, osh_arena *arena, osh_opcode opcode);
// Returns the responses, by rank, or fails.
const osh_response *osh_execute_commands(osh_session *session, osh_arena *arena, osh_command *commands);

#endif
