// The original model as the oracle: what it computes, and how far rounding may move that.
#ifndef OSH_TOOLS_ORIGINAL_H
#define OSH_TOOLS_ORIGINAL_H

#include "runtime/onnxruntime/ort_session.h"
#include "tools/compare.h"

typedef struct osh_original {
    osh_arena *arena;
    const char *path;
    ProtobufCBinaryData bytes;
    const osh_ort_session *program;
    double rounding;              // the tolerance of the coarsest floating-point type among its inputs and weights
    const osh_ort_session *noisy; // with rounding noise before each quantiser of activations; NULL if it has none
} osh_original;

const osh_original *osh_original_load(osh_arena *arena, const char *path, const char *const *custom_ops);
// Takes the same inputs, and also returns each of `names` that the model has.
const osh_ort_session *osh_original_traced(const osh_original *original, const char *const *names, int count);

// Its outputs when ONNX Runtime runs the nodes as they are written. Loads the model anew, into `arena`.
const osh_datum *osh_original_unoptimised(osh_arena *arena, const osh_original *original, const osh_datum *inputs);

// By output: whether further runs on the same inputs give something else than `outputs`.
const bool *osh_find_random_outputs(osh_arena *arena, const osh_ort_session *program, const osh_datum *inputs,
                                    const osh_datum *outputs);
// By output: how far a correct partition may be from `expected` because a quantiser rounds the other way. All zeros
// when the model has none.
osh_deviation *osh_original_slack(osh_arena *arena, const osh_original *original, const osh_datum *inputs,
                                  const osh_datum *expected);
// The tolerance of a result of that type, leaving quantisers aside.
double osh_original_tolerance(const osh_original *original, osh_dtype type);

#endif
