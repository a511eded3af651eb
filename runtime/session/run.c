// Rank 0's side of a run: global inputs to commands, and responses to global outputs.
#include "runtime/session/datum.h"
#include "runtime/session/graph_policy.h"
#include "runtime/session/shards.h"
#include "runtime/state/scatter_policy.h"

// By feed: the inputs, with the state's values in place of those that were left out. The sizes are not set.
static osh_datum *resolve_inputs(osh_arena *arena, const osh_session *session) {
    const osh_manifest *manifest = session->manifest;
    if (!session->run->inputs && manifest->input_count)
        osh_fail(arena, "rank 0 gave no inputs");
    osh_datum *feeds = OSH_NEW(arena, osh_datum, manifest->feeds.count);
    for (int i = 0; i < manifest->input_count; i++) {
        osh_datum input = session->run->inputs[i];
        bool is_left_out = input.kind == OSH_DATUM_ABSENT || input.kind == OSH_DATUM_KEPT;
        feeds[i] = is_left_out ? osh_get_state_value(manifest, &session->state->current, i) : input;
        if (input.kind == OSH_DATUM_KEPT && !feeds[i].kind)
            osh_fail(arena, "the last call kept no state for input '%s'", session->ports[i].name);
    }
    osh_check_inputs(arena, session->ports, feeds, manifest->input_count);
    return feeds;
}

static void set_size_feeds(osh_arena *arena, const osh_session *session, osh_datum *feeds) {
    const osh_manifest *manifest = session->manifest;
    for (int i = manifest->input_count; i < manifest->feeds.count; i++) {
        const osh_entry *size = &manifest->feeds.items[i];
        const osh_datum *source = &feeds[size->source];
        if ((source->kind != OSH_DATUM_TENSOR && source->kind != OSH_DATUM_KEPT) || size->dim >= source->count)
            osh_fail(arena, "input '%s' has no dimension %d", session->ports[size->source].name, size->dim);
        feeds[i] = osh_datum_tensor(arena, OSH_INT64, &(int64_t){1}, 1);
        *(int64_t *)feeds[i].data = source->shape[size->dim];
    }
}

static osh_fetch_request choose_request(const osh_session *session, int rank, int fetch) {
    const osh_manifest *manifest = session->manifest;
    int flags = session->run->flags;
    if (!session->io_flags[rank][manifest->feeds.count + fetch])
        return OSH_FETCH_NOTHING;
    if ((flags & OSH_RUN_KEEP_STATE) && session->can_stay_resident[fetch])
        return OSH_FETCH_RESIDENT;
    bool is_needed =
        (flags & OSH_RUN_EVERY_REPLICA) || osh_is_shard_in_replica(&manifest->fetches.items[fetch], rank, 0);
    return is_needed ? OSH_FETCH_DATA : OSH_FETCH_NOTHING;
}

static int count_fetches(const osh_session *session) {
    return session->is_traced ? session->manifest->fetches.count : session->manifest->output_count;
}

static osh_command *build_commands(osh_arena *arena, const osh_session *session, const osh_datum *feeds,
                                   osh_cache_step cache_step) {
    const osh_manifest *manifest = session->manifest;
    osh_command *commands = osh_create_commands(session, arena, OSH_OPCODE_RUN);
    for (int rank = 0; rank < manifest->ranks; rank++) {
        osh_command_header *header = &commands[rank].header;
        header->cache = cache_step;
        header->may_replay = !session->graph_obstacle;
        header->fetch_count = count_fetches(session);
        header->feed_count = manifest->feeds.count;
        uint8_t *requests = OSH_NEW(arena, uint8_t, header->fetch_count);
        for (int i = 0; i < header->fetch_count; i++)
            requests[i] = (uint8_t)choose_request(session, rank, i);
        osh_datum *shards = OSH_NEW(arena, osh_datum, header->feed_count);
        for (int i = 0; i < header->feed_count; i++)
            if (session->io_flags[rank][i])
                shards[i] = osh_extract_shard(arena, &manifest->feeds.items[i], &feeds[i], rank);
        commands[rank].requests = requests;
        commands[rank].feeds = shards;
    }
    return commands;
}

// Sets `*output` from `shards`, by rank. Returns an arena that holds its data and nothing else of use, or NULL.
static osh_arena *assemble_output(osh_arena *arena, const osh_manifest *manifest, int index, const osh_datum *shards,
                                  const osh_response *responses, osh_datum *output) {
    const osh_entry *entry = &manifest->fetches.items[index];
    bool has_data = false;
    for (int rank = 0; rank < manifest->ranks; rank++)
        has_data |= shards[rank].kind == OSH_DATUM_TENSOR;
    osh_arena *owner = entry->steps.count && has_data ? osh_arena_child(arena) : NULL;
    *output = osh_assemble_shards(owner ? owner : arena, entry, shards, 0);
    for (int rank = 0; rank < manifest->ranks; rank++)
        if (output->data == shards[rank].data)
            return output->data && responses[rank].owners ? responses[rank].owners[index] : NULL;
    output->shape = OSH_COPY(arena, int64_t, output->shape, output->count);
    return output->type == OSH_STRING ? NULL : owner;
}

static void collect_outputs(const osh_session *session, const osh_response *responses, osh_state_version *version) {
    const osh_manifest *manifest = session->manifest;
    osh_arena *arena = version->arena;
    osh_datum *shards = OSH_NEW(arena, osh_datum, (size_t)count_fetches(session) * (size_t)manifest->ranks);
    osh_datum *outputs = OSH_NEW(arena, osh_datum, manifest->output_count);
    version->output_owners = OSH_NEW(arena, osh_arena *, manifest->output_count);
    for (int i = 0; i < count_fetches(session); i++) {
        osh_datum *row = shards + (ptrdiff_t)i * manifest->ranks;
        for (int rank = 0; rank < manifest->ranks; rank++)
            row[rank] = responses[rank].fetches[i];
        if (i < manifest->output_count)
            version->output_owners[i] = assemble_output(arena, manifest, i, row, responses, &outputs[i]);
    }
    version->outputs = outputs;
    version->shards = shards;
}

static bool can_append_in_place(const osh_session *session) {
    const osh_manifest *manifest = session->manifest;
    for (int i = 0; i < manifest->input_count; i++)
        if (manifest->feeds.items[i].is_in_place && !session->can_stay_resident[manifest->feeds.items[i].pair])
            return false;
    return (session->run->flags & OSH_RUN_KEEP_STATE) && !session->is_traced;
}

static void run_ranks(void *data) {
    osh_session *session = data;
    osh_session_require_ready(session);
    const osh_manifest *manifest = session->manifest;
    const osh_state_version *before = &session->state->current;
    osh_arena *arena = session->call_arena = osh_arena_child(session->arena), *scratch = osh_arena_child(arena);
    osh_state_version after = {.arena = arena, .keeps_state = session->run->flags & OSH_RUN_KEEP_STATE};
    after.is_training = before->is_training || (after.keeps_state && manifest->input_count > manifest->model_inputs);
    session->run_count++;

    osh_datum *feeds = resolve_inputs(scratch, session);
    osh_cache_step cache_step = {0};
    if (can_append_in_place(session)) {
        after.cache = before->cache;
        cache_step = osh_plan_cache_step(arena, manifest, feeds, &after.cache, session->run_count);
    }
    osh_scatter_plan scatter = osh_plan_scatter_step(scratch, session, feeds);
    after.scatter_buffer_id = scatter.buffer_id;
    const char *obstacle = osh_find_run_obstacle(session, &cache_step);
    obstacle = obstacle ? obstacle : scatter.obstacle;
    if (!obstacle && cache_step.capacity)
        feeds[manifest->kv_cache.mask] = osh_pad_mask(scratch, &feeds[manifest->kv_cache.mask], cache_step.capacity);
    set_size_feeds(scratch, session, feeds);
    osh_command *commands = build_commands(scratch, session, feeds, cache_step);
    osh_add_scatter_step(scratch, manifest, &scatter, commands);
    // Each id is the number of the run that allocated the buffer, so the later one identifies both.
    int64_t buffer_id = OSH_MAX(after.cache.buffer_id, after.scatter_buffer_id);
    if (obstacle)
        osh_set_graph_status(session, obstacle);
    const osh_response *responses = obstacle ? osh_execute_commands(session, arena, commands)
                                             : osh_execute_with_graph(session, arena, commands, feeds, buffer_id);
    collect_outputs(session, responses, &after);
    osh_arena_free(scratch);
    osh_measure_state(manifest, &after);
    osh_advance_state(session, after);
    session->call_arena = NULL;
    session->has_uncommitted_run = true;
}

const char *osh_session_run(osh_session *session, const osh_datum *inputs, osh_datum *outputs, int flags) {
    session->run = &(osh_run_args){.inputs = inputs, .flags = flags};
    const char *error = osh_session_run_call(session, run_ranks);
    for (int i = 0; !error && i < session->manifest->output_count; i++)
        outputs[i] = session->state->current.outputs[i];
    return error;
}

void *osh_session_take_output(osh_session *session, int index) {
    const osh_manifest *manifest = session->manifest;
    const osh_state_version *version = session->state ? &session->state->current : NULL;
    if (!version || !version->output_owners || index < 0 || index >= manifest->output_count ||
        !version->output_owners[index])
        return NULL;
    if ((version->keeps_state || index >= manifest->model_outputs) && manifest->fetches.items[index].pair >= 0)
        return NULL; // the next call continues from it
    osh_arena *owner = version->output_owners[index];
    version->output_owners[index] = NULL;
    osh_arena_detach(owner);
    return owner;
}

void osh_output_free(void *taken) {
    osh_arena_free(taken);
}

const osh_datum *osh_session_get_shards(const osh_session *session, int fetch) {
    return session->state->current.shards + (ptrdiff_t)fetch * session->manifest->ranks;
}
