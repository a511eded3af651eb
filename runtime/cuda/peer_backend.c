// The backend for threads whose devices can access each other's memory. Events and the host's barriers order the
// streams, which cannot deadlock however many ranks share a device. A CUDA graph has no host, so captured collectives
// wait on flags in device memory.
#include "runtime/collectives/routing.h"
#include "runtime/cuda/cuda_device.h"

#include <stdlib.h>
#include <string.h>

enum { EPOCH_COUNT = (1 << 16) - 1 }; // so that a flag fits in 32 bits, and is never 0

typedef struct peer_backend peer_backend;
struct peer_backend {
    osh_cuda_backend base;
    cudaEvent_t input_ready, transfer_done;

    osh_peer_memory *memory; // allocated by the first capture
    int64_t epoch_cycle;     // how often the epoch has wrapped around
    struct pair_counts {
        unsigned flag_count, one_shot_count;
    } captured[OSH_MAX_CAPTURED_RANKS]; // by peer rank, in the capture in progress

    int peer_count;              // of the collective in progress, if it is ordered by events
    const peer_backend *peers[]; // its other members
};

static size_t get_memory_size(const peer_backend *self) {
    return offsetof(osh_peer_memory, inboxes) + (size_t)self->base.base.comm->rank_count * sizeof(osh_mailbox);
}

static const peer_backend *get_member_backend(const osh_collective_state *state, int member) {
    return (const peer_backend *)state->workspace->descriptors[member]->backend;
}

static bool begin_collective(osh_backend *backend, osh_collective_state *state) {
    peer_backend *self = (peer_backend *)backend;
    osh_cuda_device *device = self->base.device;
    self->peer_count = 0;
    return (device->is_capturing ||
            osh_cuda_check_collective(backend, state, cudaEventRecord(self->input_ready, device->stream))) &&
           device->host->begin(device->host, state);
}

static bool transfer_eagerly(peer_backend *self, osh_collective_state *state) {
    osh_backend *backend = &self->base.base;
    cudaStream_t stream = self->base.device->stream;
    for (int member = 0; member < state->group.size; member++) {
        if (member == state->member)
            continue;
        const peer_backend *peer = self->peers[self->peer_count++] = get_member_backend(state, member);
        if (!osh_cuda_check_collective(backend, state, cudaStreamWaitEvent(stream, peer->input_ready, 0)))
            return false;
    }
    return osh_transfer_directly(backend, state, &osh_cuda_memory_ops) &&
           osh_cuda_check_collective(backend, state, cudaEventRecord(self->transfer_done, stream));
}

// Takes the next flag with each other member. Both ranks of a pair count alike, whatever groups they are in.
static bool number_flags(peer_backend *self, const osh_collective_state *state, bool is_one_shot,
                         osh_peer_group *group) {
    *group = (osh_peer_group){.own = self->memory, .member = state->member, .member_count = state->group.size};
    for (int member = 0; member < state->group.size; member++) {
        int rank = osh_get_member_rank(state->group, member);
        struct pair_counts *counts = &self->captured[rank];
        counts->one_shot_count += is_one_shot;
        if (++counts->flag_count == OSH_EPOCH_STRIDE)
            return osh_abort_collective(state, "a CUDA graph cannot hold %d synchronizations", OSH_EPOCH_STRIDE);
        group->members[member] =
            (struct osh_peer_member){.outbox = &get_member_backend(state, member)->memory->inboxes[state->comm->rank],
                                     .rank = rank,
                                     .sequence_number = counts->flag_count,
                                     .buffer_index = counts->one_shot_count % 2};
    }
    return true;
}

static bool capture_barrier(peer_backend *self, const osh_collective_state *state) {
    const osh_cuda_device *device = self->base.device;
    osh_peer_group group;
    return number_flags(self, state, false, &group) &&
           osh_cuda_check_collective(&self->base.base, state,
                                     osh_launch_barrier(device->stream, &group, device->status));
}

// The members capture at the same time, so the addresses in their descriptors are those of every replay.
static bool capture_transfer(peer_backend *self, osh_collective_state *state) {
    osh_backend *backend = &self->base.base;
    size_t size = osh_get_input_size(state);
    if (state->args->kind != OSH_KIND_ALL_REDUCE || !size || size > OSH_MAX_ONE_SHOT_SIZE)
        return capture_barrier(self, state) && osh_transfer_directly(backend, state, &osh_cuda_memory_ops) &&
               capture_barrier(self, state);
    const osh_cuda_device *device = self->base.device;
    osh_reduction reduction = osh_cuda_describe_reduction(device, state->args);
    osh_peer_group group;
    return number_flags(self, state, true, &group) &&
           osh_cuda_check_collective(
               backend, state,
               osh_launch_one_shot(device->stream, &group, &reduction, state->args->data, state->result, size));
}

static bool transfer_data(osh_backend *backend, osh_collective_state *state) {
    peer_backend *self = (peer_backend *)backend;
    return self->base.device->is_capturing ? capture_transfer(self, state) : transfer_eagerly(self, state);
}

// A peer may have recorded `transfer_done` again by now. That only waits for more work that is already enqueued.
static bool end_collective(osh_backend *backend, osh_collective_state *state) {
    const peer_backend *self = (peer_backend *)backend;
    const osh_cuda_device *device = self->base.device;
    bool succeeded = device->host->end(device->host, state);
    for (int i = 0; succeeded && i < self->peer_count; i++)
        succeeded = osh_cuda_check_collective(backend, state,
                                              cudaStreamWaitEvent(device->stream, self->peers[i]->transfer_done, 0));
    return succeeded;
}

static const char *clear_flags(peer_backend *self) {
    osh_device *device = &self->base.device->base;
    const char *error = device->clear(device, osh_view_bytes(self->memory, get_memory_size(self)));
    return error ? error : device->synchronize(device);
}

static const char *prepare_capture(osh_cuda_backend *backend) {
    peer_backend *self = (peer_backend *)backend;
    osh_cuda_device *device = backend->device;
    if (backend->base.comm->rank_count > OSH_MAX_CAPTURED_RANKS)
        return osh_cuda_set_error(device, "a process has %d ranks, and at most %d can be captured",
                                  backend->base.comm->rank_count, OSH_MAX_CAPTURED_RANKS);
    memset(self->captured, 0, sizeof self->captured);
    if (self->memory)
        return NULL;
    const char *error = device->base.allocate(&device->base, get_memory_size(self), (void **)&self->memory);
    return error ? error : clear_flags(self);
}

static const char *prepare_replay(osh_cuda_backend *backend, int64_t replay_index) {
    peer_backend *self = (peer_backend *)backend;
    const char *error = replay_index / EPOCH_COUNT == self->epoch_cycle ? NULL : clear_flags(self);
    if (error)
        return error;
    self->epoch_cycle = replay_index / EPOCH_COUNT;
    unsigned epoch = (unsigned)(replay_index % EPOCH_COUNT + 1) * OSH_EPOCH_STRIDE;
    return osh_cuda_check(backend->device, osh_launch_set_epoch(backend->device->stream, self->memory, epoch),
                          "start a replay");
}

static cudaError_t synchronize_stream(osh_cuda_backend *backend) {
    return cudaStreamSynchronize(backend->device->stream);
}

static bool owns_host_function(const osh_cuda_backend *backend, cudaHostFn_t function) {
    (void)backend, (void)function;
    return false;
}

static void close_backend(osh_cuda_backend *backend) {
    peer_backend *self = (peer_backend *)backend;
    if (self->input_ready)
        cudaEventDestroy(self->input_ready);
    if (self->transfer_done)
        cudaEventDestroy(self->transfer_done);
    cudaFree(self->memory);
    free(self);
}

const char *osh_open_peer_backend(osh_cuda_device *device, int device_count) {
    osh_backend *host = device->host;
    peer_backend *self = calloc(1, sizeof *self + (size_t)host->comm->rank_count * sizeof(peer_backend *));
    if (!self)
        return osh_cuda_set_error(device, "out of memory");
    self->base = (osh_cuda_backend){.base = {.comm = host->comm,
                                             .workspace = host->workspace,
                                             .begin = begin_collective,
                                             .transfer = transfer_data,
                                             .end = end_collective},
                                    .device = device,
                                    .prepare_capture = prepare_capture,
                                    .prepare_replay = prepare_replay,
                                    .synchronize = synchronize_stream,
                                    .owns_host_function = owns_host_function,
                                    .close = close_backend};
    device->backend = &self->base;
    cudaError_t code = cudaEventCreateWithFlags(&self->input_ready, cudaEventDisableTiming);
    if (!code)
        code = cudaEventCreateWithFlags(&self->transfer_done, cudaEventDisableTiming);
    for (int peer = 0; !code && peer < device_count; peer++) {
        if (peer != device->base.index)
            code = cudaDeviceEnablePeerAccess(peer, 0);
        if (code == cudaErrorPeerAccessAlreadyEnabled) {
            cudaGetLastError();
            code = cudaSuccess;
        }
    }
    return osh_cuda_check(device, code, "enable peer access");
}
