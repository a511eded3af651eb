#include "tools/reference.h"

#include "passes/train/train.h"
#include "support/text.h"
#include "tools/compare.h"
#include "tools/model_files.h"
#include "tools/temporary.h"

#include <math.h>
#include <onnxshard/onnxshard.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const double LEAST_SHARE = 1e-2; // of the largest magnitude among the outputs of one kind

static void close_session(void *reference) {
    osh_session_close(((osh_reference *)reference)->session);
}

static void partition_alone(osh_arena *arena, const char *model, const osh_manifest *folder, const char *path) {
    osh_job *job = osh_job_new();
    if (!job)
        osh_fail(arena, "out of memory");
    osh_status status = osh_job_set(job, "n", "1");
    for (int i = 0; !status && i < folder->training.count; i += 2)
        status = osh_job_set(job, folder->training.items[i], folder->training.items[i + 1]);
    bool failed = status || osh_open_model(arena, job, model, true) || osh_job_write(job, path);
    const char *error = osh_format(arena, "%s", osh_job_error(job));
    osh_job_free(job);
    if (failed)
        osh_fail(arena, "%s", error);
}

static bool same_names(const osh_entry *a, const osh_entry *b, int count) {
    for (int i = 0; i < count; i++)
        if (strcmp(a[i].port.name, b[i].port.name) != 0)
            return false;
    return true;
}

const osh_reference *osh_reference_open(osh_arena *arena, const char *model, const osh_manifest *folder) {
    osh_arena *files = osh_arena_child(arena);
    const char *ranks = osh_format(arena, "%s/ranks", osh_temporary_folder(files));
    partition_alone(arena, model, folder, ranks);
    osh_reference *reference = OSH_NEW(arena, osh_reference, 1);
    osh_arena_defer(arena, close_session, reference);
    const char *error = osh_session_open(ranks, NULL, &reference->session);
    if (error)
        osh_fail(arena, "training on one rank: %s", error);
    osh_arena_free(files);
    const osh_manifest *own = osh_session_get_manifest(reference->session);
    if (own->input_count != folder->input_count || own->output_count != folder->output_count ||
        !same_names(own->feeds.items, folder->feeds.items, own->input_count) ||
        !same_names(own->fetches.items, folder->fetches.items, own->output_count))
        osh_fail(arena, "%s is not a partition of %s: they train different weights", folder->path, model);
    reference->folder = folder;
    return reference;
}

static const char *option(const osh_manifest *folder, const char *name, const char *otherwise) {
    for (int i = 0; i < folder->training.count; i += 2)
        otherwise = strcmp(folder->training.items[i], name) ? otherwise : folder->training.items[i + 1];
    return otherwise;
}

// At a huge rate SGD's next weight is mostly the gradient. Adam's first step would be its sign, which rounding can
// flip, so there the moments show it. The call is the last of its round, and so updates.
void osh_reference_set_inputs(osh_arena *arena, const osh_reference *reference, osh_datum *inputs) {
    const osh_manifest *folder = reference->folder;
    float rate = strcmp(option(folder, "optimizer", ""), "sgd") ? 0 : 0x1p20F;
    int64_t calls = strtoll(option(folder, "accumulate", "1"), NULL, 10) - 1;
    for (int i = folder->model_inputs; i < folder->input_count; i++) {
        if (!strcmp(folder->feeds.items[i].port.name, OSH_RATE_NAME))
            inputs[i] = (osh_datum){OSH_DATUM_TENSOR, OSH_FLOAT32, .data = OSH_COPY(arena, float, &rate, 1)};
        if (!strcmp(folder->feeds.items[i].port.name, OSH_CALLS_NAME))
            inputs[i] = (osh_datum){OSH_DATUM_TENSOR, OSH_INT64, .data = OSH_COPY(arena, int64_t, &calls, 1)};
    }
}

static const char *const KINDS[] = {".m.next", ".v.next", ""};

static int kind_of(const char *name) {
    int kind = 0;
    while (strlen(name) < strlen(KINDS[kind]) || strcmp(name + strlen(name) - strlen(KINDS[kind]), KINDS[kind]) != 0)
        kind++;
    return kind;
}

const osh_datum *osh_reference_run(osh_arena *arena, const osh_reference *reference, const osh_datum *inputs,
                                   double *least_scales) {
    const osh_manifest *folder = reference->folder;
    osh_datum *outputs = OSH_NEW(arena, osh_datum, folder->output_count);
    const char *error = osh_session_run(reference->session, inputs, outputs, 0);
    if (error)
        osh_fail(arena, "training on one rank: %s", error);
    double largest[OSH_COUNT(KINDS)] = {0};
    for (int i = folder->model_outputs; i < folder->output_count; i++) {
        double *of_kind = &largest[kind_of(folder->fetches.items[i].port.name)];
        if (osh_dtype_is_float(outputs[i].type))
            *of_kind = fmax(*of_kind, osh_largest_magnitude(arena, &outputs[i]));
    }
    for (int i = folder->model_outputs; i < folder->output_count; i++)
        least_scales[i] = LEAST_SHARE * largest[kind_of(folder->fetches.items[i].port.name)];
    return outputs;
}
