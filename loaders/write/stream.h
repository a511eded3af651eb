// Copies the large parts of weights into the ranks' data files.
#ifndef OSH_LOADERS_WRITE_STREAM_H
#define OSH_LOADERS_WRITE_STREAM_H

#include "loaders/write/part.h"
#include "support/progress.h"

typedef struct osh_copy_task {
    osh_part part;
    const char *file; // exists already
    uint64_t offset;
} osh_copy_task;

// Goes through each source once, on two threads, with a few MiB of it resident and two files open at a time.
// Reorders the transfers. Adds to `digest` that of each piece. Returns 0 or an errno.
int osh_stream(osh_arena *arena, int folder, osh_copy_task *transfers, int count, const osh_progress *progress,
               uint64_t *digest);
// Of some bytes and their place. A sum of these does not depend on the order in which the pieces are written.
uint64_t osh_digest_at(const char *file, uint64_t offset, const uint8_t *bytes, size_t size);
// Returns 0 or an errno.
int osh_write_at(int descriptor, const void *bytes, size_t size, uint64_t offset);

#endif
