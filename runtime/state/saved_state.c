// Saves a state as a checkpoint, and restores one.
#include "runtime/session/datum.h"
#include "runtime/session/session_internal.h"
#include "runtime/session/shards.h"
#include "runtime/state/safetensors.h"
#include "support/map.h"

// The ranks truncate their state to the shapes that rank 0 knows.
static const osh_response *read_state(osh_session *session, osh_arena *arena) {
    const osh_manifest *manifest = session->manifest;
    osh_datum *shapes = OSH_NEW(arena, osh_datum, manifest->input_count);
    for (int i = 0; i < manifest->input_count; i++) {
        const osh_entry *input = &manifest->feeds.items[i];
        const osh_datum *output = input->append_axis < 0 ? NULL : &session->state->current.outputs[input->pair];
        if (output && output->shape)
            shapes[i] = (osh_datum){OSH_DATUM_KEPT, output->type, output->count, output->shape};
    }
    osh_command *commands = osh_create_commands(session, arena, OSH_OPCODE_READ_STATE);
    for (int rank = 0; rank < manifest->ranks; rank++) {
        uint8_t *requests = OSH_NEW(arena, uint8_t, manifest->output_count);
        for (int i = 0; i < manifest->output_count; i++)
            if (manifest->fetches.items[i].pair >= 0 && osh_is_shard_in_replica(&manifest->fetches.items[i], rank, 0))
                requests[i] = OSH_FETCH_DATA;
        commands[rank].requests = requests, commands[rank].header.fetch_count = manifest->output_count;
        commands[rank].feeds = shapes, commands[rank].header.feed_count = manifest->input_count;
    }
    return osh_execute_commands(session, arena, commands);
}

static void save_state(void *data) {
    osh_session *session = data;
    const osh_manifest *manifest = session->manifest;
    const osh_state_version *version = &session->state->current;
    osh_session_require_ready(session);
    osh_arena *arena = session->call_arena = osh_arena_child(session->arena);
    bool has_state = version->outputs && manifest->input_count > manifest->model_inputs;
    for (int i = 0; version->outputs && i < manifest->output_count; i++)
        has_state |= version->keeps_state && manifest->fetches.items[i].pair >= 0;
    if (!has_state && !version->restored)
        osh_fail(arena, "there is nothing to save: the last call kept no state");
    const osh_response *responses = version->restored ? NULL : read_state(session, arena);
    osh_checkpoint checkpoint = {0};
    osh_datum *shards = OSH_NEW(arena, osh_datum, manifest->ranks);
    for (int i = 0; i < manifest->output_count; i++) {
        const osh_entry *output = &manifest->fetches.items[i];
        if (output->pair < 0)
            continue;
        for (int rank = 0; responses && rank < manifest->ranks; rank++)
            shards[rank] = responses[rank].fetches[i];
        osh_saved saved = {manifest->feeds.items[output->pair].port.name,
                           responses ? osh_assemble_shards(arena, output, shards, 0) : version->restored[output->pair]};
        const osh_entry *input = &manifest->feeds.items[output->pair];
        if (responses && input->is_in_place)
            osh_clear_row_padding(&version->cache, &saved.tensor, input->append_axis);
        if (i >= manifest->model_outputs && !osh_is_finite(arena, &saved.tensor))
            osh_fail(arena, "training has diverged: '%s' is not finite, so %s stays as it was", saved.name,
                     session->checkpoint_path);
        OSH_PUSH(arena, &checkpoint, saved);
    }
    osh_checkpoint_write(arena, session->checkpoint_path, &checkpoint);
}

static void restore_state(void *data) {
    osh_session *session = data;
    const osh_manifest *manifest = session->manifest;
    osh_session_require_ready(session);
    osh_arena *arena = session->call_arena = osh_arena_child(session->state->arena);
    osh_checkpoint checkpoint = osh_checkpoint_read(arena, session->checkpoint_path);
    osh_map by_name = {0};
    OSH_EACH (saved, checkpoint)
        *osh_name_slot(arena, &by_name, saved->name) = &saved->tensor;
    osh_datum *restored = OSH_NEW(arena, osh_datum, manifest->input_count);
    int unused_count = checkpoint.count;
    for (int i = 0; i < manifest->input_count; i++) {
        const osh_datum *tensor = osh_name_get(&by_name, session->ports[i].name);
        if (manifest->feeds.items[i].pair < 0)
            continue;
        if (!tensor)
            osh_fail(arena, "%s is a checkpoint of another model or optimiser: it lacks '%s'", session->checkpoint_path,
                     session->ports[i].name);
        osh_check_inputs(arena, &session->ports[i], tensor, 1);
        restored[i] = *tensor;
        unused_count--;
    }
    if (unused_count)
        osh_fail(arena, "%s is a checkpoint of another model or optimiser: it has %d tensors too many",
                 session->checkpoint_path, unused_count);
    osh_state_version *version = &session->state->current;
    version->restored = restored;
    version->is_training = manifest->input_count > manifest->model_inputs;
    osh_measure_state(manifest, version);
    session->call_arena = NULL;
}

const char *osh_session_save(osh_session *session, const char *path) {
    session->checkpoint_path = path;
    return osh_session_run_call(session, save_state);
}

const char *osh_session_restore(osh_session *session, const char *path) {
    session->checkpoint_path = path;
    return osh_session_run_call(session, restore_state);
}
