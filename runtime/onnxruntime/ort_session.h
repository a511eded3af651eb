// One model that ONNX Runtime has loaded, behind datums and arenas. Whatever is created lasts as long as its arena.
#ifndef OSH_RUNTIME_ONNXRUNTIME_ORT_SESSION_H
#define OSH_RUNTIME_ONNXRUNTIME_ORT_SESSION_H

#include "runtime/onnxruntime/environment.h"
#include "runtime/onnxruntime/protobuf.h"
#include "runtime/session/manifest.h"

typedef struct osh_ort_session_options {
    int threads;            // 0 for ONNX Runtime's choice
    bool is_oversubscribed; // there are more threads than cores, so none should spin
    bool is_stage;          // one of many that run in turn, so it keeps neither memory nor cores between its runs
    bool is_unoptimized;    // runs the nodes as they are written
    const char *provider;   // NULL for the CPU
    int device_index;
    osh_device *device;        // with CUDA: the stream to run on. Inputs and outputs may then be in its memory
    osh_operators *operators;  // or NULL
    ProtobufCBinaryData bytes; // if set, the model to load in place of the file; its weights are beside the file
} osh_ort_session_options;

typedef struct osh_ort_session {
    const osh_ort_env *env;
    OrtSession *handle;
    OrtMemoryInfo *device_memory; // NULL without a device
    OSH_LIST(osh_value_info) inputs, outputs;
} osh_ort_session;

const osh_ort_session *osh_ort_session_load(osh_arena *arena, const osh_ort_env *env, const char *path,
                                            const osh_ort_session_options *options);
// NULL if there is no entry for `key`.
const char *osh_ort_session_get_metadata(osh_arena *arena, const osh_ort_session *session, const char *key);

// An input or output of one run.
typedef struct osh_ort_binding {
    osh_datum datum;   // absent for an input that is not fed; for an output, absent or a buffer to write into
    bool is_on_device; // where a tensor's data is, or is to be produced
    osh_arena *arena;  // of an output: owns the result. NULL if it is not requested, though every node runs
} osh_ort_binding;

// Sets the `datum` of each requested output. `arena` holds temporary objects. A result that ONNX Runtime allocated on
// the host never points into an input.
void osh_ort_session_run_bound(osh_arena *arena, const osh_ort_session *session, const OrtRunOptions *options,
                               const osh_ort_binding *inputs, osh_ort_binding *outputs);
// Takes a datum per input and returns one per output, all in host memory.
osh_datum *osh_ort_session_run(osh_arena *arena, const osh_ort_session *session, const osh_datum *inputs);

// A model that has no inputs and returns an empty sequence, which ONNX Runtime's C API has no other way to create.
ProtobufCBinaryData osh_build_empty_sequence_model(osh_arena *arena, osh_dtype type);

#endif
