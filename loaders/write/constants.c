// A rank's constants, as initializers: small ones inline, and large ones in its data file.
#include "loaders/write/writer.h"
#include "support/text.h"

#include <assert.h>
#include <string.h>

enum {
    LARGEST_INLINE = 4096, // ONNX Runtime's shape inference reads inline tensors only
    PAGE = 4096,
    CACHE_LINE = 64,
    PAGE_ALIGNED_FROM = 16 * PAGE,
};

void osh_require_data(osh_arena *arena, const osh_weight *weight) {
    const osh_file *file = osh_record_of_weight(weight).file;
    if (file && !file->bytes)
        osh_fail(arena, "the model's weights are missing: there is no file '%s'", file->path);
}

static osh_runs *held_runs(const osh_rank_writer *out, const osh_value *value) {
    const osh_weight *weight = value->weight;
    osh_runs *runs = OSH_NEW(out->arena, osh_runs, weight->rank);
    for (int dim = 0; dim < weight->rank; dim++)
        runs[dim] = osh_held_runs(out->arena, value->steps, dim, weight->dims[dim], out->coords);
    return runs;
}

typedef OSH_LIST(int64_t) words;

// Equal for two constants only if they are stored alike.
static void describe_constant(const osh_rank_writer *out, const osh_value *value, words *key) {
    const osh_weight *weight = value->weight;
    OSH_PUSH(out->arena, key, weight ? (int64_t)(intptr_t)(weight->bytes ? weight->bytes : weight) : 0);
    if (!weight) {
        OSH_PUSH(out->arena, key, (int64_t)value->type << 8 | value->rank);
        for (int i = 0; i < value->rank; i++)
            OSH_PUSH(out->arena, key, value->dims[i]->id);
        for (int i = osh_contents_count(value); i--;)
            OSH_PUSH(out->arena, key, value->contents[i]->id);
        return;
    }
    OSH_PUSH(out->arena, key, (int64_t)weight->type << 1 | weight->rows_in_bytes);
    const osh_runs *runs = held_runs(out, value);
    for (int dim = 0; dim < weight->rank; dim++) {
        OSH_PUSH(out->arena, key, weight->dims[dim]);
        OSH_PUSH(out->arena, key, runs[dim].count);
        OSH_EACH (run, runs[dim]) {
            OSH_PUSH(out->arena, key, run->begin);
            OSH_PUSH(out->arena, key, run->length);
        }
    }
}

static void note_uses(const osh_rank_writer *out, const osh_values *values, const osh_graph *user,
                      const osh_graph **homes) {
    OSH_EACH (value, *values) {
        const osh_value *stored = *value ? out->stored_as[(*value)->id] : NULL;
        if (stored)
            homes[stored->id] = !homes[stored->id] || homes[stored->id] == user ? user : out->graph;
    }
}

// ONNX Runtime fuses and repacks best around a graph's own initializers, so a body of the top graph stores the
// constants that only it uses. A body of one node has nothing to fuse.
static void find_homes(const osh_rank_writer *out, const osh_graph *graph, const osh_graph *user,
                       const osh_graph **homes) {
    OSH_EACH (node, graph->nodes) {
        note_uses(out, &(*node)->inputs, user, homes);
        OSH_EACH (attr, (*node)->attrs)
            if (attr->kind == OSH_ATTR_GRAPH)
                find_homes(out, attr->graph, graph == out->graph && attr->graph->nodes.count > 1 ? attr->graph : user,
                           homes);
    }
    note_uses(out, &graph->outputs, user, homes);
}

static void place_constants(osh_rank_writer *out) {
    const osh_graph **homes = OSH_NEW(out->arena, const osh_graph *, out->all.values.count);
    find_homes(out, out->graph, out->graph, homes);
    OSH_EACH (value, out->all.values) {
        if (out->stored_as[(*value)->id] != *value)
            continue;
        void **slot = osh_map_slot(out->arena, &out->stored_in, (const void *)&homes[(*value)->id], sizeof(void *));
        osh_values *stored = *slot = *slot ? *slot : OSH_NEW(out->arena, osh_values, 1);
        OSH_PUSH(out->arena, stored, *value);
    }
}

void osh_find_constants(osh_rank_writer *out) {
    out->stored_as = OSH_NEW(out->arena, const osh_value *, out->all.values.count);
    osh_map firsts = {0};
    words key = {0};
    OSH_EACH (value, out->all.values) {
        if ((*value)->producer || !osh_is_constant(*value))
            continue;
        key.count = 0;
        describe_constant(out, *value, &key);
        void **first = osh_map_slot(out->arena, &firsts, key.items, (size_t)key.count * sizeof *key.items);
        out->stored_as[(*value)->id] = *first = *first ? *first : *value;
    }
    place_constants(out);
}

static int64_t *held_dims(const osh_rank_writer *out, const osh_value *value, const osh_runs *runs) {
    assert(value->rank == value->weight->rank);
    int64_t *dims = OSH_NEW(out->arena, int64_t, value->rank);
    for (int dim = 0; dim < value->rank; dim++) {
        OSH_EACH (run, runs[dim])
            dims[dim] += run->length;
        assert(!osh_is_const(value->dims[dim]) || osh_is(value->dims[dim], dims[dim]));
    }
    return dims;
}

// Where an index of the whole dimension lies in the part, or -1.
static int64_t held_index(const osh_runs *runs, int64_t index) {
    int64_t before = 0;
    OSH_EACH (run, *runs) {
        if (index >= run->begin && index < run->begin + run->length)
            return before + index - run->begin;
        before += run->length;
    }
    return -1;
}

// The flat position in the part of a sparse tensor's `i`th value, or -1.
static int64_t held_position(const osh_weight *sparse, const osh_runs *runs, const int64_t *dims, int64_t i) {
    const osh_weight *indices = osh_record_of_weight(sparse).indices;
    double index = 0;
    if (indices->rank == 1)
        osh_weight_read(indices, i, &index);
    int64_t flat = (int64_t)index, position = 0, stride = 1;
    for (int dim = sparse->rank; dim--; stride *= dims[dim], flat /= sparse->dims[dim]) {
        if (indices->rank == 2)
            osh_weight_read(indices, i * sparse->rank + dim, &index);
        int64_t local = held_index(&runs[dim], indices->rank == 2 ? (int64_t)index : flat % sparse->dims[dim]);
        if (local < 0)
            return -1;
        position += local * stride;
    }
    return position;
}

static Onnx__SparseTensorProto *encode_sparse(osh_rank_writer *out, const osh_value *value) {
    osh_arena *arena = out->arena;
    const osh_weight *source = osh_record_of_weight(value->weight).values;
    const osh_runs *runs = held_runs(out, value);
    Onnx__SparseTensorProto *sparse = OSH_MESSAGE(arena, Onnx__SparseTensorProto, ONNX__SPARSE_TENSOR_PROTO__INIT);
    sparse->n_dims = (size_t)value->rank;
    sparse->dims = held_dims(out, value, runs);
    size_t width = (size_t)osh_dtype_bits(source->type) / 8, kept = 0;
    uint8_t *values = OSH_NEW(arena, uint8_t, source->size);
    int64_t *positions = OSH_NEW(arena, int64_t, source->dims[0] + 1), *count = OSH_NEW(arena, int64_t, 1);
    for (int64_t i = 0; i < source->dims[0]; i++) {
        positions[kept] = held_position(value->weight, runs, sparse->dims, i);
        if (positions[kept] >= 0)
            memcpy(values + kept++ * width, (const uint8_t *)source->bytes + (size_t)i * width, width);
    }
    *count = (int64_t)kept;
    sparse->values = osh_encode_weight(arena, &(osh_weight){source->type, 1, count, values, kept * width});
    sparse->indices = osh_encode_weight(arena, &(osh_weight){OSH_INT64, 1, count, positions, kept * sizeof(int64_t)});
    return sparse;
}

static void store_externally(osh_rank_writer *out, const osh_weight *weight, const osh_runs *runs,
                             Onnx__TensorProto *tensor) {
    osh_writer *writer = out->writer;
    osh_part part = osh_part_new(writer->batch, weight, runs);
    uint64_t alignment = part.size >= PAGE_ALIGNED_FROM ? PAGE : CACHE_LINE;
    uint64_t offset = (out->data_size + alignment - 1) / alignment * alignment;
    out->data_size = offset + part.size;
    OSH_PUSH(writer->batch, &writer->transfers, (osh_copy_task){part, out->data_file, offset});
    writer->batch_size += 4 * sizeof(osh_copy_task);
    for (int dim = 0; dim < weight->rank; dim++)
        writer->batch_size += sizeof(osh_part_dim) + (size_t)runs[dim].count * sizeof(osh_run);

    osh_refer_to_file(out->arena, tensor, out->data_file, offset, part.size);
}

static uint8_t *gather(osh_rank_writer *out, const osh_part *part) {
    uint8_t *bytes = OSH_NEW(out->arena, uint8_t, part->size);
    if (part->size) {
        osh_part_gather(part, 0, part->size, bytes);
        osh_span span = osh_part_span(part, 0, part->size);
        osh_extend_trail(&out->writer->trail, part->file, span.begin, span.end);
    }
    return bytes;
}

// Streaming happens after the rank's arena is freed, and with it any constant that was created for this rank.
static bool can_stream(const osh_writer *writer, const osh_weight *weight) {
    return !writer->partition->memory &&
           (osh_record_of_weight(weight).file ||
            osh_map_get(&writer->partition_weights, (const void *)&weight, sizeof(void *)));
}

static Onnx__TensorProto *encode_dense(osh_rank_writer *out, const osh_value *value, const char *name) {
    const osh_weight *weight = value->weight;
    const osh_runs *runs = held_runs(out, value);
    osh_part part = osh_part_new(out->arena, weight, runs);
    int64_t *dims = held_dims(out, value, runs);
    osh_weight held = {weight->type, weight->rank, dims, .loaded = weight->loaded};
    if (weight->rows_in_bytes) {
        held.type = OSH_UINT8;
        dims[held.rank - 1] = (dims[held.rank - 1] * osh_dtype_bits(weight->type) + 7) / 8;
    }
    Onnx__TensorProto *tensor = osh_encode_weight(out->arena, &held);
    tensor->name = (char *)name;
    osh_note_part(out, value, runs, name);
    if (weight->type == OSH_STRING) {
        tensor->n_string_data = part.size / sizeof *tensor->string_data;
        tensor->string_data = (ProtobufCBinaryData *)(void *)gather(out, &part);
    } else if (part.size > LARGEST_INLINE && can_stream(out->writer, weight)) {
        store_externally(out, weight, runs, tensor);
    } else {
        if ((out->inline_size += part.size) > INT32_MAX && out->writer->partition->memory)
            osh_fail(out->arena, "a model in memory or in MLIR holds 2 GiB at most; write a folder of ranks instead");
        tensor->has_raw_data = true;
        tensor->raw_data = (ProtobufCBinaryData){part.size, gather(out, &part)};
    }
    return tensor;
}

void osh_encode_constants(osh_rank_writer *out, const osh_graph *graph, Onnx__GraphProto *proto) {
    const osh_values *stored = osh_map_get(&out->stored_in, (const void *)&graph, sizeof(void *));
    stored = stored ? stored : OSH_NEW(out->arena, osh_values, 1);
    OSH_RESERVE(out->arena, proto, initializer, stored->count + graph->inputs.count);
    OSH_RESERVE(out->arena, proto, sparse_initializer, stored->count);
    OSH_EACH (input, graph->inputs) {
        osh_value first = **input;
        first.weight = first.initial;
        if (!first.weight)
            continue;
        if (osh_record_of_weight(first.weight).values)
            osh_fail(out->arena, "cannot train the sparse weight '%s'; --freeze it", first.name);
        OSH_ADD(proto, initializer, encode_dense(out, &first, first.name));
    }
    OSH_EACH (each, *stored) {
        const osh_value *value = *each;
        char *name = (char *)out->value_names[value->id];
        if (!value->weight) {
            const osh_weight *contents = osh_contents_weight(out->arena, value);
            assert(contents && "specializing leaves only constant contents");
            OSH_ADD(proto, initializer, osh_encode_weight(out->arena, contents))->name = name;
        } else if (osh_record_of_weight(value->weight).values) {
            OSH_ADD(proto, sparse_initializer, encode_sparse(out, value))->values->name = name;
        } else {
            osh_require_data(out->arena, value->weight);
            OSH_ADD(proto, initializer, encode_dense(out, value, name));
        }
    }
}
