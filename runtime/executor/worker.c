// A worker's life cycle, and the steps that every command shares.
#include "runtime/executor/worker_internal.h"

#include "runtime/onnxruntime/providers.h"
#include "runtime/transport/event_count.h"
#include "support/map.h"
#include "support/text.h"

#include <string.h>

uint64_t osh_hash_partition_id(const osh_manifest *manifest) {
    return osh_hash(manifest->id, strlen(manifest->id));
}

const osh_ort_env *osh_open_worker_env(osh_arena *arena, const osh_worker_options *options) {
    const osh_ort_env *env = osh_ort_env_open(arena);
    OSH_EACH (path, options->provider_libraries)
        osh_ort_register_provider_library(arena, env, *path);
    return osh_ort_env_add_custom_ops(arena, env, options->session->custom_ops);
}

static void release_results(osh_run_results *results) {
    osh_storage_release(results->storage);
    *results = (osh_run_results){0};
}

static void release_state(osh_worker_state *state) {
    osh_captured_run_free(&state->graph);
    release_results(&state->committed);
}

static void unload(osh_worker *worker) {
    osh_undo_log_free(&worker->undo_log);
    release_results(&worker->pending);
    OSH_EACH (state, worker->states)
        release_state(state);
    worker->states = (__typeof__(worker->states)){0};
    osh_arena_free(worker->loaded);
    worker->loaded = NULL;
    worker->session = NULL;
}

static void free_worker(void *resource) {
    osh_worker *worker = resource;
    if (worker->device)
        worker->device->activate(worker->device);
    unload(worker);
    osh_operators_release(&worker->operators);
    osh_arena_free(worker->arena);
}

static void free_backend(void *backend) {
    osh_host_backend_free(backend);
}

// ONNX Runtime adds a new domain to a global table with no lock, so that must happen before threads load.
static void register_domain(osh_arena *arena, const osh_ort_env *env) {
    osh_arena *scratch = osh_arena_child(arena);
    osh_operators *operators = OSH_NEW(scratch, osh_operators, 1);
    osh_arena_defer(scratch, (void (*)(void *))osh_operators_release, operators);
    osh_ort_session_options options = {
        .threads = 1, .operators = operators, .bytes = osh_build_empty_sequence_model(scratch, OSH_FLOAT32)};
    osh_ort_session_load(scratch, env, "the operators", &options);
    osh_arena_free(scratch);
}

osh_worker *osh_worker_new(osh_arena *arena, const osh_ort_env *env, const osh_worker_options *options,
                           osh_backend *host, osh_message_comm *processes) {
    const osh_session_options *session = options->session;
    const osh_manifest *manifest = options->manifest;
    osh_arena_defer(arena, free_backend, host);
    osh_worker *worker = OSH_NEW(arena, osh_worker, 1);
    *worker = (osh_worker){.env = env,
                           .manifest = manifest,
                           .host = host,
                           .device_options = {.host = host, .processes = processes, .device_count = session->devices},
                           .operators = {.host = host}};
    osh_arena_defer(arena, free_worker, worker);
    worker->arena = osh_arena_new();
    if (!worker->arena || !host)
        osh_fail(arena, "out of memory");
    const osh_comm *comm = host->comm;
    int core_count = osh_count_cores();
    int threads = session->threads ? session->threads : OSH_MAX(1, core_count / comm->host_rank_count);
    int device_count = session->devices;
    if (!device_count && session->provider)
        device_count = osh_ort_count_devices(arena, env, session->provider);
    worker->options =
        (osh_ort_session_options){.threads = threads,
                                  .is_oversubscribed = (int64_t)threads * comm->host_rank_count > core_count,
                                  .provider = session->provider ? osh_format(arena, "%s", session->provider) : NULL,
                                  .device_index = device_count ? comm->host_rank % device_count : comm->host_rank,
                                  .is_stage = manifest->schedules,
                                  .operators = manifest->schedules ? NULL : &worker->operators};
    OSH_ORT(CreateRunOptions(&worker->run_options));
    OSH_ORT_OWN(RunOptions, worker->run_options);
    worker->capture_options = osh_create_capture_options(arena, env);
    if (!comm->host_rank)
        register_domain(arena, env);
    return worker;
}

static osh_worker_state *get_state(osh_worker *worker, int id) {
    while (worker->states.count <= id)
        OSH_PUSH(worker->loaded, &worker->states, (osh_worker_state){0});
    return &worker->states.items[id];
}

// Commits or discards the last run, and frees the states that the session has freed.
static void update_states(osh_worker *worker) {
    const osh_command *command = worker->command;
    if (command->header.commits_last_run) {
        osh_worker_state *state = &worker->states.items[worker->pending_state_id];
        release_results(&state->committed);
        state->committed = worker->pending;
        worker->pending = (osh_run_results){0};
        osh_undo_log_clear(&worker->undo_log);
    }
    release_results(&worker->pending);
    for (int i = 0; i < command->header.released_count; i++)
        if (command->released_states[i] < worker->states.count)
            release_state(&worker->states.items[command->released_states[i]]);
}

static void execute_command(void *data) {
    osh_worker *worker = data;
    const osh_command_header *header = &worker->command->header;
    if (header->partition_id_hash != osh_hash_partition_id(worker->manifest))
        osh_fail(worker->arena, "its manifest and that of rank 0 are from different partitions");
    const char *error = worker->device ? worker->device->activate(worker->device) : NULL;
    update_states(worker);
    osh_device_check(worker->arena, error);
    osh_undo_log_restore(&worker->undo_log); // empty unless the last run was discarded
    worker->scratch = osh_arena_child(worker->arena);
    worker->response = (osh_response){0};
    if (header->opcode == OSH_OPCODE_RUN) {
        worker->pending_state_id = header->state_id;
        osh_worker_run(worker, get_state(worker, header->state_id));
    } else if (header->opcode == OSH_OPCODE_READ_STATE) {
        osh_worker_read_state(worker, get_state(worker, header->state_id));
    } else if (header->opcode != OSH_OPCODE_RELEASE) {
        unload(worker);
        osh_worker_load(worker, header->opcode == OSH_OPCODE_LOAD_TRACED);
    }
    if (worker->device)
        osh_device_check(worker->arena, worker->device->synchronize(worker->device));
}

// Whether `error` is from ONNX Runtime's device allocator, or from a CUDA library below it.
static bool is_ort_allocation_failure(const char *error) {
    return strstr(error, "Failed to allocate memory") || strstr(error, "CUDA failure 2:") ||
           strstr(error, "_STATUS_ALLOC_FAILED");
}

static void abort_command(osh_worker *worker, const char *error) {
    osh_comm *comm = worker->host->comm;
    char message[OSH_ERROR_SIZE];
    snprintf(message, sizeof message, "rank %d: %s%s", comm->rank,
             worker->device && is_ort_allocation_failure(error) ? "out of device memory: " : "", error);
    comm->abort(comm, message);
    if (worker->device) // its kernels may still be accessing the peers' buffers
        worker->device->synchronize(worker->device);
}

bool osh_worker_execute(osh_worker *worker, const osh_command *command, osh_response *response) {
    worker->command = command;
    const char *error = osh_try(worker->arena, execute_command, worker);
    if (error)
        abort_command(worker, error);
    osh_arena_free(worker->scratch);
    worker->scratch = NULL;
    *response = worker->response;
    // Without the barrier, a rank that waits for one that has finished would learn of it only at the timeout.
    bool is_loading = command->header.opcode <= OSH_OPCODE_LOAD_TRACED;
    return !error && !osh_run_barrier(worker->host,
                                      is_loading ? "the end of loading" : osh_get_collective_name(OSH_KIND_BARRIER));
}

void osh_worker_set_interrupted(osh_worker *worker, bool is_interrupted) {
    const OrtApi *ort = worker->env->ort;
    ort->ReleaseStatus(
        (is_interrupted ? ort->RunOptionsSetTerminate : ort->RunOptionsUnsetTerminate)(worker->run_options));
}
