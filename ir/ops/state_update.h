// How the output of each state pair relates to its input.
#ifndef OSH_IR_OPS_STATE_UPDATE_H
#define OSH_IR_OPS_STATE_UPDATE_H

#include "ir/graph.h"

typedef struct osh_state_update {
    int append_axis;  // the output is the input with positions appended along this dimension; or -1
    bool is_constant; // the state does not depend on the decoded positions
} osh_state_update;

// Returns one entry for each of `model->states`. A property that is not proven is absent. Numbers the model's graph.
osh_state_update *osh_classify_state_updates(osh_arena *arena, const osh_model *model);

#endif
