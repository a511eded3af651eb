// The commands `opt` and `convert`.
#include "runtime/transport/transport.h"
#include "support/text.h"
#include "tools/commands.h"
#include "tools/model_files.h"
#include "tools/plan.h"

#include <stdio.h>
#include <string.h>

typedef OSH_LIST(const char *) names;

typedef struct timing {
    const char *name;
    double seconds;
} timing;
typedef OSH_LIST(timing) timings;

static void list_passes(const osh_arguments *arguments) {
    const osh_job *job = osh_start_job(arguments);
    const char *name, *summary;
    for (int i = 0; (name = osh_job_pass_name(job, i, &summary)); i++)
        printf("%-20s %s\n", osh_printable(arguments->arena, name), osh_printable(arguments->arena, summary));
}

static void require_pass(const osh_arguments *arguments, const osh_job *job, const char *name) {
    names known = {0};
    for (const char *each; (each = osh_job_pass_name(job, known.count, NULL));) {
        if (!strcmp(each, name))
            return;
        OSH_PUSH(arguments->arena, &known, each);
    }
    const char *suggestion = osh_suggest(arguments->arena, name, "", known.items, known.count);
    osh_wrong_call(arguments, "there is no pass '%s'%s", name, *suggestion ? suggestion : "; see --list-passes");
}

static names read_passes(const osh_arguments *arguments, const osh_job *job) {
    names passes = {0};
    OSH_EACH (given, arguments->options) {
        char *rest = strcmp(given->name, "passes") ? NULL : osh_format(arguments->arena, "%s", given->value);
        while (rest) {
            const char *name = strsep(&rest, ", ");
            if (*name) {
                require_pass(arguments, job, name);
                OSH_PUSH(arguments->arena, &passes, name);
            }
        }
    }
    return passes;
}

static void print_timings(osh_arena *arena, const timings *all) {
    double total = 0;
    fflush(stdout);
    OSH_EACH (each, *all)
        total += each->seconds;
    OSH_EACH (each, *all)
        fprintf(stderr, "%10.2f ms %5.1f%%  %s\n", 1e3 * each->seconds, 100 * each->seconds / total,
                osh_printable(arena, each->name));
    fprintf(stderr, "%10.2f ms %5.1f%%  total\n", 1e3 * total, 100.0);
}

static void opt(const osh_arguments *arguments) {
    osh_arena *arena = arguments->arena;
    const char *input = arguments->operands[0], *output = osh_argument(arguments, "output");
    bool prints_all = osh_argument(arguments, "print-after-all");
    osh_job *job = osh_start_job(arguments);
    names passes = read_passes(arguments, job);
    if (osh_argument(arguments, "for-rank"))
        osh_check_job(arguments, job, osh_job_set(job, "for-rank", osh_argument(arguments, "for-rank")));
    timings times = {0};
    double start = osh_read_clock();
    osh_check_job(arguments, job, osh_open_model(arena, job, input, false));
    OSH_PUSH(arena, &times, (timing){"(load)", osh_read_clock() - start});
    OSH_EACH (pass, passes) {
        for (const char *ran = ""; strcmp(ran, *pass) != 0;) {
            start = osh_read_clock();
            osh_check_job(arguments, job, osh_job_step(job, *pass, &ran));
            OSH_PUSH(arena, &times, (timing){ran, osh_read_clock() - start});
            if (prints_all) {
                printf("// after %s\n", osh_printable(arena, ran));
                osh_print_report(arguments, job, OSH_REPORT_IR);
            }
        }
    }
    if (output) {
        osh_protect_inputs(arguments, job);
        start = osh_read_clock();
        osh_check_job(arguments, job,
                      (osh_job_is_whole(job) ? osh_save_model : osh_save_ranks)(arena, job, output, input));
        OSH_PUSH(arena, &times, (timing){"(write)", osh_read_clock() - start});
    } else if (!prints_all || !passes.count) {
        osh_print_report(arguments, job, OSH_REPORT_IR);
    }
    if (osh_argument(arguments, "time-passes"))
        print_timings(arena, &times);
}

static void opt_or_list(const osh_arguments *arguments) {
    if (osh_argument(arguments, "list-passes"))
        list_passes(arguments);
    else if (!arguments->operands[0])
        osh_wrong_call(arguments, "too few arguments");
    else
        opt(arguments);
}

int osh_opt_command(int argc, char **argv) {
    static const osh_option options[] = {
        {"passes", 'p', "A,B,C", "the passes to run, each after those that it needs"},
        {"list-passes", 0, NULL, "list the passes; it needs no model"},
        {"print-after-all", 0, NULL, "print the graph after each pass"},
        {"time-passes", 0, NULL, "print each pass's time on standard error"},
        {"for-rank", 0, "K", "the rank that the passes for one rank make (default 0)"},
        {"output", 'o', "PATH", "write the model or, once it is being partitioned, the ranks"},
        {0}};
    static const osh_syntax syntax = {"opt MODEL --passes A,B,C [options]",
                                      "Runs passes on MODEL, and prints the graph that they leave.\n\n  onnxshard opt "
                                      "model.onnx -n 2 --passes infer-shapes,partition --print-after-all",
                                      1,
                                      {options, osh_planning_options},
                                      .optional_operands = 1};
    return osh_execute(&syntax, argc, argv, opt_or_list);
}

static void convert(const osh_arguments *arguments) {
    const char *input = arguments->operands[0], *output = osh_required_argument(arguments, "output");
    if (osh_is_mlir_path(input)) {
        osh_buffers read = osh_read_mlir(arguments->arena, input);
        osh_save_files(arguments->arena, read.files.items, read.files.count, output, input);
        return;
    }
    osh_job *job = osh_start_job(arguments);
    osh_check_job(arguments, job, osh_job_load_file(job, input));
    osh_protect_inputs(arguments, job);
    osh_check_job(arguments, job, osh_save_model(arguments->arena, job, output, input));
}

int osh_convert_command(int argc, char **argv) {
    static const osh_option options[] = {
        {"output", 'o', "PATH", "a .mlir, .mlirbc or .onnx file, or a folder for ranks"}, {0}};
    static const osh_syntax syntax = {"convert FILE -o PATH",
                                      "Turns a model into MLIR, or MLIR into a model or a rank folder.\n\n  onnxshard "
                                      "convert model.onnx -o model.mlir\n  onnxshard convert ranks.mlir -o ranks",
                                      1,
                                      {options}};
    return osh_execute(&syntax, argc, argv, convert);
}
