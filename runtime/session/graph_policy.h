// Rank 0 decides whether a run is captured as a CUDA graph, so that all ranks agree.
#ifndef OSH_RUNTIME_SESSION_GRAPH_POLICY_H
#define OSH_RUNTIME_SESSION_GRAPH_POLICY_H

#include "runtime/session/session_internal.h"

// Sets `graph_obstacle` unless it is set, from the manifest and the loaded ranks.
void osh_find_graph_obstacle(osh_session *session);
// Sets `graph_status`. `obstacle` is NULL for a replay.
void osh_set_graph_status(osh_session *session, const char *obstacle);
// Why a run with this `step` cannot be a replay, or NULL.
const char *osh_find_run_obstacle(const osh_session *session, const osh_cache_step *step);
// Executes the commands of a run that has no obstacle: eagerly the first time that its signature occurs, and from the
// second as a graph. If the graph fails, it repeats the run eagerly. `feeds` are global, and `buffer_id` is the
// cache's.
const osh_response *osh_execute_with_graph(osh_session *session, osh_arena *arena, osh_command *commands,
                                           const osh_datum *feeds, int64_t buffer_id);

#endif
