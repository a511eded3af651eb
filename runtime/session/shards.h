// Converts between a global tensor and the ranks' shards, by the layouts of a manifest.
#ifndef OSH_RUNTIME_SESSION_SHARDS_H
#define OSH_RUNTIME_SESSION_SHARDS_H

#include "runtime/session/manifest.h"

// The shard of `rank`. It points into `global` where it can.
osh_datum osh_extract_shard(osh_arena *arena, const osh_entry *entry, const osh_datum *global, int rank);

// A tensor that is replicated along a mesh axis has several replicas. Replica r takes rank r's coordinates on those
// axes. Returns the lowest rank that names the same replica.
int osh_find_first_replica(const osh_entry *entry, int replica);
bool osh_is_shard_in_replica(const osh_entry *entry, int rank, int replica);
// `shards` is by rank. Shards of kind OSH_DATUM_KEPT give a result of that kind.
osh_datum osh_assemble_shards(osh_arena *arena, const osh_entry *entry, const osh_datum *shards, int replica);

#endif
