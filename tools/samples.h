// Making inputs that a model accepts, knowing only their types and the names of their dimensions.
#ifndef OSH_TOOLS_SAMPLES_H
#define OSH_TOOLS_SAMPLES_H

#include "runtime/onnxruntime/ort_session.h"

typedef struct osh_sample {
    const char *label;                  // "batch=3, seq=5"
    const osh_datum *inputs, *expected; // by input and output of the program
} osh_sample;

typedef struct osh_sampler osh_sampler;

// `is_state` is by input. The same model always gets the same samples.
osh_sampler *osh_sampler_new(osh_arena *arena, const osh_ort_session *program, const bool *is_state);
// Makes the next sample in `arena`; false when there are no more. Fails if the model has accepted none.
bool osh_next_sample(osh_sampler *sampler, osh_arena *arena, osh_sample *sample);

#endif
