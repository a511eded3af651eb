// The command `calibrate`.
#include "runtime/collectives/collectives.h"
#include "runtime/transport/transports.h"
#include "support/json.h"
#include "support/text.h"
#include "tools/cli.h"
#include "tools/commands.h"
#include "tools/output_file.h"
#include "tools/probes.h"

#include <pthread.h>
#include <string.h>

enum { MAX_THREADS = 1024, MAX_SECONDS = 600, DEFAULT_SECONDS = 4 };

// One rank's measurement.
typedef struct calibration {
    osh_prober prober;
    bool is_cuda;
    osh_device_options device_options;
    osh_machine machine;
    pthread_t thread;
} calibration;

static void probe_machine(void *data) {
    calibration *self = data;
    osh_prober *prober = &self->prober;
    self->device_options.host = prober->host;
    prober->device = self->is_cuda ? osh_device_open(prober->arena, &self->device_options) : NULL;
    self->machine = self->is_cuda ? osh_find_machine(prober->arena, "h100") : osh_default_machine();
    (self->is_cuda ? osh_probe_device : osh_probe_cpu)(prober, &self->machine);
    osh_probe_links(prober, &self->machine);
}

// A failure ends the other ranks' waits, and under MPI the job. The caller frees the arena once all ranks have ended.
static void *run_rank(void *data) {
    calibration *self = data;
    osh_comm *comm = self->prober.host->comm;
    self->prober.arena = osh_arena_new();
    const char *error = self->prober.arena ? osh_try(self->prober.arena, probe_machine, self) : "out of memory";
    if (error)
        comm->abort(comm, error);
    if (error && self->prober.device)
        self->prober.device->synchronize(self->prober.device);
    return NULL;
}

static void free_threads(void *threads) {
    osh_threads_free(threads);
}

static void free_backend(void *backend) {
    osh_host_backend_free(backend);
}

static osh_backend *own_backend(osh_arena *arena, osh_backend *backend) {
    if (!backend)
        osh_fail(arena, "out of memory");
    osh_arena_defer(arena, free_backend, backend);
    return backend;
}

static osh_machine probe_with_threads(osh_arena *arena, const calibration *request, int rank_count) {
    osh_threads *threads = osh_threads_new(rank_count, OSH_DEFAULT_TIMEOUT);
    if (!threads)
        osh_fail(arena, "out of memory");
    osh_arena_defer(arena, free_threads, threads);
    calibration *ranks = OSH_NEW(arena, calibration, rank_count);
    for (int rank = 0; rank < rank_count; rank++) {
        ranks[rank] = *request;
        ranks[rank].prober.host = own_backend(arena, osh_shared_backend_new(osh_threads_get_comm(threads, rank)));
    }
    osh_comm *comm = ranks->prober.host->comm;
    int started_count = 1;
    while (started_count < rank_count &&
           !pthread_create(&ranks[started_count].thread, NULL, run_rank, &ranks[started_count]))
        started_count++;
    if (started_count < rank_count)
        comm->abort(comm, "cannot start a thread for each rank");
    run_rank(ranks);
    for (int rank = 1; rank < started_count; rank++)
        pthread_join(ranks[rank].thread, NULL);
    for (int rank = 0; rank < started_count; rank++)
        osh_arena_free(ranks[rank].prober.arena);
    if (comm->get_error(comm))
        osh_fail(arena, "%s", comm->get_error(comm));
    return ranks->machine;
}

// Sets `self->machine`. False in every process but the first.
static bool probe_with_processes(osh_arena *arena, calibration *self, int rank_count) {
    char error[OSH_ERROR_SIZE];
    osh_message_comm *processes = osh_open_mpi_comm(OSH_DEFAULT_TIMEOUT, osh_complain, error);
    if (!processes)
        osh_fail(arena, "%s", error);
    osh_comm *comm = &processes->base;
    bool is_root = !comm->rank;
    if (is_root && rank_count && rank_count != comm->rank_count)
        comm->abort(comm,
                    osh_format(arena, "-n is %d, but the MPI job has %d processes", rank_count, comm->rank_count));
    self->prober.host = own_backend(arena, osh_message_backend_new(processes));
    self->device_options.processes = processes;
    run_rank(self);
    osh_arena_free(self->prober.arena);
    processes->close(processes);
    return is_root;
}

static void print_machine(const osh_machine *machine) {
    if (machine->provider == OSH_PROVIDER_CUDA)
        printf("each rank: %.3g TFLOP/s, %.3g in half precision, %.3g TB/s from memory, %.2g us to start a kernel\n",
               machine->flops / 1e12, machine->half_flops / 1e12, machine->memory_bandwidth / 1e12,
               machine->launch * 1e6);
    else
        printf("each rank: %.3g GFLOP/s, %.3g GB/s from memory, %.3g GB/s from cache, %.2g us to start a kernel\n",
               machine->flops / 1e9, machine->memory_bandwidth / 1e9, machine->cache_bandwidth / 1e9,
               machine->launch * 1e6);
    for (int i = 0; i < machine->level_count; i++)
        printf("links%s: %.3g us, %.3g GB/s\n",
               machine->level_count == 1 ? ""
               : i                       ? " between hosts"
                                         : " inside a host",
               machine->levels[i].latency * 1e6, machine->levels[i].bandwidth / 1e9);
}

static void calibrate(const osh_arguments *arguments) {
    osh_arena *arena = arguments->arena;
    const char *path = osh_required_argument(arguments, "output");
    if (!osh_is_mpi_launched())
        osh_required_argument(arguments, "ranks");
    int rank_count = (int)osh_integer_argument(arguments, "ranks", 0, 1, MAX_THREADS);
    const char *name = osh_argument(arguments, "provider");
    osh_provider provider = name ? osh_parse_provider(name) : OSH_PROVIDER_CPU;
    calibration request = {.prober = {.threads = (int)osh_integer_argument(arguments, "threads", 0, 1, MAX_THREADS),
                                      .seconds = osh_positive_argument(arguments, "seconds", DEFAULT_SECONDS)},
                           .is_cuda = provider == OSH_PROVIDER_CUDA,
                           .device_options.device_count =
                               (int)osh_integer_argument(arguments, "devices", 0, 1, OSH_MAX_RUNTIME_RANKS)};
    if (request.prober.seconds > MAX_SECONDS)
        osh_wrong_call(arguments, "--seconds takes %d at most", MAX_SECONDS);
    if (provider == OSH_PROVIDER_GENERIC)
        osh_wrong_call(arguments, "--provider is '%s', expected CPU or CUDA", name);
    request.prober.env = osh_ort_env_open(arena);
    if (!osh_is_mpi_launched())
        request.machine = probe_with_threads(arena, &request, rank_count);
    else if (!probe_with_processes(arena, &request, rank_count))
        return;
    osh_write_text_file(arena, path, osh_json_text(arena, osh_machine_to_json(&request.machine)), NULL);
    print_machine(&request.machine);
}

int osh_calibrate_command(int argc, char **argv) {
    static const osh_option options[] = {{"ranks", 'n', "N", "number of ranks; under mpirun, that of the processes"},
                                         {"output", 'o', "FILE", "the machine file to write"},
                                         {"threads", 0, "T", "threads per rank (default: the ranks share the cores)"},
                                         {"provider", 0, "NAME", "what to measure: CPU (default) or CUDA"},
                                         {"devices", 0, "N", "CUDA devices on each machine (default: all of them)"},
                                         {"seconds", 0, "S", "about how long to measure (default 4)"},
                                         {0}};
    static const osh_syntax syntax = {"calibrate -n N -o MACHINE.json [options]",
                                      "Measures this machine for --machine, with the ranks as threads, or one per "
                                      "process under mpirun.\n\n  onnxshard calibrate -n 2 -o machine.json",
                                      0,
                                      {options}};
    return osh_execute(&syntax, argc, argv, calibrate);
}
