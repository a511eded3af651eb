// From a partition to its folder.
#include "loaders/write/writer.h"
#include "support/text.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

// The ranks' queued weights are streamed together until their description takes this much memory.
enum { BATCH_SIZE = 32 << 20 };

typedef struct writing {
    osh_writer writer;
    const char *path;
} writing;

static void note_size_inputs(osh_writer *writer, const osh_graph *graph, int symbols) {
    OSH_EACH (input, graph->inputs) {
        if ((*input)->original || strncmp((*input)->name, OSH_SIZE_INPUT_PREFIX, strlen(OSH_SIZE_INPUT_PREFIX)) != 0)
            continue;
        long index = strtol((*input)->name + strlen(OSH_SIZE_INPUT_PREFIX), NULL, 10);
        assert(index >= 0 && index < symbols);
        writer->takes_size[index] = true;
    }
}

// The share of a rank's progress that its graph makes up, beside its weights.
static const double GRAPH_SHARE = 0.1;

// `written` ranks have their graphs, and `streamed` of them their weights. The work in hand is the others' weights.
static osh_progress progress_at(const osh_partition *partition, int written, int streamed) {
    osh_progress progress = partition->progress;
    double ranks = osh_mesh_ranks(&partition->mesh);
    progress.begin = (GRAPH_SHARE * written + (1 - GRAPH_SHARE) * streamed) / ranks;
    progress.length = (1 - GRAPH_SHARE) * (written - streamed) / ranks;
    return progress;
}

static void stream_batch(osh_writer *writer, const osh_progress *progress) {
    osh_output_folder_check(writer->folder,
                            osh_stream(writer->batch, writer->folder->descriptor, writer->transfers.items,
                                       writer->transfers.count, progress, &writer->digest));
    osh_arena_free(writer->batch);
    writer->batch = osh_arena_child(writer->arena);
    writer->transfers = (__typeof__(writer->transfers)){0};
    writer->batch_size = 0;
}

// Fails if a weight's data is missing, so it runs before anything is written.
static void register_weights(osh_writer *writer) {
    osh_numbering all = osh_number(writer->arena, writer->partition->graph);
    OSH_EACH (value, all.values) {
        const osh_weight *weight = (*value)->weight ? (*value)->weight : (*value)->initial;
        if (!weight)
            continue;
        osh_require_data(writer->arena, weight);
        *osh_map_slot(writer->arena, &writer->partition_weights, (const void *)&weight, sizeof(void *)) = *value;
    }
}

static void write_folder(void *data) {
    osh_writer *writer = &((writing *)data)->writer;
    const osh_partition *partition = writer->partition;
    osh_context *cx = writer->cx;
    int symbols = cx->symbols.count;
    cx->arena = writer->arena;
    writer->state_analysis = osh_begin_state_analysis(writer->arena, partition);
    register_weights(writer);
    osh_output_folder in_memory = {writer->arena, .descriptor = -1, .memory = partition->memory};
    writer->folder = partition->memory
                         ? OSH_COPY(writer->arena, osh_output_folder, &in_memory, 1)
                         : osh_output_folder_begin(writer->arena, ((writing *)data)->path, partition->model->loaded);
    writer->takes_size = OSH_NEW(writer->arena, bool, symbols);
    writer->batch = osh_arena_child(writer->arena);
    osh_list_tensors(writer);
    for (int rank = 0, streamed = 0, ranks = osh_mesh_ranks(&partition->mesh); rank < ranks; rank++) {
        osh_arena *arena = cx->arena = osh_arena_child(writer->arena);
        const osh_graph *graph = partition->specialize(partition, rank);
        note_size_inputs(writer, graph, symbols);
        osh_analyze_rank_state(&writer->state_analysis, arena, graph);
        osh_write_rank(writer, arena, rank, graph);
        cx->arena = writer->arena;
        osh_arena_free(arena);
        osh_progress progress = progress_at(partition, rank + 1, streamed);
        osh_advance(&progress, 0);
        if (writer->batch_size > BATCH_SIZE || !writer->transfers.count || rank + 1 == ranks) {
            stream_batch(writer, &progress);
            streamed = rank + 1;
        }
    }
    osh_fill_in_id(writer);
    if (!partition->memory)
        osh_write_skeleton(writer);
    osh_finish_state_analysis(&writer->state_analysis, writer->takes_size);
    osh_write_manifest(writer);
    if (!partition->memory)
        osh_output_folder_commit(writer->folder);
    osh_advance(&partition->progress, 1);
}

void osh_write_partition(const osh_partition *partition, const char *folder) {
    osh_context *cx = partition->model->cx;
    osh_arena *arena = cx->arena;
    writing job = {{partition, cx, osh_arena_child(arena)}, folder};
    const char *problem = osh_try(arena, write_folder, &job);
    cx->arena = arena;
    osh_arena_free(job.writer.arena);
    if (problem)
        osh_fail(arena, "%s", osh_printable(arena, problem));
}
