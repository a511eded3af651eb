#include "passes/heap.h"

#include <math.h>

enum { GRAIN = 256, FIRST_REGION = 1 << 20, MOST_WASTED = 128 << 20, LARGEST_GROWTH = 1 << 30 };

struct osh_chunk {
    double offset, size;
    double *reached; // how much of its region has been written
    osh_chunk *before, *after;
    int slot; // in the list of free chunks, or -1
};

static void list_free(osh_heap *heap, osh_chunk *chunk) {
    chunk->slot = heap->free.count;
    OSH_PUSH(heap->arena, &heap->free, chunk);
}

static void unlist(osh_heap *heap, osh_chunk *chunk) {
    osh_chunk *last = heap->free.items[--heap->free.count];
    heap->free.items[chunk->slot] = last;
    last->slot = chunk->slot;
    chunk->slot = -1;
}

static osh_chunk *add_region(osh_heap *heap, double bytes) {
    double usual = fmax(heap->next_region, FIRST_REGION), size = usual;
    while (size < bytes)
        size *= 2;
    heap->next_region = size > usual ? size : fmin(2 * size, LARGEST_GROWTH);
    osh_chunk *whole = OSH_COPY(heap->arena, osh_chunk, &(osh_chunk){.size = size}, 1);
    whole->reached = OSH_NEW(heap->arena, double, 1);
    list_free(heap, whole);
    return whole;
}

osh_chunk *osh_heap_take(osh_heap *heap, double bytes) {
    bytes = GRAIN * fmax(ceil(bytes / GRAIN), 1);
    osh_chunk *best = NULL;
    OSH_EACH (chunk, heap->free)
        if ((*chunk)->size >= bytes && (!best || (*chunk)->size < best->size))
            best = *chunk;
    best = best ? best : add_region(heap, bytes);
    unlist(heap, best);
    if (best->size - bytes >= fmin(bytes, MOST_WASTED)) {
        osh_chunk *rest = OSH_NEW(heap->arena, osh_chunk, 1);
        *rest = (osh_chunk){best->offset + bytes, best->size - bytes, best->reached, best, best->after};
        if (rest->after)
            rest->after->before = rest;
        best->after = rest;
        best->size = bytes;
        list_free(heap, rest);
    }
    heap->touched += fmax(best->offset + bytes - *best->reached, 0);
    *best->reached = fmax(*best->reached, best->offset + bytes);
    return best;
}

static void join_with_next(osh_heap *heap, osh_chunk *chunk) {
    if (!chunk || !chunk->after || chunk->slot < 0 || chunk->after->slot < 0)
        return;
    unlist(heap, chunk->after);
    chunk->size += chunk->after->size;
    chunk->after = chunk->after->after;
    if (chunk->after)
        chunk->after->before = chunk;
}

void osh_heap_release(osh_heap *heap, osh_chunk *chunk) {
    if (!chunk)
        return;
    list_free(heap, chunk);
    join_with_next(heap, chunk);
    join_with_next(heap, chunk->before);
}
