#include "runtime/device/device.h"

#include <dlfcn.h>

static void close_device(void *resource) {
    osh_device *device = resource;
    device->close(device);
}

osh_device *osh_device_open(osh_arena *arena, const osh_device_options *options) {
    void *library = dlopen("libonnxshard_cuda.so", RTLD_NOW);
    osh_open_device_function *open = library ? (osh_open_device_function *)dlsym(library, "osh_cuda_open") : NULL;
    if (!open)
        osh_fail(arena,
                 "the provider CUDA needs libonnxshard_cuda.so, which `make cuda` builds, and the CUDA libraries: %s",
                 dlerror());
    char error[OSH_ERROR_SIZE];
    osh_device *device = open(options, error);
    if (!device)
        osh_fail(arena, "cannot use the provider CUDA: %s", error);
    osh_arena_defer(arena, close_device, device);
    return device;
}

void osh_device_check(osh_arena *arena, const char *error) {
    if (error)
        osh_fail(arena, "%s", error);
}

typedef struct allocation {
    osh_device *device;
    void *memory;
} allocation;

static void release_allocation(void *resource) {
    const allocation *block = resource;
    block->device->release(block->device, block->memory);
}

void *osh_device_allocate(osh_arena *arena, osh_device *device, size_t size) {
    if (!device)
        return osh_alloc(arena, size, 1);
    allocation *block = OSH_COPY(arena, allocation, (&(allocation){.device = device}), 1);
    osh_arena_defer(arena, release_allocation, block);
    osh_device_check(arena, device->allocate(device, OSH_MAX(size, (size_t)1), &block->memory));
    osh_device_check(arena, device->clear(device, osh_view_bytes(block->memory, size)));
    return block->memory;
}

const char *osh_device_capture(osh_arena *arena, osh_device *device, void (*record)(void *), void *data,
                               osh_device_graph **graph) {
    const char *error = device->begin_capture(device);
    if (error)
        return error;
    error = osh_try(arena, record, data);
    const char *end_error = device->end_capture(device, error ? NULL : graph);
    return end_error ? end_error : error; // an invalidated capture is the cause of any error in `record`
}

typedef struct staged_result {
    osh_device *device;
    const osh_collective_args *args;
    void *on_host, *on_device;
    size_t size;
} staged_result;

static size_t count_bytes(osh_dtype type, const int64_t *dims, int rank) {
    size_t size = (size_t)osh_dtype_bits(type) / 8;
    for (int dim = 0; dim < rank; dim++)
        size *= (size_t)dims[dim];
    return size;
}

static void *allocate_staged_result(void *context, const int64_t *dims, int rank) {
    staged_result *result = context;
    result->on_host = result->args->allocate(result->args->context, dims, rank);
    result->size = count_bytes(result->args->type, dims, rank);
    if (result->on_host)
        result->device->allocate(result->device, result->size, &result->on_device);
    return result->on_device;
}

// It runs below ONNX Runtime's frames, so it cannot use an arena.
const char *osh_device_run_host_collective(osh_device *device, const osh_collective_args *args) {
    size_t size = args->kind == OSH_KIND_RECV ? 0 : count_bytes(args->type, args->dims, args->rank);
    staged_result result = {.device = device, .args = args};
    void *input = NULL;
    const char *error = device->allocate(device, size, &input);
    if (!error)
        error = device->copy(device, osh_view_bytes(input, size), osh_view_bytes(args->data, size));
    osh_collective_args staged = *args;
    staged.data = input, staged.allocate = allocate_staged_result, staged.context = &result;
    if (!error)
        error = osh_run_collective(device->backend, &staged);
    if (!error)
        error = device->copy(device, osh_view_bytes(result.on_host, result.size),
                             osh_view_bytes(result.on_device, result.size));
    if (!error)
        error = device->synchronize(device);
    device->release(device, input);
    device->release(device, result.on_device);
    return error;
}
