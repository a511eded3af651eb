// One rank's CUDA device and stream, as the rest of the runtime sees them. It includes no CUDA header: the
// implementation is libonnxshard_cuda.so, which is loaded on demand.
#ifndef OSH_RUNTIME_DEVICE_DEVICE_H
#define OSH_RUNTIME_DEVICE_DEVICE_H

#include "runtime/collectives/collectives.h"
#include "support/arena.h"

// `batch_count` products y[m, n] = a[m, k] * b[k, n] of row-major matrices, where b is [n, k] with `transpose_b`.
typedef struct osh_wide_matmul {
    osh_dtype type; // of `a` and `b`: float16 or bfloat16
    int64_t batch_count, m, n, k;
    bool transpose_b;
    const void *a, *b;
    float *y;
} osh_wide_matmul;

typedef struct osh_device_graph osh_device_graph;

// Each function that can fail returns NULL, or an error that lasts until the next call. Work is enqueued on `stream`,
// and is complete only after `synchronize`.
typedef struct osh_device osh_device;
struct osh_device {
    int index;
    void *stream;
    osh_backend *backend; // collectives on device memory

    // Makes it the calling thread's current device.
    const char *(*activate)(osh_device *device);
    // Also reports the errors that kernels found: a reduction that is not finite, or a peer that did not arrive.
    const char *(*synchronize)(osh_device *device);

    const char *(*allocate)(osh_device *device, size_t size, void **memory);
    void (*release)(osh_device *device, void *memory);
    // Either view may be in host memory. They are both dense, or have the same rows.
    const char *(*copy)(osh_device *device, osh_view to, osh_view from);
    const char *(*clear)(osh_device *device, osh_view view);
    const char *(*multiply)(osh_device *device, const osh_wide_matmul *product);

    // Until `end_capture`, work on the stream is recorded and not run. All ranks capture at the same time.
    const char *(*begin_capture)(osh_device *device);
    // Fails if the recorded work depends on the host. With a NULL `graph` the work is discarded.
    const char *(*end_capture)(osh_device *device, osh_device_graph **graph);
    // Every rank calls it with the same `replay_index`, which increases, and then passes a barrier before `replay`.
    const char *(*prepare_replay)(osh_device *device, int64_t replay_index);
    const char *(*replay)(osh_device *device, osh_device_graph *graph);
    void (*free_graph)(osh_device_graph *graph);

    void (*close)(osh_device *device);
};

typedef struct osh_device_options {
    osh_backend *host;           // of the same rank; descriptors travel through it
    osh_message_comm *processes; // its communicator if the ranks are processes, else NULL
    int device_count;            // that the ranks of a machine take in turn; 0 for all visible devices
} osh_device_options;

// The type of osh_cuda_open, the only export of libonnxshard_cuda.so. All ranks call it at the same time. On failure it
// returns NULL and fills `error`.
typedef osh_device *osh_open_device_function(const osh_device_options *options, char error[OSH_ERROR_SIZE]);

// Loads libonnxshard_cuda.so and opens this rank's device, until `arena` is freed.
osh_device *osh_device_open(osh_arena *arena, const osh_device_options *options);
// Fails with `error` unless it is NULL.
void osh_device_check(osh_arena *arena, const char *error);
// Zeroed memory that lasts as long as `arena`: on `device`, or on the host if that is NULL.
void *osh_device_allocate(osh_arena *arena, osh_device *device, size_t size);
// Captures what `record(data)` enqueues, which may fail through `arena`. Returns NULL or the error.
const char *osh_device_capture(osh_arena *arena, osh_device *device, void (*record)(void *), void *data,
                               osh_device_graph **graph);
// Runs a collective whose input and result are in host memory on the device backend, which its peers may be using.
const char *osh_device_run_host_collective(osh_device *device, const osh_collective_args *args);

#endif
