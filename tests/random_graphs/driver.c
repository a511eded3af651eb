// Partitions, runs and compares many models in one process, since starting one takes far longer than a small model.
// Reads a line of JSON, which driver.py describes, then the bytes of its tensors, and answers with a line of JSON.
#include "runtime/onnxruntime/ort_session.h"
#include "runtime/session/datum.h"
#include "runtime/session/session.h"
#include "runtime/session/shards.h"
#include "support/text.h"
#include "tools/compare.h"

#include <jansson.h>
#include <malloc.h>
#include <onnxshard/onnxshard.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct trial {
    osh_arena *arena;
    json_t *request;
    const char *stage, *plan;
    osh_job *job;
    osh_session *session;
} trial;

// Takes the place of the C library's, which each rank calls after loading, and which would take a third of the time.
int malloc_trim(size_t pad) {
    (void)pad;
    return 0;
}

static const char *text_at(const json_t *array, size_t index) {
    return json_string_value(json_array_get(array, index));
}

// Each is described as [type, size, size, ...].
static osh_datum *read_tensors(osh_arena *arena, const json_t *descriptions) {
    osh_datum *tensors = OSH_NEW(arena, osh_datum, json_array_size(descriptions));
    for (size_t i = 0; i < json_array_size(descriptions); i++) {
        const json_t *description = json_array_get(descriptions, i);
        int64_t *numbers = OSH_NEW(arena, int64_t, json_array_size(description));
        for (size_t k = 0; k < json_array_size(description); k++)
            numbers[k] = json_integer_value(json_array_get(description, k));
        tensors[i] = osh_datum_tensor(arena, (osh_dtype)numbers[0], numbers + 1, (int)json_array_size(description) - 1);
        size_t size = osh_datum_size(arena, &tensors[i]);
        if (size && fread((void *)tensors[i].data, 1, size, stdin) != size)
            osh_fail(arena, "the request is cut short");
    }
    return tensors;
}

static void check_job(const trial *self, osh_status status) {
    if (status != OSH_OK)
        osh_fail(self->arena, "%s", osh_job_error(self->job));
}

static void check_session(const trial *self, const char *error) {
    if (error)
        osh_fail(self->arena, "%s", error);
}

// Values that cancel leave rounding errors that are large beside the result, so an error is also held against 1.
static void compare_copies(const trial *self, int output, const osh_datum *expected, size_t sample) {
    const osh_manifest *folder = osh_session_get_manifest(self->session);
    const osh_entry *entry = &folder->fetches.items[output];
    for (int copy = 0; copy < folder->ranks; copy++) {
        if (osh_find_first_replica(entry, copy) != copy)
            continue;
        osh_datum actual = osh_assemble_shards(self->arena, entry, osh_session_get_shards(self->session, output), copy);
        osh_difference difference = osh_compare(self->arena, expected, &actual);
        if (OSH_MIN(difference.deviation.worst, difference.absolute) > osh_rounding_tolerance(difference.type))
            osh_fail(self->arena, "sample %zu, output '%s', rank %d: %s", sample, entry->port.name, copy,
                     difference.where);
    }
}

static void run_trial(void *data) {
    trial *self = data;
    const json_t *options = json_object_get(self->request, "options");
    const char *folder = json_string_value(json_object_get(self->request, "ranks"));
    const osh_datum *tensors = read_tensors(self->arena, json_object_get(self->request, "tensors"));

    self->stage = "plan";
    for (size_t i = 0; i < json_array_size(options); i += 2)
        check_job(self, osh_job_set(self->job, text_at(options, i), text_at(options, i + 1)));
    check_job(self, osh_job_plan_file(self->job, json_string_value(json_object_get(self->request, "model"))));
    self->stage = "write";
    check_job(self, osh_job_write(self->job, folder));
    check_job(self, osh_job_report(self->job, OSH_REPORT_JSON, &self->plan));
    self->stage = "load";
    check_session(self, osh_session_open(folder, &(osh_session_options){.threads = 1}, &self->session));

    int inputs = osh_session_input_count(self->session), outputs = osh_session_output_count(self->session);
    osh_datum *results = OSH_NEW(self->arena, osh_datum, outputs);
    size_t samples = json_array_size(json_object_get(self->request, "tensors")) / (size_t)(inputs + outputs);
    for (size_t sample = 0; sample < samples; sample++, tensors += inputs + outputs) {
        self->stage = "run";
        check_session(self, osh_session_run(self->session, tensors, results, OSH_RUN_EVERY_REPLICA));
        self->stage = "compare";
        for (int i = 0; i < outputs; i++)
            compare_copies(self, i, &tensors[inputs + i], sample);
    }
}

static void answer(osh_arena *arena, const char *line) {
    trial self = {arena, json_loads(line, 0, NULL), "read", "null", osh_job_new()};
    const char *error = osh_try(arena, run_trial, &self);
    json_t *outcome = json_pack("[s, s?]", self.stage, error ? osh_printable(arena, error) : NULL);
    char *text = json_dumps(outcome, 0);
    printf("%s\n%s%c", text, self.plan, 0);
    fflush(stdout);
    free(text);
    json_decref(outcome);
    json_decref(self.request);
    osh_session_close(self.session);
    osh_job_free(self.job);
}

int main(void) {
    osh_arena *arena = osh_arena_new();
    osh_ort_env_open(arena); // ONNX Runtime's environment then outlives each session
    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, stdin) > 0;) {
        osh_arena *scratch = osh_arena_child(arena);
        answer(scratch, line);
        osh_arena_free(scratch);
    }
    free(line);
    osh_arena_free(arena);
}
