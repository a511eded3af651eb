// The range arithmetic and protocols that all backends share, on random collectives with instrumented operations.
#include "runtime/collectives/routing.h"
#include "runtime/collectives/transfer.h"
#include "runtime/transport/transports.h"
#include "support/map.h"

#include "tests/unit/suite.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { RANK_COUNT = 7, DIM_COUNT = 3, SEED_COUNT = 100, MAX_ELEMENT_SIZE = 8 };

typedef struct buffer {
    char *data;
    size_t size;
} buffer;

typedef struct participant {
    struct collective *collective;
    osh_backend *backend;
    osh_collective_args args;
    int64_t dims[DIM_COUNT], range[5], result_dims[DIM_COUNT];
    buffer input, result, scratch;
    uint8_t *write_counts; // by byte of the result
    const osh_message *messages;
    int message_count;
} participant;

typedef struct collective {
    uint64_t seed, draw_count;
    size_t element_size;
    bool uses_messages, is_two_shot;
    int member_count;
    participant members[RANK_COUNT];
    pthread_barrier_t barrier;
} collective;

// Unlike ck_assert, it writes nothing to the test runner when `condition` holds.
#define REQUIRE(test, condition)                                                                                       \
    ((condition) ? (void)0                                                                                             \
                 : (void)ck_abort_msg("%s is false with seed %" PRIu64 ", uses_messages %d", #condition, (test)->seed, \
                                      (test)->uses_messages))

static participant *get_participant(const osh_collective_state *state) {
    return state->args->context;
}

static bool contains_view(buffer outer, osh_view view) {
    uintptr_t begin = (uintptr_t)view.data, end = begin + (view.row_count - 1) * view.stride + view.row_size;
    return begin >= (uintptr_t)outer.data && end <= (uintptr_t)outer.data + outer.size;
}

static void check_view_shape(const collective *test, osh_view view) {
    REQUIRE(test, view.data && view.row_count && view.row_size);
    REQUIRE(test, view.row_count == 1 || view.stride >= view.row_size);
    REQUIRE(test, view.row_size % test->element_size == 0 && (uintptr_t)view.data % test->element_size == 0);
}

static void check_read(const participant *self, osh_view view) {
    const collective *test = self->collective;
    check_view_shape(test, view);
    bool is_readable =
        contains_view(self->input, view) || contains_view(self->scratch, view) || contains_view(self->result, view);
    for (int member = 0; !test->uses_messages && member < test->member_count; member++)
        is_readable |= contains_view(test->members[member].input, view);
    REQUIRE(test, is_readable);
}

// Only a direct two-shot AllReduce may write to another member's result.
static void record_write(const osh_collective_state *state, osh_view view) {
    const participant *owner = get_participant(state);
    const collective *test = owner->collective;
    check_view_shape(test, view);
    if (contains_view(owner->scratch, view))
        return;
    for (int member = 0; !test->uses_messages && osh_is_two_shot(state) && member < test->member_count; member++)
        if (contains_view(test->members[member].result, view))
            owner = &test->members[member];
    REQUIRE(test, contains_view(owner->result, view));
    uint8_t *counts = owner->write_counts + (view.data - owner->result.data);
    for (size_t row = 0; row < view.row_count; row++)
        for (size_t i = 0; i < view.row_size; i++)
            counts[row * view.stride + i]++;
}

static bool copy_view(osh_backend *backend, const osh_collective_state *state, osh_view to, osh_view from) {
    (void)backend;
    check_read(get_participant(state), from);
    record_write(state, to);
    REQUIRE(get_participant(state)->collective, osh_view_size(to) == osh_view_size(from));
    osh_view_copy(to, from);
    return true;
}

static bool clear_view(osh_backend *backend, const osh_collective_state *state, osh_view view) {
    (void)backend;
    record_write(state, view);
    osh_view_clear(view);
    return true;
}

static bool reduce_views(osh_backend *backend, const osh_collective_state *state, const osh_view *targets,
                         int target_count, const osh_view *terms, int term_count) {
    (void)backend;
    const participant *self = get_participant(state);
    REQUIRE(self->collective, target_count > 0 && term_count > 0);
    for (const osh_view *target = targets; target < targets + target_count; target++) {
        record_write(state, *target);
        for (const osh_view *term = terms; term < terms + term_count; term++) {
            check_read(self, *term);
            REQUIRE(self->collective, term->row_count == target->row_count && term->row_size == target->row_size);
        }
        osh_view_reduce(*target, terms, term_count, state->args->type, state->args->op);
    }
    return true;
}

static char *reserve_scratch(osh_backend *backend, const osh_collective_state *state, size_t size) {
    (void)backend;
    participant *self = get_participant(state);
    free(self->scratch.data);
    self->scratch = (buffer){malloc(size), size};
    return self->scratch.data;
}

// Advances `*index` past the next message of `self` to or from `peer`, and returns that message or NULL.
static const osh_message *find_next_message(const participant *self, const participant *peer, bool outgoing,
                                            int *index) {
    while (*index < self->message_count) {
        const osh_message *message = &self->messages[(*index)++];
        if (message->peer == peer->backend->comm->rank && message->outgoing == outgoing)
            return message;
    }
    return NULL;
}

// As in an NCCL group, each send must match a receive of the same exchange, in order and size.
static bool exchange_messages(osh_backend *backend, const osh_collective_state *state, const osh_message *messages,
                              int count) {
    (void)backend;
    participant *self = get_participant(state);
    collective *test = self->collective;
    self->messages = messages, self->message_count = count;
    for (const osh_message *message = messages; message < messages + count; message++)
        if (message->outgoing)
            check_read(self, osh_view_bytes(message->data, message->size));
        else
            record_write(state, osh_view_bytes(message->data, message->size));
    pthread_barrier_wait(&test->barrier);
    int matched_count = 0;
    for (const participant *peer = test->members; peer < test->members + test->member_count; peer++) {
        for (int send_index = 0, receive_index = 0; peer != self; matched_count++) {
            const osh_message *send = find_next_message(peer, self, true, &send_index);
            const osh_message *receive = find_next_message(self, peer, false, &receive_index);
            REQUIRE(test, !send == !receive);
            if (!send || !receive)
                break;
            REQUIRE(test, send->size == receive->size);
            memcpy(receive->data, send->data, send->size);
        }
        for (int index = 0; peer != self && find_next_message(self, peer, true, &index);)
            matched_count++;
    }
    REQUIRE(test, matched_count == count);
    pthread_barrier_wait(&test->barrier);
    return true;
}

static bool transfer(osh_backend *backend, osh_collective_state *state) {
    static const osh_memory_ops memory = {.copy = copy_view, .clear = clear_view, .reduce = reduce_views};
    static const osh_message_ops messages = {.reserve_scratch = reserve_scratch, .exchange = exchange_messages};
    collective *test = get_participant(state)->collective;
    if (!state->member)
        test->is_two_shot = osh_is_two_shot(state);
    return test->uses_messages ? osh_transfer_by_messages(backend, state, &memory, &messages)
                               : osh_transfer_directly(backend, state, &memory);
}

static size_t count_elements(const int64_t *dims) {
    return (size_t)(dims[0] * dims[1] * dims[2]);
}

static void *allocate_result(void *context, const int64_t *dims, int rank) {
    participant *self = context;
    REQUIRE(self->collective, rank == DIM_COUNT && !memcmp(dims, self->result_dims, sizeof self->result_dims));
    size_t size = count_elements(dims) * self->collective->element_size;
    self->result = (buffer){size ? memset(malloc(size), 0xff, size) : NULL, size};
    self->write_counts = calloc(size + 1, 1);
    return self->result.data;
}

// From `low` to `high`, inclusive.
static int draw_integer(collective *test, int64_t low, int64_t high) {
    return (int)(low + (int64_t)(osh_mix(test->seed << 32 | test->draw_count++) % (uint64_t)(high - low + 1)));
}

static void draw_interval(collective *test, int64_t low, int64_t high, int64_t *interval) {
    int first = draw_integer(test, low, high), second = draw_integer(test, low, high);
    interval[0] = OSH_MIN(first, second), interval[1] = OSH_MAX(first, second);
}

static int get_concat_axis(const osh_collective_args *args) {
    return args->kind == OSH_KIND_ALL_TO_ALL ? args->concat_axis : args->kind == OSH_KIND_ALL_GATHER ? args->axis : -1;
}

// The shape of the part of `sender`'s input that `receiver` concatenates or reduces.
static void get_chunk_dims(const participant *sender, const participant *receiver, int64_t *dims) {
    memcpy(dims, sender->dims, sizeof sender->dims);
    if (osh_get_range_length(receiver->args.kind) == 2)
        dims[receiver->args.axis] = receiver->range[1] - receiver->range[0];
}

static void draw_ranges(collective *test, participant *self, int64_t halo_length) {
    const osh_collective_args *args = &self->args;
    if (osh_get_range_length(args->kind) == 2)
        draw_interval(test, 0, self->dims[args->axis], self->range);
    get_chunk_dims(self, self, self->result_dims);
    if (args->kind == OSH_KIND_HALO_EXCHANGE) {
        draw_interval(test, -2, halo_length + 2, &self->range[OSH_HALO_BEGIN]);
        draw_interval(test, 0, halo_length, &self->range[OSH_HALO_NEED_BEGIN]);
        if (draw_integer(test, 0, 1))
            self->range[OSH_HALO_NEED_BEGIN] = 0, self->range[OSH_HALO_NEED_END] = halo_length;
        self->result_dims[args->axis] = self->range[OSH_HALO_END] - self->range[OSH_HALO_BEGIN];
    }
    int axis = get_concat_axis(args);
    for (int member = 0; axis >= 0 && member < test->member_count; member++) {
        int64_t chunk_dims[DIM_COUNT];
        get_chunk_dims(&test->members[member], self, chunk_dims);
        self->result_dims[axis] = (member ? self->result_dims[axis] : 0) + chunk_dims[axis];
    }
}

static osh_collective_args draw_args(collective *test, osh_collective_opcode kind) {
    static const osh_dtype types[] = {OSH_UINT8, OSH_FLOAT16, OSH_BFLOAT16, OSH_FLOAT32, OSH_FLOAT64};
    osh_collective_args args = {.kind = kind, .name = "a collective", .rank = DIM_COUNT, .allocate = allocate_result};
    args.group.stride = draw_integer(test, 1, 3);
    args.group.size = draw_integer(test, kind == OSH_KIND_SEND ? 2 : 1, (RANK_COUNT - 1) / args.group.stride + 1);
    args.group.start = draw_integer(test, 0, RANK_COUNT - 1 - (args.group.size - 1) * args.group.stride);
    args.type = types[draw_integer(test, 0, OSH_COUNT(types) - 1)];
    args.axis = draw_integer(test, 0, DIM_COUNT - 1);
    args.concat_axis = draw_integer(test, 0, DIM_COUNT - 1);
    if (osh_is_reduction(&args) && draw_integer(test, 0, 1))
        args.op = (osh_reduce_op)draw_integer(test, OSH_REDUCE_MAX, OSH_REDUCE_MIN);
    args.accumulate = kind == OSH_KIND_HALO_EXCHANGE && draw_integer(test, 0, 1);
    return args;
}

// With OSH_KIND_SEND, member 0 sends and member 1 receives.
static void draw_collective(collective *test, osh_collective_opcode kind, osh_backend *const *backends) {
    osh_collective_args args = draw_args(test, kind);
    test->element_size = (size_t)osh_dtype_bits(args.type) / 8;
    test->member_count = kind == OSH_KIND_SEND ? 2 : args.group.size;
    int64_t dims[DIM_COUNT], halo_length = 0;
    for (int dim = 0; dim < DIM_COUNT; dim++)
        dims[dim] = draw_integer(test, 0, 15) ? draw_integer(test, 1, 5) : 0;
    if (kind == OSH_KIND_ALL_REDUCE && !draw_integer(test, 0, 4)) // around the smallest two-shot size
        dims[0] = dims[2] = 1, dims[1] = (32 << 10) / (int64_t)test->element_size + draw_integer(test, -5, 70);
    int ragged_axis = kind == OSH_KIND_HALO_EXCHANGE ? args.axis : get_concat_axis(&args);
    if (kind == OSH_KIND_ALL_TO_ALL && args.axis == args.concat_axis)
        ragged_axis = -1;
    int sender = draw_integer(test, 0, args.group.size - 1);
    int pair[] = {sender, (sender + draw_integer(test, 1, OSH_MAX(args.group.size - 1, 1))) % args.group.size};
    for (int member = 0; member < test->member_count; member++) {
        participant *self = &test->members[member];
        int rank = osh_get_member_rank(args.group, kind == OSH_KIND_SEND ? pair[member] : member);
        *self = (participant){.collective = test, .backend = backends[rank], .args = args};
        memcpy(self->dims, dims, sizeof dims);
        if (ragged_axis >= 0)
            self->dims[ragged_axis] = draw_integer(test, 0, 4);
        if (kind == OSH_KIND_HALO_EXCHANGE) { // accumulated shards may overlap and leave gaps
            self->range[OSH_HALO_LOCAL_BEGIN] = halo_length + (args.accumulate ? draw_integer(test, -3, 1) : 0);
            halo_length = OSH_MAX(halo_length, self->range[OSH_HALO_LOCAL_BEGIN] + self->dims[args.axis]);
        }
        size_t size = count_elements(self->dims) * test->element_size;
        self->input = (buffer){size ? malloc(size) : NULL, size};
        for (size_t i = 0; i < size; i++) // no exponent has all bits set
            self->input.data[i] = (char)(draw_integer(test, 0, 255) & 0xbf);
        self->args.dims = self->dims, self->args.range = self->range;
        self->args.data = self->input.data, self->args.context = self;
        if (kind == OSH_KIND_SEND)
            self->args.peer = pair[!member];
        if (kind == OSH_KIND_SEND && member)
            self->args.kind = OSH_KIND_RECV, self->args.rank = 0, self->args.data = NULL;
    }
    for (int member = 0; member < test->member_count; member++)
        draw_ranges(test, &test->members[member], halo_length);
}

// The element at `result_index` of `self`'s result, as docs/format.md defines it.
static void compute_element(const participant *self, const int64_t *result_index, char *element) {
    const collective *test = self->collective;
    const osh_collective_args *args = &self->args;
    osh_view terms[RANK_COUNT];
    int term_count = 0, concat_axis = get_concat_axis(args);
    int64_t concat_offset = 0;
    for (const participant *sender = test->members; sender < test->members + test->member_count; sender++) {
        int64_t index[DIM_COUNT], chunk_dims[DIM_COUNT];
        memcpy(index, result_index, sizeof index);
        get_chunk_dims(sender, self, chunk_dims);
        bool contributes = args->kind != OSH_KIND_RECV || sender != self;
        if (concat_axis >= 0) {
            index[concat_axis] -= concat_offset;
            concat_offset += chunk_dims[concat_axis];
        } else if (args->kind == OSH_KIND_HALO_EXCHANGE) {
            int64_t position = index[args->axis] + self->range[OSH_HALO_BEGIN];
            contributes = position >= self->range[OSH_HALO_NEED_BEGIN] && position < self->range[OSH_HALO_NEED_END];
            index[args->axis] = position - sender->range[OSH_HALO_LOCAL_BEGIN];
        }
        for (int dim = 0; dim < DIM_COUNT; dim++)
            contributes &= index[dim] >= 0 && index[dim] < chunk_dims[dim];
        if (osh_get_range_length(args->kind) == 2)
            index[args->axis] += self->range[0];
        size_t offset = (size_t)((index[0] * sender->dims[1] + index[1]) * sender->dims[2] + index[2]);
        if (contributes)
            terms[term_count++] = osh_view_bytes(sender->input.data + offset * test->element_size, test->element_size);
    }
    osh_view target = osh_view_bytes(element, test->element_size);
    if (!term_count)
        osh_view_clear(target);
    else if (osh_is_reduction(args))
        osh_view_reduce(target, terms, term_count, args->type, args->op);
    else
        osh_view_copy(target, terms[0]);
}

static void check_result(const participant *self) {
    const collective *test = self->collective;
    const int64_t *dims = self->result_dims;
    REQUIRE(test, !self->write_counts == (self->args.kind == OSH_KIND_SEND));
    for (size_t i = 0; self->write_counts && i < self->result.size; i++)
        REQUIRE(test, self->write_counts[i] == 1);
    for (int64_t i = 0; i < (int64_t)(self->result.size / test->element_size); i++) {
        _Alignas(MAX_ELEMENT_SIZE) char expected[MAX_ELEMENT_SIZE];
        compute_element(self, (const int64_t[]){i / dims[2] / dims[1], i / dims[2] % dims[1], i % dims[2]}, expected);
        REQUIRE(test, !memcmp(self->result.data + (size_t)i * test->element_size, expected, test->element_size));
    }
}

static void *run_member(void *data) {
    participant *self = data;
    const char *error = osh_run_collective(self->backend, &self->args);
    if (error)
        ck_abort_msg("seed %" PRIu64 ": %s", self->collective->seed, error);
    return NULL;
}

static void check_collective(collective *test) {
    pthread_t threads[RANK_COUNT];
    int member_count = test->member_count;
    pthread_barrier_init(&test->barrier, NULL, (unsigned)member_count);
    for (int member = 0; member < member_count; member++)
        REQUIRE(test, !pthread_create(&threads[member], NULL, run_member, &test->members[member]));
    for (int member = 0; member < member_count; member++)
        pthread_join(threads[member], NULL);
    pthread_barrier_destroy(&test->barrier);
    for (int member = 0; member < member_count; member++)
        check_result(&test->members[member]);
    for (participant *self = test->members; self < test->members + member_count; self++) {
        free(self->input.data);
        free(self->result.data);
        free(self->scratch.data);
        free(self->write_counts);
    }
}

// Both algorithms are compared with the same expected bytes, and so with each other.
START_TEST(transfers_write_each_expected_byte_once) {
    osh_collective_opcode kind = (osh_collective_opcode)_i;
    osh_threads *threads = osh_threads_new(RANK_COUNT, 60);
    osh_backend *backends[RANK_COUNT];
    for (int rank = 0; rank < RANK_COUNT; rank++) {
        backends[rank] = osh_shared_backend_new(osh_threads_get_comm(threads, rank));
        backends[rank]->transfer = transfer;
    }
    int two_shot_count = 0;
    for (int i = 0; i < 2 * SEED_COUNT; i++) {
        collective test = {.seed = (uint64_t)kind * SEED_COUNT + (uint64_t)i / 2, .uses_messages = i % 2};
        draw_collective(&test, kind, backends);
        check_collective(&test);
        two_shot_count += test.is_two_shot;
    }
    ck_assert_int_eq(two_shot_count > 0, kind == OSH_KIND_ALL_REDUCE);
    for (int rank = 0; rank < RANK_COUNT; rank++)
        osh_host_backend_free(backends[rank]);
    osh_threads_free(threads);
}
END_TEST

int main(void) {
    TCase *cases = tcase_create("all");
    tcase_add_loop_test(cases, transfers_write_each_expected_byte_once, OSH_KIND_ALL_REDUCE, OSH_KIND_SEND + 1);
    return RUN_TESTS(cases, 120, NULL);
}
