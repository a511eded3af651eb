// One .pb file of ONNX's test data: a tensor, a sequence, a map or an optional, as its port says.
#ifndef OSH_TOOLS_DATA_PROTO_H
#define OSH_TOOLS_DATA_PROTO_H

#include "runtime/onnxruntime/protobuf.h"
#include "runtime/session/manifest.h"

// Sets `name` to the one that the file gives, which may be empty or NULL.
osh_datum osh_read_data_file(osh_arena *arena, const char *path, const osh_value_info *port, const char **name);
// A tensor's message refers to its data, so that it can be written with no copy.
const ProtobufCMessage *osh_datum_message(osh_arena *arena, const osh_value_info *port, const osh_datum *datum);

#endif
