// Runs a rank's graph on feeds and resident state, and builds the response.
#include "runtime/executor/worker_internal.h"

#include "runtime/session/datum.h"
#include "runtime/state/kv_cache.h"

#include <string.h>

typedef struct run_context {
    osh_worker *worker;
    osh_storage *storage;  // of the results
    osh_resident *sources; // by input
    osh_resident *results; // by output
    uint8_t *requests;     // by output: an osh_fetch_request
    osh_ort_binding *inputs, *outputs;
} run_context;

// The manifest's entry of an input that is state, or NULL.
static const osh_entry *get_state_entry(const osh_worker *worker, int input) {
    int feed = worker->feed_of_input[input];
    return feed >= 0 && worker->manifest->feeds.items[feed].pair >= 0 ? &worker->manifest->feeds.items[feed] : NULL;
}

// The committed value of the state input `feed`, truncated if the session has rewound it.
static osh_resident find_resident_state(const osh_worker *worker, const osh_worker_state *state, int feed) {
    const osh_entry *entry = &worker->manifest->feeds.items[feed];
    int output = worker->output_of_fetch[entry->pair];
    if (output < 0 || !state->committed.values)
        osh_fail(worker->arena, "it takes the state '%s', but does not make it", entry->local);
    osh_resident value = state->committed.values[output];
    const osh_datum *global = &worker->command->feeds[feed];
    int axis = entry->append_axis;
    if (axis < 0 || axis >= global->count || axis >= value.datum.count)
        return value;
    return osh_resident_truncate(worker->scratch, &value, axis, global->shape[axis]);
}

static void find_sources(const run_context *run, const osh_worker_state *state) {
    const osh_worker *worker = run->worker;
    for (int i = 0; i < worker->session->inputs.count; i++) {
        int feed = worker->feed_of_input[i];
        if (feed >= 0 && worker->command->feeds[feed].kind == OSH_DATUM_KEPT)
            run->sources[i] = find_resident_state(worker, state, feed);
        else if (feed >= 0)
            run->sources[i].datum = worker->command->feeds[feed];
    }
}

// Binds one buffer as both the past and the present of each cache that is appended to in place.
static void bind_caches(const run_context *run) {
    const osh_worker *worker = run->worker;
    const osh_cache_step *step = &worker->command->header.cache;
    int input_count = worker->session->inputs.count, count = 0;
    osh_cache_tensor *tensors = OSH_NEW(worker->scratch, osh_cache_tensor, input_count);
    int *inputs = OSH_NEW(worker->scratch, int, input_count);
    for (int i = 0; i < input_count; i++) {
        const osh_entry *entry = get_state_entry(worker, i);
        if (entry && entry->is_in_place) {
            tensors[count] = (osh_cache_tensor){.value = run->sources[i], .axis = entry->append_axis};
            inputs[count++] = i;
        }
    }
    if (!count)
        return;
    bool is_on_device = worker->session->inputs.items[inputs[0]].is_on_device;
    osh_kv_cache_prepare(worker->loaded, run->storage, worker->device, is_on_device, step, tensors, count);
    for (int i = 0; i < count; i++) {
        const osh_resident *value = &tensors[i].value;
        int output = worker->output_of_fetch[get_state_entry(worker, inputs[i])->pair];
        run->results[output] = *value;
        run->inputs[inputs[i]] = run->outputs[output] =
            (osh_ort_binding){.datum = osh_resident_get_buffer(worker->scratch, value),
                              .is_on_device = value->is_on_device,
                              .arena = worker->scratch};
    }
}

// A CUDA graph's intermediate tensors lie in memory that ONNX Runtime's allocator considers free. So in a session that
// may replay one, nothing from that allocator outlives a command.
static bool can_keep_allocation(const run_context *run, int output) {
    return !run->outputs[output].is_on_device ||
           (run->requests[output] == OSH_FETCH_RESIDENT && !run->worker->command->header.may_replay);
}

static void bind_remaining_values(const run_context *run) {
    const osh_worker *worker = run->worker;
    const osh_ort_session *session = worker->session;
    for (int i = 0; i < session->inputs.count; i++) {
        if (run->inputs[i].datum.kind)
            continue;
        osh_resident dense = run->sources[i];
        if (dense.capacity)
            dense = osh_resident_copy(worker->scratch, worker->device, &dense, dense.is_on_device);
        run->inputs[i] = (osh_ort_binding){.datum = dense.datum, .is_on_device = dense.is_on_device};
    }
    for (int i = 0; i < session->outputs.count; i++) {
        if (run->outputs[i].datum.kind)
            continue;
        run->outputs[i].is_on_device = session->outputs.items[i].is_on_device;
        if (run->requests[i])
            run->outputs[i].arena = can_keep_allocation(run, i) ? run->storage->arena : worker->scratch;
    }
}

static void run_stages(const run_context *run) {
    const osh_worker *worker = run->worker;
    osh_datum *inputs = OSH_NEW(worker->scratch, osh_datum, worker->session->inputs.count);
    for (int i = 0; i < worker->session->inputs.count; i++)
        inputs[i] = run->inputs[i].datum;
    osh_datum *outputs = osh_stages_run(run->storage->arena, worker->stages, worker->host, worker->run_options, inputs);
    for (int i = 0; i < worker->session->outputs.count; i++)
        run->outputs[i].datum = outputs[i];
}

static void launch_graph(const run_context *run, osh_worker_state *state) {
    osh_worker *worker = run->worker;
    const osh_command_header *header = &worker->command->header;
    if (worker->stages) {
        run_stages(run);
    } else if (header->mode == OSH_LAUNCH_EAGER) {
        osh_ort_session_run_bound(worker->scratch, worker->session, worker->run_options, run->inputs, run->outputs);
    } else {
        osh_capture_context context = {.session = worker->session,
                                       .device = worker->device,
                                       .host = worker->host,
                                       .options = worker->capture_options};
        if (header->mode == OSH_LAUNCH_CAPTURE)
            osh_capture_run(worker->loaded, &context, run->inputs, run->outputs, &state->graph);
        osh_replay_run(state->graph, header->replay_index, run->inputs, run->outputs);
    }
}

static bool is_input_buffer(const run_context *run, const void *data) {
    for (int i = 0; i < run->worker->session->inputs.count; i++)
        if (run->inputs[i].is_on_device && run->inputs[i].datum.data == data)
            return true;
    return false;
}

// Moves each output to where its request needs it. Returns, by output, the arena of each one that was downloaded.
static osh_arena **store_results(const run_context *run) {
    const osh_worker *worker = run->worker;
    osh_arena *arena = run->storage->arena;
    osh_arena **owners = OSH_NEW(worker->scratch, osh_arena *, worker->session->outputs.count);
    for (int i = 0; i < worker->session->outputs.count; i++) {
        osh_resident *result = &run->results[i];
        if (result->datum.kind || !run->requests[i])
            continue;
        *result = (osh_resident){.datum = run->outputs[i].datum, .is_on_device = run->outputs[i].is_on_device};
        if (result->is_on_device && (!can_keep_allocation(run, i) || is_input_buffer(run, result->datum.data))) {
            bool stays_on_device = run->requests[i] == OSH_FETCH_RESIDENT;
            owners[i] = stays_on_device ? NULL : osh_arena_child(arena);
            result->datum.shape = OSH_COPY(arena, int64_t, result->datum.shape, result->datum.count);
            *result = osh_resident_copy(owners[i] ? owners[i] : arena, worker->device, result, stays_on_device);
        }
        result->storage = run->storage;
    }
    return owners;
}

// A merged decoder produces the encoder's keys and values in its first step. Later steps return a batch of 0 for them,
// and expect the first ones again.
static void keep_encoder_cache(const run_context *run, int input, int output) {
    osh_resident past = run->sources[input], *present = &run->results[output];
    if (!strstr(run->worker->session->outputs.items[output].name, ".encoder.") || past.datum.kind != OSH_DATUM_TENSOR ||
        present->datum.kind != OSH_DATUM_TENSOR || past.datum.count != 4 || present->datum.count != 4 ||
        past.datum.type == OSH_STRING || present->datum.shape[0] || !past.datum.shape[0])
        return;
    past.datum.shape = OSH_COPY(run->storage->arena, int64_t, past.datum.shape, past.datum.count);
    if (past.storage) {
        osh_storage_retain(run->storage, past.storage);
        *present = past;
    } else { // the caller's memory
        *present = osh_resident_copy(run->storage->arena, run->worker->device, &past, present->is_on_device);
        present->storage = run->storage;
    }
}

static void set_response(const run_context *run, osh_arena *const *output_owners) {
    osh_worker *worker = run->worker;
    int fetch_count = worker->command->header.fetch_count;
    osh_datum *fetches = OSH_NEW(run->storage->arena, osh_datum, fetch_count);
    osh_arena **owners = OSH_NEW(run->storage->arena, osh_arena *, fetch_count);
    for (int i = 0; i < fetch_count; i++) {
        osh_fetch_request request = worker->command->requests[i];
        if (!request)
            continue;
        fetches[i] = run->results[worker->output_of_fetch[i]].datum;
        owners[i] = output_owners[worker->output_of_fetch[i]];
        if (request == OSH_FETCH_RESIDENT && fetches[i].kind == OSH_DATUM_TENSOR)
            fetches[i].kind = OSH_DATUM_KEPT, fetches[i].data = NULL;
    }
    worker->response = (osh_response){.fetches = fetches, .fetch_count = fetch_count, .owners = owners};
}

void osh_worker_run(osh_worker *worker, osh_worker_state *state) {
    const osh_command *command = worker->command;
    int input_count = worker->session->inputs.count, output_count = worker->session->outputs.count;
    osh_storage *storage = worker->pending.storage = osh_storage_new(worker->loaded);
    run_context run = {.worker = worker,
                       .storage = storage,
                       .sources = OSH_NEW(worker->scratch, osh_resident, input_count),
                       .results = OSH_NEW(storage->arena, osh_resident, output_count),
                       .requests = OSH_NEW(worker->scratch, uint8_t, output_count),
                       .inputs = OSH_NEW(worker->scratch, osh_ort_binding, input_count),
                       .outputs = OSH_NEW(worker->scratch, osh_ort_binding, output_count)};
    for (int i = 0; i < command->header.fetch_count; i++)
        if (command->requests[i] && run.requests[worker->output_of_fetch[i]] != OSH_FETCH_DATA)
            run.requests[worker->output_of_fetch[i]] = command->requests[i];
    find_sources(&run, state);
    if (command->header.cache.capacity)
        bind_caches(&run);
    if (command->header.scatter)
        osh_bind_scatter_caches(worker, run.sources, run.results, run.inputs, run.outputs);
    bind_remaining_values(&run);
    launch_graph(&run, state);
    osh_arena **owners = store_results(&run);
    for (int i = 0; i < input_count; i++) {
        const osh_entry *entry = get_state_entry(worker, i);
        if (entry && command->requests[entry->pair] == OSH_FETCH_RESIDENT)
            keep_encoder_cache(&run, i, worker->output_of_fetch[entry->pair]);
    }
    worker->pending.values = run.results;
    set_response(&run, owners);
}

void osh_worker_read_state(osh_worker *worker, const osh_worker_state *state) {
    const osh_command *command = worker->command;
    osh_arena *arena = (worker->pending.storage = osh_storage_new(worker->loaded))->arena;
    osh_datum *fetches = OSH_NEW(arena, osh_datum, command->header.fetch_count);
    for (int i = 0; i < command->header.fetch_count; i++) {
        if (!command->requests[i])
            continue;
        osh_resident value = find_resident_state(worker, state, worker->manifest->fetches.items[i].pair);
        if (value.is_on_device || value.capacity) {
            value.datum.shape = OSH_COPY(arena, int64_t, value.datum.shape, value.datum.count);
            value = osh_resident_copy(arena, worker->device, &value, false);
        }
        fetches[i] = value.datum;
    }
    worker->response = (osh_response){.fetches = fetches, .fetch_count = command->header.fetch_count};
}
