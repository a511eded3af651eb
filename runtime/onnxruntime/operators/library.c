// The exports of libonnxshard_ops.so.
#include "onnxshard/ops.h"
#include "runtime/onnxruntime/operators/operators.h"
#include "runtime/transport/transports.h"

#include <stdlib.h>

static const char KEY[] = "onnxshard.communicator";
enum { VALUE_SIZE = 40 };

struct osh_world {
    osh_threads *threads; // exactly one of these two is set
    osh_message_comm *process;
    int count;
    struct local_rank {
        osh_operators operators;
        char value[VALUE_SIZE]; // the address of the operators
    } ranks[];
};

osh_world *osh_world_new(int ranks, double timeout) {
    if (ranks < 0 || ranks > OSH_MAX_RUNTIME_RANKS)
        return NULL;
    int count = ranks ? ranks : 1;
    timeout = timeout > 0 ? timeout : OSH_DEFAULT_TIMEOUT;
    osh_world *world = calloc(1, sizeof *world + (size_t)count * sizeof *world->ranks);
    if (!world)
        return NULL;
    world->threads = ranks ? osh_threads_new(ranks, timeout) : NULL;
    world->process = ranks ? NULL : osh_open_mpi_comm(timeout, NULL, (char[OSH_ERROR_SIZE]){0});
    while ((world->threads || world->process) && world->count < count) {
        struct local_rank *rank = &world->ranks[world->count];
        rank->operators.host = world->process
                                   ? osh_message_backend_new(world->process)
                                   : osh_shared_backend_new(osh_threads_get_comm(world->threads, world->count));
        if (!rank->operators.host)
            break;
        snprintf(rank->value, VALUE_SIZE, "onnxshard@%p", (void *)&rank->operators);
        world->count++;
    }
    if (world->count == count)
        return world;
    osh_world_free(world);
    return NULL;
}

void osh_world_free(osh_world *world) {
    if (!world)
        return;
    for (int i = 0; i < world->count; i++) {
        osh_operators_release(&world->ranks[i].operators);
        osh_host_backend_free(world->ranks[i].operators.host);
    }
    osh_threads_free(world->threads);
    if (world->process)
        world->process->close(world->process);
    free(world);
}

const char *osh_world_communicator(const osh_world *world, int rank) {
    for (int i = 0; i < world->count; i++)
        if (world->ranks[i].operators.host->comm->rank == rank)
            return world->ranks[i].value;
    return NULL;
}

void osh_world_abort(osh_world *world, const char *message) {
    osh_comm *comm = world->ranks[0].operators.host->comm;
    comm->abort(comm, message);
}

__attribute__((visibility("default"))) OrtStatus *RegisterCustomOps(OrtSessionOptions *options,
                                                                    const OrtApiBase *base) {
    const OrtApi *ort = base->GetApi(OSH_OPERATOR_API);
    if (!ort)
        return base->GetApi(1)->CreateStatus(ORT_FAIL, "onnxshard needs ONNX Runtime 1.17 or later");
    int given = 0;
    OrtStatus *status = ort->HasSessionConfigEntry(options, KEY, &given);
    if (status)
        return status;
    if (!given) {
        // ONNX Runtime never says when it is done with a domain, and with no world there is nobody else to own it.
        osh_operators *unconnected = calloc(1, sizeof *unconnected);
        return unconnected ? osh_operators_register(unconnected, ort, options) // NOLINT(clang-analyzer-unix.Malloc)
                           : ort->CreateStatus(ORT_FAIL, "out of memory");
    }
    char value[VALUE_SIZE];
    void *operators = NULL;
    status = ort->GetSessionConfigEntry(options, KEY, value, &(size_t){sizeof value});
    if (!status && (sscanf(value, "onnxshard@%p", &operators) != 1 || !operators))
        status =
            ort->CreateStatus(ORT_INVALID_ARGUMENT, "onnxshard.communicator must come from osh_world_communicator");
    return status ? status : osh_operators_register(operators, ort, options);
}
