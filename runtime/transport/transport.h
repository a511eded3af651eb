// Communicators: one rank's endpoint of a transport. Each transport extends osh_comm with an interface of its own.
#ifndef OSH_RUNTIME_TRANSPORT_TRANSPORT_H
#define OSH_RUNTIME_TRANSPORT_TRANSPORT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <time.h>

enum { OSH_MAX_RUNTIME_DIMS = 32, OSH_MAX_RUNTIME_RANKS = 4096, OSH_ERROR_SIZE = 1024, OSH_DEFAULT_TIMEOUT = 300 };

// Member m is rank `start + m * stride`.
typedef struct osh_group {
    int start, stride, size;
} osh_group;

// The header that the members of a collective exchange and compare. Only the first `rank` entries of `dims` are set.
typedef struct osh_descriptor {
    int64_t id;
    int32_t kind, op, axis, concat_axis;
    osh_group group;
    int32_t type, rank;
    // These three addresses are valid only in the sender's process.
    const void *data;
    void *result;
    const struct osh_backend *backend;
    int64_t range[5];
    int64_t dims[OSH_MAX_RUNTIME_DIMS];
} osh_descriptor;

typedef struct osh_message {
    int peer;
    bool outgoing;
    void *data;
    size_t size;
} osh_message;

// What all transports share. A transport function that returns false has aborted the job; `get_error` has the cause.
typedef struct osh_comm osh_comm;
struct osh_comm {
    int rank, rank_count;
    int host_rank, host_rank_count; // among the ranks on this machine
    double timeout;                 // seconds
    const char *activity;           // for error messages: "AllReduce 'name'"

    // Ends every rank's wait. The first `message` is the job's error.
    void (*abort)(osh_comm *comm, const char *message);
    // NULL unless the job was aborted.
    const char *(*get_error)(osh_comm *comm);
};

// The transport of ranks in one address space.
typedef struct osh_shared_comm osh_shared_comm;
struct osh_shared_comm {
    osh_comm base;
    // A barrier that sets descriptors[m] for each member m, whose buffers are then accessible until `end_collective`.
    bool (*begin_collective)(osh_shared_comm *comm, osh_group group, const osh_descriptor *own,
                             const osh_descriptor **descriptors);
    // A barrier that must follow each successful `begin_collective`, even after an abort.
    bool (*end_collective)(osh_shared_comm *comm, osh_group group);
};

// The transport of ranks that are processes.
typedef struct osh_message_comm osh_message_comm;
struct osh_message_comm {
    osh_comm base;
    // Sends and receives `count` messages concurrently. Messages between two ranks arrive in order.
    bool (*exchange)(osh_message_comm *comm, const osh_message *messages, int count);
    // Clears the error, and sets how long the next abort waits for every rank to acknowledge it. An abort that is not
    // acknowledged in time terminates the job, as does any abort with a period of 0, and a lost or stalled rank.
    void (*set_grace_period)(osh_message_comm *comm, double seconds);
    // Reports `message` and terminates every process of the job. Any thread may call it.
    void (*terminate)(osh_message_comm *comm, const char *message);
    void (*close)(osh_message_comm *comm);
};

// Called with an error that ends the process.
typedef void osh_fatal_handler(const char *message);
// The type of osh_mpi_join, the only export of an MPI module. It returns NULL on failure.
typedef osh_message_comm *osh_join_function(double timeout, osh_fatal_handler *on_fatal);

static inline int osh_get_member_rank(osh_group group, int member) {
    return group.start + member * group.stride;
}

static inline void osh_describe_stall(const osh_comm *comm, int late_rank, char message[OSH_ERROR_SIZE]) {
    snprintf(message, OSH_ERROR_SIZE, "rank %d stalled: rank %d waited %g s for it at %s", late_rank, comm->rank,
             comm->timeout, comm->activity);
}

// Monotonic, in seconds.
static inline double osh_read_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

#endif
