// Measures ONNX Runtime's CUDA provider, with chains of kernels that are replayed as CUDA graphs.
#include "runtime/executor/captured_run.h"
#include "runtime/session/datum.h"
#include "support/map.h"
#include "support/text.h"
#include "tools/probes.h"

#include <math.h>

enum {
    WIDTH = 4096,
    MATRIX_COUNT = 8, // 256 MiB in float16, which is beyond the cache
    PRODUCT_COUNT = 32,
    PROMPT_ROW_COUNT = 2048,
    SMALL_KERNEL_COUNT = 1024,
};

// Random signs and mantissas, since a GPU multiplies regular numbers faster. Magnitudes are from 2^-7 to 2^-6.
static osh_datum create_matrix(osh_arena *arena, osh_dtype type, int64_t row_count, int64_t width, uint64_t seed) {
    osh_datum matrix = osh_datum_tensor(arena, type, (int64_t[]){row_count, width}, 2);
    uint64_t mask = type == OSH_FLOAT16 ? 0x83ff83ff83ff83ff : 0x807fffff807fffff;
    uint64_t exponents = type == OSH_FLOAT16 ? 0x2000200020002000 : 0x3c0000003c000000;
    for (size_t i = 0, count = osh_datum_size(arena, &matrix) / sizeof(uint64_t); i < count; i++)
        ((uint64_t *)matrix.data)[i] = (osh_mix(seed << 32 | i) & mask) | exponents;
    return matrix;
}

// Applies `op` `length` times, each time with the next of `weight_count` square weights.
static const osh_ort_session *load_chain(const osh_prober *prober, const char *op, osh_dtype type, int length,
                                         int weight_count, int64_t width) {
    osh_arena *arena = osh_arena_child(prober->arena);
    Onnx__GraphProto graph = ONNX__GRAPH_PROTO__INIT;
    graph.name = "chain";
    graph.initializer = OSH_NEW(arena, Onnx__TensorProto *, weight_count);
    for (int i = 0; i < weight_count; i++) {
        osh_datum matrix = create_matrix(arena, type, width, width, (uint64_t)i + 1);
        Onnx__TensorProto *weight = osh_build_probe_tensor(arena, type, matrix.data, width * width);
        weight->name = osh_format(arena, "w%d", i);
        weight->n_dims = 2, weight->dims = (int64_t *)matrix.shape;
        graph.initializer[graph.n_initializer++] = weight;
    }
    graph.node = OSH_NEW(arena, Onnx__NodeProto *, length);
    for (int i = 0; i < length; i++)
        graph.node[graph.n_node++] =
            osh_proto_node(arena, op, osh_format(arena, "y%d", i), graph.initializer[i % weight_count]->name,
                           osh_format(arena, "y%d", i + 1));
    Onnx__ValueInfoProto *input = osh_declare_probe_value(arena, "y0", type);
    Onnx__ValueInfoProto *output = osh_declare_probe_value(arena, osh_format(arena, "y%d", length), type);
    graph.input = &input, graph.n_input = 1;
    graph.output = &output, graph.n_output = 1;
    osh_ort_session_options options = {.threads = 1,
                                       .provider = OSH_CUDA_PROVIDER,
                                       .device_index = prober->device->index,
                                       .device = prober->device,
                                       .bytes = osh_proto_pack_graph(arena, &graph)};
    const osh_ort_session *session = osh_ort_session_load(prober->arena, prober->env, "a probe", &options);
    osh_arena_free(arena);
    return session;
}

typedef struct chain_run {
    osh_captured_run *graph;
    osh_ort_binding input;
} chain_run;

// The graph has no collective, so the index of a replay does not matter.
static double time_replay(const osh_prober *prober, const void *data) {
    (void)prober;
    const chain_run *run = data;
    double start = osh_read_clock();
    osh_replay_run(run->graph, 0, &run->input, &(osh_ort_binding){0});
    return osh_read_clock() - start;
}

static double time_chain(const osh_prober *prober, const osh_ort_session *session, int64_t row_count, int64_t width) {
    osh_arena *arena = osh_arena_child(prober->arena);
    osh_device *device = prober->device;
    chain_run run = {.input = {create_matrix(arena, session->inputs.items->type, row_count, width, 0), true}};
    size_t size = osh_datum_size(arena, &run.input.datum);
    osh_view on_device = osh_view_bytes(osh_device_allocate(arena, device, size), size);
    osh_device_check(arena, device->copy(device, on_device, osh_view_bytes(run.input.datum.data, size)));
    run.input.datum.data = on_device.data;
    osh_ort_binding output = {.is_on_device = true};
    osh_capture_context context = {.session = session,
                                   .device = device,
                                   .host = prober->host,
                                   .options = osh_create_capture_options(arena, prober->env)};
    for (int i = 0; i < 2; i++) { // until the allocator has reached its final size
        osh_arena *scratch = osh_arena_child(arena);
        osh_ort_session_run_bound(scratch, session, NULL, &run.input, &output);
        osh_arena_free(scratch);
    }
    osh_capture_run(arena, &context, &run.input, &output, &run.graph);
    double seconds = osh_probe_time(prober, 0.15, time_replay, &run);
    osh_arena_free(arena);
    return seconds;
}

void osh_probe_device(const osh_prober *prober, osh_machine *machine) {
    const double element_count = (double)WIDTH * WIDTH, prompt_flop_count = 2.0 * PROMPT_ROW_COUNT * element_count;
    const osh_ort_session *small = load_chain(prober, "Sub", OSH_FLOAT32, SMALL_KERNEL_COUNT, 1, 4);
    const osh_ort_session *single = load_chain(prober, "MatMul", OSH_FLOAT32, 2, 1, WIDTH);
    const osh_ort_session *half = load_chain(prober, "MatMul", OSH_FLOAT16, PRODUCT_COUNT, MATRIX_COUNT, WIDTH);
    osh_probe_max(prober, 0); // loading synchronizes the device, which no rank may do while another captures
    machine->launch = time_chain(prober, small, 4, 4) / SMALL_KERNEL_COUNT;
    machine->flops = 2 * prompt_flop_count / time_chain(prober, single, PROMPT_ROW_COUNT, WIDTH);
    machine->half_flops = PRODUCT_COUNT * prompt_flop_count / time_chain(prober, half, PROMPT_ROW_COUNT, WIDTH);
    double step_seconds = time_chain(prober, half, 1, WIDTH) / PRODUCT_COUNT;
    machine->memory_bandwidth = 2 * element_count / fmax(step_seconds - machine->launch, step_seconds / 2);
}
