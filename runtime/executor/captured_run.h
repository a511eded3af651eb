// One run of an ONNX Runtime session as a CUDA graph, with the buffers that the graph reads and writes.
#ifndef OSH_RUNTIME_EXECUTOR_CAPTURED_RUN_H
#define OSH_RUNTIME_EXECUTOR_CAPTURED_RUN_H

#include "runtime/onnxruntime/ort_session.h"

typedef struct osh_capture_context {
    const osh_ort_session *session;
    osh_device *device;
    osh_backend *host;
    const OrtRunOptions *options; // from osh_create_capture_options
} osh_capture_context;

typedef struct osh_captured_run osh_captured_run;

OrtRunOptions *osh_create_capture_options(osh_arena *arena, const osh_ort_env *env);

// Replaces `*run` with a capture that lasts at most as long as `parent`. Nothing runs. All ranks call it at the same
// time, after an eager run with the same shapes. After a failure `*run` may only be freed.
void osh_capture_run(osh_arena *parent, const osh_capture_context *context, const osh_ort_binding *inputs,
                     const osh_ort_binding *outputs, osh_captured_run **run);
// Runs it, and sets the outputs to buffers that are valid until the session runs again. All ranks call it at
// the same time, with the shapes and the device addresses of the capture.
void osh_replay_run(const osh_captured_run *run, int64_t replay_index, const osh_ort_binding *inputs,
                    osh_ort_binding *outputs);
// `*run` may be NULL, and is afterwards.
void osh_captured_run_free(osh_captured_run **run);

#endif
