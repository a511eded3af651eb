// The backends for host memory: threads read each other's buffers, and processes exchange messages.
#include "runtime/collectives/transfer.h"

#include <stdlib.h>
#include <string.h>

enum { TILE_SIZE = 16 << 10 }; // bytes that are reduced and then distributed while they are still in the cache

typedef struct host_backend {
    osh_backend base;
    osh_workspace workspace;
    char *scratch;
    size_t scratch_size;
} host_backend;

static bool copy_view(osh_backend *backend, const osh_collective_state *state, osh_view to, osh_view from) {
    (void)backend, (void)state;
    osh_view_copy(to, from);
    return true;
}

static bool clear_view(osh_backend *backend, const osh_collective_state *state, osh_view view) {
    (void)backend, (void)state;
    osh_view_clear(view);
    return true;
}

static osh_view select_columns(osh_view view, size_t offset, size_t size) {
    return (osh_view){view.data + offset, view.row_count, size, view.stride};
}

static bool reduce_views(osh_backend *backend, const osh_collective_state *state, const osh_view *targets,
                         int target_count, const osh_view *terms, int term_count) {
    const osh_collective_args *args = state->args;
    if (target_count == 1)
        osh_view_reduce(*targets, terms, term_count, args->type, args->op);
    for (size_t offset = 0; target_count > 1 && offset < targets->row_size; offset += TILE_SIZE) {
        size_t size = OSH_MIN((size_t)TILE_SIZE, targets->row_size - offset);
        for (int i = 0; i < term_count; i++)
            backend->workspace->terms[i] = select_columns(terms[i], offset, size);
        osh_view tile = select_columns(*targets, offset, size);
        osh_view_reduce(tile, backend->workspace->terms, term_count, args->type, args->op);
        for (int i = 1; i < target_count; i++)
            osh_view_copy(select_columns(targets[i], offset, size), tile);
    }
    return !args->check_finite || osh_view_is_finite(*targets, args->type) ||
           osh_abort_collective(state, OSH_NOT_FINITE_MESSAGE);
}

static const osh_memory_ops HOST_MEMORY = {.copy = copy_view, .clear = clear_view, .reduce = reduce_views};

static bool begin_shared(osh_backend *backend, osh_collective_state *state) {
    osh_shared_comm *comm = (osh_shared_comm *)backend->comm;
    return comm->begin_collective(comm, state->group, &state->descriptor, state->workspace->descriptors);
}

static bool transfer_shared(osh_backend *backend, osh_collective_state *state) {
    return osh_transfer_directly(backend, state, &HOST_MEMORY);
}

static bool end_shared(osh_backend *backend, osh_collective_state *state) {
    osh_shared_comm *comm = (osh_shared_comm *)backend->comm;
    return comm->end_collective(comm, state->group);
}

static char *reserve_scratch(osh_backend *backend, const osh_collective_state *state, size_t size) {
    host_backend *self = (host_backend *)backend;
    if (size > self->scratch_size) {
        free(self->scratch);
        self->scratch = malloc(size);
        self->scratch_size = self->scratch ? size : 0;
        if (!self->scratch)
            osh_abort_collective(state, "out of memory for %zu bytes of messages", size);
    }
    return self->scratch;
}

static bool exchange_messages(osh_backend *backend, const osh_collective_state *state, const osh_message *messages,
                              int count) {
    (void)state;
    osh_message_comm *comm = (osh_message_comm *)backend->comm;
    return comm->exchange(comm, messages, count);
}

static bool begin_messages(osh_backend *backend, osh_collective_state *state) {
    osh_workspace *workspace = state->workspace;
    int count = 0;
    for (int member = 0; member < state->group.size; member++) {
        workspace->descriptors[member] = member == state->member ? &state->descriptor : &workspace->received[member];
        if (member == state->member)
            continue;
        int peer = osh_get_member_rank(state->group, member);
        workspace->messages[count++] = (osh_message){peer, false, &workspace->received[member], sizeof(osh_descriptor)};
        workspace->messages[count++] = (osh_message){peer, true, &state->descriptor, sizeof(osh_descriptor)};
    }
    return exchange_messages(backend, state, workspace->messages, count);
}

static bool transfer_messages(osh_backend *backend, osh_collective_state *state) {
    static const osh_message_ops messages = {.reserve_scratch = reserve_scratch, .exchange = exchange_messages};
    return osh_transfer_by_messages(backend, state, &HOST_MEMORY, &messages);
}

// No member accesses another's buffers, so there is nothing to wait for.
static bool end_messages(osh_backend *backend, osh_collective_state *state) {
    (void)backend, (void)state;
    return true;
}

static osh_backend *create_backend(osh_backend interface) {
    size_t rank_count = (size_t)interface.comm->rank_count;
    size_t member_size =
        sizeof(osh_descriptor *) + sizeof(osh_descriptor) + 3 * sizeof(osh_view) + 2 * sizeof(osh_message);
    host_backend *self = calloc(1, sizeof *self + rank_count * member_size);
    if (!self)
        return NULL;
    self->base = interface;
    osh_workspace *workspace = self->base.workspace = &self->workspace;
    workspace->descriptors = (const osh_descriptor **)(self + 1);
    workspace->received = (osh_descriptor *)(workspace->descriptors + rank_count);
    workspace->sources = (osh_view *)(workspace->received + rank_count);
    workspace->targets = workspace->sources + rank_count;
    workspace->terms = workspace->targets + rank_count;
    workspace->messages = (osh_message *)(workspace->terms + rank_count);
    return &self->base;
}

osh_backend *osh_shared_backend_new(osh_shared_comm *comm) {
    return create_backend(
        (osh_backend){.comm = &comm->base, .begin = begin_shared, .transfer = transfer_shared, .end = end_shared});
}

osh_backend *osh_message_backend_new(osh_message_comm *comm) {
    return create_backend((osh_backend){
        .comm = &comm->base, .begin = begin_messages, .transfer = transfer_messages, .end = end_messages});
}

void osh_host_backend_free(osh_backend *backend) {
    if (backend)
        free(((host_backend *)backend)->scratch);
    free(backend);
}
