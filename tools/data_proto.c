#include "tools/data_proto.h"

#include "runtime/session/datum.h"
#include "support/recognize.h"
#include "support/text.h"

#include <container.pb-c.h>
#include <string.h>

typedef ProtobufCBinaryData bytes;

typedef struct reader {
    osh_arena *arena;
    const char *path;
    const char *name; // the first that the file gives
} reader;

static void *unpack(const reader *in, const ProtobufCMessageDescriptor *type, bytes source, const char *expected) {
    void *message = osh_proto_unpack(in->arena, type, source);
    if (!message) {
        osh_refuse_placeholder(in->arena, in->path);
        osh_fail(in->arena, "%s is not an ONNX %s", in->path, expected);
    }
    return message;
}

// Typed fields hold each element, or each byte of packed ones, in the low end of a wider number.
static bytes narrowed(osh_arena *arena, const void *numbers, size_t count, size_t from, size_t to) {
    uint8_t *data = osh_alloc(arena, count, to);
    for (size_t i = 0; i < count; i++)
        memcpy(data + i * to, (const char *)numbers + i * from, OSH_MIN(from, to));
    return (bytes){count * to, data};
}

static bytes elements_of(osh_arena *arena, const Onnx__TensorProto *tensor) {
    size_t size = (size_t)(osh_dtype_bits(tensor->data_type) + 7) / 8;
    if (tensor->data_type == OSH_STRING) {
        char **strings = OSH_NEW(arena, char *, tensor->n_string_data);
        for (size_t i = 0; i < tensor->n_string_data; i++) {
            bytes string = tensor->string_data[i];
            if (string.len && memchr(string.data, 0, string.len))
                osh_fail(arena, "a string with a NUL byte cannot pass through ONNX Runtime's C API");
            strings[i] = osh_format(arena, "%.*s", (int)string.len, string.len ? (const char *)string.data : "");
        }
        return (bytes){tensor->n_string_data * sizeof *strings, (uint8_t *)strings};
    }
    if (tensor->raw_data.len)
        return tensor->raw_data;
    if (tensor->n_float_data)
        return (bytes){tensor->n_float_data * sizeof(float), (uint8_t *)tensor->float_data};
    if (tensor->n_double_data)
        return (bytes){tensor->n_double_data * sizeof(double), (uint8_t *)tensor->double_data};
    if (tensor->n_int64_data)
        return narrowed(arena, tensor->int64_data, tensor->n_int64_data, sizeof(int64_t), size);
    if (tensor->n_uint64_data)
        return narrowed(arena, tensor->uint64_data, tensor->n_uint64_data, sizeof(uint64_t), size);
    return narrowed(arena, tensor->int32_data, tensor->n_int32_data, sizeof(int32_t), size);
}

static osh_datum read_tensor(reader *in, bytes source) {
    const Onnx__TensorProto *proto = unpack(in, &onnx__tensor_proto__descriptor, source, "tensor");
    in->name = in->name ? in->name : proto->name;
    if (proto->data_type <= OSH_UNTYPED || proto->data_type >= OSH_DTYPE_COUNT)
        osh_fail(in->arena, "%s is not an ONNX tensor: it has no known element type", in->path);
    if (proto->n_external_data)
        osh_fail(in->arena, "%s keeps its data in another file, which an input may not", in->path);
    bytes elements = elements_of(in->arena, proto);
    osh_datum tensor = {OSH_DATUM_TENSOR, proto->data_type, (int64_t)proto->n_dims, proto->dims, elements.data};
    if (elements.len != osh_datum_size(in->arena, &tensor))
        osh_fail(in->arena, "%s holds too %s data for %s", in->path,
                 elements.len < osh_datum_size(in->arena, &tensor) ? "little" : "much",
                 osh_datum_describe(in->arena, &tensor));
    return tensor;
}

// The file has each value as a tensor of its own.
static osh_datum read_map(reader *in, bytes source) {
    osh_arena *arena = in->arena;
    const Osh__Map *proto = unpack(in, &osh__map__descriptor, source, "map");
    const Osh__Container *values = unpack(in, &osh__container__descriptor, proto->values, "map");
    in->name = in->name ? in->name : proto->name ? proto->name : "";
    Onnx__TensorProto keys = {.data_type = proto->key_type == OSH_STRING ? OSH_STRING : OSH_INT64,
                              .n_string_data = proto->n_string_keys,
                              .string_data = proto->string_keys,
                              .n_int64_data = proto->n_keys,
                              .int64_data = proto->keys};
    int64_t count = (int64_t)values->n_tensors;
    if (values->n_tensors != (keys.data_type == OSH_STRING ? proto->n_string_keys : proto->n_keys))
        osh_fail(arena, "%s is not an ONNX map with a value for each key", in->path);
    osh_datum *halves = OSH_NEW(arena, osh_datum, 2);
    halves[1] = osh_datum_tensor(arena, count ? read_tensor(in, values->tensors[0]).type : OSH_FLOAT32, &count, 1);
    halves[0] = (osh_datum){OSH_DATUM_TENSOR, keys.data_type, 1, halves[1].shape, elements_of(arena, &keys).data};
    for (size_t i = 0; i < values->n_tensors; i++) {
        osh_datum value = read_tensor(in, values->tensors[i]);
        size_t size = osh_datum_size(arena, &value);
        if (value.type != halves[1].type || size * values->n_tensors != osh_datum_size(arena, &halves[1]))
            osh_fail(arena, "%s is not an ONNX map of scalars of one type", in->path);
        memcpy((char *)halves[1].data + i * size, value.data, size);
    }
    return (osh_datum){OSH_DATUM_MAP, .count = 2, .data = halves};
}

static osh_datum read_datum(reader *in, bytes source, osh_datum_kind kind, bool optional) {
    if (kind == OSH_DATUM_MAP)
        return read_map(in, source);
    if (kind != OSH_DATUM_SEQUENCE && !optional)
        return read_tensor(in, source);
    const Osh__Container *proto = unpack(in, &osh__container__descriptor, source, optional ? "optional" : "sequence");
    in->name = in->name ? in->name : proto->name ? proto->name : "";
    if (proto->base.n_unknown_fields || (proto->n_maps && (optional || proto->n_tensors)) ||
        (proto->n_sequences && !optional))
        osh_fail(in->arena, "%s is not an ONNX %s", in->path, optional ? "optional" : "sequence of tensors");
    if (optional && proto->n_sequences)
        return read_datum(in, proto->sequences[0], OSH_DATUM_SEQUENCE, false);
    if (optional)
        return proto->n_tensors ? read_tensor(in, proto->tensors[0]) : (osh_datum){0};
    size_t count = proto->n_tensors + proto->n_maps;
    osh_datum *items = OSH_NEW(in->arena, osh_datum, count);
    for (size_t i = 0; i < count; i++)
        items[i] = proto->n_maps ? read_map(in, proto->maps[i]) : read_tensor(in, proto->tensors[i]);
    return osh_datum_sequence(items, (int64_t)count);
}

osh_datum osh_read_data_file(osh_arena *arena, const char *path, const osh_value_info *port, const char **name) {
    reader in = {arena, path};
    osh_datum datum = read_datum(&in, osh_proto_map(arena, path), port->kind, port->optional);
    *name = in.name;
    return datum;
}

static bytes *as_bytes(osh_arena *arena, const osh_datum *strings) {
    size_t count = osh_datum_elements(arena, strings);
    bytes *result = OSH_NEW(arena, bytes, count);
    for (size_t i = 0; i < count; i++) {
        char *string = ((char *const *)strings->data)[i];
        result[i] = (bytes){strlen(string), (uint8_t *)string};
    }
    return result;
}

static bytes encode(osh_arena *arena, const osh_datum *item);

static void *tensor_message(osh_arena *arena, const osh_datum *tensor, const char *name) {
    Onnx__TensorProto proto = ONNX__TENSOR_PROTO__INIT;
    proto.name = (char *)name;
    proto.has_data_type = true, proto.data_type = tensor->type;
    proto.n_dims = (size_t)tensor->count, proto.dims = (int64_t *)tensor->shape;
    if (tensor->type == OSH_STRING) {
        proto.n_string_data = osh_datum_elements(arena, tensor);
        proto.string_data = as_bytes(arena, tensor);
    } else {
        proto.has_raw_data = true;
        proto.raw_data = (bytes){osh_datum_size(arena, tensor), tensor->data ? (uint8_t *)tensor->data : (uint8_t *)""};
    }
    return OSH_COPY(arena, Onnx__TensorProto, &proto, 1);
}

static void *map_message(osh_arena *arena, const osh_datum *map, const char *name) {
    const osh_datum *keys = osh_datum_items(map), *values = keys + 1;
    size_t count = osh_datum_elements(arena, keys);
    osh_datum *scalars = OSH_NEW(arena, osh_datum, count);
    for (size_t i = 0; i < count; i++) {
        scalars[i] = (osh_datum){OSH_DATUM_TENSOR, values->type};
        scalars[i].data = (const char *)values->data + i * osh_datum_size(arena, &scalars[i]);
    }
    osh_datum sequence = osh_datum_sequence(scalars, (int64_t)count);
    Osh__Map proto = OSH__MAP__INIT;
    proto.name = (char *)name;
    proto.has_key_type = true, proto.key_type = keys->type;
    if (keys->type == OSH_STRING)
        proto.n_string_keys = count, proto.string_keys = as_bytes(arena, keys);
    else
        proto.n_keys = count, proto.keys = (int64_t *)keys->data;
    proto.has_values = true, proto.values = encode(arena, &sequence);
    return OSH_COPY(arena, Osh__Map, &proto, 1);
}

// A sequence, or with at most one item an optional.
static void *container_message(osh_arena *arena, const osh_datum *items, size_t count, const char *name) {
    bytes *encoded = OSH_NEW(arena, bytes, count);
    for (size_t i = 0; i < count; i++)
        encoded[i] = encode(arena, &items[i]);
    Osh__Container proto = OSH__CONTAINER__INIT;
    proto.name = (char *)name;
    proto.has_kind = true;
    if (count && items->kind == OSH_DATUM_SEQUENCE)
        proto.kind = OSH__CONTAINER__KIND__SEQUENCE, proto.n_sequences = count, proto.sequences = encoded;
    else if (count && items->kind == OSH_DATUM_MAP)
        proto.kind = OSH__CONTAINER__KIND__MAP, proto.n_maps = count, proto.maps = encoded;
    else
        proto.kind = OSH__CONTAINER__KIND__TENSOR, proto.n_tensors = count, proto.tensors = encoded;
    return OSH_COPY(arena, Osh__Container, &proto, 1);
}

static void *message_of(osh_arena *arena, const osh_datum *datum, const char *name) {
    if (datum->kind == OSH_DATUM_TENSOR)
        return tensor_message(arena, datum, name);
    if (datum->kind == OSH_DATUM_MAP)
        return map_message(arena, datum, name);
    return container_message(arena, osh_datum_items(datum), (size_t)datum->count, name);
}

static bytes encode(osh_arena *arena, const osh_datum *item) {
    return osh_proto_pack(arena, message_of(arena, item, NULL));
}

const ProtobufCMessage *osh_datum_message(osh_arena *arena, const osh_value_info *port, const osh_datum *datum) {
    return port->optional ? container_message(arena, datum, datum->kind != OSH_DATUM_ABSENT, port->name)
                          : message_of(arena, datum, port->name);
}
