// Times each collective on float32, and prints "NAME BYTES MICROSECONDS" lines. `collectives N` runs ours on N threads,
// and `mpiexec -n N collectives` runs MPI's own. BYTES is the size of each rank's input.
#include "runtime/collectives/collectives.h"
#include "runtime/transport/transports.h"
#include "support/arena.h"
#include "support/sort.h"

#include <mpi.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum {
    SMALLEST = 4 << 10,
    LARGEST = 64 << 20,
    MOST_CALLS = 1001,
    FEWEST_CALLS = 9,
    WARM_UP_CALLS = 1000,
    HALO_SHARE = 8
};

typedef struct player {
    osh_backend *backend; // NULL under MPI
    int rank, ranks;
    float *x, *result;
    pthread_t thread;
} player;

static void communicate(const player *self, osh_collective_args call) {
    call.name = osh_get_collective_name(call.kind);
    call.group = (osh_group){0, 1, self->ranks};
    call.type = OSH_FLOAT32, call.data = self->x;
    call.allocate = osh_use_context_as_result, call.context = self->result;
    const char *error = osh_run_collective(self->backend, &call);
    if (error) {
        fprintf(stderr, "%s\n", error);
        abort();
    }
}

static void transfer(const player *self, int64_t count, int from, int to) {
    bool sends = self->rank == from;
    if (self->backend)
        communicate(self, (osh_collective_args){sends ? OSH_KIND_SEND : OSH_KIND_RECV, .peer = sends ? to : from,
                                                .rank = sends, .dims = &count});
    else if (sends)
        MPI_Send(self->x, (int)count, MPI_FLOAT, to, 0, MPI_COMM_WORLD);
    else
        MPI_Recv(self->result, (int)count, MPI_FLOAT, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void ours(const player *self, osh_collective_opcode kind, int64_t count) {
    int64_t share = count / self->ranks, held = count * self->rank, halo = count / HALO_SHARE;
    int64_t dims[] = {1, count}, own[] = {share * self->rank, share * (self->rank + 1)};
    int64_t around[] = {held, held - halo, held + count + halo, 0, count * self->ranks};
    communicate(self, (osh_collective_args){kind, .axis = 1, .rank = 2, .dims = dims,
                                            .range = kind == OSH_KIND_HALO_EXCHANGE ? around : own});
}

static void theirs(const player *self, osh_collective_opcode kind, int count) {
    const float *x = self->x;
    float *result = self->result;
    int share = count / self->ranks, halo = count / HALO_SHARE;
    int before = self->rank ? self->rank - 1 : MPI_PROC_NULL;
    int after = self->rank + 1 < self->ranks ? self->rank + 1 : MPI_PROC_NULL;
    MPI_Request requests[4];
    switch (kind) {
    case OSH_KIND_ALL_REDUCE:
        MPI_Allreduce(x, result, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        break;
    case OSH_KIND_ALL_GATHER:
        MPI_Allgather(x, count, MPI_FLOAT, result, count, MPI_FLOAT, MPI_COMM_WORLD);
        break;
    case OSH_KIND_REDUCE_SCATTER:
        MPI_Reduce_scatter_block(x, result, share, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        break;
    case OSH_KIND_ALL_TO_ALL:
        MPI_Alltoall(x, share, MPI_FLOAT, result, share, MPI_FLOAT, MPI_COMM_WORLD);
        break;
    default: // the same result as HaloExchange: the rank's own part between its neighbours' edges, or zeros
        MPI_Irecv(result, halo, MPI_FLOAT, before, 0, MPI_COMM_WORLD, &requests[0]);
        MPI_Irecv(result + halo + count, halo, MPI_FLOAT, after, 0, MPI_COMM_WORLD, &requests[1]);
        MPI_Isend(x, halo, MPI_FLOAT, before, 0, MPI_COMM_WORLD, &requests[2]);
        MPI_Isend(x + count - halo, halo, MPI_FLOAT, after, 0, MPI_COMM_WORLD, &requests[3]);
        memcpy(result + halo, x, (size_t)count * sizeof *x);
        if (before == MPI_PROC_NULL || after == MPI_PROC_NULL)
            memset(self->rank ? result + halo + count : result, 0, (size_t)halo * sizeof *x);
        MPI_Waitall(4, requests, (MPI_Status[4]){0});
    }
}

static void barrier(const player *self) {
    if (self->backend)
        communicate(self, (osh_collective_args){OSH_KIND_BARRIER});
    else
        MPI_Barrier(MPI_COMM_WORLD);
}

// The input is written afresh, as a model would, so that no other core has it in its cache.
static double time_call(const player *self, osh_collective_opcode kind, int count) {
    memset(self->x, 0x3c, (size_t)count * sizeof *self->x);
    barrier(self);
    double start = osh_read_clock();
    if (kind == OSH_KIND_SEND && self->rank < 2) { // there and back
        transfer(self, count, 0, 1);
        transfer(self, count, 1, 0);
    } else if (kind != OSH_KIND_SEND && self->backend) {
        ours(self, kind, count);
    } else if (kind != OSH_KIND_SEND) {
        theirs(self, kind, count);
    }
    return osh_read_clock() - start;
}

static void *play(void *data) {
    player *self = data;
    self->x = aligned_alloc(64, LARGEST);
    self->result = aligned_alloc(64, (size_t)LARGEST * (size_t)self->ranks);
    if (!self->x || !self->result)
        abort();
    for (int i = 0; i < WARM_UP_CALLS; i++) // until the scheduler has given each rank a core
        time_call(self, OSH_KIND_ALL_REDUCE, LARGEST / 64);
    for (osh_collective_opcode kind = OSH_KIND_ALL_REDUCE; kind <= OSH_KIND_SEND; kind++) {
        for (int size = SMALLEST; size <= LARGEST; size *= 4) {
            double seconds[MOST_CALLS];
            int calls = OSH_MAX(FEWEST_CALLS, OSH_MIN(MOST_CALLS, 2 * LARGEST / size));
            for (int i = 0; i < calls; i++)
                seconds[i] = time_call(self, kind, size / (int)sizeof(float));
            qsort(seconds, (size_t)calls, sizeof *seconds, osh_compare_doubles);
            if (!self->rank)
                printf("%s %d %.3f\n", osh_get_collective_name(kind), size, 1e6 * seconds[calls / 2]);
        }
    }
    free(self->x);
    free(self->result);
    return NULL;
}

int main(int argc, char **argv) {
    if (argc < 2) {
        player self = {0};
        MPI_Init(NULL, NULL);
        MPI_Comm_rank(MPI_COMM_WORLD, &self.rank);
        MPI_Comm_size(MPI_COMM_WORLD, &self.ranks);
        play(&self);
        return MPI_Finalize();
    }
    player players[64];
    int ranks = (int)strtol(argv[1], NULL, 10);
    osh_threads *threads =
        ranks > 1 && ranks <= OSH_COUNT(players) ? osh_threads_new(ranks, OSH_DEFAULT_TIMEOUT) : NULL;
    if (!threads)
        return 2;
    for (int rank = 0; rank < ranks; rank++) {
        players[rank] = (player){osh_shared_backend_new(osh_threads_get_comm(threads, rank)), rank, ranks};
        if (!players[rank].backend || pthread_create(&players[rank].thread, NULL, play, &players[rank]))
            abort();
    }
    for (int rank = 0; rank < ranks; rank++) {
        pthread_join(players[rank].thread, NULL);
        osh_host_backend_free(players[rank].backend);
    }
    osh_threads_free(threads);
    return 0;
}
