// Inputs in an archive that numpy.savez or numpy.savez_compressed wrote.
#ifndef OSH_TOOLS_NPZ_H
#define OSH_TOOLS_NPZ_H

#include "runtime/session/manifest.h"

// One datum per port. An array goes to the port of its name, or if it is called arr_N to port N.
osh_datum *osh_read_npz(osh_arena *arena, const char *path, const osh_value_info *ports, int count);

#endif
