#include "runtime/onnxruntime/protobuf.h"

#include "support/file.h"
#include "support/map.h"

ProtobufCBinaryData osh_proto_map(osh_arena *arena, const char *path) {
    osh_file file;
    const char *problem = osh_map_file(arena, path, &file);
    if (problem)
        osh_fail(arena, "cannot read %s: %s", path, problem);
    return (ProtobufCBinaryData){file.size, (uint8_t *)file.bytes};
}

static void free_message(void *message) {
    protobuf_c_message_free_unpacked(message, NULL);
}

void *osh_proto_unpack(osh_arena *arena, const ProtobufCMessageDescriptor *type, ProtobufCBinaryData bytes) {
    ProtobufCMessage *message = protobuf_c_message_unpack(type, NULL, bytes.len, bytes.data);
    if (message)
        osh_arena_defer(arena, free_message, message);
    return message;
}

ProtobufCBinaryData osh_proto_pack(osh_arena *arena, const void *message) {
    uint8_t *bytes = OSH_NEW(arena, uint8_t, protobuf_c_message_get_packed_size(message));
    return (ProtobufCBinaryData){protobuf_c_message_pack(message, bytes), bytes};
}

ProtobufCBinaryData osh_proto_pack_graph(osh_arena *arena, Onnx__GraphProto *graph) {
    Onnx__OperatorSetIdProto *opset = osh_proto_new(arena, &onnx__operator_set_id_proto__descriptor);
    opset->has_version = true, opset->version = 17;
    Onnx__ModelProto model = ONNX__MODEL_PROTO__INIT;
    model.has_ir_version = true, model.ir_version = 8;
    model.opset_import = &opset, model.n_opset_import = 1;
    model.graph = graph;
    return osh_proto_pack(arena, &model);
}

void *osh_proto_new(osh_arena *arena, const ProtobufCMessageDescriptor *type) {
    void *message = osh_alloc(arena, 1, type->sizeof_message);
    protobuf_c_message_init(type, message);
    return message;
}

Onnx__NodeProto *osh_proto_node(osh_arena *arena, const char *op, const char *first, const char *second,
                                const char *output) {
    Onnx__NodeProto *node = osh_proto_new(arena, &onnx__node_proto__descriptor);
    const char *names[] = {output, first, second};
    node->op_type = (char *)op;
    node->output = OSH_COPY(arena, char *, (const void *)names, 3);
    node->n_output = 1;
    node->input = node->output + 1;
    node->n_input = (size_t) !!first + !!second;
    return node;
}

Onnx__AttributeProto *osh_proto_attribute(osh_arena *arena, Onnx__NodeProto *node, const char *name,
                                          Onnx__AttributeProto__AttributeType type) {
    Onnx__AttributeProto *attribute = osh_proto_new(arena, &onnx__attribute_proto__descriptor);
    attribute->name = (char *)name;
    attribute->has_type = true;
    attribute->type = type;
    attribute->has_i = type == ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__INT;
    attribute->has_f = type == ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__FLOAT;
    Onnx__AttributeProto **all = OSH_NEW(arena, Onnx__AttributeProto *, node->n_attribute + 1);
    for (size_t i = 0; i < node->n_attribute; i++)
        all[i] = node->attribute[i];
    all[node->n_attribute++] = attribute;
    node->attribute = all;
    return attribute;
}

Onnx__ModelProto osh_proto_model(osh_arena *arena, ProtobufCBinaryData bytes) {
    const Onnx__ModelProto *model = osh_proto_unpack(arena, &onnx__model_proto__descriptor, bytes);
    if (!model || !model->graph)
        osh_fail(arena, "the model is not in ONNX's binary format");
    return *model;
}

ProtobufCBinaryData osh_proto_expose(osh_arena *arena, ProtobufCBinaryData bytes, const char *const *names, int count) {
    Onnx__ModelProto model = osh_proto_model(arena, bytes);
    Onnx__GraphProto graph = *model.graph;
    osh_map hidden = {0};
    for (size_t n = 0; n < graph.n_node; n++)
        for (size_t i = 0; i < graph.node[n]->n_output; i++)
            *osh_name_slot(arena, &hidden, graph.node[n]->output[i]) = graph.node[n];
    graph.output = OSH_NEW(arena, Onnx__ValueInfoProto *, graph.n_output + (size_t)count);
    for (size_t i = 0; i < graph.n_output; i++) {
        graph.output[i] = model.graph->output[i];
        *osh_name_slot(arena, &hidden, graph.output[i]->name) = NULL;
    }
    // A bare output would hide what the graph declares about the tensor.
    osh_map declared = {0};
    for (size_t i = 0; i < graph.n_value_info; i++)
        if (graph.value_info[i]->name)
            *osh_name_slot(arena, &declared, graph.value_info[i]->name) = graph.value_info[i];
    for (int i = 0; i < count; i++) {
        if (!*names[i] || !osh_name_get(&hidden, names[i]))
            continue;
        *osh_name_slot(arena, &hidden, names[i]) = NULL;
        Onnx__ValueInfoProto *output = osh_name_get(&declared, names[i]);
        if (!output) {
            output = osh_proto_new(arena, &onnx__value_info_proto__descriptor);
            output->name = (char *)names[i];
        }
        graph.output[graph.n_output++] = output;
    }
    model.graph = &graph;
    return osh_proto_pack(arena, &model);
}
