// The bytes of resident state that a pending run overwrites in place, so that discarding the run can restore them.
#ifndef OSH_RUNTIME_STATE_UNDO_LOG_H
#define OSH_RUNTIME_STATE_UNDO_LOG_H

#include "runtime/state/resident.h"

typedef OSH_LIST(osh_view) osh_view_list;

// All zeros before its first use. Its memory is reused by later runs.
typedef struct osh_undo_log {
    osh_arena *arena;     // owns `views` and `saved`
    osh_storage *storage; // owns what `views` point to; NULL if the log is empty
    osh_device *device;   // of `views` and `saved`; NULL for the host
    osh_view *views;
    char *saved; // the views' rows, packed in order
    int view_count, view_capacity;
    size_t saved_capacity;
} osh_undo_log;

// Appends `view` to `views`, or extends the last one if `view` continues its rows.
void osh_append_view(osh_arena *arena, osh_view_list *views, osh_view view);

// Copies `views`, which are in `storage` and on `device` unless that is NULL, into the empty `log`. If the log has to
// grow, its memory is a child of `parent`. A copy on a device is only enqueued.
void osh_undo_log_save(osh_undo_log *log, osh_arena *parent, osh_storage *storage, osh_device *device,
                       const osh_view_list *views);
// Copies the saved bytes back, and empties `log`. After a failure it may be called again.
void osh_undo_log_restore(osh_undo_log *log);
// Empties `log` and restores nothing.
void osh_undo_log_clear(osh_undo_log *log);
// Also frees its memory. Call it before `parent` is freed.
void osh_undo_log_free(osh_undo_log *log);

#endif
