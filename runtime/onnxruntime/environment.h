// ONNX Runtime's library and environment, loaded on first use. Whatever is created lasts as long as its arena.
#ifndef OSH_RUNTIME_ONNXRUNTIME_ENVIRONMENT_H
#define OSH_RUNTIME_ONNXRUNTIME_ENVIRONMENT_H

#include "runtime/onnxruntime/operators/operators.h"

// Threads may share one.
typedef struct osh_ort_env {
    const OrtApi *ort;
    OrtEnv *handle;
    OrtMemoryInfo *host_memory;
    OrtAllocator *allocator;
    OSH_LIST(const char *) custom_ops; // libraries that every session registers
} osh_ort_env;

const osh_ort_env *osh_ort_env_open(osh_arena *arena);
// A copy of `env` with further custom-operator libraries. `paths` is NULL, or ends in NULL.
const osh_ort_env *osh_ort_env_add_custom_ops(osh_arena *arena, const osh_ort_env *env, const char *const *paths);
// Unless `status` is NULL, fails with ONNX Runtime's message, as one line after `context` (which may be NULL).
void osh_ort_check_status(osh_arena *arena, const osh_ort_env *env, OrtStatus *status, const char *context);
// These two use the variables `arena` and `env`. ONNX Runtime's release functions each take one pointer.
#define OSH_ORT(call) osh_ort_check_status(arena, env, env->ort->call, NULL)
#define OSH_ORT_OWN(type, object) osh_arena_defer(arena, (void (*)(void *))env->ort->Release##type, object)

#endif
