// A snapshot folder: snapshot.json, plan.txt, and test_data_set_N/ in ONNX's test-data layout.
#ifndef OSH_TOOLS_SNAPSHOT_H
#define OSH_TOOLS_SNAPSHOT_H

#include "tools/cli.h"

typedef struct osh_snapshot {
    const char *path;
    OSH_LIST(osh_given_option) options;
    const char *outline;
    int set_count;
    const char *index;     // the path of its snapshot.json, if it was read
    bool has_given_inputs; // as opposed to made-up ones
} osh_snapshot;

bool osh_snapshot_exists(osh_arena *arena, const char *path);
osh_snapshot osh_read_snapshot(osh_arena *arena, const char *path);
const char *osh_snapshot_set(osh_arena *arena, const osh_snapshot *snapshot, int index);

// An empty snapshot beside `path`, to which the caller adds the sets. Fails if `path` holds anything but a snapshot.
osh_snapshot osh_begin_snapshot(osh_arena *arena, const char *path);
// Puts the draft in the place of `path` in one step.
void osh_commit_snapshot(osh_arena *arena, const osh_snapshot *draft, const char *path);

#endif
