// The threads transport with no ONNX Runtime, so that ThreadSanitizer sees all of it.
#include "runtime/collectives/collectives.h"
#include "runtime/transport/transports.h"
#include "support/map.h"

#include "tests/unit/suite.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { RANK_COUNT = 6, COLLECTIVE_COUNT = 200 };

typedef struct worker {
    osh_backend *backend;
    int abort_index; // of the collective before which this rank aborts, or -1
    int mismatch_count;
    const char *error;
} worker;

static void *allocate_result(void *result, const int64_t *dims, int rank) {
    (void)rank;
    return *(int32_t **)result = malloc((size_t)dims[0] * sizeof(int32_t));
}

// Changes group and size at each collective, and frees its buffers at once, as ONNX Runtime may.
static void *run_worker(void *data) {
    worker *self = data;
    int rank = self->backend->comm->rank;
    for (int i = 0; i < COLLECTIVE_COUNT && !self->error; i++) {
        if (i == self->abort_index)
            self->backend->comm->abort(self->backend->comm, "injected failure");
        uint64_t random = osh_mix((uint64_t)i);
        const osh_group groups[] = {{0, 1, RANK_COUNT}, {rank % 2, 2, 3}, {rank - rank % 2, 1, 2}};
        osh_group group = groups[random % 3];
        int64_t size = random >> 8 & 7 ? 5 : 9000;
        int32_t *x = malloc((size_t)size * sizeof *x), *result = NULL;
        for (int k = 0; k < size; k++)
            x[k] = (i + k) << rank;
        osh_collective_args args = {random >> 16 & 1 ? OSH_KIND_ALL_REDUCE : OSH_KIND_ALL_GATHER, "a collective", i,
                                    group};
        args.type = OSH_INT32, args.rank = 1, args.dims = &size, args.data = x;
        args.allocate = allocate_result, args.context = (void *)&result;
        self->error = osh_run_collective(self->backend, &args);
        free(x);
        for (int k = 0; !self->error && k < size; k++) {
            int32_t sum = 0;
            for (int member = 0; member < group.size; member++) {
                int32_t term = (i + k) << osh_get_member_rank(group, member);
                sum += term;
                self->mismatch_count += args.kind == OSH_KIND_ALL_GATHER && result[member * size + k] != term;
            }
            self->mismatch_count += args.kind == OSH_KIND_ALL_REDUCE && result[k] != sum;
        }
        free(result);
    }
    return NULL;
}

static void run_workers(osh_threads *threads, int worker_count, int abort_index, const char *expected_error) {
    worker workers[RANK_COUNT];
    pthread_t ids[RANK_COUNT];
    for (int rank = 0; rank < worker_count; rank++) {
        workers[rank] = (worker){osh_shared_backend_new(osh_threads_get_comm(threads, rank)),
                                 rank == abort_index % RANK_COUNT ? abort_index : -1};
        ck_assert_int_eq(pthread_create(&ids[rank], NULL, run_worker, &workers[rank]), 0);
    }
    for (int rank = 0; rank < worker_count; rank++) {
        pthread_join(ids[rank], NULL);
        osh_host_backend_free(workers[rank].backend);
        ck_assert_int_eq(workers[rank].mismatch_count, 0);
        if (expected_error)
            ck_assert_ptr_nonnull(strstr(workers[rank].error, expected_error));
        else
            ck_assert_pstr_eq(workers[rank].error, NULL);
    }
}

START_TEST(abort_reaches_every_rank_until_reset) {
    osh_threads *threads = osh_threads_new(RANK_COUNT, 60);
    for (int abort_index = 0; abort_index < 24; abort_index++) {
        run_workers(threads, RANK_COUNT, abort_index, "injected failure");
        osh_threads_reset(threads);
    }
    run_workers(threads, RANK_COUNT, -1, NULL);
    osh_threads_free(threads);
}
END_TEST

START_TEST(timeout_names_the_absent_rank) {
    osh_threads *threads = osh_threads_new(RANK_COUNT, 0.5);
    run_workers(threads, RANK_COUNT - 1, -1, "rank 5 stalled");
    osh_threads_free(threads);
}
END_TEST

int main(void) {
    return RUN_TESTS(tcase_create("all"), 120, abort_reaches_every_rank_until_reset, timeout_names_the_absent_rank);
}
