// libonnxshard_runtime.so: runs a rank folder on whole inputs. A function that can fail returns NULL, or one line that
// names the cause and lasts until the next call on that session. A session serves one call at a time.
#ifndef ONNXSHARD_RUNTIME_H
#define ONNXSHARD_RUNTIME_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum osh_datum_kind {
    OSH_DATUM_ABSENT,   // an optional with no value; one with a value is just that value
    OSH_DATUM_TENSOR,   // `data` is the elements in row-major order; for strings, an array of `const char *`
    OSH_DATUM_SEQUENCE, // `data` is `count` datums
    OSH_DATUM_MAP,      // `data` is two tensors: the keys and the values
    OSH_DATUM_KEPT      // state that stayed in the ranks: a tensor with no `data`
} osh_datum_kind;

// An input or output. All zeros is an absent one.
typedef struct osh_datum {
    int32_t kind;         // osh_datum_kind
    int32_t type;         // of a tensor's elements, numbered as in ONNX's TensorProto.DataType
    int64_t count;        // of a tensor's dimensions, or of the items in a sequence or map
    const int64_t *shape; // of a tensor
    const void *data;
} osh_datum;

// All zeros gives the defaults.
typedef struct osh_session_options {
    int32_t threads;      // per rank; by default the ranks on a machine share its cores
    int32_t use_mpi;      // whether this process is one rank of an MPI job, instead of all of them
    double timeout;       // seconds that a rank waits for another; 300 by default
    const char *provider; // an ONNX Runtime execution provider, such as "CUDA"
    int32_t devices;      // of that provider on each machine, which ranks take in turn; by default all of them
    // Hears of a failure that no call can return from: a lost or stalled MPI rank, which then aborts the job, and
    // a stalled thread, which is waited for if this returns. It may be called on any thread, and for an MPI rank that
    // was killed, in a child process that watches it.
    void (*on_fatal)(const char *message);
    // Under MPI, every process makes every call and gets its outputs or its error, and none follows. Rank 0's inputs
    // are used; another process gives the same, or NULL.
    int32_t lockstep;
    const char *const *custom_ops; // paths of ONNX Runtime custom-operator libraries, ending in NULL; or NULL
} osh_session_options;

typedef struct osh_session osh_session;

// Reads the manifest and loads the ranks. `options` may be NULL. Close `*opened` even after a failure.
const char *osh_session_open(const char *folder, const osh_session_options *options, osh_session **opened);
// The same with `config`: NULL, or keys and values in turn, ending in NULL.
//   "cuda_graph"        "0" turns CUDA graphs off
//   "provider_library"  the path of a plugin execution provider to register; may be repeated
const char *osh_session_open_with_config(const char *folder, const osh_session_options *options,
                                         const char *const *config, osh_session **opened);
void osh_session_close(osh_session *session);

// The original model's inputs and outputs, in order. A name is NULL past the end.
int osh_session_input_count(const osh_session *session);
int osh_session_output_count(const osh_session *session);
const char *osh_session_input_name(const osh_session *session, int index);
const char *osh_session_output_name(const osh_session *session, int index);

enum {
    // State outputs stay in the ranks, and come back as OSH_DATUM_KEPT. The next call reads them for each state input
    // that is absent or OSH_DATUM_KEPT. One that a pipeline's stage reads but does not make is kept whole, and
    // returned.
    OSH_RUN_KEEP_STATE = 1
};

// Fills one datum per output from one per input. The outputs belong to the session and last until the next run of the
// same state has succeeded, so they may be its inputs. After a failure the session and its kept state are as they were.
const char *osh_session_run(osh_session *session, const osh_datum *inputs, osh_datum *outputs, int flags);
// Saves a copy: makes the `data` of an output of the last call yours, for the caller to free with what this returns.
// NULL unless the session joined that tensor from shards or copied it from a device, and still owns it.
void *osh_session_take_output(osh_session *session, int index);
void osh_output_free(void *taken);

// Discards the last call if it was a run that succeeded: the state, and the outputs before that run, are as they were.
// For a caller that was interrupted before it could use the results. In lockstep, rank 0's choice counts.
void osh_session_undo(osh_session *session);
// "replayed" if the last run was a CUDA graph, else "not used: " and the reason. It lasts until the next call.
const char *osh_session_get_graph_status(const osh_session *session);

// A state is what runs keep in the ranks, such as one sequence's KV cache. A session starts with a default state. In
// lockstep every process creates and selects the same states.
typedef struct osh_session_state osh_session_state;

// Sets `*state` to an empty state, which lasts until it is freed or the session is closed.
const char *osh_session_new_state(osh_session *session, osh_session_state **state);
// Frees its memory in the ranks, and its outputs. If it was selected, the default state is. It counts as a call.
void osh_session_free_state(osh_session_state *state);
// Makes later calls use `state`, or with NULL the default state.
void osh_session_select_state(osh_session *session, osh_session_state *state);
// The positions in the selected state's cache: 0 before its first run, and -1 if it keeps none that grows by appending.
int64_t osh_session_get_length(const osh_session *session);
// Truncates that cache to its first `length` positions.
const char *osh_session_rewind(osh_session *session, int64_t length);

// Writes the state that the last call kept, as whole tensors in a safetensors file, which appears whole or not at all.
const char *osh_session_save(osh_session *session, const char *path);
// Takes such a file, from any partition of the model, as the kept state.
const char *osh_session_restore(osh_session *session, const char *path);

// Under MPI, rank 0 leads: it alone calls osh_session_run. The others follow, which serves its calls until it closes
// the session. With `patient` they wait for its next call for ever, otherwise for the timeout.
int osh_session_leads(const osh_session *session);
// Whether an MPI launcher started this process.
int osh_session_mpi_launched(void);
const char *osh_session_follow(osh_session *session, int patient);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
