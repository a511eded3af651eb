// A model of ONNX Runtime's arena on a CPU. It takes regions that double in size, gives out the smallest free chunk
// that fits, and returns nothing to the system.
#ifndef OSH_PASSES_HEAP_H
#define OSH_PASSES_HEAP_H

#include "support/arena.h"

typedef struct osh_chunk osh_chunk;

// Starts as all zeros but for `arena`.
typedef struct osh_heap {
    osh_arena *arena;
    double touched; // bytes that were ever written, and so are resident
    double next_region;
    OSH_LIST(osh_chunk *) free;
} osh_heap;

osh_chunk *osh_heap_take(osh_heap *heap, double bytes);
// Ignores NULL.
void osh_heap_release(osh_heap *heap, osh_chunk *chunk);

#endif
