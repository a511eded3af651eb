// The shared-memory transport. Each rank counts the barriers that it has entered with each other rank, which serves
// any group without set-up.
#include "runtime/transport/event_count.h"
#include "runtime/transport/transports.h"

#include <sched.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CACHE_LINE = 128, NO_RANK = -1 };
static const double AWAKE_SECONDS = 0.05;

typedef struct rank_state {
    osh_shared_comm comm;
    osh_threads *threads;
    atomic_uint *barrier_counts; // by peer
    alignas(CACHE_LINE) osh_descriptor descriptor;
    alignas(CACHE_LINE) osh_event_count event;
    alignas(CACHE_LINE) atomic_bool is_accessing_peers;
    atomic_int awaited_rank;
} rank_state;

struct osh_threads {
    int rank_count;
    atomic_bool is_aborting, is_aborted; // `error` is being written; it has been written
    char error[OSH_ERROR_SIZE];
    rank_state ranks[];
};

static void abort_job(osh_comm *comm, const char *message) {
    osh_threads *threads = ((rank_state *)comm)->threads;
    if (!atomic_exchange(&threads->is_aborting, true)) {
        snprintf(threads->error, sizeof threads->error, "%s", message);
        atomic_store(&threads->is_aborted, true);
        for (int rank = 0; rank < threads->rank_count; rank++)
            osh_event_count_notify_all(&threads->ranks[rank].event);
    }
    while (!atomic_load(&threads->is_aborted))
        sched_yield();
}

static const char *get_error(osh_comm *comm) {
    osh_threads *threads = ((rank_state *)comm)->threads;
    return atomic_load(&threads->is_aborted) ? threads->error : NULL;
}

// `late_rank` may itself be waiting, so the error names the rank at the end of that chain.
static void report_timeout(rank_state *self, int late_rank) {
    const osh_threads *threads = self->threads;
    for (int hops = 0; hops < threads->rank_count; hops++) {
        int next = atomic_load(&threads->ranks[late_rank].awaited_rank);
        if (next == NO_RANK || next == self->comm.base.rank)
            break;
        late_rank = next;
    }
    char message[OSH_ERROR_SIZE];
    osh_describe_stall(&self->comm.base, late_rank, message);
    abort_job(&self->comm.base, message);
}

static bool run_barrier(rank_state *self, osh_group group) {
    osh_threads *threads = self->threads;
    int rank = self->comm.base.rank;
    for (int member = 0; member < group.size; member++) {
        int peer = osh_get_member_rank(group, member);
        if (peer != rank) {
            atomic_fetch_add(&self->barrier_counts[peer], 1);
            osh_event_count_notify_all(&threads->ranks[peer].event);
        }
    }
    bool succeeded = true;
    for (int member = 0; succeeded && member < group.size; member++) {
        int peer = osh_get_member_rank(group, member);
        if (peer == rank)
            continue;
        atomic_store_explicit(&self->awaited_rank, peer, memory_order_relaxed);
        succeeded = osh_event_count_wait_until(&self->event, &threads->ranks[peer].barrier_counts[rank],
                                               atomic_load(&self->barrier_counts[peer]), &threads->is_aborted,
                                               self->comm.base.timeout);
        if (!succeeded)
            report_timeout(self, peer);
    }
    atomic_store_explicit(&self->awaited_rank, NO_RANK, memory_order_relaxed);
    return succeeded;
}

// After an abort a rank frees its buffers, so it first waits for the ranks that are accessing them. No access starts
// after an abort. Returns false.
static bool wait_for_peer_accesses(rank_state *self) {
    atomic_store(&self->is_accessing_peers, false);
    for (int rank = 0; rank < self->threads->rank_count; rank++)
        while (atomic_load(&self->threads->ranks[rank].is_accessing_peers))
            sched_yield();
    return false;
}

static bool begin_collective(osh_shared_comm *comm, osh_group group, const osh_descriptor *own,
                             const osh_descriptor **descriptors) {
    rank_state *self = (rank_state *)comm;
    if (get_error(&comm->base))
        return false;
    memcpy(&self->descriptor, own, offsetof(osh_descriptor, dims) + (size_t)own->rank * sizeof *own->dims);
    if (!run_barrier(self, group))
        return wait_for_peer_accesses(self);
    atomic_store(&self->is_accessing_peers, true);
    if (get_error(&comm->base))
        return wait_for_peer_accesses(self);
    for (int member = 0; member < group.size; member++)
        descriptors[member] = &self->threads->ranks[osh_get_member_rank(group, member)].descriptor;
    return true;
}

static bool end_collective(osh_shared_comm *comm, osh_group group) {
    rank_state *self = (rank_state *)comm;
    atomic_store_explicit(&self->is_accessing_peers, false, memory_order_release);
    return (!get_error(&comm->base) && run_barrier(self, group)) || wait_for_peer_accesses(self);
}

static void *allocate_cache_lines(size_t size) {
    size = (size + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
    void *memory = aligned_alloc(CACHE_LINE, size);
    return memory ? memset(memory, 0, size) : NULL;
}

osh_threads *osh_threads_new(int rank_count, double timeout) {
    osh_threads *threads = allocate_cache_lines(sizeof *threads + (size_t)rank_count * sizeof(rank_state));
    for (int rank = 0; threads && rank < rank_count; rank++) {
        rank_state *state = &threads->ranks[threads->rank_count++];
        state->comm = (osh_shared_comm){.base = {.rank = rank,
                                                 .rank_count = rank_count,
                                                 .host_rank = rank,
                                                 .host_rank_count = rank_count,
                                                 .timeout = timeout,
                                                 .abort = abort_job,
                                                 .get_error = get_error},
                                        .begin_collective = begin_collective,
                                        .end_collective = end_collective};
        state->threads = threads;
        atomic_init(&state->awaited_rank, NO_RANK);
        osh_event_count_init(&state->event, rank_count, AWAKE_SECONDS);
        state->barrier_counts = allocate_cache_lines((size_t)rank_count * sizeof *state->barrier_counts);
        if (!state->barrier_counts) {
            osh_threads_free(threads);
            return NULL;
        }
    }
    return threads;
}

void osh_threads_free(osh_threads *threads) {
    for (int rank = 0; threads && rank < threads->rank_count; rank++) {
        osh_event_count_destroy(&threads->ranks[rank].event);
        free(threads->ranks[rank].barrier_counts);
    }
    free(threads);
}

osh_shared_comm *osh_threads_get_comm(osh_threads *threads, int rank) {
    return &threads->ranks[rank].comm;
}

void osh_threads_reset(osh_threads *threads) {
    for (int rank = 0; rank < threads->rank_count; rank++)
        for (int peer = 0; peer < threads->rank_count; peer++)
            atomic_store(&threads->ranks[rank].barrier_counts[peer], 0);
    atomic_store(&threads->is_aborted, false);
    atomic_store(&threads->is_aborting, false);
}
