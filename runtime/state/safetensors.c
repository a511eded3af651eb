#include "runtime/state/safetensors.h"

#include "runtime/onnxruntime/protobuf.h"
#include "support/draft.h"
#include "support/json.h"
#include "support/recognize.h"
#include "support/text.h"

#include <stdlib.h>
#include <string.h>

static const char METADATA[] = "__metadata__", VERSION_KEY[] = "onnxshard.checkpoint", VERSION[] = "1";
static const char *const TYPE_NAMES[OSH_DTYPE_COUNT] = {
    [OSH_FLOAT64] = "F64", [OSH_FLOAT32] = "F32", [OSH_FLOAT16] = "F16", [OSH_BFLOAT16] = "BF16", [OSH_INT64] = "I64",
    [OSH_INT32] = "I32",   [OSH_INT16] = "I16",   [OSH_INT8] = "I8",     [OSH_UINT64] = "U64",    [OSH_UINT32] = "U32",
    [OSH_UINT16] = "U16",  [OSH_UINT8] = "U8",    [OSH_BOOL] = "BOOL"};

bool osh_is_finite(osh_arena *arena, const osh_datum *tensor) {
    return tensor->kind != OSH_DATUM_TENSOR ||
           osh_view_is_finite(osh_view_bytes(tensor->data, osh_datum_size(arena, tensor)), (osh_dtype)tensor->type);
}

// Wider elements come first, so that every tensor is aligned with no gaps between them.
static osh_checkpoint widest_first(osh_arena *arena, const osh_checkpoint *checkpoint) {
    osh_checkpoint sorted = {0};
    OSH_EACH (saved, *checkpoint)
        if (saved->tensor.kind != OSH_DATUM_TENSOR || !TYPE_NAMES[saved->tensor.type])
            osh_fail(arena, "cannot save '%s', which is %s", saved->name, osh_datum_describe(arena, &saved->tensor));
    for (int bits = 64; bits >= 8; bits /= 2)
        OSH_EACH (saved, *checkpoint)
            if (osh_dtype_bits(saved->tensor.type) == bits)
                OSH_PUSH(arena, &sorted, *saved);
    return sorted;
}

static const char *describe(osh_arena *arena, const osh_checkpoint *checkpoint) {
    json_t *header = json_pack("{s{ss}}", METADATA, VERSION_KEY, VERSION);
    osh_own_json(arena, header);
    json_int_t offset = 0;
    OSH_EACH (saved, *checkpoint) {
        json_int_t end = offset + (json_int_t)osh_datum_size(arena, &saved->tensor);
        json_t *shape = json_array();
        int failed = 0;
        for (int64_t dim = 0; dim < saved->tensor.count; dim++)
            failed |= json_array_append_new(shape, json_integer(saved->tensor.shape[dim]));
        failed |= json_object_set_new(header, saved->name,
                                      json_pack("{sssos[II]}", "dtype", TYPE_NAMES[saved->tensor.type], "shape", shape,
                                                "data_offsets", offset, end));
        if (failed)
            osh_fail(arena, "out of memory");
        offset = end;
    }
    char *text = json_dumps(header, JSON_COMPACT);
    if (!text)
        osh_fail(arena, "out of memory");
    osh_arena_defer(arena, free, text);
    return osh_format(arena, "%s%*s", text, (int)(-strlen(text) % sizeof(uint64_t)), "");
}

void osh_checkpoint_write(osh_arena *arena, const char *path, const osh_checkpoint *checkpoint) {
    osh_checkpoint sorted = widest_first(arena, checkpoint);
    const char *header = describe(arena, &sorted);
    uint64_t length = strlen(header);
    osh_draft_file *file = osh_draft_begin(arena, path);
    osh_draft_append(file, &length, sizeof length);
    osh_draft_append(file, header, length);
    OSH_EACH (saved, sorted)
        osh_draft_append(file, saved->tensor.data, osh_datum_size(arena, &saved->tensor));
    osh_draft_commit(file);
}

// An absent datum unless the entry describes a tensor within the data.
static osh_datum read_tensor(osh_arena *arena, json_t *entry, const uint8_t *data, size_t size) {
    const char *type_name;
    json_t *dims, *dim;
    json_int_t begin, end;
    if (json_unpack(entry, "{sssos[II]}", "dtype", &type_name, "shape", &dims, "data_offsets", &begin, &end) ||
        !json_is_array(dims) || begin < 0 || end < begin || (uint64_t)end > size)
        return (osh_datum){0};
    int64_t *shape = OSH_NEW(arena, int64_t, json_array_size(dims));
    size_t index;
    json_array_foreach (dims, index, dim)
        shape[index] = json_is_integer(dim) ? json_integer_value(dim) : -1;
    osh_datum tensor = {OSH_DATUM_TENSOR, 0, (int64_t)json_array_size(dims), shape, data + begin};
    for (int type = 0; type < OSH_DTYPE_COUNT; type++)
        tensor.type = TYPE_NAMES[type] && !strcmp(TYPE_NAMES[type], type_name) ? type : tensor.type;
    bool fits = tensor.type && osh_datum_size(arena, &tensor) == (size_t)(end - begin) &&
                (uintptr_t)tensor.data % (uintptr_t)(osh_dtype_bits(tensor.type) / 8) == 0;
    return fits ? tensor : (osh_datum){0};
}

osh_checkpoint osh_checkpoint_read(osh_arena *arena, const char *path) {
    ProtobufCBinaryData file = osh_proto_map(arena, path);
    uint64_t length = UINT64_MAX;
    if (file.len >= sizeof length)
        memcpy(&length, file.data, sizeof length);
    bool has_header = file.len >= sizeof length && length <= file.len - sizeof length;
    json_t *header = has_header ? json_loadb((const char *)file.data + sizeof length, length, 0, NULL) : NULL, *entry;
    osh_own_json(arena, header);
    const char *version = json_string_value(json_object_get(json_object_get(header, METADATA), VERSION_KEY)), *name;
    if (!version) {
        osh_refuse_placeholder(arena, path);
        osh_fail(arena, "%s is not a checkpoint of onnxshard", path);
    }
    if (strcmp(version, VERSION) != 0)
        osh_fail(arena, "%s has format version %s, and this onnxshard reads version %s", path, version, VERSION);
    osh_checkpoint checkpoint = {0};
    size_t start = sizeof length + length;
    json_object_foreach (header, name, entry) {
        if (!strcmp(name, METADATA))
            continue;
        osh_saved saved = {name, read_tensor(arena, entry, file.data + start, file.len - start)};
        if (!saved.tensor.kind)
            osh_fail(arena, "%s is truncated or damaged at '%s'", path, name);
        OSH_PUSH(arena, &checkpoint, saved);
    }
    return checkpoint;
}
