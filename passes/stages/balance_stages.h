// Cuts a row of steps into consecutive stages of about equal time, where little data crosses.
#ifndef OSH_PASSES_BALANCE_STAGES_H
#define OSH_PASSES_BALANCE_STAGES_H

#include "support/arena.h"

// Bytes that two steps both need, and that the earlier one is charged with. Apart, each holds a copy.
typedef struct osh_shared_bytes {
    int earlier, later;
    double bytes;
} osh_shared_bytes;

// A stage may start at any step from `first` to `last`. Both are places to cut, and neither falls from stage to stage.
typedef struct osh_stage_window {
    int first, last;
} osh_stage_window;

typedef struct osh_stage_problem {
    int steps, stages, pieces;
    const double *seconds;      // of each step, for one piece
    const double *kept, *alive; // bytes that a step makes its stage hold throughout, and those alive while it runs
    const double *crossing;     // seconds to hand over before step i; INFINITY where no stage may start
    OSH_LIST(osh_shared_bytes) shared;
    double memory_limit; // of a stage; 0 for none
} osh_stage_problem;

typedef struct osh_stages {
    int *starts;                     // the first step of each stage, and then `steps`
    double seconds, slowest, memory; // of a call, of one stage in it, and of the largest stage
    bool was_short_of_memory;
} osh_stages;

// Stages are left empty only if the windows or the places to cut demand it. If no cut meets the memory limit, this is
// the one that comes closest. `windows` has one more than the stages, for the end.
osh_stages osh_balance_stages(osh_arena *arena, const osh_stage_problem *problem, const osh_stage_window *windows);
osh_stages osh_measure_stages(osh_arena *arena, const osh_stage_problem *problem, int *starts);

#endif
