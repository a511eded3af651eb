// A rank's KV cache: one buffer with spare capacity, which each run appends to in place. A run writes only beyond the
// committed length, so discarding or rewinding it changes nothing but that length.
#ifndef OSH_RUNTIME_STATE_KV_CACHE_H
#define OSH_RUNTIME_STATE_KV_CACHE_H

#include "runtime/executor/command.h"
#include "runtime/state/resident.h"

typedef struct osh_cache_tensor {
    osh_resident value;
    int axis; // along which it grows
} osh_cache_tensor;

// Turns each tensor from the past of a run into its present, which `results` keeps alive. If `step` reallocates, the
// buffer is a child of `parent`, on `device` if `is_on_device`. The positions after the past are zeros.
void osh_kv_cache_prepare(osh_arena *parent, osh_storage *results, osh_device *device, bool is_on_device,
                          const osh_cache_step *step, osh_cache_tensor *tensors, int count);

#endif
