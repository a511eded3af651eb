// A rank that was written with --target stages: files of standard operators, and a schedule that says what happens
// between them. See docs/format.md.
#ifndef OSH_RUNTIME_SCHEDULE_SCHEDULE_H
#define OSH_RUNTIME_SCHEDULE_SCHEDULE_H

#include "runtime/onnxruntime/ort_session.h"

typedef OSH_LIST(int) osh_slots; // each holds one tensor of the schedule; -1 for an omitted one

typedef struct osh_block osh_block;

typedef struct osh_scan_axis {
    int64_t axis;
    bool reversed;
} osh_scan_axis;

typedef struct osh_schedule_step {
    enum { OSH_STEP_RUN, OSH_STEP_COLLECTIVE, OSH_STEP_IF, OSH_STEP_LOOP, OSH_STEP_SCAN } kind;
    const char *name;
    osh_slots inputs, outputs;
    osh_slots dead_slots; // which no later step reads
    const osh_ort_session *session;
    osh_collective_args collective;
    const osh_block *bodies[2];       // of an If, for true and false; a loop has the first
    int carried;                      // from one trip of a loop to the next
    osh_scan_axis *scanned, *stacked; // the inputs and outputs after those
} osh_schedule_step;

struct osh_block {
    osh_slots inputs, outputs;
    osh_slots own; // all that it defines
    OSH_LIST(osh_schedule_step) steps;
    osh_datum *input_types, *output_types; // of a body: tensors with no data, and 0 for a size that is not fixed
};

typedef struct osh_stages {
    osh_ort_session interface; // only its inputs and outputs are set
    osh_block top;
    int slot_count;
} osh_stages;

typedef const osh_ort_session *osh_stage_loader(void *context, const char *path, bool is_top_level);

// If `traced`, the manifest's intermediate tensors are further outputs, as far as the files and steps give them.
const osh_stages *osh_stages_load(osh_arena *arena, const osh_manifest *manifest, int rank, bool traced,
                                  osh_stage_loader *load, void *context);
// As osh_ort_session_run. Collectives run on `host`.
osh_datum *osh_stages_run(osh_arena *arena, const osh_stages *stages, osh_backend *host, const OrtRunOptions *options,
                          const osh_datum *inputs);

#endif
