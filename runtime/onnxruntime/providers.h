// Execution providers.
#ifndef OSH_RUNTIME_ONNXRUNTIME_PROVIDERS_H
#define OSH_RUNTIME_ONNXRUNTIME_PROVIDERS_H

#include "runtime/onnxruntime/environment.h"

// Registers the plugin execution providers in the library at `path`, for as long as the process has an environment.
void osh_ort_register_provider_library(osh_arena *arena, const osh_ort_env *env, const char *path);
// The devices that the environment lists for the provider `name`. The built-in CUDA provider lists none.
int osh_ort_count_devices(osh_arena *arena, const osh_ort_env *env, const char *name);
// Makes sessions with these `options` run on device `device_index` of the provider `name`. CUDA's kernels go on
// `cuda_stream` unless that is NULL.
void osh_ort_add_provider(osh_arena *arena, const osh_ort_env *env, OrtSessionOptions *options, const char *name,
                          int device_index, void *cuda_stream);

#endif
