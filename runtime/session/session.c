// Opens and closes a session, and describes its interface.
#include "runtime/session/graph_policy.h"
#include "runtime/session/shards.h"
#include "runtime/transport/transports.h"
#include "support/text.h"

#include <stdlib.h>
#include <string.h>

static bool produces_fetch(const osh_session *session, int rank, int fetch) {
    return session->io_flags[rank][session->manifest->feeds.count + fetch];
}

// State that a pipeline stage reads but does not produce is kept by rank 0, as a global tensor.
static bool can_stay_resident(const osh_session *session, int fetch) {
    int feed = session->manifest->fetches.items[fetch].pair;
    for (int rank = 0; feed >= 0 && rank < session->manifest->ranks; rank++)
        if (session->io_flags[rank][feed] && !produces_fetch(session, rank, fetch))
            return false;
    return feed >= 0;
}

static void apply_io_flags(osh_value_info *info, uint8_t flags) {
    if (flags & OSH_IO_KIND)
        info->kind = (osh_datum_kind)(flags & OSH_IO_KIND);
    info->optional |= !!(flags & OSH_IO_OPTIONAL);
    info->has_default |= !!(flags & OSH_IO_DEFAULT);
}

static void merge_interface(osh_session *session, int rank) {
    const osh_manifest *manifest = session->manifest;
    const uint8_t *flags = session->io_flags[rank];
    for (int i = 0; i < manifest->input_count; i++)
        apply_io_flags(&session->ports[i], flags[i]);
    for (int i = 0; i < manifest->output_count; i++) {
        apply_io_flags(&session->ports[manifest->input_count + i], flags[manifest->feeds.count + i]);
        if (osh_is_shard_in_replica(&manifest->fetches.items[i], rank, 0) && !produces_fetch(session, rank, i))
            osh_fail(session->arena, "%s lacks the output '%s'", manifest->files[rank],
                     manifest->fetches.items[i].local);
    }
}

static void load_ranks(void *data) {
    osh_session *session = data;
    osh_arena *arena = session->arena;
    const osh_manifest *manifest = session->manifest;
    session->is_ready = false;
    osh_opcode opcode = session->is_traced ? OSH_OPCODE_LOAD_TRACED : OSH_OPCODE_LOAD;
    const osh_response *responses = osh_execute_commands(session, arena, osh_create_commands(session, arena, opcode));
    for (int rank = 0; rank < manifest->ranks; rank++) {
        if (responses[rank].io_flag_count != manifest->feeds.count + manifest->fetches.count)
            osh_fail(arena, "the manifests of ranks 0 and %d differ", rank);
        session->io_flags[rank] = responses[rank].io_flags;
        merge_interface(session, rank);
    }
    session->can_stay_resident = OSH_NEW(arena, bool, manifest->fetches.count);
    for (int i = 0; i < manifest->output_count; i++)
        session->can_stay_resident[i] = can_stay_resident(session, i);
    osh_find_graph_obstacle(session);
    session->is_ready = true;
}

typedef struct open_request {
    osh_session *session;
    const char *directory;
    const char *const *config;
} open_request;

static void read_config(const open_request *request, osh_worker_options *options) {
    osh_session *session = request->session;
    for (const char *const *entry = request->config; entry && *entry; entry += 2) {
        const char *key = entry[0], *value = entry[1];
        if (!value)
            osh_fail(session->arena, "the config key '%s' has no value", key);
        if (!strcmp(key, "provider_library"))
            OSH_PUSH(session->arena, &options->provider_libraries, value);
        else if (strcmp(key, "cuda_graph") != 0)
            osh_fail(session->arena, "the config key '%s' is unknown; expected cuda_graph or provider_library", key);
        else if (!strcmp(value, "0") || !strcmp(value, "1"))
            session->graph_obstacle = *value == '0' ? "the session's options turn it off" : NULL;
        else
            osh_fail(session->arena, "the config key 'cuda_graph' is '%s', expected 0 or 1", value);
    }
}

static void open_session(void *data) {
    const open_request *request = data;
    osh_session *session = request->session;
    osh_arena *arena = session->arena;
    osh_session_options *options = &session->options;
    session->state = osh_create_state(session);
    if (options->threads < 0 || options->devices < 0 || !(options->timeout >= 0))
        osh_fail(arena, "the threads, devices and timeout of a session cannot be negative");
    options->timeout = options->timeout > 0 ? options->timeout : OSH_DEFAULT_TIMEOUT;
    options->provider = options->provider ? osh_format(arena, "%s", options->provider) : NULL;
    if (options->use_mpi) // first, so that the others do not wait for a rank that cannot read its manifest
        session->processes = osh_join_processes(arena, options);
    const osh_manifest *manifest = session->manifest = osh_manifest_read(arena, request->directory);
    if (!manifest->schedules && strcmp(manifest->target, "onnxshard") != 0)
        osh_fail(arena, "%s was written for the runtime %s, and cannot run here", manifest->path, manifest->target);
    session->io_flags = OSH_NEW(arena, const uint8_t *, manifest->ranks);
    session->ports = OSH_NEW(arena, osh_value_info, manifest->input_count + manifest->output_count);
    for (int i = 0; i < manifest->input_count; i++)
        session->ports[i] = manifest->feeds.items[i].port;
    for (int i = 0; i < manifest->output_count; i++)
        session->ports[manifest->input_count + i] = manifest->fetches.items[i].port;
    osh_worker_options worker_options = {.manifest = manifest, .session = options};
    read_config(request, &worker_options);
    session->executor = session->processes ? osh_create_process_executor(arena, &worker_options, session->processes)
                                           : osh_create_thread_executor(arena, &worker_options);
    if (osh_session_leads(session))
        load_ranks(session);
}

static void create_failing_executor(void *data) {
    osh_session *session = data;
    session->executor = osh_create_failing_executor(session->arena, session->processes, session->error);
}

const char *osh_session_open_with_config(const char *folder, const osh_session_options *options,
                                         const char *const *config, osh_session **opened) {
    osh_session *session = *opened = calloc(1, sizeof *session);
    if (!session || !(session->arena = osh_arena_new()))
        return "out of memory";
    session->options = options ? *options : (osh_session_options){0};
    const char *error = osh_session_try(session, open_session, &(open_request){session, folder, config});
    osh_comm *comm = session->processes ? &session->processes->base : NULL;
    // Without an executor, this rank would not answer rank 0.
    if (error && comm && comm->rank &&
        (!osh_session_is_in_lockstep(session) || osh_session_try(session, create_failing_executor, session))) {
        char message[OSH_ERROR_SIZE];
        snprintf(message, sizeof message, "rank %d: %s", comm->rank, error);
        comm->abort(comm, message);
    }
    return osh_session_end_call(session, error);
}

const char *osh_session_open(const char *folder, const osh_session_options *options, osh_session **opened) {
    return osh_session_open_with_config(folder, options, NULL, opened);
}

void osh_session_close(osh_session *session) {
    if (session)
        osh_arena_free(session->arena);
    free(session);
}

int osh_session_leads(const osh_session *session) {
    return !session->executor || !session->executor->serve;
}

int osh_session_mpi_launched(void) {
    return osh_is_mpi_launched();
}

typedef struct serve_request {
    osh_session *session;
    bool wait_forever;
} serve_request;

static void serve_commands(void *data) {
    const serve_request *request = data;
    osh_session *session = request->session;
    if (osh_session_leads(session))
        osh_fail(session->arena, "this session leads, and has nobody to follow");
    session->executor->serve(session->executor, session->arena, request->wait_forever);
}

const char *osh_session_follow(osh_session *session, int patient) {
    return osh_session_try(session, serve_commands, &(serve_request){session, patient});
}

const char *osh_session_trace(osh_session *session) {
    osh_session_begin_call(session);
    OSH_EACH (state, session->states) // loading frees what the ranks kept
        if (*state)
            (*state)->current = (osh_state_version){.arena = (*state)->current.arena};
    session->is_traced = true;
    return osh_session_try(session, load_ranks, session);
}

const osh_manifest *osh_session_get_manifest(const osh_session *session) {
    return session->manifest;
}

const osh_value_info *osh_session_get_ports(const osh_session *session) {
    return session->ports;
}

int osh_session_input_count(const osh_session *session) {
    return session->manifest ? session->manifest->input_count : 0;
}

int osh_session_output_count(const osh_session *session) {
    return session->manifest ? session->manifest->output_count : 0;
}

const char *osh_session_input_name(const osh_session *session, int index) {
    return index >= 0 && index < osh_session_input_count(session) ? session->manifest->feeds.items[index].local : NULL;
}

const char *osh_session_output_name(const osh_session *session, int index) {
    return index >= 0 && index < osh_session_output_count(session) ? session->manifest->fetches.items[index].local
                                                                   : NULL;
}
