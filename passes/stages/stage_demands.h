// What a saved plan or a model's annotations demand of a pipeline's stages, and what --explain says about them.
#ifndef OSH_PASSES_STAGE_DEMANDS_H
#define OSH_PASSES_STAGE_DEMANDS_H

#include "passes/cut.h"
#include "passes/stages/balance_stages.h"

// The step that a tensor goes with: the one that makes it or, if no stage owns it, the first that needs it.
typedef struct osh_anchor {
    int step; // the number of steps if none needs it
    bool is_made_there;
} osh_anchor;

// The best stages that meet the demands, which may leave any part open. `anchors` is by id.
osh_stages osh_choose_stages(const osh_cutter *cutter, const osh_stage_problem *problem, const osh_anchor *anchors);
// Adds the best plan with the node or tensor of --explain on each nearby stage.
void osh_explain_stages(const osh_cutter *cutter, const osh_stage_problem *problem, const osh_anchor *anchors,
                        const osh_stages *chosen, osh_axis_record *record);

int osh_stage_at(const int *starts, int stages, int step);

#endif
