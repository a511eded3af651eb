// How the files of a rank folder say which partition they belong to; see docs/format.md.
#ifndef OSH_SUPPORT_PARTITION_ID_H
#define OSH_SUPPORT_PARTITION_ID_H

#include "support/arena.h"

#define OSH_ID_KEY "onnxshard.id"
#define OSH_DATA_MARK OSH_ID_KEY "="
#define OSH_DATA_FILE "rank%d.onnx.data"
enum { OSH_ID_LENGTH = 16 };

// Fails if the rank's data file ends with another id. It need not exist, nor end with one.
void osh_check_data_id(osh_arena *arena, const char *folder, int rank, const char *id);

#endif
