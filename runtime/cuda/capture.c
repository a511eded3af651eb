// Captures the work of a run as a CUDA graph, and replays it. ONNX Runtime's own capture is not used: it belongs to one
// thread, repeats the run, forbids other threads' calls meanwhile, and never frees a graph.
#include "runtime/cuda/cuda_device.h"

#include <stdlib.h>

const char *osh_cuda_begin_capture(osh_device *device) {
    osh_cuda_device *self = (osh_cuda_device *)device;
    const char *error = self->backend->prepare_capture(self->backend);
    // In this mode a call that synchronizes or allocates fails the capture, if it comes from this thread.
    if (!error)
        error = osh_cuda_check(self, cudaStreamBeginCapture(self->stream, cudaStreamCaptureModeThreadLocal), "capture");
    self->is_capturing = !error;
    return error;
}

static bool is_device_memory(const void *address) {
    struct cudaPointerAttributes attributes;
    return cudaPointerGetAttributes(&attributes, address) == cudaSuccess && attributes.type == cudaMemoryTypeDevice;
}

// A replay would read host memory that has been freed, or skip the host's computation of its contents.
static bool depends_on_host(const osh_cuda_device *device, cudaGraphNode_t node) {
    enum cudaGraphNodeType type;
    struct cudaMemcpy3DParms copy;
    struct cudaHostNodeParams callback;
    if (cudaGraphNodeGetType(node, &type) != cudaSuccess)
        return true;
    if (type == cudaGraphNodeTypeMemcpy)
        return cudaGraphMemcpyNodeGetParams(node, &copy) != cudaSuccess || !is_device_memory(copy.srcPtr.ptr) ||
               !is_device_memory(copy.dstPtr.ptr);
    if (type == cudaGraphNodeTypeHost)
        return cudaGraphHostNodeGetParams(node, &callback) != cudaSuccess ||
               !device->backend->owns_host_function(device->backend, callback.fn);
    return type == cudaGraphNodeTypeGraph;
}

static const char *check_nodes(osh_cuda_device *device, cudaGraph_t graph) {
    size_t node_count = 0, host_count = 0;
    cudaError_t code = cudaGraphGetNodes(graph, NULL, &node_count);
    cudaGraphNode_t *nodes = (cudaGraphNode_t *)calloc(node_count + 1, sizeof *nodes);
    if (!nodes)
        return osh_cuda_set_error(device, "out of memory");
    if (!code && node_count)
        code = cudaGraphGetNodes(graph, nodes, &node_count);
    for (size_t i = 0; !code && i < node_count; i++)
        host_count += depends_on_host(device, nodes[i]);
    free((void *)nodes);
    if (host_count)
        return osh_cuda_set_error(device, "%zu of the %zu operations of a run copy host memory or call the host",
                                  host_count, node_count);
    return osh_cuda_check(device, code, "inspect the CUDA graph");
}

const char *osh_cuda_end_capture(osh_device *device, osh_device_graph **graph) {
    osh_cuda_device *self = (osh_cuda_device *)device;
    cudaGraph_t recorded = NULL;
    cudaGraphExec_t executable = NULL;
    self->is_capturing = false;
    cudaError_t end_code = cudaStreamEndCapture(self->stream, &recorded);
    const char *error = osh_cuda_check(self, end_code, "capture");
    if (end_code == cudaErrorStreamCaptureInvalidated)
        error = osh_cuda_set_error(self, "an operator waits for the device, or allocates its memory");
    if (!error && graph && !(error = check_nodes(self, recorded))) {
        cudaError_t code = cudaGraphInstantiate(&executable, recorded, 0);
        *graph = (osh_device_graph *)executable;
        error = osh_cuda_check(self, code ? code : cudaGraphUpload(executable, self->stream), "load the CUDA graph");
    }
    if (recorded)
        cudaGraphDestroy(recorded);
    return error;
}

const char *osh_cuda_prepare_replay(osh_device *device, int64_t replay_index) {
    osh_cuda_backend *backend = ((osh_cuda_device *)device)->backend;
    return backend->prepare_replay(backend, replay_index);
}

const char *osh_cuda_replay(osh_device *device, osh_device_graph *graph) {
    osh_cuda_device *self = (osh_cuda_device *)device;
    return osh_cuda_check(self, cudaGraphLaunch((cudaGraphExec_t)graph, self->stream), "launch the CUDA graph");
}

void osh_cuda_free_graph(osh_device_graph *graph) {
    if (graph)
        cudaGraphExecDestroy((cudaGraphExec_t)graph);
}
