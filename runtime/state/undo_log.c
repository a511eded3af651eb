#include "runtime/state/undo_log.h"

#include <assert.h>
#include <string.h>

void osh_append_view(osh_arena *arena, osh_view_list *views, osh_view view) {
    osh_view *last = views->count ? &views->items[views->count - 1] : NULL;
    if (last && last->row_size == view.row_size && last->stride == view.stride &&
        (uintptr_t)last->data + last->row_count * last->stride == (uintptr_t)view.data)
        last->row_count += view.row_count;
    else if (osh_view_size(view))
        OSH_PUSH(arena, views, view);
}

// Grows geometrically, because allocating device memory is slow.
static void reserve_memory(osh_undo_log *log, osh_arena *parent, osh_device *device, int view_count, size_t size) {
    if (log->arena && log->device == device && view_count <= log->view_capacity && size <= log->saved_capacity)
        return;
    int view_capacity = view_count <= log->view_capacity ? log->view_capacity : 2 * view_count;
    size_t saved_capacity = size <= log->saved_capacity ? log->saved_capacity : OSH_MAX(size, 2 * log->saved_capacity);
    osh_undo_log_free(log);
    log->arena = osh_arena_child(parent);
    log->views = OSH_NEW(log->arena, osh_view, view_capacity);
    log->saved = osh_device_allocate(log->arena, device, saved_capacity);
    log->device = device;
    log->view_capacity = view_capacity;
    log->saved_capacity = saved_capacity;
}

static void copy_views(const osh_undo_log *log, bool is_restoring) {
    char *next = log->saved;
    for (const osh_view *view = log->views; view < log->views + log->view_count; view++) {
        osh_view packed = osh_view_pack(*view, next);
        osh_view to = is_restoring ? *view : packed, from = is_restoring ? packed : *view;
        if (log->device)
            osh_device_check(log->arena, log->device->copy(log->device, to, from));
        else
            osh_view_copy(to, from);
        next += osh_view_size(packed);
    }
}

void osh_undo_log_save(osh_undo_log *log, osh_arena *parent, osh_storage *storage, osh_device *device,
                       const osh_view_list *views) {
    assert(!log->storage);
    if (!views->count)
        return;
    size_t size = 0; // cannot overflow: the views are disjoint parts of one allocation
    OSH_EACH (view, *views)
        size += osh_view_size(*view);
    reserve_memory(log, parent, device, views->count, size);
    memcpy(log->views, views->items, (size_t)views->count * sizeof *views->items);
    log->view_count = views->count;
    copy_views(log, false);
    log->storage = storage; // last, so that an incomplete log is never restored
    storage->reference_count++;
}

void osh_undo_log_restore(osh_undo_log *log) {
    if (log->storage)
        copy_views(log, true);
    osh_undo_log_clear(log);
}

void osh_undo_log_clear(osh_undo_log *log) {
    osh_storage_release(log->storage);
    log->storage = NULL;
}

void osh_undo_log_free(osh_undo_log *log) {
    osh_undo_log_clear(log);
    osh_arena_free(log->arena);
    *log = (osh_undo_log){0};
}
