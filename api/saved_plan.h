// A plan as a file that can be edited and applied again; docs/planning.md describes it.
#ifndef OSH_API_SAVED_PLAN_H
#define OSH_API_SAVED_PLAN_H

#include "api/options.h"
#include "passes/passes.h"

const char *osh_saved_plan_text(const osh_plan *plan, const osh_settings *settings);

typedef struct osh_saved_plan osh_saved_plan;
// Appends the options that the plan was made with. If it `is_overridden` by pins, it counts as edited.
const osh_saved_plan *osh_read_saved_plan(osh_arena *arena, const char *path, bool is_overridden,
                                          osh_settings *settings);
// Its cuts, which must make up the request's mesh.
const osh_schedule *osh_saved_schedule(osh_arena *arena, const osh_saved_plan *saved, const osh_request *request);

// Leaves `machine` as it is if the plan has none.
void osh_saved_machine(osh_arena *arena, const osh_saved_plan *saved, osh_machine *machine);

#endif
