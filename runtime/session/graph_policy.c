#include "runtime/session/graph_policy.h"

#include "support/provider.h"
#include "support/text.h"

#include <string.h>

// A capture can fail once by chance, when ONNX Runtime's allocator has to grow during it.
enum { MAX_CONSECUTIVE_FAILURES = 2 };

// A replay would skip what the host computes from an input, or for an output. Sizes are part of the signature.
static const char *find_host_value(const osh_session *session) {
    const osh_manifest *manifest = session->manifest;
    for (int rank = 0; rank < manifest->ranks; rank++) {
        for (int i = 0; i < manifest->input_count + manifest->output_count; i++) {
            bool is_input = i < manifest->input_count;
            uint8_t flags = session->io_flags[rank][is_input ? i : i - manifest->input_count + manifest->feeds.count];
            if (flags && !(flags & OSH_IO_ON_DEVICE))
                return osh_format(session->arena, "rank %d %s '%s' on the host", rank,
                                  is_input ? "reads input" : "computes output", session->ports[i].name);
        }
    }
    return NULL;
}

void osh_find_graph_obstacle(osh_session *session) {
    const char *provider = session->options.provider, *obstacle = session->graph_obstacle;
    if (!provider || osh_parse_provider(provider) != OSH_PROVIDER_CUDA)
        obstacle = "the provider is not CUDA";
    if (!obstacle && session->is_traced)
        obstacle = "the session traces intermediate tensors";
    if (!obstacle)
        obstacle = session->manifest->cuda_graph_obstacle;
    if (!obstacle)
        obstacle = find_host_value(session);
    session->graph_obstacle = obstacle ? osh_printable(session->arena, obstacle) : NULL;
    osh_set_graph_status(session, obstacle ? session->graph_obstacle : "no call has been made");
}

void osh_set_graph_status(osh_session *session, const char *obstacle) {
    snprintf(session->graph_status, sizeof session->graph_status, "%s%s", obstacle ? "not used: " : "replayed",
             obstacle ? obstacle : "");
}

const char *osh_session_get_graph_status(const osh_session *session) {
    return session->graph_status;
}

const char *osh_find_run_obstacle(const osh_session *session, const osh_cache_step *step) {
    const osh_manifest *manifest = session->manifest;
    bool has_state = false, has_only_scatter_caches = true;
    for (int i = 0; i < manifest->input_count; i++) {
        has_state |= manifest->feeds.items[i].pair >= 0;
        has_only_scatter_caches &= manifest->feeds.items[i].pair < 0 || manifest->feeds.items[i].scatter.axis;
    }
    if (session->graph_obstacle || !has_state)
        return session->graph_obstacle;
    if (!(session->run->flags & OSH_RUN_KEEP_STATE))
        return "the call returns its state";
    if (has_only_scatter_caches)
        return NULL;
    if (!step->capacity)
        return "the call does not append to the end of every row of the cache";
    return osh_can_pad_mask(manifest, step) ? NULL : "the call is not a decode step of one token";
}

static void free_signature(osh_run_signature *signature) {
    osh_arena_free(signature->arena);
    *signature = (osh_run_signature){0};
}

static void build_signature(const osh_session *session, const osh_datum *feeds, int64_t buffer_id,
                            osh_run_signature *signature) {
    const osh_manifest *manifest = session->manifest;
    osh_arena *arena = signature->arena;
    OSH_PUSH(arena, &signature->words, buffer_id);
    OSH_PUSH(arena, &signature->words, session->run->flags);
    for (int i = 0; i < manifest->feeds.count; i++) {
        if (manifest->feeds.items[i].is_in_place ||
            manifest->feeds.items[i].scatter.axis) // the buffer's id stands for it
            continue;
        OSH_PUSH(arena, &signature->words, feeds[i].kind == OSH_DATUM_TENSOR ? feeds[i].type : -1);
        OSH_PUSH(arena, &signature->words, feeds[i].count);
        for (int64_t dim = 0; feeds[i].kind == OSH_DATUM_TENSOR && dim < feeds[i].count; dim++)
            OSH_PUSH(arena, &signature->words, feeds[i].shape[dim]);
        if (i >= manifest->input_count)
            OSH_PUSH(arena, &signature->words, *(const int64_t *)feeds[i].data);
    }
}

static bool is_same_signature(const osh_run_signature *a, const osh_run_signature *b) {
    return a->words.count == b->words.count &&
           !memcmp(a->words.items, b->words.items, (size_t)a->words.count * sizeof *a->words.items);
}

static void store_signature(const osh_session_state *state, osh_run_signature *to, const osh_run_signature *from) {
    osh_arena *arena = to->arena = osh_arena_child(state->arena);
    OSH_EACH (word, from->words)
        OSH_PUSH(arena, &to->words, *word);
}

typedef struct launch {
    osh_session *session;
    osh_arena *arena;
    osh_command *commands;
    osh_launch_mode mode;
    const osh_response *responses;
} launch;

static void execute_launch(void *data) {
    launch *self = data;
    for (int rank = 0; rank < self->session->manifest->ranks; rank++) {
        self->commands[rank].header.mode = self->mode;
        self->commands[rank].header.replay_index = self->session->run_count;
    }
    self->responses = osh_execute_commands(self->session, self->arena, self->commands);
}

// A failed replay has written only beyond the cache's length, or where the undo log restores the state first.
// If the eager run fails too, the fault is the call's.
static void repeat_eagerly(launch *self, const char *graph_error) {
    osh_session *session = self->session;
    const char *obstacle = osh_printable(
        self->arena, osh_format(self->arena, "%s failed: %s",
                                self->mode == OSH_LAUNCH_CAPTURE ? "the capture" : "the replay", graph_error));
    self->mode = OSH_LAUNCH_EAGER;
    execute_launch(self);
    free_signature(&session->state->captured_signature);
    osh_set_graph_status(session, obstacle);
    if (++session->graph_failure_count == MAX_CONSECUTIVE_FAILURES)
        session->graph_obstacle = osh_format(session->arena, "%s", obstacle);
}

const osh_response *osh_execute_with_graph(osh_session *session, osh_arena *arena, osh_command *commands,
                                           const osh_datum *feeds, int64_t buffer_id) {
    osh_session_state *state = session->state;
    osh_run_signature signature = {.arena = arena};
    build_signature(session, feeds, buffer_id, &signature);
    launch self = {.session = session, .arena = arena, .commands = commands, .mode = OSH_LAUNCH_REPLAY};
    if (!is_same_signature(&signature, &state->captured_signature))
        self.mode = is_same_signature(&signature, &state->last_signature) ? OSH_LAUNCH_CAPTURE : OSH_LAUNCH_EAGER;
    free_signature(&state->last_signature);
    if (self.mode == OSH_LAUNCH_CAPTURE)
        free_signature(&state->captured_signature);

    const char *error = NULL;
    if (self.mode == OSH_LAUNCH_EAGER) {
        execute_launch(&self);
        osh_set_graph_status(session, "the previous call had other shapes, or another cache buffer");
    } else if ((error = osh_try(arena, execute_launch, &self))) {
        repeat_eagerly(&self, error);
    } else {
        osh_set_graph_status(session, NULL);
        session->graph_failure_count = 0;
    }
    if (self.mode != OSH_LAUNCH_REPLAY)
        store_signature(state, self.mode == OSH_LAUNCH_CAPTURE ? &state->captured_signature : &state->last_signature,
                        &signature);
    return self.responses;
}
