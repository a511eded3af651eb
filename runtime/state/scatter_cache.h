// A rank's fixed-size caches, which TensorScatter overwrites in place. They share one allocation.
#ifndef OSH_RUNTIME_STATE_SCATTER_CACHE_H
#define OSH_RUNTIME_STATE_SCATTER_CACHE_H

#include "runtime/executor/command.h"
#include "runtime/state/undo_log.h"

// Replaces each of `caches` with a copy, on `device` if `is_on_device`. Their storage is a child of `parent`, and
// `results` keeps it alive.
void osh_reallocate_scatter_caches(osh_arena *parent, osh_storage *results, osh_device *device, bool is_on_device,
                                   osh_resident *caches, int count);
// Appends disjoint views that cover `ranges` along `axis` of `cache`. `ranges` has an osh_scatter_range per batch row.
void osh_append_overwritten_views(osh_arena *arena, osh_view_list *views, const osh_resident *cache, int axis,
                                  const osh_datum *ranges);

#endif
