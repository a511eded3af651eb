// From a rank folder back to one model.
#include "loaders/onnx.h"
#include "loaders/read/reader.h"
#include "loaders/skeleton.h"
#include "loaders/write/folder.h"
#include "loaders/write/part.h"
#include "support/draft.h"
#include "support/recognize.h"
#include "support/text.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LARGEST_SINGLE_FILE = 1 << 30, LARGEST_INLINE = 4096 };

typedef struct model_file {
    osh_reader reader;
    Onnx__ModelProto *model;
} model_file;

typedef struct stored_tensor {
    model_file *file;
    const Onnx__TensorProto *tensor;
} stored_tensor;

typedef struct merger {
    osh_arena *arena;
    const char *folder, *id;
    model_file *skeleton;
    osh_map ranks;
    osh_data_draft data; // has no file when the weights go inline
} merger;

static void parse(void *data) {
    model_file *file = data;
    const char *problem = osh_map_file(file->reader.arena, file->reader.source.path, &file->reader.source);
    if (problem)
        osh_fail(file->reader.arena, "%s", problem);
    file->model = osh_parse_model(&file->reader, &file->reader.source, true);
}

static model_file *open_model(const merger *at, const char *name) {
    model_file *file = OSH_NEW(at->arena, model_file, 1);
    const char *path = osh_format(at->arena, "%s/%s", at->folder, name);
    file->reader = (osh_reader){.arena = at->arena, .source = {.path = path}, .folder = at->folder};
    const char *problem = osh_try(at->arena, parse, file);
    if (problem) {
        osh_refuse_placeholder(at->arena, path);
        osh_fail(at->arena, "%s: %s", path, problem);
    }
    return file;
}

static const char *metadata(const Onnx__ModelProto *model, const char *key) {
    for (size_t i = model->n_metadata_props; i--;)
        if (!strcmp(osh_or_empty(model->metadata_props[i]->key), key))
            return osh_or_empty(model->metadata_props[i]->value);
    return "";
}

static void list_tensors(const merger *at, const char *name, int rank, osh_map *tensors) {
    model_file *file = open_model(at, name);
    if (strcmp(metadata(file->model, OSH_ID_KEY), at->id) != 0 ||
        strcmp(metadata(file->model, "onnxshard.rank"), osh_format(at->arena, "%d", rank)) != 0)
        osh_fail(at->arena, "%s is not rank %d of this partition", file->reader.source.path, rank);
    osh_found_tensors found = osh_find_tensors(at->arena, file->model);
    OSH_EACH (each, found)
        *osh_name_slot(at->arena, tensors, osh_or_empty(each->name)) =
            OSH_COPY(at->arena, stored_tensor, (&(stored_tensor){file, each->tensor}), 1);
}

// The stored_tensor of each name, in the rank's file or in its stages.
static const osh_map *open_rank(merger *at, int rank) {
    void **slot = osh_map_slot(at->arena, &at->ranks, &rank, sizeof rank);
    if (*slot)
        return *slot;
    osh_map *tensors = *slot = OSH_NEW(at->arena, osh_map, 1);
    osh_check_data_id(at->arena, at->folder, rank, at->id);
    int stage = 0;
    for (; !access(osh_format(at->arena, "%s/" OSH_STAGE_FILE, at->folder, rank, stage), F_OK); stage++)
        list_tensors(at, osh_format(at->arena, OSH_STAGE_FILE, rank, stage), rank, tensors);
    if (!stage)
        list_tensors(at, osh_format(at->arena, OSH_RANK_FILE, rank), rank, tensors);
    return tensors;
}

static _Noreturn void damaged(const merger *at) {
    osh_fail(at->arena, "%s is damaged", at->skeleton->reader.source.path);
}

static int64_t next_number(const merger *at, const char **text, int64_t least, int64_t most) {
    char *end;
    int64_t number = strtoll(*text, &end, 10);
    if (!isdigit((unsigned char)**text) || *end != ' ' || number < least || number > most)
        damaged(at);
    *text = end + 1;
    return number;
}

// Reads how a part sees the weight, whose size `view` has already, and what it holds of each dimension.
static osh_runs *read_runs(merger *at, osh_arena *arena, const char **text, osh_weight *view) {
    view->type = (osh_dtype)next_number(at, text, 1, OSH_DTYPE_COUNT - 1);
    view->rows_in_bytes = next_number(at, text, 0, 1);
    view->rank = (int)next_number(at, text, view->rows_in_bytes, OSH_MAX_RANK);
    int64_t *dims = OSH_NEW(arena, int64_t, view->rank);
    osh_runs *runs = OSH_NEW(arena, osh_runs, view->rank);
    view->dims = dims;
    for (int dim = 0; dim < view->rank; dim++) {
        dims[dim] = next_number(at, text, 1, OSH_MAX_ELEMENTS);
        for (int64_t left = next_number(at, text, 1, dims[dim]), end = 0; left; left--) {
            int64_t begin = next_number(at, text, end, dims[dim]);
            end = begin + next_number(at, text, 1, dims[dim] - begin);
            OSH_PUSH(arena, &runs[dim], (osh_run){begin, end - begin});
        }
    }
    int64_t elements = osh_checked_elements(&at->skeleton->reader, dims, (size_t)view->rank, "a part");
    if ((uint64_t)elements * (uint64_t)osh_dtype_bits(view->type) != 8 * view->size ||
        (view->rows_in_bytes && dims[view->rank - 1] * osh_dtype_bits(view->type) % 8))
        damaged(at);
    return runs;
}

// The reverse of osh_part_gather, into bytes that start as zeros.
static void scatter(const osh_part *part, const uint8_t *held, uint8_t *whole) {
    osh_cursor cursor;
    osh_cursor_start(&cursor, part, 0, part->size);
    for (osh_piece piece; osh_cursor_next(&cursor, &piece);) {
        uint64_t bytes = (piece.from | piece.to) % 8 ? 0 : piece.length / 8;
        memcpy(whole + piece.from / 8, held + piece.to / 8, bytes);
        for (uint64_t bit = 8 * bytes; bit < piece.length; bit++)
            whole[(piece.from + bit) / 8] |=
                (uint8_t)((held[(piece.to + bit) / 8] >> (piece.to + bit) % 8 & 1) << (piece.from + bit) % 8);
    }
}

typedef struct held_part {
    osh_part part;
    const osh_weight *held;
} held_part;

// The memory is spent only once the ranks are known to hold that much.
static const void *join_parts(merger *at, osh_arena *arena, const Onnx__TensorProto *tensor, size_t size) {
    OSH_LIST(held_part) parts = {0};
    size_t total = 0;
    for (size_t i = 0; i < tensor->n_external_data; i++) {
        const char *text = osh_or_empty(tensor->external_data[i]->value);
        int rank = (int)next_number(at, &text, 0, OSH_MAX_RANKS - 1);
        osh_weight *view = OSH_COPY(arena, osh_weight, &(osh_weight){.size = size}, 1);
        const osh_runs *runs = read_runs(at, arena, &text, view);
        osh_part part = osh_part_new(arena, view, runs);
        const stored_tensor *stored = osh_name_get(open_rank(at, rank), text);
        const osh_weight *held = stored ? osh_read_present(&stored->file->reader, stored->tensor, text) : NULL;
        if (!held || held->size != part.size || stored->tensor->data_type != tensor->data_type)
            osh_fail(arena, "%s no longer holds its part of '%s'",
                     stored ? stored->file->reader.source.path : osh_format(arena, "rank %d", rank), text);
        OSH_PUSH(arena, &parts, (held_part){part, held});
        total += held->size;
    }
    if (total < size)
        damaged(at);
    uint8_t *whole = OSH_NEW(arena, uint8_t, size);
    OSH_EACH (each, parts) {
        const osh_weight *held = each->held;
        scatter(&each->part, held->bytes, whole);
        osh_release_pages(osh_record_of_weight(held).file, held->bytes, (const uint8_t *)held->bytes + held->size);
    }
    return whole;
}

static size_t size_of(const merger *at, const Onnx__TensorProto *tensor) {
    int64_t elements =
        osh_checked_elements(&at->skeleton->reader, tensor->dims, tensor->n_dims, osh_or_empty(tensor->name));
    if (tensor->data_type < 0 || tensor->data_type >= OSH_DTYPE_COUNT)
        damaged(at);
    return ((size_t)elements * (size_t)osh_dtype_bits((osh_dtype)tensor->data_type) + 7) / 8;
}

static bool has_parts(const Onnx__TensorProto *tensor) {
    return tensor->n_external_data && !strcmp(osh_or_empty(tensor->external_data[0]->key), OSH_PART_KEY);
}

static void restore(merger *at, Onnx__TensorProto *tensor, const char *name, const osh_weight *trained) {
    if (!trained && !has_parts(tensor) && !tensor->segment)
        return;
    size_t size = size_of(at, tensor);
    if (trained && ((int32_t)trained->type != tensor->data_type || (size_t)trained->rank != tensor->n_dims ||
                    (trained->rank && memcmp(trained->dims, tensor->dims, tensor->n_dims * sizeof(int64_t)) != 0)))
        osh_fail(at->arena, "the checkpoint is of another model: its '%s' has another type or shape", name);
    bool external = at->data.file && size > LARGEST_INLINE;
    osh_arena *arena = external ? osh_arena_child(at->arena) : at->arena;
    const void *bytes = trained             ? trained->bytes
                        : has_parts(tensor) ? join_parts(at, arena, tensor, size)
                                            : osh_read_present(&at->skeleton->reader, tensor, name)->bytes;
    if (!external) {
        osh_fill_tensor(tensor, bytes, size);
        return;
    }
    osh_store_tensor(at->arena, &at->data, tensor, bytes, size);
    osh_arena_free(arena);
}

static void open_skeleton(merger *at) {
    at->skeleton = open_model(at, OSH_SKELETON_FILE);
    Onnx__ModelProto *model = at->skeleton->model;
    const char *mark = metadata(model, OSH_SKELETON_KEY), *space = strchr(mark, ' ');
    if (!space)
        damaged(at);
    if (strncmp(mark, OSH_SKELETON_VERSION " ", sizeof OSH_SKELETON_VERSION) != 0)
        osh_fail(at->arena, "%s has format version %.*s, and this onnxshard reads version " OSH_SKELETON_VERSION,
                 at->skeleton->reader.source.path, (int)(space - mark), mark);
    at->id = space + 1;
    model->n_metadata_props--;
}

void osh_merge_partition(osh_arena *arena, const char *folder, const osh_map *trained, const char *path) {
    merger at = {arena, folder};
    open_skeleton(&at);
    osh_found_tensors found = osh_find_tensors(arena, at.skeleton->model);
    double total = 0;
    OSH_EACH (each, found)
        total += (double)size_of(&at, each->tensor);
    osh_draft_file *file = osh_draft_begin(arena, path);
    if (total > LARGEST_SINGLE_FILE) {
        at.data.path = osh_format(arena, "%s.data", path);
        at.data.file = osh_draft_begin(arena, at.data.path);
    }
    OSH_EACH (each, found)
        restore(&at, each->tensor, osh_or_empty(each->name), each->name ? osh_name_get(trained, each->name) : NULL);
    ProtobufCBinaryData bytes = osh_pack(arena, &at.skeleton->model->base);
    osh_draft_append(file, bytes.data, bytes.len);
    osh_draft_commit_with_data(file, at.data.file);
}
