// Opens a rank's device and stream, chooses its backend, and manages its memory.
#include "runtime/cuda/cuda_device.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>

const char *osh_cuda_set_error(osh_cuda_device *device, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(device->error, sizeof device->error, format, arguments);
    va_end(arguments);
    return device->error;
}

const char *osh_cuda_check(osh_cuda_device *device, cudaError_t code, const char *action) {
    if (code == cudaSuccess)
        return NULL;
    cudaGetLastError(); // or the next kernel launch of this thread would report it again
    return osh_cuda_set_error(device, "cannot %s on CUDA device %d: %s", action, device->base.index,
                              code == cudaErrorMemoryAllocation ? "out of device memory" : cudaGetErrorString(code));
}

static const char *activate_device(osh_device *device) {
    cudaGetLastError();
    return osh_cuda_check((osh_cuda_device *)device, cudaSetDevice(device->index), "start");
}

static const char *synchronize_stream(osh_device *device) {
    osh_cuda_device *self = (osh_cuda_device *)device;
    const char *error = osh_cuda_check(self, self->backend->synchronize(self->backend), "finish the work");
    osh_kernel_status status = *self->status;
    *self->status = (osh_kernel_status){0};
    if (!error && status.has_timed_out)
        return osh_cuda_set_error(self, "the kernels of rank %d did not run concurrently with its own",
                                  status.late_rank);
    if (!error && status.is_not_finite)
        return osh_cuda_set_error(self, "at the collective with id %" PRId64 ": " OSH_NOT_FINITE_MESSAGE,
                                  status.collective_id);
    return error;
}

static const char *allocate_memory(osh_device *device, size_t size, void **memory) {
    char action[64];
    snprintf(action, sizeof action, "allocate %zu bytes", size);
    *memory = NULL;
    return osh_cuda_check((osh_cuda_device *)device, cudaMalloc(memory, size), action);
}

static void release_memory(osh_device *device, void *memory) {
    (void)device;
    cudaFree(memory);
}

static const char *copy_view(osh_device *device, osh_view to, osh_view from) {
    osh_cuda_device *self = (osh_cuda_device *)device;
    if (!osh_view_size(to))
        return NULL;
    cudaError_t code = osh_view_is_dense(to) && osh_view_is_dense(from)
                           ? cudaMemcpyAsync(to.data, from.data, osh_view_size(to), cudaMemcpyDefault, self->stream)
                           : cudaMemcpy2DAsync(to.data, to.stride, from.data, from.stride, to.row_size, to.row_count,
                                               cudaMemcpyDefault, self->stream);
    return osh_cuda_check(self, code, "copy a tensor");
}

static const char *clear_view(osh_device *device, osh_view view) {
    osh_cuda_device *self = (osh_cuda_device *)device;
    if (!osh_view_size(view))
        return NULL;
    cudaError_t code = osh_view_is_dense(view)
                           ? cudaMemsetAsync(view.data, 0, osh_view_size(view), self->stream)
                           : cudaMemset2DAsync(view.data, view.stride, 0, view.row_size, view.row_count, self->stream);
    return osh_cuda_check(self, code, "clear a tensor");
}

static void close_device(osh_device *device) {
    osh_cuda_device *self = (osh_cuda_device *)device;
    if (self->backend)
        self->backend->close(self->backend);
    osh_cuda_close_cublas(self);
    if (self->status)
        cudaFreeHost(self->status);
    if (self->stream)
        cudaStreamDestroy(self->stream);
    free(self);
}

// Sets `*count` to the number of devices that the ranks of this machine use.
static const char *count_devices(osh_cuda_device *device, int requested, int *count) {
    int visible = 0;
    cudaError_t code = cudaGetDeviceCount(&visible);
    if (code == cudaErrorInsufficientDriver || code == cudaErrorStubLibrary)
        return osh_cuda_set_error(device,
                                  "no CUDA device is usable: the NVIDIA driver is missing or older than CUDA %d",
                                  CUDART_VERSION / 1000);
    if (code != cudaSuccess)
        return osh_cuda_set_error(device, "no CUDA device is usable: %s", cudaGetErrorString(code));
    if (requested > visible)
        return osh_cuda_set_error(device, "devices is %d, but the number of visible CUDA devices is %d", requested,
                                  visible);
    *count = OSH_MIN(requested ? requested : visible, device->host->comm->host_rank_count);
    return NULL;
}

static bool have_peer_access(int device_count) {
    int has_access = 1;
    for (int from = 0; has_access && from < device_count; from++)
        for (int to = 0; has_access && to < device_count; to++)
            if (from != to && cudaDeviceCanAccessPeer(&has_access, from, to) != cudaSuccess)
                has_access = 0;
    return has_access;
}

static const char *open_backend(osh_cuda_device *device, osh_message_comm *processes, int device_count) {
    if (!processes && have_peer_access(device_count))
        return osh_open_peer_backend(device, device_count);
    int rank_count = device->host->comm->rank_count;
    if (!processes && rank_count > device_count)
        return osh_cuda_set_error(device,
                                  "%d ranks cannot share %d CUDA devices that lack peer access; use one device, or one "
                                  "per rank",
                                  rank_count, device_count);
#ifdef OSH_HAS_NCCL
    return osh_open_nccl_backend(device, processes);
#else
    return osh_cuda_set_error(device, "these ranks need NCCL, but libonnxshard_cuda.so was built without nccl.h");
#endif
}

static const char *open_device(osh_cuda_device *device, const osh_device_options *options) {
    int device_count = 1;
    const char *error = count_devices(device, options->device_count, &device_count);
    device->base.index = options->host->comm->host_rank % device_count;
    if (error || (error = activate_device(&device->base)))
        return error;
    cudaError_t code = cudaStreamCreateWithFlags(&device->stream, cudaStreamNonBlocking);
    if (!code)
        code = cudaHostAlloc((void **)&device->status, sizeof *device->status, cudaHostAllocMapped);
    if (code)
        return osh_cuda_check(device, code, "create a stream");
    *device->status = (osh_kernel_status){0};
    return open_backend(device, options->processes, device_count);
}

__attribute__((visibility("default"))) osh_open_device_function osh_cuda_open;

osh_device *osh_cuda_open(const osh_device_options *options, char error[OSH_ERROR_SIZE]) {
    osh_cuda_device *device = calloc(1, sizeof *device);
    if (!device) {
        snprintf(error, OSH_ERROR_SIZE, "out of memory");
        return NULL;
    }
    device->host = options->host;
    device->base = (osh_device){.activate = activate_device,
                                .synchronize = synchronize_stream,
                                .allocate = allocate_memory,
                                .release = release_memory,
                                .copy = copy_view,
                                .clear = clear_view,
                                .multiply = osh_cuda_multiply,
                                .begin_capture = osh_cuda_begin_capture,
                                .end_capture = osh_cuda_end_capture,
                                .prepare_replay = osh_cuda_prepare_replay,
                                .replay = osh_cuda_replay,
                                .free_graph = osh_cuda_free_graph,
                                .close = close_device};
    if (open_device(device, options)) {
        snprintf(error, OSH_ERROR_SIZE, "%s", device->error);
        close_device(&device->base);
        return NULL;
    }
    device->base.stream = device->stream;
    device->base.backend = &device->backend->base;
    return &device->base;
}
