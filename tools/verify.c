#include "tools/verify.h"

#include "runtime/session/shards.h"
#include "support/map.h"
#include "support/text.h"
#include "tools/commands.h"
#include "tools/data_files.h"
#include "tools/launch.h"
#include "tools/reference.h"

#include <string.h>

typedef struct verifier {
    osh_arena *arena; // of the current sample
    const char *path;
    osh_session *session;
    const osh_verification *request;
    const osh_manifest *folder;
    const osh_original *original;
    const osh_reference *reference; // NULL without training
    int *original_input;            // by input of the manifest

    osh_sample sample;
    const osh_deviation *slack;   // by output
    const osh_datum *unoptimised; // the sample's outputs without ONNX Runtime's optimiser, once they are needed
    const char *culprit;
} verifier;

static void match_interfaces(verifier *self) {
    const osh_manifest *folder = self->folder;
    const osh_ort_session *program = self->original->program;
    bool same = folder->model_outputs == program->outputs.count;
    for (int i = 0; same && i < folder->model_outputs; i++)
        same = !strcmp(folder->fetches.items[i].port.name, program->outputs.items[i].name);
    self->original_input = OSH_NEW(self->arena, int, folder->model_inputs);
    int matched = 0;
    for (int k = 0; same && k < program->inputs.count; k++) {
        int i = 0;
        while (i < folder->model_inputs && strcmp(folder->feeds.items[i].port.name, program->inputs.items[k].name) != 0)
            i++;
        if (i < folder->model_inputs)
            self->original_input[i] = k, matched++;
        else
            same = program->inputs.items[k].has_default;
    }
    if (!same || matched != folder->model_inputs)
        osh_fail(self->arena, "%s is not a partition of %s: their inputs or outputs differ", folder->path, self->path);
}

// Returns the inputs that they got.
static const osh_datum *run_ranks(const verifier *self) {
    osh_datum *inputs = OSH_NEW(self->arena, osh_datum, self->folder->input_count);
    for (int i = 0; i < self->folder->model_inputs; i++)
        inputs[i] = self->sample.inputs[self->original_input[i]];
    if (self->reference)
        osh_reference_set_inputs(self->arena, self->reference, inputs);
    osh_datum *outputs = OSH_NEW(self->arena, osh_datum, self->folder->output_count);
    const char *error = osh_session_run(self->session, inputs, outputs, OSH_RUN_EVERY_REPLICA);
    if (error)
        osh_fail(self->arena, "%s: %s", self->sample.label, error);
    return inputs;
}

typedef struct verdict {
    osh_difference difference; // of the furthest copy
    double tolerance;
    const char *failure;
} verdict;

// Compares every rank's copy of one of the folder's fetches.
static verdict judge(const verifier *self, int fetch, const osh_datum *expected, osh_deviation slack,
                     double least_scale) {
    osh_arena *arena = self->arena;
    const osh_entry *entry = &self->folder->fetches.items[fetch];
    const osh_datum *parts = osh_session_get_shards(self->session, fetch);
    verdict result = {0};
    for (int copy = 0; copy < self->folder->ranks && !result.failure; copy++) {
        if (osh_find_first_replica(entry, copy) != copy)
            continue;
        bool held = true; // a rank drops an intermediate tensor that it has no use for
        for (int rank = 0; fetch >= self->folder->output_count && rank < self->folder->ranks; rank++)
            held &= parts[rank].kind || !osh_is_shard_in_replica(entry, rank, copy);
        if (!held)
            continue;
        osh_datum actual = osh_assemble_shards(arena, entry, parts, copy);
        osh_difference difference = osh_compare_at_scale(arena, expected, &actual, least_scale);
        double rounding = osh_original_tolerance(self->original, difference.type);
        osh_deviation found = difference.deviation, allowed = {fmax(rounding, slack.worst), fmax(rounding, slack.rms)};
        if (found.worst >= result.difference.deviation.worst)
            result = (verdict){difference, allowed.worst};
        if (found.worst <= allowed.worst && found.rms <= allowed.rms)
            continue;
        osh_text text = {.arena = arena};
        if (copy)
            osh_append(&text, "in the copy on rank %d, ", copy);
        osh_append(&text, "%s", difference.where);
        if (found.worst <= allowed.worst)
            osh_append(&text, " (rms error %.2g, tolerance %.2g)", found.rms, allowed.rms);
        else if (isfinite(found.worst) && allowed.worst > 0)
            osh_append(&text, " (error %.2g, tolerance %.2g)", found.worst, allowed.worst);
        result.failure = text.bytes;
    }
    return result;
}

static void find_culprit(void *data) {
    verifier *self = data;
    osh_arena *arena = self->arena;
    const osh_manifest *folder = self->folder;
    const char **names = OSH_NEW(arena, const char *, folder->fetches.count);
    for (int i = 0; i < folder->fetches.count; i++)
        names[i] = folder->fetches.items[i].port.name;
    const osh_ort_session *traced = osh_original_traced(self->original, names, folder->fetches.count);
    osh_datum *expected = osh_ort_session_run(arena, traced, self->sample.inputs);
    const bool *random = osh_find_random_outputs(arena, traced, self->sample.inputs, expected);
    osh_map by_name = {0};
    for (int i = 0; i < traced->outputs.count; i++)
        if (!random[i])
            *osh_name_slot(arena, &by_name, traced->outputs.items[i].name) = &expected[i];
    const char *error = osh_session_trace(self->session);
    if (error)
        osh_fail(arena, "%s", error);
    run_ranks(self);

    osh_deviation slack = {0};
    for (int i = 0; i < folder->model_outputs; i++)
        slack.rms = slack.worst = fmax(slack.worst, self->slack[i].worst);
    for (int i = folder->output_count; i < folder->fetches.count && !self->culprit; i++) {
        const osh_datum *wanted = osh_name_get(&by_name, names[i]);
        const char *failure = wanted ? judge(self, i, wanted, slack, 0).failure : NULL;
        if (failure)
            self->culprit = osh_format(arena, "the first tensor that diverges is '%s': %s", names[i], failure);
    }
}

static _Noreturn void report_mismatch(verifier *self, int output, const char *failure) {
    osh_arena *arena = self->arena;

    const char *cause = "no listed tensor diverges before it", *error = NULL;
    if (osh_find_random_outputs(arena, self->original->program, self->sample.inputs, self->sample.expected)[output])
        cause = "the original itself gives another result on each run";
    else if (self->folder->fetches.count > self->folder->output_count)
        error = osh_try(arena, find_culprit, self);
    if (error)
        cause = osh_format(arena, "looking for the first tensor that diverges failed: %s", error);
    osh_fail(arena, "%s: output '%s' differs: %s; %s", self->sample.label,
             self->folder->fetches.items[output].port.name, failure, self->culprit ? self->culprit : cause);
}

// Replicas whose gradients differ at all would drift apart.
static void require_identical_copies(const verifier *self, int fetch) {
    const osh_entry *entry = &self->folder->fetches.items[fetch];
    const osh_datum *parts = osh_session_get_shards(self->session, fetch);
    osh_datum first = osh_assemble_shards(self->arena, entry, parts, 0);
    for (int copy = 1; copy < self->folder->ranks; copy++) {
        osh_datum other =
            osh_find_first_replica(entry, copy) == copy ? osh_assemble_shards(self->arena, entry, parts, copy) : first;
        const char *where = osh_compare(self->arena, &first, &other).where;
        if (where)
            osh_fail(self->arena, "%s: the copies of '%s' on ranks 0 and %d are not identical: %s", self->sample.label,
                     entry->port.name, copy, where);
    }
}

// Returns NULL, or how the first of training's outputs differs.
static const char *compare_training(const verifier *self, const osh_datum *inputs, double *worst) {
    const osh_manifest *folder = self->folder;
    double *least_scales = OSH_NEW(self->arena, double, folder->output_count);
    const osh_datum *expected = osh_reference_run(self->arena, self->reference, inputs, least_scales);
    *worst = 0;
    for (int i = folder->model_outputs; i < folder->output_count; i++) {
        verdict result = judge(self, i, &expected[i], (osh_deviation){0}, least_scales[i]);
        if (result.failure)
            return osh_format(self->arena, "'%s' differs from training on one rank: %s",
                              folder->fetches.items[i].port.name, result.failure);
        require_identical_copies(self, i);
        *worst = fmax(*worst, result.difference.deviation.worst);
    }
    return NULL;
}

// The same sample with its float inputs slightly larger, which keeps their zeros and ties.
static verifier nudged(const verifier *self) {
    verifier next = *self;
    int count = self->original->program->inputs.count;
    osh_datum *inputs = OSH_COPY(self->arena, osh_datum, self->sample.inputs, count);
    for (int i = 0; i < count; i++) {
        if (inputs[i].kind != OSH_DATUM_TENSOR || inputs[i].type != OSH_FLOAT32)
            continue;
        size_t elements = osh_datum_elements(self->arena, &inputs[i]);
        float *scaled = OSH_COPY(self->arena, float, inputs[i].data, elements);
        for (size_t k = 0; k < elements; k++)
            scaled[k] *= 1.001F;
        inputs[i].data = scaled;
    }
    next.sample.inputs = inputs;
    return next;
}

// A gradient jumps where rounding moves an activation across a kink, such as Relu's. That is gone on nearby inputs, and
// a fault is not.
static void check_training(const verifier *self, const osh_datum *inputs) {
    enum { MOST_NUDGES = 3 };
    double worst;
    const char *first = compare_training(self, inputs, &worst), *failure = first;
    verifier nearby = *self;
    for (int nudges = 0; failure && nudges < MOST_NUDGES; nudges++) {
        nearby = nudged(&nearby);
        failure = compare_training(&nearby, run_ranks(&nearby), &worst);
    }
    if (failure)
        osh_fail(self->arena, "%s: %s", self->sample.label, first);
    printf("ok  %d outputs of training against one rank: error %.2g%s\n",
           self->folder->output_count - self->folder->model_outputs, worst,
           first ? " (on nearby inputs, since rounding moves the gradient on these)" : "");
}

static void run_unoptimised(void *data) {
    verifier *self = data;
    self->unoptimised = osh_original_unoptimised(self->arena, self->original, self->sample.inputs);
}

// The optimiser changes what some models compute, and the ranks are shielded from that. So an output may instead match
// the original as it is written, which then becomes what is expected.
static verdict judge_output(verifier *self, int output) {
    verdict first = judge(self, output, &self->sample.expected[output], self->slack[output], 0);
    if (!first.failure || (!self->unoptimised && osh_try(self->arena, run_unoptimised, self)))
        return first;
    verdict second = judge(self, output, &self->unoptimised[output], self->slack[output], 0);
    if (second.failure)
        return first;
    osh_datum *expected = OSH_COPY(self->arena, osh_datum, self->sample.expected, self->folder->model_outputs);
    expected[output] = self->unoptimised[output];
    self->sample.expected = expected;
    return second;
}

static void check_sample(verifier *self) {
    self->unoptimised = NULL;
    osh_arena *arena = self->arena;
    const osh_datum *inputs = run_ranks(self);
    self->slack = osh_original_slack(arena, self->original, self->sample.inputs, self->sample.expected);
    verdict closest = {.tolerance = osh_original_tolerance(self->original, OSH_FLOAT32)}; // to failing
    for (int i = 0; i < self->folder->model_outputs; i++) {
        verdict result = judge_output(self, i);
        if (result.failure)
            report_mismatch(self, i, result.failure);
        if (!i || result.difference.deviation.worst * closest.tolerance >=
                      closest.difference.deviation.worst * result.tolerance + !result.tolerance)
            closest = result;
    }
    if (self->request->passed)
        self->request->passed(self->request->data, arena, self->original, &self->sample, self->slack);
    else
        printf("ok  %s: error %.2g, tolerance %.2g%s%s\n", osh_printable(arena, self->sample.label),
               closest.difference.deviation.worst, closest.tolerance,
               self->original->noisy ? " (derived, since the model quantises its activations)" : "",
               self->unoptimised ? " (without ONNX Runtime's graph optimisations, which change the original's result)"
                                 : "");
    if (self->reference)
        check_training(self, inputs);
}

static void run_original(void *data) {
    verifier *self = data;
    self->sample.expected = osh_ort_session_run(self->arena, self->original->program, self->sample.inputs);
}

static void read_sample(verifier *self, const char *folder) {
    osh_arena *arena = self->arena;
    int count = self->folder->model_inputs;
    osh_value_info *ports = OSH_NEW(arena, osh_value_info, count);
    for (int i = 0; i < count; i++)
        ports[i] = self->original->program->inputs.items[self->original_input[i]];
    const osh_datum *given = osh_read_inputs(arena, folder, ports, count);
    osh_check_inputs(arena, osh_session_get_ports(self->session), given, count);
    osh_datum *inputs = OSH_NEW(arena, osh_datum, self->original->program->inputs.count);
    for (int i = 0; i < count; i++)
        inputs[self->original_input[i]] = given[i];
    self->sample = (osh_sample){folder, inputs};
    const char *error = osh_try(arena, run_original, self);
    if (error)
        osh_fail(arena, "the original fails on %s: %s", folder, error);
}

// Whether it has elements, and all are NaN.
static bool is_all_nan(osh_arena *arena, const osh_datum *output) {
    size_t count =
        output->kind == OSH_DATUM_TENSOR && osh_dtype_is_ordinary(output->type) && osh_dtype_is_float(output->type)
            ? osh_datum_elements(arena, output)
            : 0;
    for (size_t i = 0; i < count; i++)
        if (!isnan(osh_element(output, i)))
            return false;
    return count;
}

static int check_made_up_samples(verifier *self, osh_arena *arena) {
    bool *is_state = OSH_NEW(arena, bool, self->original->program->inputs.count);
    for (int i = 0; i < self->folder->model_inputs; i++)
        is_state[self->original_input[i]] = self->folder->feeds.items[i].pair >= 0;
    osh_sampler *sampler = osh_sampler_new(arena, self->original->program, is_state);
    int count = 0, *without_numbers = OSH_NEW(arena, int, self->folder->model_outputs);
    for (; osh_next_sample(sampler, self->arena = osh_arena_child(arena), &self->sample); count++) {
        check_sample(self);
        for (int i = 0; i < self->folder->model_outputs; i++)
            without_numbers[i] += is_all_nan(self->arena, &self->sample.expected[i]);
        osh_arena_free(self->arena);
    }
    for (int i = 0; i < self->folder->model_outputs; i++)
        if (without_numbers[i] == count)
            osh_fail(arena,
                     "the original's output '%s' is all NaN on the inputs that were made up, so give some with -i",
                     self->folder->fetches.items[i].port.name);
    return count;
}

int osh_verify(osh_arena *arena, const osh_verification *request) {
    verifier self = {arena, request->model, request->session, request};
    self.folder = osh_session_get_manifest(self.session);
    self.original = osh_original_load(arena, self.path, request->custom_ops);
    match_interfaces(&self);
    if (self.folder->training.count)
        self.reference = osh_reference_open(arena, self.path, self.folder);
    OSH_EACH (inputs, request->input_sets) {
        self.arena = osh_arena_child(arena);
        read_sample(&self, *inputs);
        check_sample(&self);
        osh_arena_free(self.arena);
    }
    return request->input_sets.count ? request->input_sets.count : check_made_up_samples(&self, arena);
}

static void verify(const osh_arguments *arguments) {
    osh_verification request = {arguments->operands[0], osh_launch(arguments, arguments->operands[1]),
                                osh_custom_ops(arguments)};
    if (!request.session)
        return;
    OSH_EACH (option, arguments->options)
        if (!strcmp(option->name, "inputs"))
            OSH_PUSH(arguments->arena, &request.input_sets, option->value);
    int count = osh_verify(arguments->arena, &request), ranks = osh_session_get_manifest(request.session)->ranks;
    printf("verified: %d rank%s the original on %d set%s of inputs\n", ranks, ranks == 1 ? " matches" : "s match",
           count, count == 1 ? "" : "s");
}

int osh_verify_command(int argc, char **argv) {
    static const osh_option options[] = {
        {"inputs", 'i', "INPUTS",
         "folder of input_0.pb, ..., or a .npz file; repeatable (default: made up, at several sizes)"},
        {0}};
    static const osh_syntax syntax = {
        "verify MODEL DIR [-i INPUTS]... [options]",
        "Compares the ranks in DIR with ONNX Runtime running the original MODEL. Errors are\n"
        "fractions of an output's largest magnitude.\n\n"
        "  onnxshard verify model.onnx ranks\n"
        "  onnxshard verify model.onnx ranks -i short -i long.npz",
        2,
        {options, osh_launch_options}};
    return osh_execute(&syntax, argc, argv, verify);
}
