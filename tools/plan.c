// The commands `plan` and `partition`.
#include "tools/plan.h"

#include "support/draft.h"
#include "tools/commands.h"
#include "tools/model_files.h"
#include "tools/output_file.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

const osh_option osh_planning_options[] = {
    {"ranks", 'n', "N", "number of ranks; the search picks the mesh"},
    {"mesh", 0, "AXES", "named mesh axes, outermost first: dp=2,tp=4"},
    {"strategy", 0, "NAME",
     "auto (default), data, tensor, spatial, pipeline, propagate or random; per axis: dp=data,tp=tensor"},
    {"pin", 0, "'NAME=dp,_,tp'", "hold the tensors matching a glob in this layout; repeatable"},
    {"dim", 0, "NAME=SIZE", "typical size of a dynamic dimension, for costs only; repeatable"},
    {"memory-limit", 0, "SIZE", "per rank: weights, state and peak activations, such as 8GiB"},
    {"machine", 0, "FILE", "what calibrate wrote, or a preset: cpu (default), cpu-1gbe, cpu-10gbe, a100, h100, h200"},
    {"provider", 0, "NAME", "the execution provider to plan for, such as CPU or CUDA (default: that of --machine)"},
    {"align", 0, "K", "prefer shards whose sizes are multiples of K"},
    {"plan", 0, "FILE", "apply a plan that --save wrote, with its options"},
    {"annotations", 0, "NAME", "which of the model's device configurations to follow, or none"},
    {"micro-batches", 0, "M", "pieces of the batch that a pipeline overlaps (default: up to 4 a stage)"},
    {"state", 0, "IN=OUT", "an output that is fed back as an input, and stays split; repeatable"},
    {"half-sums", 0, NULL, "partial sums stay in float16: half the traffic, but they may overflow"},
    {"whole-io", 0, NULL, "state is whole at the boundary too"},
    {"split-io", 0, NULL, "inputs and outputs stay in whatever layout suits the plan"},
    {"target", 0, "NAME", "the runtime to write for: onnxshard (default), stages, ort-nccl or tensorrt"},
    {"seed", 0, "K", "for --strategy random"},
    {"train", 0, NULL, "add the backward graph: each weight gains an output NAME.grad"},
    {"loss", 0, "NAME", "the output to minimise (default: the first)"},
    {"freeze", 0, "GLOB", "do not train these weights; repeatable"},
    {"unfreeze", 0, "GLOB", "train these even if frozen, scalar or Constant nodes; repeatable"},
    {"optimizer", 0, "NAME", "sgd or adamw: update the weights, which stay in the ranks as state"},
    {"learning-rate", 0, "R", "unless a call gives onnxshard.learning_rate (default 0.001)"},
    {"weight-decay", 0, "D", "default 0 for sgd and 0.01 for adamw"},
    {"momentum", 0, "M", "for sgd (default 0)"},
    {"betas", 0, "B1,B2", "for adamw (default 0.9,0.999)"},
    {"epsilon", 0, "E", "for adamw (default 1e-8)"},
    {"accumulate", 0, "K", "update on every Kth call, from the mean of the K gradients"},
    {"shard-optimizer", 0, NULL, "split the optimiser's state of each replicated weight across its ranks"},
    {OSH_PLUGIN_OPTION, 0, "LIB", "a shared library that adds passes, or rules for custom operators; repeatable"},
    {"check-ir", 0, NULL, "check the graph's invariants after each pass"},
    {0}};

void osh_check_job(const osh_arguments *arguments, const osh_job *job, osh_status status) {
    if (status == OSH_WRONG_CALL)
        osh_wrong_call(arguments, "%s", osh_job_error(job));
    if (status != OSH_OK)
        osh_fail(arguments->arena, "%s", osh_job_error(job));
}

bool osh_is_planning_option(const char *name) {
    const osh_option *option = osh_planning_options;
    while (option->name && strcmp(option->name, name) != 0)
        option++;
    return option->name && strcmp(name, OSH_PLUGIN_OPTION) != 0;
}

static void free_job(void *job) {
    osh_job_free(job);
}

osh_job *osh_start_job(const osh_arguments *arguments) {
    osh_job *job = osh_job_new();
    if (!job)
        osh_fail(arguments->arena, "out of memory");
    osh_arena_defer(arguments->arena, free_job, job);
    OSH_EACH (given, arguments->options)
        for (const osh_option *option = osh_planning_options; option->name; option++)
            if (!strcmp(given->name, option->name) && osh_is_planning_option(option->name))
                osh_check_job(
                    arguments, job,
                    osh_job_set(job, option->letter ? (char[]){option->letter, 0} : option->name, given->value));
    OSH_EACH (given, arguments->options)
        if (!strcmp(given->name, OSH_PLUGIN_OPTION))
            osh_check_job(arguments, job, osh_job_load_plugin(job, given->value));
    return job;
}

// Only --save may replace the file of --plan, which is how to update one.
void osh_protect_inputs(const osh_arguments *arguments, const osh_job *job) {
    static const char *const written[] = {"output", "html", "annotate", "save"};
    const char *machine = osh_argument(arguments, "machine"), *saved = osh_argument(arguments, "plan");
    for (int i = 0; i < OSH_COUNT(written); i++) {
        const char *path = osh_argument(arguments, written[i]);
        if (!path)
            continue;
        if (osh_job_reads(job, path) || (machine && osh_is_same_file(path, machine)) ||
            (saved && strcmp(written[i], "save") != 0 && osh_is_same_file(path, saved)))
            osh_fail(arguments->arena, "%s is part of the input, which is never overwritten", path);
    }
}

osh_job *osh_plan_job(const osh_arguments *arguments) {
    osh_job *job = osh_start_job(arguments);
    if (osh_argument(arguments, "explain"))
        osh_check_job(arguments, job, osh_job_set(job, "explain", osh_argument(arguments, "explain")));
    osh_check_job(arguments, job, osh_open_model(arguments->arena, job, arguments->operands[0], true));
    osh_protect_inputs(arguments, job);
    return job;
}

void osh_print_report(const osh_arguments *arguments, osh_job *job, osh_report kind) {
    const char *text = "";
    osh_check_job(arguments, job, osh_job_report(job, kind, &text));
    if (fputs(text, stdout) < 0 || fflush(stdout))
        osh_fail(arguments->arena, "cannot write the plan: %s", strerror(errno));
}

// `path` may be NULL.
static void save_report(const osh_arguments *arguments, osh_job *job, osh_report kind, const char *path) {
    const char *text = "";
    if (!path)
        return;
    osh_check_job(arguments, job, osh_job_report(job, kind, &text));
    osh_write_text_file(arguments->arena, path, text, arguments->operands[0]);
}

static void plan(const osh_arguments *arguments) {
    osh_report kind = osh_argument(arguments, "json")      ? OSH_REPORT_JSON
                      : osh_argument(arguments, "explain") ? OSH_REPORT_EXPLANATION
                      : osh_argument(arguments, "outline") ? OSH_REPORT_OUTLINE
                      : osh_argument(arguments, "ir")      ? OSH_REPORT_IR
                                                           : OSH_REPORT_SUMMARY;
    osh_job *job = osh_plan_job(arguments);
    if (osh_argument(arguments, "annotate"))
        osh_check_job(arguments, job, osh_job_annotate(job, osh_argument(arguments, "annotate")));
    save_report(arguments, job, OSH_REPORT_SAVED_PLAN, osh_argument(arguments, "save"));
    save_report(arguments, job, OSH_REPORT_HTML, osh_argument(arguments, "html"));
    osh_print_report(arguments, job, kind);
}

static void partition(const osh_arguments *arguments) {
    const char *folder = osh_required_argument(arguments, "output");
    osh_job *job = osh_plan_job(arguments);
    osh_check_job(arguments, job, osh_save_ranks(arguments->arena, job, folder, arguments->operands[0]));
    osh_print_report(arguments, job, osh_argument(arguments, "json") ? OSH_REPORT_JSON : OSH_REPORT_SUMMARY);
}

int osh_plan_command(int argc, char **argv) {
    static const osh_option options[] = {
        {"json", 0, NULL, "print the plan as JSON"},
        {"html", 0, "FILE", "also write the plan as one self-contained web page"},
        {"outline", 0, NULL, "print one decision to a line, for diffs"},
        {"explain", 0, "NAME", "show the choice for a tensor or node, its runners-up and its collectives"},
        {"annotate", 0, "OUT.onnx", "write a copy of the model with the plan as ONNX's multi-device annotations"},
        {"save", 0, "FILE", "save the plan, to edit it and apply it with --plan"},
        {"ir", 0, NULL, "print the graph that every rank runs"},
        {0}};
    static const osh_syntax syntax = {
        "plan MODEL -n N [options]",
        "Shows how MODEL would be split. It reads no weights.\n\n  onnxshard plan model.onnx -n 4 --dim seq=512\n"
        "  onnxshard plan model.onnx --mesh dp=2,tp=4 --html plan.html",
        1,
        {osh_planning_options, options}};
    return osh_execute(&syntax, argc, argv, plan);
}

int osh_partition_command(int argc, char **argv) {
    static const osh_option options[] = {
        {"output", 'o', "DIR", "folder for the rank files and the manifest, or a .mlir file"},
        {"json", 0, NULL, "print the plan as JSON"},
        {0}};
    static const osh_syntax syntax = {"partition MODEL -o DIR -n N [options]",
                                      "Splits MODEL into one model per rank, and prints the plan.\n\n  onnxshard "
                                      "partition model.onnx -o ranks --mesh dp=2,tp=4 --strategy dp=data,tp=tensor",
                                      1,
                                      {options, osh_planning_options}};
    return osh_execute(&syntax, argc, argv, partition);
}
