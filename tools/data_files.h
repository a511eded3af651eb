// Folders in ONNX's test-data layout.
#ifndef OSH_TOOLS_DATA_FILES_H
#define OSH_TOOLS_DATA_FILES_H

#include "runtime/session/manifest.h"

// One datum per port, from STEM_0.pb, STEM_1.pb, ... A file goes to the port that it names, or with no name to the
// port of its number. `stem` is "input" or "output".
osh_datum *osh_read_data(osh_arena *arena, const char *folder, const char *stem, const osh_value_info *ports,
                         int count);
// The same for inputs, or from a .npz file.
osh_datum *osh_read_inputs(osh_arena *arena, const char *folder, const osh_value_info *ports, int count);
// Replaces the folder's STEM_N.pb in one step. If it has other files, which stay, STEM_0.pb is
// the first to go and the last to come. Only a new one may get inputs that are left to their defaults.
void osh_write_data(osh_arena *outer, const char *path, const char *stem, const osh_value_info *ports,
                    const osh_datum *datums, int count);

#endif
