// The backend for processes, and for threads whose devices lack peer access. Descriptors travel on the host, where a
// late rank can be named, and data travels through NCCL on the device's stream.
#include "runtime/collectives/routing.h"
#include "runtime/cuda/cuda_device.h"
#include "runtime/cuda/watchdog.h"

#include <dlfcn.h>
#include <nccl.h>
#include <stdlib.h>

// Each buffer is at least twice as large as the one before. None is freed early, since a CUDA graph may refer to it.
enum { MAX_SCRATCH_COUNT = 48, MIN_SCRATCH_SIZE = 1 << 20 };
static const double GRACE_SECONDS = 5;

#define FOR_EACH_NCCL_FUNCTION(apply)                                                                                  \
    apply(GetUniqueId) apply(CommInitRank) apply(CommAbort) apply(GroupStart) apply(GroupEnd) apply(Send) apply(Recv)  \
        apply(AllReduce) apply(GetErrorString) apply(GetLastError)
#define DECLARE_FUNCTION(name) __typeof__(nccl##name) *name;
#define LOAD_FUNCTION(name) is_loaded = is_loaded && (api->name = (__typeof__(api->name))dlsym(library, "nccl" #name));

typedef struct nccl_api {
    FOR_EACH_NCCL_FUNCTION(DECLARE_FUNCTION)
} nccl_api;

typedef struct nccl_backend {
    osh_cuda_backend base;
    osh_message_comm *processes;
    nccl_api api;
    ncclComm_t communicator;
    atomic_bool is_aborted;
    osh_watchdog watchdog;
    void *scratch[MAX_SCRATCH_COUNT];
    int scratch_count;
    size_t scratch_size; // of the last one
} nccl_backend;

static bool load_api(nccl_api *api) {
    void *library = dlopen("libnccl.so.2", RTLD_NOW);
    bool is_loaded = library;
    FOR_EACH_NCCL_FUNCTION(LOAD_FUNCTION)
    return is_loaded;
}

static const char *check_nccl(nccl_backend *self, ncclResult_t result) {
    if (result == ncclSuccess)
        return NULL;
    return osh_cuda_set_error(self->base.device, "NCCL failed on CUDA device %d: %s: %s", self->base.device->base.index,
                              self->api.GetErrorString(result), self->api.GetLastError(self->communicator));
}

// Longer than the host's wait for a late rank, whose error is more precise.
static void arm_watchdog(nccl_backend *self) {
    osh_watchdog_set_timeout(&self->watchdog, 2 * self->base.base.comm->timeout + GRACE_SECONDS);
}

static void report_stall(void *context) {
    nccl_backend *self = context;
    osh_comm *comm = self->base.base.comm;
    char stall[OSH_ERROR_SIZE];
    snprintf(stall, sizeof stall, "a rank stalled inside NCCL: rank %d waited more than %g s for it", comm->rank,
             comm->timeout);
    const char *message = comm->get_error(comm) ? comm->get_error(comm) : stall;
    if (self->processes)
        self->processes->terminate(self->processes, message);
    comm->abort(comm, message);
    self->is_aborted = true;
    if (self->communicator)
        self->api.CommAbort(self->communicator);
}

static bool begin_collective(osh_backend *backend, osh_collective_state *state) {
    const nccl_backend *self = (nccl_backend *)backend;
    osh_backend *host = self->base.device->host;
    if (self->is_aborted)
        return osh_abort_collective(state, "NCCL was aborted after a stall; open a new session");
    return host->begin(host, state);
}

static char *reserve_scratch(osh_backend *backend, const osh_collective_state *state, size_t size) {
    nccl_backend *self = (nccl_backend *)backend;
    osh_device *device = &self->base.device->base;
    if (size > self->scratch_size) {
        size = OSH_MAX(size, OSH_MAX(2 * self->scratch_size, (size_t)MIN_SCRATCH_SIZE));
        const char *error = device->allocate(device, size, &self->scratch[self->scratch_count]);
        if (error) {
            osh_abort_collective(state, "%s", error);
            return NULL;
        }
        self->scratch_count++;
        self->scratch_size = size;
    }
    return self->scratch[self->scratch_count - 1];
}

static bool check_collective(nccl_backend *self, const osh_collective_state *state, ncclResult_t result) {
    const char *error = check_nccl(self, result);
    return !error || osh_abort_collective(state, "%s", error);
}

static bool exchange_messages(osh_backend *backend, const osh_collective_state *state, const osh_message *messages,
                              int count) {
    nccl_backend *self = (nccl_backend *)backend;
    const nccl_api *api = &self->api;
    cudaStream_t stream = self->base.device->stream;
    ncclResult_t result = api->GroupStart();
    for (const osh_message *message = messages; !result && message < messages + count; message++)
        result = message->outgoing
                     ? api->Send(message->data, message->size, ncclUint8, message->peer, self->communicator, stream)
                     : api->Recv(message->data, message->size, ncclUint8, message->peer, self->communicator, stream);
    ncclResult_t end_result = api->GroupEnd();
    return check_collective(self, state, result ? result : end_result);
}

// NCCL's AllReduce gives every rank the same bits, but adds half precision in half precision and has its own rule for
// the maximum of a NaN. So it serves float32 sums, and all else is built from messages.
static bool is_native_all_reduce(const osh_collective_state *state) {
    const osh_collective_args *args = state->args;
    return args->kind == OSH_KIND_ALL_REDUCE && args->op == OSH_REDUCE_SUM && args->type == OSH_FLOAT32 &&
           !args->check_finite && state->group.size == state->comm->rank_count && osh_get_input_size(state);
}

static bool transfer_data(osh_backend *backend, osh_collective_state *state) {
    static const osh_message_ops messages = {.reserve_scratch = reserve_scratch, .exchange = exchange_messages};
    nccl_backend *self = (nccl_backend *)backend;
    arm_watchdog(self);
    if (!is_native_all_reduce(state))
        return osh_transfer_by_messages(backend, state, &osh_cuda_memory_ops, &messages);
    return check_collective(self, state,
                            self->api.AllReduce(state->args->data, state->result,
                                                osh_get_input_size(state) / sizeof(float), ncclFloat32, ncclSum,
                                                self->communicator, self->base.device->stream));
}

static bool end_collective(osh_backend *backend, osh_collective_state *state) {
    osh_backend *host = ((osh_cuda_backend *)backend)->device->host;
    return host->end(host, state);
}

static const char *prepare_capture(osh_cuda_backend *backend) {
    (void)backend;
    return NULL;
}

static const char *prepare_replay(osh_cuda_backend *backend, int64_t replay_index) {
    (void)replay_index;
    nccl_backend *self = (nccl_backend *)backend;
    arm_watchdog(self);
    return self->is_aborted ? osh_cuda_set_error(backend->device, "NCCL was aborted after a stall") : NULL;
}

// After an abort the stream may hold a kernel whose peer was never launched.
static cudaError_t synchronize_stream(osh_cuda_backend *backend) {
    nccl_backend *self = (nccl_backend *)backend;
    if (backend->base.comm->get_error(backend->base.comm))
        osh_watchdog_set_timeout(&self->watchdog, GRACE_SECONDS);
    cudaError_t code = cudaStreamSynchronize(backend->device->stream);
    osh_watchdog_set_timeout(&self->watchdog, INFINITY);
    return code;
}

static bool owns_host_function(const osh_cuda_backend *backend, cudaHostFn_t function) {
    Dl_info candidate, nccl;
    return dladdr((void *)function, &candidate) && dladdr((void *)((const nccl_backend *)backend)->api.Send, &nccl) &&
           candidate.dli_fbase == nccl.dli_fbase;
}

// The stream is idle. Unlike ncclCommDestroy, an abort does not wait for the other ranks.
static void close_backend(osh_cuda_backend *backend) {
    nccl_backend *self = (nccl_backend *)backend;
    osh_watchdog_stop(&self->watchdog);
    if (self->communicator && !self->is_aborted)
        self->api.CommAbort(self->communicator);
    for (int i = 0; i < self->scratch_count; i++)
        cudaFree(self->scratch[i]);
    free(self);
}

static const char *connect_ranks(nccl_backend *self) {
    osh_cuda_device *device = self->base.device;
    const osh_comm *comm = device->host->comm;
    ncclUniqueId created, shared;
    const char *error = comm->rank ? NULL : check_nccl(self, self->api.GetUniqueId(&created));
    osh_collective_args broadcast = {.kind = OSH_KIND_ALL_GATHER,
                                     .name = "the start of NCCL",
                                     .group = {0, 1, comm->rank_count},
                                     .type = OSH_UINT8,
                                     .rank = 1,
                                     .dims = &(int64_t){comm->rank ? 0 : sizeof created},
                                     .data = &created,
                                     .allocate = osh_use_context_as_result,
                                     .context = &shared};
    if (error)
        return error;
    if ((error = osh_run_collective(device->host, &broadcast)))
        return osh_cuda_set_error(device, "%s", error);
    arm_watchdog(self);
    ncclResult_t result = self->api.CommInitRank(&self->communicator, comm->rank_count, shared, comm->rank);
    osh_watchdog_set_timeout(&self->watchdog, INFINITY);
    if (result != ncclSuccess)
        self->communicator = NULL;
    return check_nccl(self, result);
}

const char *osh_open_nccl_backend(osh_cuda_device *device, osh_message_comm *processes) {
    nccl_backend *self = calloc(1, sizeof *self);
    if (!self)
        return osh_cuda_set_error(device, "out of memory");
    self->base = (osh_cuda_backend){.base = {.comm = device->host->comm,
                                             .workspace = device->host->workspace,
                                             .begin = begin_collective,
                                             .transfer = transfer_data,
                                             .end = end_collective},
                                    .device = device,
                                    .prepare_capture = prepare_capture,
                                    .prepare_replay = prepare_replay,
                                    .synchronize = synchronize_stream,
                                    .owns_host_function = owns_host_function,
                                    .close = close_backend};
    self->processes = processes;
    device->backend = &self->base;
    if (!load_api(&self->api))
        return osh_cuda_set_error(device, "cannot load NCCL, which %s need: %s",
                                  processes ? "processes on CUDA" : "devices without peer access", dlerror());
    if (!osh_watchdog_start(&self->watchdog, report_stall, self))
        return osh_cuda_set_error(device, "cannot start the thread that watches NCCL");
    return connect_ranks(self);
}
