// The lifetimes of states and outputs, through the public headers alone, so that a sanitized build checks them.
#include "tests/unit/suite.h"

#include <dirent.h>
#include <onnxshard/onnxshard.h>
#include <onnxshard/runtime.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { BATCH_SIZE = 2, HEAD_SIZE = 16, VOCABULARY_SIZE = 7, INITIAL_CAPACITY = 256, MAX_LENGTH = 600 };
enum { FLOAT = 1, INT64 = 7 };
enum { MEAN, PRESENT_KEY, PRESENT_VALUE, OUTPUT_COUNT };

// Token t embeds to HEAD_SIZE copies of t. The query is zero, so attention returns the mean of the tokens so far.
static const char MODEL_FORMAT[] =
    "<ir_version: 10, opset_import: [\"\": 21, \"com.microsoft\": 1]>"
    "m (int64[batch, seq] ids, int64[batch, total] mask, float[batch, 1, past, 16] past_key,"
    "   float[batch, 1, past, 16] past_value)"
    "=> (float[batch, seq, 16] mean, float[batch, 1, total, 16] present_key, float[batch, 1, total, 16] present_value)"
    "<int64[1] ones = {1}, int64 one = {1}, float[7, 16] embedding = {%s}> {"
    "  x = Gather(embedding, ids)"
    "  query = Sub(x, x)"
    "  sums = ReduceSum <keepdims = 0> (mask, ones)"
    "  last = Sub(sums, ones)"
    "  last32 = Cast <to = 6> (last)"
    "  shape = Shape(mask)"
    "  length = Gather(shape, one)"
    "  length32 = Cast <to = 6> (length)"
    "  mean, present_key, present_value = com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1>"
    "      (query, x, x, past_key, past_value, last32, length32)"
    "}";

static char directory[] = "/tmp/onnxshard-states-XXXXXX", model_path[64], rank_directory[64], checkpoint_path[64];

#define ASSERT_OK(call) ck_assert_pstr_eq(call, NULL)

static void assert_error(const char *error, const char *expected) {
    ck_assert_msg(error && strstr(error, expected), "the error is '%s', expected '%s'", error ? error : "", expected);
}

// Each of the two ranks gets one row of the batch.
static void partition_model(void) {
    ck_assert(mkdtemp(directory));
    snprintf(model_path, sizeof model_path, "%s/model.onnxtxt", directory);
    snprintf(rank_directory, sizeof rank_directory, "%s/ranks", directory);
    snprintf(checkpoint_path, sizeof checkpoint_path, "%s/cache.safetensors", directory);
    char embedding[2 * VOCABULARY_SIZE * HEAD_SIZE];
    for (size_t i = 0; i < sizeof embedding; i++)
        embedding[i] = (char)(i % 2 ? ',' : '0' + i / 2 / HEAD_SIZE);
    embedding[sizeof embedding - 1] = 0;
    FILE *file = fopen(model_path, "w");
    fprintf(file, MODEL_FORMAT, embedding);
    fclose(file);

    osh_job *job = osh_job_new();
    const osh_buffer *files = NULL;
    int count = 0;
    if (osh_job_set(job, "n", "2") || osh_job_set(job, "strategy", "data") || osh_job_set(job, "split-io", "") ||
        osh_job_plan_file(job, model_path) || osh_job_write(job, rank_directory) ||
        osh_job_write_memory(job, &files, &count))
        ck_abort_msg("%s", osh_job_error(job));
    char *manifest = strndup(files[count - 1].bytes, files[count - 1].size);
    ck_assert(strstr(manifest, "\"in_place\"") && strstr(manifest, "\"split\""));
    free(manifest);
    osh_job_free(job);
}

static void remove_directory(const char *path) {
    DIR *entries = opendir(path);
    if (!entries)
        return;
    for (const struct dirent *entry; (entry = readdir(entries));)
        unlinkat(dirfd(entries), entry->d_name, 0);
    closedir(entries);
    rmdir(path);
}

static void remove_files(void) {
    remove_directory(rank_directory);
    remove_directory(directory);
}

static osh_session *open_session(void) {
    osh_session *session;
    ASSERT_OK(osh_session_open(rank_directory, &(osh_session_options){.threads = 1}, &session));
    return session;
}

// A state, and the tokens that its cache is expected to hold.
typedef struct sequence {
    osh_session *session;
    osh_session_state *state;
    int length, call_count;
    int64_t tokens[BATCH_SIZE][MAX_LENGTH];
    osh_datum outputs[OUTPUT_COUNT];
} sequence;

static sequence create_sequence(osh_session *session, int seed) {
    sequence created = {.session = session, .call_count = seed};
    ASSERT_OK(osh_session_new_state(session, &created.state));
    return created;
}

// Runs the `count` tokens after the first `self->length`.
static const char *run_tokens(sequence *self, int count, int flags) {
    int64_t ids[BATCH_SIZE * MAX_LENGTH], mask[BATCH_SIZE * MAX_LENGTH];
    for (int i = 0; i < BATCH_SIZE * count; i++)
        ids[i] = self->tokens[i / count][self->length + i % count];
    for (int i = 0; i < BATCH_SIZE * MAX_LENGTH; i++)
        mask[i] = 1;
    const int64_t ids_shape[] = {BATCH_SIZE, count}, mask_shape[] = {BATCH_SIZE, self->length + count};
    const int64_t empty_shape[] = {BATCH_SIZE, 1, 0, HEAD_SIZE};
    osh_datum past = self->length ? (osh_datum){0} : (osh_datum){OSH_DATUM_TENSOR, FLOAT, 4, empty_shape, ids};
    const osh_datum inputs[] = {
        {OSH_DATUM_TENSOR, INT64, 2, ids_shape, ids}, {OSH_DATUM_TENSOR, INT64, 2, mask_shape, mask}, past, past};
    osh_session_select_state(self->session, self->state);
    return osh_session_run(self->session, inputs, self->outputs, flags);
}

// Checks the last position of `mean`, an output of the call that made the sequence `length` long.
static void check_mean(const sequence *self, const osh_datum *mean, int length) {
    for (int row = 0; row < BATCH_SIZE; row++) {
        double sum = 0;
        for (int i = 0; i < length; i++)
            sum += (double)self->tokens[row][i];
        ck_assert_double_eq_tol(((const float *)mean->data)[(row + 1) * mean->shape[1] * HEAD_SIZE - 1], sum / length,
                                1e-4);
    }
}

static void append_tokens(sequence *self, int count, int flags) {
    self->call_count++;
    for (int row = 0; row < BATCH_SIZE; row++)
        for (int i = self->length; i < self->length + count; i++)
            self->tokens[row][i] = (i * i + 3 * row + self->call_count) % VOCABULARY_SIZE;
    ASSERT_OK(run_tokens(self, count, flags));
    self->length += count;
    check_mean(self, &self->outputs[MEAN], self->length);
    ck_assert_int_eq(self->outputs[PRESENT_KEY].kind, flags ? OSH_DATUM_KEPT : OSH_DATUM_TENSOR);
    ck_assert_int_eq(self->outputs[PRESENT_KEY].shape[2], self->length);
}

static void extend(sequence *self, int count) {
    append_tokens(self, count, OSH_RUN_KEEP_STATE);
    ck_assert_int_eq(osh_session_get_length(self->session), self->length);
}

static void undo_to(sequence *self, int length) {
    osh_session_undo(self->session);
    ck_assert_int_eq(osh_session_get_length(self->session), self->length = length);
}

static void rewind_to(sequence *self, int length) {
    osh_session_select_state(self->session, self->state);
    ASSERT_OK(osh_session_rewind(self->session, self->length = length));
}

// Fetches the cache with one more step, which is then undone.
static void check_cache(sequence *self) {
    append_tokens(self, 1, 0);
    const float *values = self->outputs[PRESENT_VALUE].data;
    int mismatch_count = 0;
    for (int i = 0; i < BATCH_SIZE * self->length * HEAD_SIZE; i++) {
        int64_t token = self->tokens[i / HEAD_SIZE / self->length][i / HEAD_SIZE % self->length];
        mismatch_count += values[i] != (float)token;
    }
    ck_assert_int_eq(mismatch_count, 0);
    undo_to(self, self->length - 1);
}

START_TEST(cache_grows_and_reallocation_is_undone) {
    sequence decoded = create_sequence(open_session(), 0);
    extend(&decoded, 3);
    extend(&decoded, INITIAL_CAPACITY - 4);
    extend(&decoded, 1);
    osh_datum mean = decoded.outputs[MEAN];
    for (int count = 1; count < 300; count += 149) {
        extend(&decoded, count);
        undo_to(&decoded, INITIAL_CAPACITY);
        undo_to(&decoded, INITIAL_CAPACITY); // a second undo does nothing
        check_mean(&decoded, &mean, INITIAL_CAPACITY);
    }
    check_cache(&decoded);
    rewind_to(&decoded, INITIAL_CAPACITY - 2);
    for (int step = 0; step < 4; step++)
        extend(&decoded, 1);
    extend(&decoded, 300);
    check_cache(&decoded);
    osh_session_close(decoded.session);
}
END_TEST

START_TEST(undo_applies_only_to_a_run_that_succeeded) {
    sequence decoded = create_sequence(open_session(), 0);
    undo_to(&decoded, 0);
    extend(&decoded, 5);
    undo_to(&decoded, 0);
    assert_error(osh_session_rewind(decoded.session, 0), "kept no state");
    extend(&decoded, 6);
    rewind_to(&decoded, 4);
    undo_to(&decoded, 4);
    extend(&decoded, 1);
    decoded.tokens[1][5] = VOCABULARY_SIZE; // fails on rank 1 only
    for (int count = 1; count <= 1 + INITIAL_CAPACITY; count += INITIAL_CAPACITY) {
        assert_error(run_tokens(&decoded, count, OSH_RUN_KEEP_STATE), "Gather");
        undo_to(&decoded, 5);
        check_mean(&decoded, &decoded.outputs[MEAN], 5);
    }
    assert_error(osh_session_rewind(decoded.session, 6), "from 0 to 5");
    assert_error(osh_session_rewind(decoded.session, -1), "from 0 to 5");
    check_cache(&decoded);
    osh_session_close(decoded.session);
}
END_TEST

START_TEST(state_is_freed_with_an_uncommitted_run) {
    osh_session *session = open_session();
    sequence survivor = create_sequence(session, 0);
    extend(&survivor, 4);
    for (int round = 1; round <= 4; round++) {
        sequence freed = create_sequence(session, round); // reuses the id of the previous round's
        osh_session_select_state(session, freed.state);
        ck_assert_int_eq(osh_session_get_length(session), 0);
        freed.length = 1;
        assert_error(run_tokens(&freed, 1, OSH_RUN_KEEP_STATE), "is missing");
        freed.length = 0;
        extend(&freed, 2);
        extend(&freed, round % 2 ? 1 : INITIAL_CAPACITY);
        if (round > 2) // the uncommitted run is another state's
            extend(&survivor, 1);
        osh_session_free_state(freed.state);
        osh_session_undo(session);
        ck_assert_int_eq(osh_session_get_length(session), round > 2 ? survivor.length : 0);
        extend(&survivor, 1);
    }
    osh_session_free_state(NULL);
    check_cache(&survivor);
    osh_session_close(session);
}
END_TEST

START_TEST(session_closes_with_live_states) {
    osh_session *session = open_session();
    sequence sequences[] = {{.session = session}, create_sequence(session, 1), create_sequence(session, 2)};
    for (int step = 0; step < 3; step++)
        for (int i = 0; i < 3; i++)
            extend(&sequences[i], step ? 1 : 2 + i);
    for (int i = 0; i < 3; i++) // an output outlives the runs of other states
        check_mean(&sequences[i], &sequences[i].outputs[MEAN], sequences[i].length);
    create_sequence(session, 3);
    extend(&sequences[1], INITIAL_CAPACITY);
    osh_session_close(session);
}
END_TEST

START_TEST(taken_output_outlives_undo_state_and_session) {
    sequence decoded = create_sequence(open_session(), 0);
    osh_session *session = decoded.session;
    ck_assert_ptr_null(osh_session_take_output(session, MEAN));
    extend(&decoded, 3);
    extend(&decoded, 1);
    osh_datum mean = decoded.outputs[MEAN];
    mean.shape = (const int64_t[]){BATCH_SIZE, 1, HEAD_SIZE}; // only the data is taken
    void *taken = osh_session_take_output(session, MEAN);
    ck_assert_ptr_nonnull(taken);
    for (int index = -1; index <= OUTPUT_COUNT; index++) // out of range, already taken, or resident
        ck_assert_ptr_null(osh_session_take_output(session, index));
    undo_to(&decoded, 3);
    osh_output_free(osh_session_take_output(session, MEAN));
    sequence before_step = decoded;
    check_cache(&decoded);
    osh_session_free_state(decoded.state);
    osh_session_close(session);
    check_mean(&before_step, &mean, 4);
    osh_output_free(taken);
    osh_output_free(NULL);
}
END_TEST

START_TEST(restored_state_is_rewound_and_undone) {
    osh_session *session = open_session();
    sequence saved = create_sequence(session, 0);
    extend(&saved, 9);
    rewind_to(&saved, 7);
    ASSERT_OK(osh_session_save(session, checkpoint_path));
    sequence restored = saved;
    ASSERT_OK(osh_session_new_state(session, &restored.state));
    osh_session_free_state(saved.state);
    osh_session_select_state(session, restored.state);
    for (int round = 0; round < 2; round++) {
        ASSERT_OK(osh_session_restore(session, checkpoint_path));
        memcpy(restored.tokens, saved.tokens, sizeof saved.tokens);
        rewind_to(&restored, 5);
        extend(&restored, 1);
        undo_to(&restored, 5);
        check_cache(&restored);
        extend(&restored, 1);
        assert_error(osh_session_restore(session, model_path), "model.onnxtxt");
        check_cache(&restored);
    }
    osh_session_close(session);
}
END_TEST

START_TEST(invalid_config_is_rejected) {
    const struct {
        const char *config[5], *error;
    } cases[] = {{{"cuda_graph"}, "'cuda_graph' has no value"},
                 {{"cuda_graph", "yes"}, "is 'yes', expected 0 or 1"},
                 {{"cuda_graph", "0", "cuda_graphs", "0"}, "'cuda_graphs' is unknown"},
                 {{"provider_library", "./missing_provider.so"}, "cannot register the provider library"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        sequence decoded = {0};
        assert_error(osh_session_open_with_config(rank_directory, NULL, cases[i].config, &decoded.session),
                     cases[i].error);
        assert_error(run_tokens(&decoded, 1, OSH_RUN_KEEP_STATE), "failed to open");
        assert_error(osh_session_rewind(decoded.session, 0), "failed to open");
        osh_session_undo(decoded.session);
        ck_assert_ptr_null(osh_session_take_output(decoded.session, MEAN));
        osh_session_new_state(decoded.session, &decoded.state);
        osh_session_free_state(decoded.state);
        osh_session_close(decoded.session);
    }
    sequence decoded = {0};
    const char *const config[] = {"cuda_graph", "0", NULL};
    ASSERT_OK(osh_session_open_with_config(rank_directory, NULL, config, &decoded.session));
    extend(&decoded, 2);
    assert_error(osh_session_get_graph_status(decoded.session), "not used: ");
    osh_session_close(decoded.session);
}
END_TEST

int main(void) {
    TCase *cases = tcase_create("all");
    tcase_add_unchecked_fixture(cases, partition_model, remove_files);
    return RUN_TESTS(cases, 120, cache_grows_and_reallocation_is_undone, undo_applies_only_to_a_run_that_succeeded,
                     state_is_freed_with_an_uncommitted_run, session_closes_with_live_states,
                     taken_output_outlives_undo_state_and_session, restored_state_is_rewound_and_undone,
                     invalid_config_is_rejected);
}
