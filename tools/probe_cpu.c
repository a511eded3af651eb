// Measures ONNX Runtime's CPU provider.
#include "runtime/session/datum.h"
#include "runtime/transport/event_count.h"
#include "support/text.h"
#include "tools/probes.h"

#include <math.h>
#include <stdlib.h>

enum {
    WIDTH = 1024,
    MATRICES_PER_HOST = 128, // 512 MiB, which is beyond the caches
    SMALL_KERNELS = 256,
    PASSES = 3, // of which the median counts, so that a passing disturbance does not
};

// Applies an operator `length` times, each with a square weight of its own, which ONNX Runtime fills as it loads.
static const osh_ort_session *load_chain(const osh_prober *prober, const char *op, int length, int64_t width) {
    osh_arena *arena = prober->arena;
    OSH_LIST(Onnx__NodeProto *) nodes = {0};
    enum { PRIME = 100003 };
    for (int listed = 0; listed < length; listed++) {
        int i = listed * PRIME % length; // scatters the kernels' records in memory, as a real model's are
        const char *weight = osh_format(arena, "w%d", i), *last = osh_format(arena, "y%d", i),
                   *next = osh_format(arena, "y%d", i + 1);
        Onnx__NodeProto *fill = osh_proto_node(arena, "ConstantOfShape", "shape", NULL, weight);
        float value = (1 + 1e-4F * (float)i) / (float)width; // equal weights would be shared
        osh_proto_attribute(arena, fill, "value", ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__TENSOR)->t =
            osh_build_probe_tensor(arena, OSH_FLOAT32, OSH_COPY(arena, float, &value, 1), 1);
        OSH_PUSH(arena, &nodes, fill);
        OSH_PUSH(arena, &nodes, osh_proto_node(arena, op, last, weight, next));
    }
    Onnx__TensorProto *shape = osh_build_probe_tensor(arena, OSH_INT64, (int64_t[]){width, width}, 2);
    Onnx__ValueInfoProto *input = osh_declare_probe_value(arena, "y0", OSH_FLOAT32),
                         *output = osh_declare_probe_value(arena, osh_format(arena, "y%d", length), OSH_FLOAT32);
    Onnx__GraphProto graph = ONNX__GRAPH_PROTO__INIT;
    graph.name = shape->name = "shape";
    graph.node = nodes.items, graph.n_node = (size_t)nodes.count;
    graph.initializer = &shape, graph.n_initializer = 1;
    graph.input = &input, graph.n_input = 1;
    graph.output = &output, graph.n_output = 1;
    int cores = osh_count_cores(), neighbours = prober->host->comm->host_rank_count;
    osh_ort_session_options options = {prober->threads ? prober->threads : OSH_MAX(cores / neighbours, 1),
                                       .bytes = osh_proto_pack_graph(arena, &graph)};
    options.is_oversubscribed = options.threads * neighbours > cores;
    return osh_ort_session_load(arena, prober->env, "a probe", &options);
}

typedef struct chain_run {
    const osh_ort_session *program;
    osh_datum input;
} chain_run;

static chain_run prepare_run(const osh_prober *prober, const osh_ort_session *program, int64_t rows, int64_t width) {
    chain_run run = {program, osh_datum_tensor(prober->arena, OSH_FLOAT32, (int64_t[]){rows, width}, 2)};
    for (int64_t i = 0; i < rows * width; i++)
        ((float *)run.input.data)[i] = 1;
    return run;
}

static double run_chain(const osh_prober *prober, const void *data) {
    const chain_run *run = data;
    double start = osh_read_clock();
    osh_arena *scratch = osh_arena_child(prober->arena);
    osh_ort_session_run(scratch, run->program, &run->input);
    osh_arena_free(scratch);
    return osh_read_clock() - start;
}

// Runs two, and times the second.
static double run_after(const osh_prober *prober, const void *data) {
    const chain_run *runs = data;
    run_chain(prober, &runs[0]);
    return run_chain(prober, &runs[1]);
}

static double time_chain(const osh_prober *prober, const osh_ort_session *program, int64_t rows, int64_t width,
                         double fraction) {
    chain_run run = prepare_run(prober, program, rows, width);
    return osh_probe_time(prober, fraction, run_chain, &run);
}

// Reading the weights of `products` empties the caches.
static void probe_launches(const osh_prober *prober, const osh_ort_session *products, osh_machine *machine) {
    const chain_run runs[] = {prepare_run(prober, products, 1, WIDTH),
                              prepare_run(prober, load_chain(prober, "Sub", SMALL_KERNELS, 4), 4, 4)};
    machine->launch = osh_probe_time(prober, 0.02, run_chain, &runs[1]) / SMALL_KERNELS;
    machine->cold_launch = fmax(osh_probe_time(prober, 0.05, run_after, runs) / SMALL_KERNELS, machine->launch);
}

// Many rows of input take as long as the arithmetic and the slow reading of weights that goes with it. One row takes as
// long as the fast reading, and its arithmetic counts twice.
static void probe_kernels(const osh_prober *prober, osh_machine *machine) {
    static const double rows[OSH_FIT_POINT_COUNT + 1] = {16, 32, 64, 192, 1},
                                                   fractions[OSH_FIT_POINT_COUNT + 1] = {0.08, 0.08, 0.12, 0.27, 0.1};
    const double elements = (double)WIDTH * WIDTH, bytes = sizeof(float) * elements;
    int target = (int)fmin(MATRICES_PER_HOST, MATRICES_PER_HOST * prober->seconds); // a hurried run loads fewer
    int matrices = OSH_MAX(target / (int)osh_probe_max(prober, prober->host->comm->host_rank_count), 1);
    const osh_ort_session *products = load_chain(prober, "MatMul", matrices, WIDTH);
    double samples[OSH_FIT_POINT_COUNT + 1][PASSES], seconds[OSH_FIT_POINT_COUNT + 1];
    for (int pass = 0; pass < PASSES; pass++)
        for (int i = 0; i <= OSH_FIT_POINT_COUNT; i++)
            samples[i][pass] = time_chain(prober, products, (int64_t)rows[i], WIDTH, fractions[i] / PASSES) / matrices;
    for (int i = 0; i <= OSH_FIT_POINT_COUNT; i++)
        seconds[i] = osh_find_median(samples[i], PASSES);
    osh_line fit = osh_fit_line(rows, seconds);
    machine->flops = machine->half_flops = 2 * elements / fit.slope;
    machine->memory_bandwidth =
        bytes / fmax(seconds[OSH_FIT_POINT_COUNT] - 2 * fit.slope, seconds[OSH_FIT_POINT_COUNT] / 2);
    machine->product_bandwidth = fmin(bytes / fit.fixed, machine->memory_bandwidth);
    probe_launches(prober, products, machine);
}

// 0 if there is no third level. sysconf would give the sum over a processor's chiplets, of which a core reaches one.
static double last_cache_bytes(void) {
    char kibibytes[32] = "";
    FILE *file = fopen("/sys/devices/system/cpu/cpu0/cache/index3/size", "re");
    bool known = file && fgets(kibibytes, sizeof kibibytes, file);
    if (file)
        fclose(file);
    return known ? 1024 * strtod(kibibytes, NULL) : 0;
}

// Half of a rank's share of the last cache is taken to be free for what kernels hand to each other.
static void probe_cache(const osh_prober *prober, osh_machine *machine) {
    enum { SIDE = 512, LENGTH = 4, OPERANDS = 3 };
    double seconds = time_chain(prober, load_chain(prober, "Sub", LENGTH, SIDE), SIDE, SIDE, 0.03) / LENGTH;
    machine->cache_bandwidth =
        fmax((double)sizeof(float) * OPERANDS * SIDE * SIDE / seconds, machine->memory_bandwidth);
    machine->cache = last_cache_bytes() / prober->host->comm->host_rank_count / 2;
}

void osh_probe_cpu(const osh_prober *prober, osh_machine *machine) {
    probe_kernels(prober, machine);
    probe_cache(prober, machine);
}
