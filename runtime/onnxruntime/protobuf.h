// Small files and protobuf messages, held in an arena.
#ifndef OSH_RUNTIME_PROTO_H
#define OSH_RUNTIME_PROTO_H

#include "support/arena.h"

#include <onnx-ml.pb-c.h>

// Maps a regular file until the arena is freed.
ProtobufCBinaryData osh_proto_map(osh_arena *arena, const char *path);
// NULL if the bytes are no such message.
void *osh_proto_unpack(osh_arena *arena, const ProtobufCMessageDescriptor *type, ProtobufCBinaryData bytes);
ProtobufCBinaryData osh_proto_pack(osh_arena *arena, const void *message);
// As a model of opset 17.
ProtobufCBinaryData osh_proto_pack_graph(osh_arena *arena, Onnx__GraphProto *graph);
// An empty message.
void *osh_proto_new(osh_arena *arena, const ProtobufCMessageDescriptor *type);
Onnx__NodeProto *osh_proto_node(osh_arena *arena, const char *op, const char *first, const char *second,
                                const char *output);
// Adds an attribute, whose value the caller sets.
Onnx__AttributeProto *osh_proto_attribute(osh_arena *arena, Onnx__NodeProto *node, const char *name,
                                          Onnx__AttributeProto__AttributeType type);
// Nesting is not bounded, so the model must be one that ONNX Runtime has loaded. The result has a graph.
Onnx__ModelProto osh_proto_model(osh_arena *arena, ProtobufCBinaryData bytes);
// Such a model, with each of `names` that one of its nodes makes as a further output.
ProtobufCBinaryData osh_proto_expose(osh_arena *arena, ProtobufCBinaryData bytes, const char *const *names, int count);

#endif
