// Runs a command on every rank of a session. An executor lasts as long as its arena.
#ifndef OSH_RUNTIME_EXECUTOR_EXECUTOR_H
#define OSH_RUNTIME_EXECUTOR_EXECUTOR_H

#include "runtime/executor/worker.h"

typedef struct osh_executor osh_executor;
struct osh_executor {
    // On rank 0: executes commands[r] on each rank r, and fails if any does. Responses last at most as long as `arena`.
    void (*execute)(osh_executor *executor, osh_arena *arena, const osh_command *commands, osh_response *responses);
    // On the other ranks of an MPI job, else NULL: executes rank 0's commands until it says to stop.
    void (*serve)(osh_executor *executor, osh_arena *arena, bool wait_forever);
};

osh_executor *osh_create_thread_executor(osh_arena *arena, const osh_worker_options *options);
// Joins the MPI job, for as long as `arena` lasts.
osh_message_comm *osh_join_processes(osh_arena *arena, const osh_session_options *options);
osh_executor *osh_create_process_executor(osh_arena *arena, const osh_worker_options *options, osh_message_comm *comm);
// For a rank other than 0 that could not open: it fails every command with `reason`, so that all ranks report it.
osh_executor *osh_create_failing_executor(osh_arena *arena, osh_message_comm *comm, const char *reason);
// Broadcasts `message` from rank 0. Other ranks serve commands through `executor` until it arrives. `executor` may be
// NULL on rank 0.
osh_datum osh_broadcast_datum(osh_arena *arena, osh_message_comm *comm, osh_executor *executor, osh_datum message);

#endif
