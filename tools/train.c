// The command `train`.
#include "passes/train/train.h"

#include "runtime/state/safetensors.h"
#include "runtime/transport/transport.h"
#include "support/draft.h"
#include "support/text.h"
#include "tools/commands.h"
#include "tools/compare.h"
#include "tools/data_files.h"
#include "tools/launch.h"

#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static const double SAVE_EVERY = 60; // seconds

static volatile sig_atomic_t interrupted; // a handler can reach nothing but a global

static void note_interruption(int number) {
    interrupted = number;
}

// The first signal lets the call finish and the state be saved. A second one ends the process.
static void catch_interruptions(void) {
    const struct sigaction action = {.sa_handler = note_interruption, .sa_flags = (int)(SA_RESETHAND | SA_RESTART)};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    signal(SIGPIPE, SIG_IGN); // nor does the end of whatever reads the losses lose the state
}

static void check(osh_arena *arena, const char *error) {
    if (error)
        osh_fail(arena, "%s", error);
}

// Returns how many calls the checkpoint has behind it. One that cannot be written fails now, not after the work.
static int64_t resume(osh_arena *arena, osh_session *session, const char *path) {
    osh_arena *scratch = osh_arena_child(arena);
    int64_t calls = 0;
    if (!access(path, F_OK)) {
        check(arena, osh_session_restore(session, path));
        osh_checkpoint checkpoint = osh_checkpoint_read(scratch, path);
        OSH_EACH (saved, checkpoint)
            if (!strcmp(saved->name, OSH_CALLS_NAME))
                calls = *(const int64_t *)saved->tensor.data;
    }
    if (calls < 0 || calls > INT64_MAX / 2)
        osh_fail(arena, "%s is damaged: it counts %" PRId64 " calls", path, calls);
    osh_draft_begin(scratch, path);
    osh_arena_free(scratch);
    return calls;
}

typedef struct course {
    osh_arena *arena;
    osh_session *session;
    OSH_LIST(const char *) batches;
    const char *checkpoint;
    int64_t done, saved; // counts of calls
    osh_arena *scratch;  // of the latest call
    double loss, seconds;
} course;

static const char *next_batch(const course *at) {
    return at->batches.items[at->done % at->batches.count];
}

static void call(void *data) {
    course *at = data;
    const osh_manifest *folder = osh_session_get_manifest(at->session);
    osh_datum *outputs = OSH_NEW(at->scratch, osh_datum, folder->output_count);
    const osh_datum *inputs =
        osh_read_inputs(at->scratch, next_batch(at), osh_session_get_ports(at->session), folder->input_count);
    double start = osh_read_clock();
    check(at->scratch, osh_session_run(at->session, inputs, outputs, OSH_RUN_KEEP_STATE));
    at->seconds = osh_read_clock() - start;
    const osh_datum *loss = &outputs[folder->loss];
    bool is_number =
        loss->kind == OSH_DATUM_TENSOR && osh_dtype_is_float(loss->type) && osh_datum_elements(at->scratch, loss);
    at->loss = is_number ? (double)osh_element(loss, 0) : NAN;
}

static void save(course *at) {
    if (at->saved < at->done)
        check(at->arena, osh_session_save(at->session, at->checkpoint));
    at->saved = at->done;
}

// A call that fails leaves the state as it was, so the work before a bad batch is kept.
static void take_step(course *at) {
    at->scratch = osh_arena_child(at->arena);
    const char *error = osh_try(at->arena, call, at);
    if (error) {
        error = osh_format(at->arena, "call %" PRId64 ": %s", at->done + 1, error);
        if (at->saved < at->done && !osh_session_save(at->session, at->checkpoint))
            osh_fail(at->arena, "%s; the calls before it are saved", error);
        osh_fail(at->arena, "%s", error);
    }
    if (!isfinite(at->loss))
        osh_fail(at->arena, "call %" PRId64 ": the loss on %s is %g, so the checkpoint stays as it was", at->done + 1,
                 next_batch(at), at->loss);
    printf("call %" PRId64 ": loss %.9g in %.2f ms\n", ++at->done, at->loss, 1e3 * at->seconds);
    fflush(stdout);
    osh_arena_free(at->scratch);
}

static void train(const osh_arguments *arguments) {
    osh_arena *arena = arguments->arena;
    const char *path = arguments->operands[0], *checkpoint = osh_argument(arguments, "checkpoint");
    course at = {arena, .checkpoint = checkpoint ? checkpoint : osh_format(arena, "%s/" OSH_CHECKPOINT_FILE, path)};
    osh_required_argument(arguments, "inputs");
    OSH_EACH (option, arguments->options)
        if (!strcmp(option->name, "inputs"))
            OSH_PUSH(arena, &at.batches, option->value);
    int64_t calls = osh_integer_argument(arguments, "calls", at.batches.count, 1, INT64_MAX / 2);
    double save_every = osh_positive_argument(arguments, "save-every", SAVE_EVERY);
    catch_interruptions();
    at.session = osh_launch(arguments, path);
    if (!at.session)
        return;
    const osh_manifest *folder = osh_session_get_manifest(at.session);
    if (folder->input_count == folder->model_inputs)
        osh_fail(arena, "%s has no optimiser; partition the model with --train and --optimizer", path);
    at.saved = at.done = resume(arena, at.session, at.checkpoint);
    for (double due = osh_read_clock() + save_every; calls && !interrupted; calls--) {
        take_step(&at);
        if (osh_read_clock() >= due) {
            save(&at);
            due = osh_read_clock() + save_every;
        }
    }
    save(&at);
    if (calls)
        osh_fail(arena, "interrupted after call %" PRId64 ", and nothing is lost", at.done);
}

int osh_train_command(int argc, char **argv) {
    static const osh_option options[] = {
        {"inputs", 'i', "BATCH", "folder of input_0.pb, input_1.pb, ..., or a .npz file; repeatable"},
        {"calls", 0, "N", "go round the batches for this many more calls (default: once round)"},
        {"checkpoint", 0, "FILE", "resume from it if it exists, and save to it (default: DIR/" OSH_CHECKPOINT_FILE ")"},
        {"save-every", 0, "SECONDS", "also save this often (default 60)"},
        {0}};
    static const osh_syntax syntax = {
        "train DIR -i BATCH... [options]",
        "Trains the ranks in DIR, which were partitioned with --train and --optimizer.\n\n"
        "  onnxshard train ranks -i batch0 -i batch1.npz --calls 100",
        1,
        {options, osh_launch_options}};
    return osh_execute(&syntax, argc, argv, train);
}
