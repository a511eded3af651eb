// What every call on a session does: catch its failure, send commands, and in lockstep share its result.
#include "runtime/session/datum.h"
#include "runtime/session/session_internal.h"
#include "support/text.h"

static void escape_error(void *data) {
    osh_session *session = data;
    osh_arena *scratch = osh_arena_child(session->arena);
    const char *printable = osh_printable(scratch, osh_format(scratch, "%s", session->error));
    snprintf(session->error, sizeof session->error, "%s", printable);
    osh_arena_free(scratch);
}

const char *osh_session_try(osh_session *session, void (*body)(void *), void *data) {
    const char *error = osh_try(session->arena, body, data);
    if (!error)
        return NULL;
    snprintf(session->error, OSH_ERROR_SIZE, "%s", error);
    error = osh_try(session->arena, escape_error, session);
    return error ? error : session->error;
}

void osh_session_require_ready(const osh_session *session) {
    if (!session->is_ready)
        osh_fail(session->arena, "this session cannot run: it %s",
                 osh_session_leads(session) ? "failed to open" : "is not rank 0");
}

bool osh_session_is_in_lockstep(const osh_session *session) {
    return session->processes && session->options.lockstep;
}

osh_command *osh_create_commands(const osh_session *session, osh_arena *arena, osh_opcode opcode) {
    osh_command_header header = {.opcode = opcode,
                                 .partition_id_hash = osh_hash_partition_id(session->manifest),
                                 .state_id = session->state->id};
    osh_command *commands = OSH_NEW(arena, osh_command, session->manifest->ranks);
    for (int rank = 0; rank < session->manifest->ranks; rank++)
        commands[rank].header = header;
    return commands;
}

const osh_response *osh_execute_commands(osh_session *session, osh_arena *arena, osh_command *commands) {
    osh_response *responses = OSH_NEW(arena, osh_response, session->manifest->ranks);
    for (int rank = 0; rank < session->manifest->ranks; rank++) {
        commands[rank].header.commits_last_run = session->has_uncommitted_run;
        commands[rank].header.released_count = session->released_states.count;
        commands[rank].released_states = session->released_states.items;
    }
    session->has_uncommitted_run = false;
    session->released_states.count = 0;
    session->executor->execute(session->executor, arena, commands, responses);
    return responses;
}

static uint64_t hash_inputs(osh_arena *arena, const osh_session *session) {
    if (!session->run || !session->run->inputs)
        return 0;
    osh_datum inputs = osh_datum_sequence(session->run->inputs, session->manifest->input_count);
    return osh_datum_hash(arena, &inputs);
}

// What rank 0 broadcasts after a call that succeeded. After one that failed it broadcasts the error, as a string.
enum { RESULT_INPUT_HASH, RESULT_LENGTH, RESULT_GRAPH_STATUS, RESULT_OUTPUTS, RESULT_FIELD_COUNT };

typedef struct call_result {
    osh_session *session;
    const char *error;
} call_result;

static void share_result(void *data) {
    const call_result *result = data;
    osh_session *session = result->session;
    osh_arena *arena = session->call_arena = osh_arena_child(session->arena);
    int rank = session->processes->base.rank;
    uint64_t hash = result->error ? 0 : hash_inputs(arena, session);
    int64_t length = osh_session_get_length(session);
    const char *graph_status = session->graph_status;
    bool has_outputs = !rank && !result->error && session->run;
    const osh_datum own[RESULT_FIELD_COUNT] = {
        [RESULT_INPUT_HASH] = {OSH_DATUM_TENSOR, OSH_UINT64, .data = &hash},
        [RESULT_LENGTH] = {OSH_DATUM_TENSOR, OSH_INT64, .data = &length},
        [RESULT_GRAPH_STATUS] = {OSH_DATUM_TENSOR, OSH_STRING, .data = (const void *)&graph_status},
        [RESULT_OUTPUTS] = osh_datum_sequence(has_outputs ? session->state->current.outputs : NULL,
                                              has_outputs ? session->manifest->output_count : 0)};
    osh_datum failure = {OSH_DATUM_TENSOR, OSH_STRING, .data = (const void *)&result->error};
    osh_datum message = osh_broadcast_datum(arena, session->processes, session->executor,
                                            result->error ? failure : osh_datum_sequence(own, RESULT_FIELD_COUNT));
    if (!rank)
        return;
    if (message.kind == OSH_DATUM_TENSOR)
        osh_fail(arena, "%s", *(const char *const *)message.data);
    const osh_datum *fields = osh_datum_items(&message);
    bool has_other_inputs =
        session->run && session->run->inputs && hash != *(const uint64_t *)fields[RESULT_INPUT_HASH].data;
    if (session->run && !has_other_inputs) {
        osh_advance_state(session,
                          (osh_state_version){.arena = arena, .outputs = osh_datum_items(&fields[RESULT_OUTPUTS])});
        session->call_arena = NULL;
    }
    // Rank 0's call stands, even if this process fails.
    session->state->current.length = *(const int64_t *)fields[RESULT_LENGTH].data;
    if (has_other_inputs)
        osh_fail(arena, "rank %d was given other inputs than rank 0", rank);
    snprintf(session->graph_status, sizeof session->graph_status, "%s",
             *(const char *const *)fields[RESULT_GRAPH_STATUS].data);
}

static void free_call_arena(osh_session *session) {
    osh_arena_free(session->call_arena);
    session->call_arena = NULL;
}

void osh_session_begin_call(osh_session *session) {
    osh_arena_free(session->undo_version.arena);
    session->undo_version = (osh_state_version){0};
    session->undo_state = NULL;
}

const char *osh_session_end_call(osh_session *session, const char *error) {
    free_call_arena(session);
    if (osh_session_is_in_lockstep(session)) {
        const char *shared_error = osh_session_try(session, share_result, &(call_result){session, error});
        error = shared_error ? shared_error : error;
        free_call_arena(session);
    }
    session->run = NULL;
    return error;
}

const char *osh_session_run_call(osh_session *session, void (*body)(void *)) {
    osh_session_begin_call(session);
    bool is_serving = osh_session_is_in_lockstep(session) && session->processes->base.rank;
    return osh_session_end_call(session, is_serving ? NULL : osh_session_try(session, body, session));
}
