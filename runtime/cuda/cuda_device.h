// The inside of libonnxshard_cuda.so. A function that returns a string returns NULL, or the device's `error`.
#ifndef OSH_RUNTIME_CUDA_CUDA_DEVICE_H
#define OSH_RUNTIME_CUDA_CUDA_DEVICE_H

#include "runtime/collectives/transfer.h"
#include "runtime/cuda/kernels.h"
#include "runtime/device/device.h"

typedef struct osh_cuda_device osh_cuda_device;

// What the peer-access and NCCL backends have in common.
typedef struct osh_cuda_backend osh_cuda_backend;
struct osh_cuda_backend {
    osh_backend base;
    osh_cuda_device *device;
    const char *(*prepare_capture)(osh_cuda_backend *backend);
    const char *(*prepare_replay)(osh_cuda_backend *backend, int64_t replay_index);
    // Waits for the stream.
    cudaError_t (*synchronize)(osh_cuda_backend *backend);
    // Whether the backend itself adds `function` to a graph as a host node.
    bool (*owns_host_function)(const osh_cuda_backend *backend, cudaHostFn_t function);
    void (*close)(osh_cuda_backend *backend);
};

struct osh_cuda_device {
    osh_device base;
    osh_backend *host;
    osh_cuda_backend *backend;
    cudaStream_t stream;
    bool is_capturing;
    osh_kernel_status *status;
    struct cublasContext *cublas; // created by the first product
    void *cublas_workspace;
    char error[OSH_ERROR_SIZE];
};

const char *osh_cuda_set_error(osh_cuda_device *device, const char *format, ...) OSH_PRINTF(2);
// Describes `code` unless it is cudaSuccess. `action` completes "cannot ...".
const char *osh_cuda_check(osh_cuda_device *device, cudaError_t code, const char *action);
// The same inside a collective: aborts the job and returns false on an error.
bool osh_cuda_check_collective(osh_backend *backend, const osh_collective_state *state, cudaError_t code);

extern const osh_memory_ops osh_cuda_memory_ops;
osh_reduction osh_cuda_describe_reduction(const osh_cuda_device *device, const osh_collective_args *args);

// Each sets `device->backend`, which must be closed even after an error. `device_count` devices are in use.
const char *osh_open_peer_backend(osh_cuda_device *device, int device_count);
// `processes` is NULL if the ranks are threads.
const char *osh_open_nccl_backend(osh_cuda_device *device, osh_message_comm *processes);

// The functions of osh_device with the same names.
const char *osh_cuda_multiply(osh_device *device, const osh_wide_matmul *product);
const char *osh_cuda_begin_capture(osh_device *device);
const char *osh_cuda_end_capture(osh_device *device, osh_device_graph **graph);
const char *osh_cuda_prepare_replay(osh_device *device, int64_t replay_index);
const char *osh_cuda_replay(osh_device *device, osh_device_graph *graph);
void osh_cuda_free_graph(osh_device_graph *graph);

void osh_cuda_close_cublas(osh_cuda_device *device);

#endif
