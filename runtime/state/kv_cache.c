#include "runtime/state/kv_cache.h"

#include "runtime/session/datum.h"

#include <assert.h>

static void reallocate_cache(osh_storage *storage, osh_device *device, bool is_on_device, const osh_cache_step *step,
                             osh_cache_tensor *tensors, int count) {
    osh_arena *arena = storage->arena;
    osh_datum *buffers = OSH_NEW(arena, osh_datum, count);
    for (int i = 0; i < count; i++)
        buffers[i] = osh_datum_resize(arena, &tensors[i].value.datum, tensors[i].axis, step->capacity);
    osh_storage_allocate_buffers(storage, is_on_device ? device : NULL, buffers, count);
    for (osh_cache_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        osh_resident past = tensor->value;
        tensor->value = (osh_resident){.datum = past.datum,
                                       .is_on_device = is_on_device,
                                       .axis = tensor->axis,
                                       .capacity = step->capacity,
                                       .storage = storage};
        tensor->value.datum.data = buffers[tensor - tensors].data;
        osh_view to = osh_resident_slice(arena, &tensor->value, tensor->axis, 0, step->past_length);
        osh_view from = osh_resident_slice(arena, &past, tensor->axis, 0, step->past_length);
        if (is_on_device || past.is_on_device)
            osh_device_check(arena, device->copy(device, to, from));
        else
            osh_view_copy(to, from);
    }
    if (device && !is_on_device) // kernels on the host read it next
        osh_device_check(arena, device->synchronize(device));
}

// A discarded or rewound position may hold a NaN, which a kernel that multiplies whole tiles would propagate.
static void clear_stale_positions(osh_arena *arena, osh_device *device, const osh_cache_tensor *tensor, int64_t begin) {
    osh_view stale =
        osh_resident_slice(arena, &tensor->value, tensor->axis, begin, tensor->value.storage->written_length);
    if (tensor->value.is_on_device)
        osh_device_check(arena, device->clear(device, stale));
    else
        osh_view_clear(stale);
}

void osh_kv_cache_prepare(osh_arena *parent, osh_storage *results, osh_device *device, bool is_on_device,
                          const osh_cache_step *step, osh_cache_tensor *tensors, int count) {
    osh_storage *storage = step->reallocates ? osh_storage_new(parent) : tensors->value.storage;
    osh_storage_retain(results, storage);
    if (step->reallocates) {
        osh_storage_release(storage);
        reallocate_cache(storage, device, is_on_device, step, tensors, count);
    }
    for (osh_cache_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        osh_resident *value = &tensor->value;
        assert(value->storage == storage && value->capacity == step->capacity);
        if (storage->written_length > step->past_length)
            clear_stale_positions(results->arena, device, tensor, step->past_length);
        value->datum = osh_datum_resize(results->arena, &value->datum, tensor->axis, step->total_length);
    }
    storage->written_length = step->total_length;
}
