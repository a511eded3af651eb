#include "runtime/session/datum.h"

#include "support/map.h"
#include "support/text.h"

#include <inttypes.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

size_t osh_datum_elements(osh_arena *arena, const osh_datum *tensor) {
    int64_t count = 1;
    bool empty = false;
    for (int64_t d = 0; d < tensor->count; d++) {
        empty |= !tensor->shape[d];
        if (tensor->shape[d] < 0 || __builtin_mul_overflow(count, OSH_MAX(tensor->shape[d], 1), &count) ||
            count > INT64_MAX / 256)
            osh_fail(arena, "%s is not a possible shape", osh_datum_describe(arena, tensor));
    }
    return empty ? 0 : (size_t)count;
}

size_t osh_datum_size(osh_arena *arena, const osh_datum *tensor) {
    size_t bits = tensor->type == OSH_STRING ? 8 * sizeof(char *) : (size_t)osh_dtype_bits(tensor->type);
    return (osh_datum_elements(arena, tensor) * bits + 7) / 8;
}

osh_datum osh_datum_tensor(osh_arena *arena, osh_dtype type, const int64_t *shape, int64_t rank) {
    osh_datum tensor = {OSH_DATUM_TENSOR, (int32_t)type, rank, OSH_COPY(arena, int64_t, shape, rank)};
    tensor.data = osh_alloc(arena, osh_datum_size(arena, &tensor), 1);
    return tensor;
}

void *osh_datum_allocate_data(osh_arena *arena, const osh_datum *tensor) {
    enum { PAGE_SIZE = 4096, MIN_HUGE_PAGE_SIZE = 32 << 20 };
    size_t size = osh_datum_size(arena, tensor);
    char *data = malloc(OSH_MAX(size, 1));
    if (!data)
        osh_fail(arena, "out of memory");
    osh_arena_defer(arena, free, data);
    // malloc maps so large a block anew each time, and page faults would take longer than filling it.
    size_t padding = -(uintptr_t)data % PAGE_SIZE;
    if (size >= MIN_HUGE_PAGE_SIZE)
        madvise(data + padding, size - padding, MADV_HUGEPAGE);
    return data;
}

osh_datum osh_datum_resize(osh_arena *arena, const osh_datum *tensor, int dim, int64_t size) {
    int64_t *shape = OSH_COPY(arena, int64_t, tensor->shape, tensor->count);
    shape[dim] = size;
    return (osh_datum){tensor->kind, tensor->type, tensor->count, shape, tensor->data};
}

osh_view osh_datum_slice(const osh_datum *tensor, int dim, int64_t begin, int64_t end) {
    size_t element_size = tensor->type == OSH_STRING ? sizeof(char *) : (size_t)osh_dtype_bits(tensor->type) / 8;
    return osh_view_slice(tensor->data, element_size, tensor->shape, (int)tensor->count, dim, begin, end);
}

osh_datum osh_datum_sequence(const osh_datum *items, int64_t count) {
    return (osh_datum){.kind = OSH_DATUM_SEQUENCE, .count = count, .data = items};
}

bool osh_datum_same_shape(const osh_datum *a, const osh_datum *b) {
    return a->type == b->type && a->count == b->count &&
           (!a->count || !memcmp(a->shape, b->shape, (size_t)a->count * sizeof *a->shape));
}

static bool has_shape(const osh_datum *datum) {
    return datum->kind == OSH_DATUM_TENSOR || datum->kind == OSH_DATUM_KEPT;
}

static bool has_items(const osh_datum *datum) {
    return datum->kind == OSH_DATUM_SEQUENCE || datum->kind == OSH_DATUM_MAP;
}

const char *osh_datum_describe(osh_arena *arena, const osh_datum *datum) {
    if (datum->kind == OSH_DATUM_SEQUENCE)
        return osh_format(arena, "a sequence of %" PRId64, datum->count);
    if (!has_shape(datum))
        return datum->kind == OSH_DATUM_MAP ? "a map" : "absent";
    osh_text text = {.arena = arena};
    osh_append(&text, "%s[", osh_dtype_name(datum->type));
    for (int64_t d = 0; d < datum->count; d++)
        osh_append(&text, "%s%" PRId64, d ? ", " : "", datum->shape[d]);
    osh_append(&text, "]");
    return text.bytes;
}

uint64_t osh_datum_hash(osh_arena *arena, const osh_datum *datum) {
    uint64_t hash = osh_mix((uint64_t)datum->kind << 32 | (uint32_t)datum->type);
    for (int64_t i = 0; has_items(datum) && i < datum->count; i++)
        hash = osh_mix(hash ^ osh_datum_hash(arena, &osh_datum_items(datum)[i]));
    if (datum->kind != OSH_DATUM_TENSOR)
        return hash;
    hash = osh_mix(hash ^ osh_hash(datum->shape, (size_t)datum->count * sizeof *datum->shape));
    if (datum->type != OSH_STRING)
        return hash ^ osh_hash(datum->data, osh_datum_size(arena, datum));
    const char *const *strings = (const char *const *)datum->data;
    for (size_t i = 0, count = osh_datum_elements(arena, datum); i < count; i++)
        hash = osh_mix(hash ^ osh_hash(strings[i], strlen(strings[i])));
    return hash;
}

static size_t align_size(size_t size) {
    return (size + alignof(max_align_t) - 1) & -alignof(max_align_t);
}

// With NULL bytes it only counts.
typedef struct packer {
    osh_arena *arena;
    char *bytes;
    size_t size;
} packer;

static void append_bytes(packer *out, const void *bytes, size_t size) {
    if (out->bytes && size)
        memcpy(out->bytes + out->size, bytes, size);
    out->size += align_size(size);
}

static void pack_datum(packer *out, const osh_datum *datum) {
    append_bytes(out, datum, sizeof *datum);
    if (has_shape(datum))
        append_bytes(out, datum->shape, (size_t)datum->count * sizeof *datum->shape);
    for (int64_t i = 0; has_items(datum) && i < datum->count; i++)
        pack_datum(out, &osh_datum_items(datum)[i]);
    if (datum->kind != OSH_DATUM_TENSOR)
        return;
    const char *const *strings = (const char *const *)datum->data;
    if (datum->type != OSH_STRING)
        append_bytes(out, datum->data, osh_datum_size(out->arena, datum));
    else
        for (size_t i = 0, count = osh_datum_elements(out->arena, datum); i < count; i++)
            append_bytes(out, strings[i], strlen(strings[i]) + 1);
}

void *osh_datum_pack(osh_arena *arena, const osh_datum *datum, size_t *size) {
    packer counter = {arena};
    pack_datum(&counter, datum);
    packer writer = {arena, osh_alloc(arena, counter.size, 1)};
    pack_datum(&writer, datum);
    *size = writer.size;
    return writer.bytes;
}

static const void *consume_bytes(const char **cursor, size_t size) {
    *cursor += align_size(size);
    return *cursor - align_size(size);
}

static osh_datum unpack_datum(osh_arena *arena, const char **cursor) {
    osh_datum datum = *(const osh_datum *)consume_bytes(cursor, sizeof datum);
    datum.shape = has_shape(&datum) ? consume_bytes(cursor, (size_t)datum.count * sizeof *datum.shape) : NULL;
    datum.data = NULL;
    if (has_items(&datum)) {
        osh_datum *items = OSH_NEW(arena, osh_datum, datum.count);
        for (int64_t i = 0; i < datum.count; i++)
            items[i] = unpack_datum(arena, cursor);
        datum.data = items;
    } else if (datum.kind == OSH_DATUM_TENSOR && datum.type == OSH_STRING) {
        size_t count = osh_datum_elements(arena, &datum);
        const char **strings = OSH_NEW(arena, const char *, count);
        for (size_t i = 0; i < count; i++)
            strings[i] = consume_bytes(cursor, strlen(*cursor) + 1);
        datum.data = (const void *)strings;
    } else if (datum.kind == OSH_DATUM_TENSOR) {
        datum.data = consume_bytes(cursor, osh_datum_size(arena, &datum));
    }
    return datum;
}

osh_datum osh_datum_unpack(osh_arena *arena, const void *bytes) {
    const char *cursor = bytes;
    return unpack_datum(arena, &cursor);
}
