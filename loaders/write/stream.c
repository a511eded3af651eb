#include "loaders/write/stream.h"

#include "support/map.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    SLICE_SIZE = 16 << 20,   // of a source, resident for each thread
    BUFFER_SIZE = 256 << 10, // stays in the processor's cache between gathering and writing
};

// The same fraction of every part of one source. However they were cut, together they come from that fraction of it.
typedef struct slice {
    const osh_copy_task *transfers;
    int count;
    size_t index, of;
} slice;

typedef struct queue {
    OSH_LIST(slice) slices;
    int folder;
    atomic_int next, error;
    size_t size; // of all the sources
    atomic_size_t copied;
    _Atomic uint64_t digest;
} queue;

typedef struct worker {
    queue *queue;
    uint8_t *buffer;
    const osh_progress *progress; // NULL on the helping thread
} worker;

int osh_write_at(int descriptor, const void *bytes, size_t size, uint64_t offset) {
    for (size_t done = 0; done < size;) {
        ssize_t written = pwrite(descriptor, (const char *)bytes + done, size - done, (off_t)(offset + done));
        if (written < 0 && errno != EINTR)
            return errno;
        done += (size_t)OSH_MAX(written, 0);
    }
    return 0;
}

// Independent lanes keep the multiplier busy, which makes this several times as fast as osh_hash.
uint64_t osh_digest_at(const char *file, uint64_t offset, const uint8_t *bytes, size_t size) {
    enum { LANES = 8 };
    const uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    uint64_t lanes[LANES], words[LANES], digest = osh_mix(osh_hash(file, strlen(file)) ^ offset) ^ size;
    for (int i = 0; i < LANES; i++)
        lanes[i] = osh_mix(digest + (uint64_t)i);
    for (; size >= sizeof words; size -= sizeof words, bytes += sizeof words) {
#pragma GCC unroll 8
        for (int i = 0; i < LANES; i++) {
            memcpy(&words[i], bytes + i * sizeof *words, sizeof *words);
            __uint128_t product = (__uint128_t)(lanes[i] ^ words[i]) * golden_ratio;
            lanes[i] = (uint64_t)product ^ (uint64_t)(product >> 64);
        }
    }
    for (int i = 0; i < LANES; i++)
        digest = osh_mix(digest ^ lanes[i]);
    return osh_mix(digest ^ osh_hash(bytes, size));
}

static size_t slice_edge(const osh_part *part, size_t index, size_t of) {
    return index == of ? part->size : part->size / of * index / 4096 * 4096;
}

// Maps the pages in one call, which also reports a source that has shrunk where a read would raise SIGBUS.
static int prefault(const osh_part *part, osh_span span) {
    if (!part->file || !part->file->mapped)
        return 0;
    const uint8_t *first = span.begin - (uintptr_t)span.begin % (uintptr_t)getpagesize();
    return madvise((void *)first, (size_t)(span.end - first), MADV_POPULATE_READ) && errno == EFAULT ? EIO : 0;
}

static int copy_range(const worker *self, const osh_copy_task *transfer, size_t begin, size_t end, osh_span span) {
    const osh_part *part = &transfer->part;
    int descriptor = openat(self->queue->folder, transfer->file, O_WRONLY | O_CLOEXEC), error = 0;
    if (descriptor < 0)
        return errno;
    bool is_unbroken = part->in_bytes && (size_t)(span.end - span.begin) == end - begin;
    for (size_t at = begin, size; at < end && !error; at += size) {
        uint64_t offset = transfer->offset + at;
        const uint8_t *bytes = is_unbroken ? span.begin + (at - begin) : self->buffer;
        size = OSH_MIN(end - at, BUFFER_SIZE - offset % BUFFER_SIZE);
        if (!is_unbroken)
            osh_part_gather(part, at, at + size, self->buffer);
        error = osh_write_at(descriptor, bytes, size, offset);
        if (!error)
            self->queue->digest += osh_digest_at(transfer->file, offset, bytes, size);
    }
    return close(descriptor) && !error ? errno : error;
}

// The parts come in the order of their first bytes. Pages are released once the parts have moved well past them.
static int copy_slice(const worker *self, const slice *task) {
    const osh_file *file = task->transfers->part.file;
    osh_span resident = {0};
    int error = 0;
    for (const osh_copy_task *transfer = task->transfers; transfer < task->transfers + task->count && !error;
         transfer++) {
        const osh_part *part = &transfer->part;
        size_t begin = slice_edge(part, task->index, task->of), end = slice_edge(part, task->index + 1, task->of);
        if (begin == end)
            continue;
        osh_span span = osh_part_span(part, begin, end);
        if (!resident.begin || span.begin >= resident.end || span.end <= resident.begin) {
            if (!resident.begin || span.begin < resident.begin || span.end - resident.begin > SLICE_SIZE) {
                osh_release_pages(file, resident.begin, resident.end);
                resident = span;
            }
            error = span.end - span.begin <= 2L * SLICE_SIZE ? prefault(part, span) : 0;
        }
        resident = (osh_span){OSH_MIN(resident.begin, span.begin), OSH_MAX(resident.end, span.end)};
        error = error ? error : copy_range(self, transfer, begin, end, span);
    }
    osh_release_pages(file, resident.begin, resident.end);
    return error;
}

static void *work(void *data) {
    const worker *self = data;
    queue *shared = self->queue;
    for (int next; !shared->error && (next = shared->next++) < shared->slices.count;) {
        const slice *task = &shared->slices.items[next];
        int error = copy_slice(self, task);
        shared->copied += task->transfers->part.source_size / task->of;
        size_t copied = shared->copied;
        if (self->progress)
            osh_advance(self->progress, (double)copied / (double)shared->size);
        if (error)
            shared->error = error;
    }
    return NULL;
}

static int compare_addresses(const void *a, const void *b) {
    return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
}

static int by_source(const void *left, const void *right) {
    const osh_part *a = &((const osh_copy_task *)left)->part, *b = &((const osh_copy_task *)right)->part;
    if (a->source != b->source)
        return compare_addresses(a->source, b->source);
    if (a->source_size != b->source_size)
        return a->source_size < b->source_size ? -1 : 1;
    return compare_addresses(osh_part_span(a, 0, 1).begin, osh_part_span(b, 0, 1).begin);
}

int osh_stream(osh_arena *arena, int folder, osh_copy_task *transfers, int count, const osh_progress *progress,
               uint64_t *digest) {
    if (!count)
        return 0;
    qsort(transfers, (size_t)count, sizeof *transfers, by_source);
    queue shared = {.folder = folder};
    for (int first = 0, end = 0; first < count; first = end) {
        const osh_part *part = &transfers[first].part;
        while (end < count && transfers[end].part.source == part->source &&
               transfers[end].part.source_size == part->source_size)
            end++;
        shared.size += part->source_size;
        size_t slices = (part->source_size + SLICE_SIZE - 1) / SLICE_SIZE;
        for (size_t i = 0; i < slices; i++)
            OSH_PUSH(arena, &shared.slices, (slice){transfers + first, end - first, i, slices});
    }
    worker first = {&shared, OSH_NEW(arena, uint8_t, BUFFER_SIZE), progress};
    worker second = {&shared, OSH_NEW(arena, uint8_t, BUFFER_SIZE)};
    pthread_t thread;
    bool helped = !pthread_create(&thread, NULL, work, &second);
    work(&first);
    if (helped)
        pthread_join(thread, NULL);
    *digest += shared.digest;
    return shared.error;
}
