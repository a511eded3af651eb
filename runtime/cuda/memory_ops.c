// The operations on device memory that the transfer algorithms need.
#include "runtime/cuda/cuda_device.h"

static osh_cuda_device *get_device(osh_backend *backend) {
    return ((osh_cuda_backend *)backend)->device;
}

bool osh_cuda_check_collective(osh_backend *backend, const osh_collective_state *state, cudaError_t code) {
    const char *error = osh_cuda_check(get_device(backend), code, "run the collective");
    return !error || osh_abort_collective(state, "%s", error);
}

osh_reduction osh_cuda_describe_reduction(const osh_cuda_device *device, const osh_collective_args *args) {
    return (osh_reduction){.type = args->type,
                           .op = args->op,
                           .check_finite = args->check_finite,
                           .collective_id = args->id,
                           .status = device->status};
}

static bool copy_view(osh_backend *backend, const osh_collective_state *state, osh_view to, osh_view from) {
    return osh_cuda_check_collective(backend, state, osh_launch_copy(get_device(backend)->stream, to, from));
}

static bool clear_view(osh_backend *backend, const osh_collective_state *state, osh_view view) {
    osh_device *device = &get_device(backend)->base;
    const char *error = device->clear(device, view);
    return !error || osh_abort_collective(state, "%s", error);
}

static bool reduce_views(osh_backend *backend, const osh_collective_state *state, const osh_view *targets,
                         int target_count, const osh_view *terms, int term_count) {
    const osh_cuda_device *device = get_device(backend);
    osh_reduction reduction = osh_cuda_describe_reduction(device, state->args);
    cudaError_t code = osh_launch_reduce(device->stream, &reduction, targets, target_count, terms, term_count);
    return osh_cuda_check_collective(backend, state, code);
}

const osh_memory_ops osh_cuda_memory_ops = {.copy = copy_view, .clear = clear_view, .reduce = reduce_views};
