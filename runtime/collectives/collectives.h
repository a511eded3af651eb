// The collectives of docs/format.md, as one function on buffers.
#ifndef OSH_RUNTIME_COLLECTIVES_COLLECTIVES_H
#define OSH_RUNTIME_COLLECTIVES_COLLECTIVES_H

#include "runtime/collectives/strided_view.h"
#include "runtime/transport/transport.h"

typedef enum osh_collective_opcode {
    OSH_KIND_ALL_REDUCE,
    OSH_KIND_ALL_GATHER,
    OSH_KIND_REDUCE_SCATTER,
    OSH_KIND_ALL_TO_ALL,
    OSH_KIND_HALO_EXCHANGE,
    OSH_KIND_SEND,
    OSH_KIND_RECV,
    OSH_KIND_BARRIER,
    OSH_KIND_COUNT
} osh_collective_opcode;

typedef struct osh_collective_args {
    osh_collective_opcode kind;
    const char *name; // for error messages
    int64_t id;
    osh_group group;
    osh_reduce_op op;
    int axis, concat_axis; // `axis` is AllToAll's split_axis
    int peer;
    bool accumulate;
    bool check_finite; // the job fails if the reduction has an infinity or a NaN

    osh_dtype type;
    int rank;
    const int64_t *dims;
    const void *data;     // in the backend's memory
    const int64_t *range; // osh_get_range_length() numbers, in host memory

    // Called once, except by Send. Returns a buffer for the result in the backend's memory; NULL is a failure unless
    // the result is empty.
    void *(*allocate)(void *context, const int64_t *dims, int rank);
    void *context;
} osh_collective_args;

typedef struct osh_collective_state osh_collective_state;

// Runs one rank's collectives on one kind of memory, host or device. Each function returns false after aborting the
// job.
typedef struct osh_backend osh_backend;
struct osh_backend {
    osh_comm *comm;
    struct osh_workspace *workspace;
    // Exchanges descriptors with the other members.
    bool (*begin)(osh_backend *backend, osh_collective_state *state);
    // Fills the result. A device backend only enqueues that work on its stream. Not called for a barrier.
    bool (*transfer)(osh_backend *backend, osh_collective_state *state);
    // Follows each successful `begin`. Afterwards the caller may overwrite its input, in stream order on a device.
    bool (*end)(osh_backend *backend, osh_collective_state *state);
};

// The host backend of each transport, or NULL when out of memory. `comm` must outlive it.
osh_backend *osh_shared_backend_new(osh_shared_comm *comm);
osh_backend *osh_message_backend_new(osh_message_comm *comm);
void osh_host_backend_free(osh_backend *backend);

// "AllReduce"
const char *osh_get_collective_name(osh_collective_opcode kind);
int osh_get_range_length(osh_collective_opcode kind);

// Returns NULL, or the error of the job. A communicator serves one collective at a time.
const char *osh_run_collective(osh_backend *backend, const osh_collective_args *args);
// A barrier of all ranks, on a host backend. `name` is for error messages.
const char *osh_run_barrier(osh_backend *backend, const char *name);
// An `allocate` function whose `context` is the result buffer.
void *osh_use_context_as_result(void *context, const int64_t *dims, int rank);

#endif
