// The inside of a worker, for the files that implement its commands.
#ifndef OSH_RUNTIME_EXECUTOR_WORKER_INTERNAL_H
#define OSH_RUNTIME_EXECUTOR_WORKER_INTERNAL_H

#include "runtime/executor/captured_run.h"
#include "runtime/executor/worker.h"
#include "runtime/schedule/schedule.h"
#include "runtime/state/undo_log.h"

// What one run leaves in the rank. All zeros before the first.
typedef struct osh_run_results {
    osh_storage *storage;
    const osh_resident *values; // by output of the rank file
} osh_run_results;

typedef struct osh_worker_state {
    osh_run_results committed;
    osh_captured_run *graph; // or NULL
} osh_worker_state;

struct osh_worker {
    osh_arena *arena;
    const osh_ort_env *env;
    const osh_manifest *manifest;
    osh_backend *host;
    osh_device_options device_options;
    osh_device *device; // opened by the first load, if the provider is CUDA
    osh_operators operators;
    osh_ort_session_options options;
    OrtRunOptions *run_options, *capture_options;

    osh_arena *loaded; // owns what the fields below point to
    bool is_traced;
    const osh_stages *stages; // or NULL
    const osh_ort_session *session;
    int *feed_of_input;                // -1 for an input with a default that the manifest does not list
    int *output_of_fetch;              // -1 if the rank does not produce it
    OSH_LIST(osh_worker_state) states; // by id
    osh_run_results pending;           // of the last run, until the next command commits or discards them
    int pending_state_id;
    osh_undo_log undo_log; // what that run overwrote in the committed state

    osh_arena *scratch; // of the command in progress
    const osh_command *command;
    osh_response response;
};

void osh_worker_load(osh_worker *worker, bool is_traced);
// Both set `pending` and `response`. The device may still be writing the response.
void osh_worker_run(osh_worker *worker, osh_worker_state *state);
void osh_worker_read_state(osh_worker *worker, const osh_worker_state *state);
// Sets the `results` and bindings of the TensorScatter caches, for a command that updates them in place. `sources` and
// `input_bindings` are by input, and the other arrays by output.
void osh_bind_scatter_caches(osh_worker *worker, const osh_resident *sources, osh_resident *results,
                             osh_ort_binding *input_bindings, osh_ort_binding *output_bindings);

#endif
