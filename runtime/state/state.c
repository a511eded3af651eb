// Creating, selecting, rewinding and freeing states.
#include "runtime/session/datum.h"
#include "runtime/session/session_internal.h"

#include <inttypes.h>

osh_session_state *osh_create_state(osh_session *session) {
    int id = 0;
    while (id < session->states.count && session->states.items[id])
        id++;
    if (id == session->states.count)
        OSH_PUSH(session->arena, &session->states, NULL);
    // So that osh_session_free_state, which cannot fail, need not allocate.
    while (session->released_states.capacity < session->states.count)
        session->released_states.items =
            osh_grow(session->arena, session->released_states.items, session->released_states.capacity,
                     &session->released_states.capacity, sizeof(int32_t));
    osh_arena *arena = osh_arena_child(session->arena);
    osh_session_state state = {.session = session, .id = id, .arena = arena};
    return session->states.items[id] = OSH_COPY(arena, osh_session_state, &state, 1);
}

typedef struct creation {
    osh_session *session;
    osh_session_state **state;
} creation;

static void create_state(void *data) {
    const creation *request = data;
    *request->state = osh_create_state(request->session);
}

const char *osh_session_new_state(osh_session *session, osh_session_state **state) {
    *state = NULL;
    return osh_session_try(session, create_state, &(creation){session, state});
}

void osh_session_select_state(osh_session *session, osh_session_state *state) {
    session->state = state ? state : session->states.items[0];
}

static void release_in_ranks(void *data) {
    osh_session *session = data;
    session->call_arena = osh_arena_child(session->arena);
    osh_execute_commands(session, session->call_arena,
                         osh_create_commands(session, session->call_arena, OSH_OPCODE_RELEASE));
}

void osh_session_free_state(osh_session_state *state) {
    if (!state)
        return;
    osh_session *session = state->session;
    osh_session_begin_call(session);
    if (session->state == state)
        osh_session_select_state(session, NULL);
    bool is_listed = false;
    OSH_EACH (id, session->released_states)
        is_listed |= *id == state->id;
    if (!is_listed)
        session->released_states.items[session->released_states.count++] = state->id;
    session->states.items[state->id] = NULL;
    osh_arena_free(state->current.arena);
    osh_arena_free(state->arena);
    // In lockstep the processes may free a state at different times, so the ranks learn of it with the next command.
    if (session->is_ready && !osh_session_is_in_lockstep(session))
        osh_session_run_call(session, release_in_ranks);
}

void osh_advance_state(osh_session *session, osh_state_version version) {
    session->undo_state = session->state;
    session->undo_version = session->state->current;
    session->state->current = version;
}

void osh_session_undo(osh_session *session) {
    if (!session->undo_state)
        return;
    osh_state_version undone = session->undo_state->current;
    session->undo_state->current = session->undo_version;
    session->undo_version = undone; // for osh_session_begin_call to free
    session->has_uncommitted_run = false;
    osh_session_begin_call(session);
}

osh_datum osh_get_state_value(const osh_manifest *manifest, const osh_state_version *version, int input) {
    int output = manifest->feeds.items[input].pair;
    if (output >= 0 && version->restored)
        return version->restored[input];
    bool continues = version->keeps_state || (version->is_training && output >= manifest->model_outputs);
    return output >= 0 && continues ? version->outputs[output] : (osh_datum){0};
}

// The size of the state input `input` along its append axis, or -1.
static int64_t get_value_length(const osh_manifest *manifest, const osh_state_version *version, int input) {
    osh_datum value = osh_get_state_value(manifest, version, input);
    int axis = manifest->feeds.items[input].append_axis;
    bool is_tensor = value.kind == OSH_DATUM_TENSOR || value.kind == OSH_DATUM_KEPT;
    return is_tensor && axis >= 0 && axis < value.count ? value.shape[axis] : -1;
}

void osh_measure_state(const osh_manifest *manifest, osh_state_version *version) {
    version->length = -1;
    for (int i = 0; i < manifest->input_count; i++)
        version->length = OSH_MAX(version->length, get_value_length(manifest, version, i));
}

int64_t osh_session_get_length(const osh_session *session) {
    return session->state ? session->state->current.length : 0;
}

static void check_rewind(const osh_session *session, const osh_state_version *version) {
    const osh_manifest *manifest = session->manifest;
    bool has_state = false;
    for (int i = 0; i < manifest->input_count; i++) {
        const osh_entry *input = &manifest->feeds.items[i];
        if (input->pair < 0 || input->is_constant)
            continue;
        has_state = true;
        if (input->append_axis < 0)
            osh_fail(session->arena,
                     "cannot rewind: the manifest does not say that state '%s' grows by appending along a dimension "
                     "that every rank has in full",
                     input->port.name);
        if (get_value_length(manifest, version, i) < 0)
            osh_fail(session->arena, "cannot rewind: the last call kept no state for input '%s'", input->port.name);
        if (get_value_length(manifest, version, i) != version->length)
            osh_fail(session->arena, "cannot rewind: state '%s' has length %" PRId64 ", and another has %" PRId64,
                     input->port.name, get_value_length(manifest, version, i), version->length);
    }
    if (!has_state)
        osh_fail(session->arena, "cannot rewind: the model has no state that grows");
    if (session->rewind_length < 0 || session->rewind_length > version->length)
        osh_fail(session->arena, "cannot rewind to length %" PRId64 ": it must be from 0 to %" PRId64,
                 session->rewind_length, version->length);
}

// Resident state only gets a shorter shape here, and the ranks truncate theirs when they next read it.
static void rewind_state(void *data) {
    osh_session *session = data;
    const osh_manifest *manifest = session->manifest;
    osh_state_version *version = &session->state->current;
    osh_session_require_ready(session);
    check_rewind(session, version);
    osh_arena *arena = version->restored ? session->state->arena : version->arena;
    osh_datum *values = version->restored ? OSH_COPY(arena, osh_datum, version->restored, manifest->input_count)
                                          : OSH_COPY(arena, osh_datum, version->outputs, manifest->output_count);
    for (int i = 0; i < manifest->input_count; i++) {
        const osh_entry *input = &manifest->feeds.items[i];
        if (input->append_axis < 0)
            continue;
        osh_datum *value = &values[version->restored ? i : input->pair];
        osh_view retained = osh_datum_slice(value, input->append_axis, 0, value->data ? session->rewind_length : 0);
        *value = osh_datum_resize(arena, value, input->append_axis, session->rewind_length);
        if (value->kind == OSH_DATUM_TENSOR) {
            value->data = osh_datum_allocate_data(arena, value);
            osh_view_copy(osh_view_pack(retained, (void *)value->data), retained);
        }
    }
    *(version->restored ? &version->restored : &version->outputs) = values;
    version->length = session->rewind_length;
}

const char *osh_session_rewind(osh_session *session, int64_t length) {
    session->rewind_length = length;
    return osh_session_run_call(session, rewind_state);
}
