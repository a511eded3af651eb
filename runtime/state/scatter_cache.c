#include "runtime/state/scatter_cache.h"

#include "runtime/session/datum.h"

#include <assert.h>

// A lower bound on the bytes that could be copied in the time that it takes to start a copy.
enum { HOST_COPY_OVERHEAD = 256, DEVICE_COPY_OVERHEAD = 128 * 1024 };

void osh_reallocate_scatter_caches(osh_arena *parent, osh_storage *results, osh_device *device, bool is_on_device,
                                   osh_resident *caches, int count) {
    osh_storage *storage = osh_storage_new(parent);
    osh_storage_retain(results, storage);
    osh_storage_release(storage);
    osh_arena *arena = storage->arena;
    osh_datum *buffers = OSH_NEW(arena, osh_datum, count);
    for (int i = 0; i < count; i++)
        buffers[i] = caches[i].datum;
    osh_storage_allocate_buffers(storage, is_on_device ? device : NULL, buffers, count);
    for (int i = 0; i < count; i++) {
        assert(!caches[i].capacity);
        osh_view from = osh_view_bytes(caches[i].datum.data, osh_datum_size(arena, &buffers[i]));
        osh_view to = osh_view_pack(from, (void *)buffers[i].data);
        if (is_on_device || caches[i].is_on_device)
            osh_device_check(arena, device->copy(device, to, from));
        else
            osh_view_copy(to, from);
        caches[i] = (osh_resident){.datum = buffers[i], .is_on_device = is_on_device, .storage = storage};
    }
    if (device && !is_on_device) // kernels on the host read it next
        osh_device_check(arena, device->synchronize(device));
}

// Positions [begin, end) along `axis` of one batch row.
static osh_view slice_row(const osh_datum *cache, int axis, int64_t row, int64_t begin, int64_t end) {
    osh_view view = osh_datum_slice(cache, axis, begin, end);
    if (view.data) {
        view.row_count /= (size_t)cache->shape[0];
        view.data += (size_t)row * view.row_count * view.stride;
    }
    return view;
}

// Positions before the end of the axis, and those that wrap around to its start, are appended in two passes, so that
// the views of consecutive rows with equal ranges merge.
static void append_row_views(osh_arena *arena, osh_view_list *views, const osh_datum *cache, int axis,
                             const osh_scatter_range *ranges) {
    int64_t capacity = cache->shape[axis];
    for (int64_t row = 0; row < cache->shape[0]; row++) {
        int64_t end = OSH_MIN(ranges[row].begin + ranges[row].length, capacity);
        osh_append_view(arena, views, slice_row(cache, axis, row, ranges[row].begin, end));
    }
    for (int64_t row = 0; row < cache->shape[0]; row++)
        osh_append_view(arena, views,
                        slice_row(cache, axis, row, 0, ranges[row].begin + ranges[row].length - capacity));
}

void osh_append_overwritten_views(osh_arena *arena, osh_view_list *views, const osh_resident *cache, int axis,
                                  const osh_datum *ranges) {
    const osh_datum *tensor = &cache->datum;
    const osh_scatter_range *rows = ranges->data;
    bool is_valid = ranges->kind == OSH_DATUM_TENSOR && axis < tensor->count && ranges->shape[0] == tensor->shape[0];
    int64_t begin = INT64_MAX, end = 0;
    for (int64_t row = 0; is_valid && row < tensor->shape[0]; row++) {
        is_valid = rows[row].begin <= tensor->shape[axis] && rows[row].length <= tensor->shape[axis];
        begin = OSH_MIN(begin, rows[row].begin);
        end = OSH_MAX(end, rows[row].begin + rows[row].length);
    }
    if (!is_valid)
        osh_fail(arena, "its TensorScatter cache is %s, which does not match the layout in the manifest",
                 osh_datum_describe(arena, tensor));
    // One view of all rows also covers positions that are not overwritten, and restoring those changes nothing.
    osh_view hull = osh_datum_slice(tensor, axis, begin, OSH_MIN(end, tensor->shape[axis]));
    size_t overhead = cache->is_on_device ? DEVICE_COPY_OVERHEAD : HOST_COPY_OVERHEAD;
    if (end <= tensor->shape[axis] && osh_view_size(hull) / overhead < (size_t)tensor->shape[0])
        osh_append_view(arena, views, hull);
    else
        append_row_views(arena, views, tensor, axis, rows);
}
