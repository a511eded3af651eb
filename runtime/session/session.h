// What the commands need of a session beyond onnxshard/runtime.h.
#ifndef OSH_RUNTIME_SESSION_SESSION_H
#define OSH_RUNTIME_SESSION_SESSION_H

#include "runtime/session/manifest.h"

enum { OSH_RUN_EVERY_REPLICA = 2 }; // a flag of osh_session_run: collect every rank's shard of every fetch

const osh_manifest *osh_session_get_manifest(const osh_session *session);
// By input and then output: what the manifest declares, with what the rank files add to it.
const osh_value_info *osh_session_get_ports(const osh_session *session);
// Loads the ranks again with the manifest's intermediate tensors as outputs, for OSH_RUN_EVERY_REPLICA to collect.
const char *osh_session_trace(osh_session *session);
// By rank: the shards of one of the manifest's fetches in the last run. Absent where the rank does not produce it.
const osh_datum *osh_session_get_shards(const osh_session *session, int fetch);

#endif
