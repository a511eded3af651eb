// One function for each kind of input. A refusal is a pass; a crash, a hang or a huge allocation is a finding.
#include "runtime/schedule/schedule.h"
#include "runtime/state/safetensors.h"
#include "support/text.h"
#include "tests/fuzz/fuzz.h"
#include "tools/data_files.h"
#include "tools/model_files.h"
#include "tools/snapshot.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>
#include <zip.h>

static const char *as_text(const fuzz_input *input) {
    return osh_format(input->arena, "%.*s", (int)input->size, (const char *)input->bytes);
}

static const char *as_file(const fuzz_input *input, const char *path) {
    FILE *file = fopen(path, "wb");
    assert(file);
    fwrite(input->bytes, 1, input->size, file);
    fclose(file);
    return path;
}

static void free_job(void *job) {
    osh_job_free(job);
}

// Each line of `options` is a name and a value.
static osh_job *start_job(osh_arena *arena, const char *options) {
    osh_job *job = osh_job_new();
    osh_arena_defer(arena, free_job, job);
    for (char *rest = osh_format(arena, "%s", options), *line; (line = strsep(&rest, "\n"));) {
        const char *name = strsep(&line, " ");
        osh_job_set(job, name, line ? line : "");
    }
    return job;
}

static void report(osh_job *job, osh_report kind) {
    const char *text;
    osh_job_report(job, kind, &text);
}

// The request follows from the bytes, so that a finding is one file.
static void partition(osh_arena *arena, const uint8_t *bytes, size_t size) {
    static const char *const requests[] = {"n 2\nstrategy random",
                                           "n 3\nstrategy random",
                                           "mesh 2x3\nstrategy random",
                                           "n 3\nstrategy random\nsplit-io",
                                           "n 2\nstrategy random\ntarget stages",
                                           "n 2\nstrategy random\ntarget ort-nccl",
                                           "n 2\nstrategy random\ntrain",
                                           "n 4",
                                           "n 2\nstrategy tensor\nmemory-limit 1K",
                                           "n 2\nstrategy spatial",
                                           "n 2\nstrategy data",
                                           "n 2\nstrategy pipeline\nmicro-batches 2",
                                           "check-ir"}; // the model's annotations give the mesh
    unsigned hash = 0;
    for (size_t i = 0; i < size; i++)
        hash = 31 * hash + bytes[i];
    const char *request = requests[hash % OSH_COUNT(requests)];
    osh_job *job = start_job(arena, osh_format(arena, "%s\nseed %u", request, hash / 32 % 16));
    if (osh_job_plan_bytes(job, bytes, size, NULL) != OSH_OK)
        return;
    const osh_buffer *files;
    int count;
    report(job, hash / 512 % 2 ? OSH_REPORT_SUMMARY : OSH_REPORT_JSON);
    osh_job_write_memory(job, &files, &count);
}

static void read_model(const fuzz_input *input) {
    partition(input->arena, input->bytes, input->size);
}

static void read_mlir(const fuzz_input *input) {
    osh_buffer model = osh_read_mlir_model(input->arena, as_file(input, "model.mlir"));
    partition(input->arena, model.bytes, model.size);
}

static void plan_with(const fuzz_input *input, const char *options) {
    osh_job *job = start_job(input->arena, options);
    if (osh_job_plan_file(job, "model.onnx") != OSH_OK)
        return;
    report(job, OSH_REPORT_SUMMARY);
    report(job, OSH_REPORT_EXPLANATION);
    report(job, OSH_REPORT_SAVED_PLAN);
}

static void read_options(const fuzz_input *input) {
    if (!memchr(input->bytes, '/', input->size)) // some options name files
        plan_with(input, as_text(input));
}

static void read_machine(const fuzz_input *input) {
    plan_with(input, osh_format(input->arena, "n 4\nmachine %s", as_file(input, "machine.json")));
}

static void read_saved_plan(const fuzz_input *input) {
    plan_with(input, osh_format(input->arena, "plan %s", as_file(input, "plan.json")));
}

// In place of ONNX Runtime: the seeds give the names of a stage's outputs as its file.
static const osh_ort_session *load_stage(void *arena, const char *path, bool is_top_level) {
    (void)is_top_level;
    osh_ort_session *program = OSH_NEW(arena, osh_ort_session, 1);
    char *names = osh_format(arena, "%s", strrchr(path, '/') + 1);
    for (const char *name; (name = strsep(&names, " "));)
        OSH_PUSH(arena, &program->outputs, (osh_value_info){name, OSH_DATUM_TENSOR, .rank = -1});
    return program;
}

static void read_manifest(const fuzz_input *input) {
    as_file(input, "manifest.json");
    const osh_manifest *folder = osh_manifest_read(input->arena, ".");
    for (int rank = 0; folder->schedules && rank < folder->ranks; rank++)
        osh_stages_load(input->arena, folder, rank, rank % 2, load_stage, input->arena);
}

static void read_snapshot(const fuzz_input *input) {
    as_file(input, "snapshot.json");
    as_file(input, "plan.txt");
    osh_read_snapshot(input->arena, ".");
}

typedef struct input_call {
    osh_arena *arena;
    const osh_value_info *port;
} input_call;

static void read_one_input(void *data) {
    const input_call *call = data;
    osh_check_inputs(call->arena, call->port, osh_read_inputs(call->arena, ".", call->port, 1), 1);
}

static void read_tensor(const fuzz_input *input) {
    static const osh_value_info ports[] = {{"x", OSH_DATUM_TENSOR, .rank = -1},
                                           {"x", OSH_DATUM_TENSOR, true, .rank = -1},
                                           {"x", OSH_DATUM_SEQUENCE, .rank = -1},
                                           {"x", OSH_DATUM_MAP, .rank = -1}};
    as_file(input, "input_0.pb");
    for (int i = 0; i < OSH_COUNT(ports); i++)
        osh_try(input->arena, read_one_input, &(input_call){input->arena, &ports[i]});
}

// The bytes are one member of the archive, whose checksum no mutation would get right.
static void read_npz(const fuzz_input *input) {
    zip_t *archive = zip_open("inputs.npz", ZIP_CREATE | ZIP_TRUNCATE, NULL);
    zip_file_add(archive, "x.npy", zip_source_buffer(archive, input->bytes, input->size, 0), 0);
    zip_set_file_compression(archive, 0, ZIP_CM_STORE, 0);
    zip_close(archive);
    osh_read_inputs(input->arena, "inputs.npz", &(osh_value_info){"x", OSH_DATUM_TENSOR, .rank = -1}, 1);
}

static void read_checkpoint(const fuzz_input *input) {
    osh_checkpoint checkpoint = osh_checkpoint_read(input->arena, as_file(input, "checkpoint.safetensors"));
    OSH_EACH (saved, checkpoint)
        osh_datum_hash(input->arena, &saved->tensor);
}

static void read_skeleton(const fuzz_input *input) {
    as_file(input, "ranks/skeleton.pb");
    osh_merge_partition(input->arena, "ranks", &(osh_map){0}, "merged.onnx");
}

const fuzz_target fuzz_targets[] = {
    {"model", read_model, fuzz_mutate_model},
    {"mlir", read_mlir, fuzz_mutate_number},
    {"options", read_options, fuzz_mutate_number},
    {"machine", read_machine, fuzz_mutate_json},
    {"saved_plan", read_saved_plan, fuzz_mutate_json},
    {"manifest", read_manifest, fuzz_mutate_json},
    {"snapshot", read_snapshot, fuzz_mutate_json},
    {"tensor", read_tensor, fuzz_mutate_tensor},
    {"npz", read_npz, fuzz_mutate_number},
    {"checkpoint", read_checkpoint, fuzz_mutate_number},
    {"skeleton", read_skeleton, fuzz_mutate_model},
    {0},
};
