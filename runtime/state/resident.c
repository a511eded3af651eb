#include "runtime/state/resident.h"

#include "runtime/session/datum.h"

enum { TENSOR_ALIGNMENT = 256 }; // as cudaMalloc gives

osh_storage *osh_storage_new(osh_arena *parent) {
    osh_arena *arena = osh_arena_child(parent);
    return OSH_COPY(arena, osh_storage, (&(osh_storage){.arena = arena, .reference_count = 1}), 1);
}

void osh_storage_release(osh_storage *storage) {
    if (storage && !--storage->reference_count)
        osh_arena_free(storage->arena);
}

static void release_deferred(void *storage) {
    osh_storage_release(storage);
}

void osh_storage_retain(osh_storage *storage, osh_storage *retained) {
    osh_arena_defer(storage->arena, release_deferred, retained);
    retained->reference_count++;
}

static size_t get_aligned_size(osh_arena *arena, const osh_datum *tensor) {
    return (osh_datum_size(arena, tensor) + TENSOR_ALIGNMENT - 1) / TENSOR_ALIGNMENT * TENSOR_ALIGNMENT;
}

void osh_storage_allocate_buffers(osh_storage *storage, osh_device *device, osh_datum *buffers, int count) {
    osh_arena *arena = storage->arena;
    size_t size = TENSOR_ALIGNMENT;
    for (int i = 0; i < count; i++)
        if (__builtin_add_overflow(size, get_aligned_size(arena, &buffers[i]), &size))
            osh_fail(arena, "out of memory");
    char *next = osh_device_allocate(arena, device, size);
    next += -(uintptr_t)next % TENSOR_ALIGNMENT;
    for (osh_datum *buffer = buffers; buffer < buffers + count; buffer++) {
        buffer->data = next;
        next += get_aligned_size(arena, buffer);
    }
}

osh_resident osh_resident_truncate(osh_arena *arena, const osh_resident *value, int axis, int64_t length) {
    osh_resident truncated = *value;
    if (length >= value->datum.shape[axis])
        return truncated;
    truncated.axis = axis;
    truncated.capacity = value->capacity ? value->capacity : value->datum.shape[axis];
    truncated.datum = osh_datum_resize(arena, &value->datum, axis, length);
    return truncated;
}

osh_datum osh_resident_get_buffer(osh_arena *arena, const osh_resident *value) {
    return value->capacity ? osh_datum_resize(arena, &value->datum, value->axis, value->capacity) : value->datum;
}

osh_view osh_resident_slice(osh_arena *arena, const osh_resident *value, int axis, int64_t begin, int64_t end) {
    osh_datum buffer = osh_resident_get_buffer(arena, value);
    return osh_datum_slice(&buffer, axis, begin, end);
}

osh_resident osh_resident_copy(osh_arena *arena, osh_device *device, const osh_resident *value, bool to_device) {
    osh_resident copy = {.datum = value->datum, .is_on_device = to_device};
    size_t size = osh_datum_size(arena, &value->datum);
    void *data = to_device ? osh_device_allocate(arena, device, size) : osh_datum_allocate_data(arena, &value->datum);
    osh_view from = value->capacity ? osh_resident_slice(arena, value, value->axis, 0, value->datum.shape[value->axis])
                                    : osh_view_bytes(value->datum.data, size);
    if (to_device || value->is_on_device)
        osh_device_check(arena, device->copy(device, osh_view_pack(from, data), from));
    else
        osh_view_copy(osh_view_pack(from, data), from);
    copy.datum.data = data;
    return copy;
}
