// Measures the latency and bandwidth of collectives, on the host or on devices.
#include "tools/probes.h"

#include <math.h>

enum { ELEMENTS_PER_HOST = 1 << 24 }; // in the largest collective
enum { CALLS_PER_LAUNCH = 16 };       // of a CUDA graph, for each call on the host

typedef struct exchange {
    const osh_prober *prober;
    osh_group group;
    float *buffers[2];
    int64_t element_count;
    int call_count;
    osh_device_graph *graph;
    int64_t *replay_count;
} exchange;

// Each result is the next input, so that it is as fresh in the caches as in a model.
static void run_all_reduces(void *data) {
    const exchange *run = data;
    const osh_device *device = run->prober->device;
    for (int call = 0; call < run->call_count; call++) {
        osh_collective_args args = {.kind = OSH_KIND_ALL_REDUCE,
                                    .name = "a probe",
                                    .group = run->group,
                                    .op = device ? OSH_REDUCE_SUM : OSH_REDUCE_MAX,
                                    .type = OSH_FLOAT32,
                                    .rank = 1,
                                    .dims = &run->element_count,
                                    .data = run->buffers[call % 2],
                                    .allocate = osh_use_context_as_result,
                                    .context = run->buffers[1 - call % 2]};
        osh_device_check(run->prober->arena, osh_run_collective(device ? device->backend : run->prober->host, &args));
    }
}

static double time_exchange(const osh_prober *prober, const void *data) {
    const exchange *run = data;
    osh_device *device = prober->device;
    if (device) {
        osh_device_check(prober->arena, device->prepare_replay(device, ++*run->replay_count));
        osh_probe_max(prober, 0);
    }
    double start = osh_read_clock();
    if (device) {
        osh_device_check(prober->arena, device->replay(device, run->graph));
        osh_device_check(prober->arena, device->synchronize(device));
    } else {
        run_all_reduces((void *)run);
    }
    return osh_read_clock() - start;
}

static void free_graph(void *data) {
    const exchange *run = data;
    run->prober->device->free_graph(run->graph);
}

// A decode step is a CUDA graph, so that is how collectives on devices are timed.
static void capture_exchange(exchange *run) {
    osh_arena *arena = run->prober->arena;
    osh_device *device = run->prober->device;
    run->call_count *= CALLS_PER_LAUNCH;
    run_all_reduces(run);
    osh_device_check(arena, device->synchronize(device));
    osh_probe_max(run->prober, 0);
    osh_device_check(arena, osh_device_capture(arena, device, run_all_reduces, run, &run->graph));
    osh_arena_defer(arena, free_graph, run);
}

// The cost model charges an AllReduce for log2(p) latencies, and for twice the other ranks' part of its bytes.
static osh_level probe_level(const osh_prober *prober, osh_group group, int64_t *replay_count) {
    static const int call_counts[OSH_FIT_POINT_COUNT] = {16, 8, 2, 1};
    int64_t host_rank_count = (int64_t)osh_probe_max(prober, prober->host->comm->host_rank_count);
    int64_t beyond_caches = OSH_MAX(ELEMENTS_PER_HOST / host_rank_count, 1 << 18);
    const int64_t counts[OSH_FIT_POINT_COUNT] = {64, 1 << 13, beyond_caches / 8, beyond_caches};
    exchange base = {.prober = prober, .group = group, .replay_count = replay_count};
    for (int i = 0; i < 2; i++)
        base.buffers[i] = osh_device_allocate(prober->arena, prober->device, (size_t)beyond_caches * sizeof(float));
    for (int64_t i = 0; !prober->device && i < beyond_caches; i++) // untouched memory is all one page
        base.buffers[0][i] = 1;
    double received[OSH_FIT_POINT_COUNT], seconds[OSH_FIT_POINT_COUNT];
    for (int i = 0; i < OSH_FIT_POINT_COUNT; i++) {
        exchange *run = OSH_COPY(prober->arena, exchange, &base, 1);
        run->element_count = counts[i], run->call_count = call_counts[i];
        if (prober->device)
            capture_exchange(run);
        received[i] = 2 * (1 - 1.0 / group.size) * sizeof(float) * (double)counts[i];
        seconds[i] = osh_probe_time(prober, 0.05, time_exchange, run) / run->call_count;
    }
    osh_line fit = osh_fit_line(received, seconds);
    return (osh_level){0, fit.fixed / log2(group.size), 1 / fit.slope};
}

// A host is a level of its own only if each has the same number of consecutive ranks.
void osh_probe_links(const osh_prober *prober, osh_machine *machine) {
    const osh_comm *comm = prober->host->comm;
    int64_t replay_count = 0;
    int per_host = (int)osh_probe_max(prober, comm->host_rank_count);
    bool irregular =
        osh_probe_max(prober, comm->host_rank_count != per_host || comm->host_rank != comm->rank % per_host) > 0;
    if (comm->rank_count == 1)
        return;
    machine->level_count = 1;
    if (irregular || per_host == 1 || per_host == comm->rank_count) {
        machine->levels[0] = probe_level(prober, (osh_group){0, 1, comm->rank_count}, &replay_count);
        return;
    }
    machine->levels[0] = probe_level(prober, (osh_group){comm->rank - comm->host_rank, 1, per_host}, &replay_count);
    machine->levels[0].ranks = per_host;
    machine->levels[1] =
        probe_level(prober, (osh_group){comm->host_rank, per_host, comm->rank_count / per_host}, &replay_count);
    machine->level_count = 2;
}
