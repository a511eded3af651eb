// Binds one buffer as both the past and the present of each TensorScatter cache, and saves what the run overwrites.
#include "runtime/executor/worker_internal.h"

#include "runtime/state/scatter_cache.h"

#include <assert.h>

static void save_overwritten_positions(osh_worker *worker, const osh_resident *caches, const int *inputs, int count) {
    const osh_manifest *manifest = worker->manifest;
    osh_view_list views = {0};
    for (int i = 0; i < count; i++) {
        int feed = worker->feed_of_input[inputs[i]];
        assert(caches[i].storage == caches->storage);
        osh_append_overwritten_views(worker->scratch, &views, &caches[i], manifest->feeds.items[feed].scatter.axis,
                                     &worker->command->feeds[manifest->feeds.count + feed]);
    }
    osh_undo_log_save(&worker->undo_log, worker->loaded, caches->storage, caches->is_on_device ? worker->device : NULL,
                      &views);
}

void osh_bind_scatter_caches(osh_worker *worker, const osh_resident *sources, osh_resident *results,
                             osh_ort_binding *input_bindings, osh_ort_binding *output_bindings) {
    const osh_entry *entries = worker->manifest->feeds.items;
    int input_count = worker->session->inputs.count, count = 0;
    osh_resident *caches = OSH_NEW(worker->scratch, osh_resident, input_count);
    int *inputs = OSH_NEW(worker->scratch, int, input_count);
    for (int i = 0; i < input_count; i++) {
        if (worker->feed_of_input[i] >= 0 && entries[worker->feed_of_input[i]].scatter.axis) {
            caches[count] = sources[i];
            inputs[count++] = i;
        }
    }
    if (!count)
        return;
    osh_storage *storage = worker->pending.storage;
    if (worker->command->header.scatter == OSH_SCATTER_REALLOCATE) {
        bool is_on_device = worker->session->inputs.items[inputs[0]].is_on_device;
        osh_reallocate_scatter_caches(worker->loaded, storage, worker->device, is_on_device, caches, count);
    } else {
        osh_storage_retain(storage, caches->storage);
        save_overwritten_positions(worker, caches, inputs, count);
    }
    for (int i = 0; i < count; i++) {
        osh_resident *cache = &caches[i];
        int output = worker->output_of_fetch[entries[worker->feed_of_input[inputs[i]]].pair];
        cache->datum.shape = OSH_COPY(storage->arena, int64_t, cache->datum.shape, cache->datum.count);
        results[output] = *cache;
        input_bindings[inputs[i]] = output_bindings[output] =
            (osh_ort_binding){.datum = cache->datum, .is_on_device = cache->is_on_device, .arena = worker->scratch};
    }
}
