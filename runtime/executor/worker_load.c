// Loads a rank's files, and matches their inputs and outputs with the manifest's.
#include "runtime/executor/worker_internal.h"

#include "support/map.h"
#include "support/partition_id.h"
#include "support/provider.h"
#include "support/text.h"

#include <malloc.h>
#include <pthread.h>
#include <string.h>

static const osh_ort_session *load_file(void *context, const char *path, bool is_top_level) {
    const osh_worker *worker = context;
    osh_arena *arena = worker->loaded;
    const osh_manifest *manifest = worker->manifest;
    osh_ort_session_options options = worker->options;
    if (worker->is_traced && is_top_level) {
        const char **names = OSH_NEW(arena, const char *, manifest->fetches.count);
        for (int i = 0; i < manifest->fetches.count; i++)
            names[i] = manifest->fetches.items[i].local;
        options.bytes = osh_proto_expose(arena, osh_proto_map(arena, path), names, manifest->fetches.count);
    }
    const osh_ort_session *session = osh_ort_session_load(arena, worker->env, path, &options);
    const struct {
        const char *key, *expected, *meaning;
    } entries[] = {{OSH_ID_KEY, manifest->id, "is from another partition"},
                   {"onnxshard.ranks", osh_format(arena, "%d", manifest->ranks), "is from another partition"},
                   {"onnxshard.rank", osh_format(arena, "%d", worker->host->comm->rank), "is another rank's file"}};
    for (int i = 0; i < OSH_COUNT(entries); i++) {
        const char *found = osh_ort_session_get_metadata(arena, session, entries[i].key);
        if (!found || strcmp(found, entries[i].expected) != 0)
            osh_fail(arena, "%s %s: its %s is %s, not %s", path, entries[i].meaning, entries[i].key,
                     found ? found : "missing", entries[i].expected);
    }
    return session;
}

// Where another allocator has replaced glibc's, the first call initializes glibc's, which is not thread-safe.
static void release_free_memory(void) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&mutex);
    malloc_trim(0);
    pthread_mutex_unlock(&mutex);
}

// The stages of a schedule exchange host tensors, as the runtimes that they are written for do.
static void open_device(osh_worker *worker) {
    const char *provider = worker->options.provider;
    if (worker->device || worker->manifest->schedules || !provider || osh_parse_provider(provider) != OSH_PROVIDER_CUDA)
        return;
    worker->device = osh_device_open(worker->arena, &worker->device_options);
    worker->operators.device = worker->options.device = worker->device;
    worker->options.device_index = worker->device->index;
}

static uint8_t get_io_flags(const osh_value_info *info) {
    return (uint8_t)(info->kind | OSH_IO_DECLARED | info->optional * OSH_IO_OPTIONAL |
                     info->has_default * OSH_IO_DEFAULT | info->is_on_device * OSH_IO_ON_DEVICE);
}

static void match_interface(osh_worker *worker) {
    osh_arena *arena = worker->loaded;
    const osh_manifest *manifest = worker->manifest;
    const osh_ort_session *session = worker->session;
    int flag_count = manifest->feeds.count + manifest->fetches.count;
    uint8_t *feed_flags = OSH_NEW(arena, uint8_t, flag_count), *fetch_flags = feed_flags + manifest->feeds.count;
    worker->response = (osh_response){.io_flags = feed_flags, .io_flag_count = flag_count};

    osh_map feeds = {0}, outputs = {0};
    OSH_EACH (feed, manifest->feeds)
        *osh_name_slot(arena, &feeds, feed->local) = feed;
    worker->feed_of_input = OSH_NEW(arena, int, session->inputs.count);
    for (int i = 0; i < session->inputs.count; i++) {
        const osh_value_info *input = &session->inputs.items[i];
        const osh_entry *feed = osh_name_get(&feeds, input->name);
        if (!feed && !input->has_default)
            osh_fail(arena, "its file takes '%s', which the manifest does not list", input->name);
        worker->feed_of_input[i] = feed ? (int)(feed - manifest->feeds.items) : -1;
        if (feed)
            feed_flags[worker->feed_of_input[i]] = get_io_flags(input);
    }
    OSH_EACH (output, session->outputs)
        *osh_name_slot(arena, &outputs, output->name) = output;
    worker->output_of_fetch = OSH_NEW(arena, int, manifest->fetches.count);
    for (int i = 0; i < manifest->fetches.count; i++) {
        const osh_value_info *output = osh_name_get(&outputs, manifest->fetches.items[i].local);
        worker->output_of_fetch[i] = output ? (int)(output - session->outputs.items) : -1;
        fetch_flags[i] = output ? get_io_flags(output) : 0;
    }
}

void osh_worker_load(osh_worker *worker, bool is_traced) {
    const osh_manifest *manifest = worker->manifest;
    int rank = worker->host->comm->rank;
    open_device(worker);
    worker->loaded = osh_arena_child(worker->arena);
    worker->is_traced = is_traced;
    worker->stages =
        manifest->schedules ? osh_stages_load(worker->loaded, manifest, rank, is_traced, load_file, worker) : NULL;
    worker->session = worker->stages ? &worker->stages->interface : load_file(worker, manifest->files[rank], true);
    osh_check_data_id(worker->loaded, manifest->path, rank, manifest->id);
    release_free_memory(); // the weights as they were before ONNX Runtime reordered them
    match_interface(worker);
}
