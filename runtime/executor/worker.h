// One rank: it loads its rank file and executes commands.
#ifndef OSH_RUNTIME_EXECUTOR_WORKER_H
#define OSH_RUNTIME_EXECUTOR_WORKER_H

#include "runtime/executor/command.h"
#include "runtime/onnxruntime/ort_session.h"

typedef struct osh_worker_options {
    const osh_manifest *manifest;
    const osh_session_options *session;
    OSH_LIST(const char *) provider_libraries;
} osh_worker_options;

typedef struct osh_worker osh_worker;

uint64_t osh_hash_partition_id(const osh_manifest *manifest);

// Opens ONNX Runtime with the libraries that `options` names.
const osh_ort_env *osh_open_worker_env(osh_arena *arena, const osh_worker_options *options);
// Takes over `host`, which is NULL when out of memory. `processes` is its communicator if the ranks are processes. The
// worker lasts as long as `arena`, but has an arena of its own, so any one thread at a time may use it.
osh_worker *osh_worker_new(osh_arena *arena, const osh_ort_env *env, const osh_worker_options *options,
                           osh_backend *host, osh_message_comm *processes);
// All ranks call it at the same time. False if any has failed; the communicator has the error. The response to a run
// lasts until a later run of the same state is committed, or until the next command if this one is not.
bool osh_worker_execute(osh_worker *worker, const osh_command *command, osh_response *response);
// From any thread: makes the worker stop at its next node, or lets it run again.
void osh_worker_set_interrupted(osh_worker *worker, bool is_interrupted);

#endif
