// The oracle for what training adds: the same training step of the original model on one rank.
#ifndef OSH_TOOLS_REFERENCE_H
#define OSH_TOOLS_REFERENCE_H

#include "runtime/session/session.h"

typedef struct osh_reference {
    const osh_manifest *folder;
    osh_session *session;
} osh_reference;

// `folder` was partitioned from the model with --train. The result lasts as long as the arena.
const osh_reference *osh_reference_open(osh_arena *arena, const char *model, const osh_manifest *folder);
// Sets the optimiser's inputs, if there are any, so that the next state shows the gradients.
void osh_reference_set_inputs(osh_arena *arena, const osh_reference *reference, osh_datum *inputs);
// By output of the folder. `least_scales` gets the magnitude below which an output is measured against the others of
// its kind instead, as a gradient that is zero but for rounding must be.
const osh_datum *osh_reference_run(osh_arena *arena, const osh_reference *reference, const osh_datum *inputs,
                                   double *least_scales);

#endif
