// The command `check`. The ranks are verified against the model, and the model's outputs against the snapshot, so a
// failure says which of the two moved.
#include "runtime/transport/transports.h"
#include "support/machine.h"
#include "support/text.h"
#include "tools/commands.h"
#include "tools/data_files.h"
#include "tools/launch.h"
#include "tools/line_diff.h"
#include "tools/plan.h"
#include "tools/progress.h"
#include "tools/snapshot.h"
#include "tools/temporary.h"
#include "tools/verify.h"

#include <math.h>
#include <string.h>

enum { MOST_OUTPUTS_SHOWN = 10 };

typedef struct checker {
    const osh_arguments *arguments;
    osh_snapshot saved; // all zeros if there is none
    osh_snapshot now;   // a draft on disk when updating
    bool updates, outputs_differ;
} checker;

static void save_sample(void *data, osh_arena *arena, const osh_original *original, const osh_sample *sample,
                        const osh_deviation *slack) {
    (void)slack;
    checker *self = data;
    const osh_ort_session *program = original->program;
    const char *folder = osh_snapshot_set(arena, &self->now, self->now.set_count++);
    osh_write_data(arena, folder, "input", program->inputs.items, sample->inputs, program->inputs.count);
    osh_write_data(arena, folder, "output", program->outputs.items, sample->expected, program->outputs.count);
}

// NULL if they agree.
static const char *describe_change(osh_arena *arena, const osh_original *original, const osh_datum *saved,
                                   const osh_datum *now, osh_deviation slack) {
    osh_difference difference = osh_compare(arena, saved, now);
    double rounding = osh_original_tolerance(original, difference.type), allowed = fmax(rounding, slack.worst);
    if (difference.deviation.worst <= allowed && difference.deviation.rms <= fmax(rounding, slack.rms))
        return NULL;
    if (!saved->kind)
        return "it is not in the snapshot";
    if (!isfinite(difference.deviation.worst) || !allowed)
        return difference.where;
    return osh_format(arena, "%s (error %.2g, tolerance %.2g)", difference.where, difference.deviation.worst, allowed);
}

static void compare_sample(void *data, osh_arena *arena, const osh_original *original, const osh_sample *sample,
                           const osh_deviation *slack) {
    checker *self = data;
    const osh_value_info *ports = original->program->outputs.items;
    int count = original->program->outputs.count, changed = 0;
    const osh_datum *saved = osh_read_data(arena, sample->label, "output", ports, count);
    for (int i = 0; i < count; i++) {
        const char *change = describe_change(arena, original, &saved[i], &sample->expected[i], slack[i]);
        if (change && !changed)
            printf("The model's outputs differ from %s:\n", osh_printable(arena, sample->label));
        if (change && changed++ < MOST_OUTPUTS_SHOWN)
            printf("  %s\n", osh_printable(arena, osh_format(arena, "'%s': %s", ports[i].name, change)));
    }
    if (changed > MOST_OUTPUTS_SHOWN)
        printf("  and %d more\n", changed - MOST_OUTPUTS_SHOWN);
    self->outputs_differ |= changed > 0;
}

static const osh_given_option *find_option(const osh_snapshot *snapshot, const char *name) {
    const osh_given_option *last = NULL;
    OSH_EACH (option, snapshot->options)
        last = strcmp(option->name, name) ? last : option;
    return last;
}

// Records the provider that --machine implies. A stored snapshot without one is from a release that planned every
// machine for the CPU provider, and keeps that plan.
static void add_implied_provider(osh_arena *arena, osh_snapshot *snapshot, bool is_stored) {
    const osh_given_option *machine = find_option(snapshot, "machine");
    if (!machine || find_option(snapshot, "provider") || find_option(snapshot, "plan"))
        return;
    osh_provider provider = osh_find_machine(arena, machine->value).provider;
    if (provider != OSH_PROVIDER_CPU)
        OSH_PUSH(arena, &snapshot->options,
                 (osh_given_option){"provider", osh_get_provider_name(is_stored ? OSH_PROVIDER_CPU : provider)});
}

// Plans with the options given, or without any with the snapshot's, and writes the ranks.
static const char *partition(checker *self) {
    osh_arguments planning = *self->arguments;
    osh_arena *arena = planning.arena;
    OSH_EACH (option, self->arguments->options)
        if (osh_is_planning_option(option->name))
            OSH_PUSH(arena, &self->now.options, *option);
    // Alone, --provider only selects where the snapshot's plan runs.
    bool uses_stored = self->now.options.count == (self->saved.path && find_option(&self->now, "provider"));
    if (uses_stored) {
        self->now.options = self->saved.options;
        planning.origin = self->saved.index;
    }
    add_implied_provider(arena, &self->now, uses_stored);
    planning.options = (__typeof__(planning.options)){0};
    OSH_EACH (option, self->now.options)
        if (osh_is_planning_option(option->name))
            OSH_PUSH(arena, &planning.options, *option);
    OSH_EACH (option, self->arguments->options) // a snapshot never loads code
        if (!strcmp(option->name, OSH_PLUGIN_OPTION))
            OSH_PUSH(arena, &planning.options, *option);
    osh_job *job = osh_plan_job(&planning);
    const char *ranks = osh_format(arena, "%s/ranks", osh_temporary_folder(arena));
    osh_check_job(&planning, job, osh_job_report(job, OSH_REPORT_OUTLINE, &self->now.outline));
    osh_check_job(&planning, job, osh_write_with_progress(job, ranks));
    return ranks;
}

static int run_sets(checker *self, const char *ranks) {
    const osh_arguments *arguments = self->arguments;
    osh_verification request = {arguments->operands[0], osh_launch(arguments, ranks), osh_custom_ops(arguments),
                                .passed = self->updates ? save_sample : compare_sample, .data = self};
    OSH_EACH (option, arguments->options)
        if (!strcmp(option->name, "inputs"))
            OSH_PUSH(arguments->arena, &request.input_sets, option->value);
    bool reuses = !request.input_sets.count && (!self->updates || self->saved.has_given_inputs);
    for (int set = 0; reuses && set < self->saved.set_count; set++)
        OSH_PUSH(arguments->arena, &request.input_sets, osh_snapshot_set(arguments->arena, &self->saved, set));
    self->now.has_given_inputs = request.input_sets.count;
    return osh_verify(arguments->arena, &request);
}

static void check(const osh_arguments *arguments) {
    osh_arena *arena = arguments->arena;
    const char *path = arguments->operands[1], *shown = osh_printable(arena, path);
    checker self = {arguments, .updates = osh_argument(arguments, "update")};
    if (osh_is_mpi_launched())
        osh_wrong_call(arguments, "check runs the ranks as threads; start it without mpirun");
    if (!self.updates && osh_argument(arguments, "inputs"))
        osh_wrong_call(arguments, "--inputs needs --update, since a check uses the snapshot's inputs");
    if (osh_snapshot_exists(arena, path))
        self.saved = osh_read_snapshot(arena, path);
    else if (!self.updates)
        osh_fail(arena, "there is no snapshot in %s; make one with --update", path);
    if (self.updates)
        self.now = osh_begin_snapshot(arena, path);

    const char *ranks = partition(&self);
    const char *changes = self.saved.path ? osh_line_diff(arena, self.saved.outline, self.now.outline) : "";
    if (*changes)
        printf("The plan differs (- the snapshot, + now):\n%s", changes);
    int sets = run_sets(&self, ranks);
    if (self.updates)
        osh_commit_snapshot(arena, &self.now, path);
    else if (*changes || self.outputs_differ)
        osh_fail(arena, "%s from the snapshot in %s; if that is intended, run again with --update",
                 !self.outputs_differ ? "the plan differs"
                 : *changes           ? "the plan and the outputs differ"
                                      : "the outputs differ",
                 path);
    printf("%s %s: the plan, and the outputs for %d set%s of inputs\n", self.updates ? "saved" : "matches", shown, sets,
           sets == 1 ? "" : "s");
}

int osh_check_command(int argc, char **argv) {
    static const osh_option options[] = {
        {"update", 0, NULL, "save the snapshot, once the ranks match the model"},
        {"inputs", 'i', "INPUTS", "with --update: a folder or .npz file to save; repeatable (default: made up)"},
        {0}};
    static const osh_syntax syntax = {
        "check MODEL SNAPSHOT [--update] [options]",
        "Splits and runs MODEL, and compares its plan and outputs with the folder SNAPSHOT.\n"
        "Without planning options it uses the snapshot's.\n\n"
        "  onnxshard check model.onnx snapshot --update -n 4 --strategy tensor\n"
        "  onnxshard check model.onnx snapshot",
        2,
        {options, osh_planning_options, osh_launch_options}};
    return osh_execute(&syntax, argc, argv, check);
}
