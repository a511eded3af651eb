// Whole, named tensors in a safetensors file. See docs/training.md.
#ifndef OSH_RUNTIME_STATE_SAFETENSORS_H
#define OSH_RUNTIME_STATE_SAFETENSORS_H

#include "runtime/session/datum.h"

// Where `onnxshard train` keeps it, in the rank folder.
#define OSH_CHECKPOINT_FILE "checkpoint.safetensors"

typedef struct osh_saved {
    const char *name;
    osh_datum tensor;
} osh_saved;
typedef OSH_LIST(osh_saved) osh_checkpoint;

// False for a floating-point tensor with an infinity or a NaN.
bool osh_is_finite(osh_arena *arena, const osh_datum *tensor);
// The file appears whole or not at all.
void osh_checkpoint_write(osh_arena *arena, const char *path, const osh_checkpoint *checkpoint);
// The tensors point into the file, which stays mapped until the arena is freed.
osh_checkpoint osh_checkpoint_read(osh_arena *arena, const char *path);

#endif
