// What rank 0 asks of each rank, and what the rank answers.
#ifndef OSH_RUNTIME_EXECUTOR_COMMAND_H
#define OSH_RUNTIME_EXECUTOR_COMMAND_H

#include "onnxshard/runtime.h"
#include "support/arena.h"

typedef enum osh_opcode {
    OSH_OPCODE_LOAD,        // the response has `io_flags`
    OSH_OPCODE_LOAD_TRACED, // the same, with the intermediate tensors as outputs
    OSH_OPCODE_RUN,         // the response has `fetches`
    OSH_OPCODE_READ_STATE,  // the same, from the committed run of the state
    OSH_OPCODE_RELEASE,     // only frees `released_states`, which every command does first
} osh_opcode;

// Of a rank file's input or output: 0 if it has none of that name, else an osh_datum_kind and these flags.
enum { OSH_IO_KIND = 7, OSH_IO_DECLARED = 8, OSH_IO_OPTIONAL = 16, OSH_IO_DEFAULT = 32, OSH_IO_ON_DEVICE = 64 };

typedef enum osh_fetch_request { OSH_FETCH_NOTHING, OSH_FETCH_DATA, OSH_FETCH_RESIDENT } osh_fetch_request;

typedef enum osh_launch_mode {
    OSH_LAUNCH_EAGER,
    OSH_LAUNCH_CAPTURE, // replaces the state's CUDA graph, and replays it
    OSH_LAUNCH_REPLAY,
} osh_launch_mode;

// How a run appends to the KV cache in place. With a `capacity` of 0 it does not.
typedef struct osh_cache_step {
    int64_t capacity, past_length, total_length; // in positions
    bool reallocates;                            // the past is copied into a new buffer first
} osh_cache_step;

// How a run updates the caches that TensorScatter overwrites.
typedef enum osh_scatter_step {
    OSH_SCATTER_COPY,       // the past and the present are separate buffers
    OSH_SCATTER_REALLOCATE, // in place, after the past is copied into a new buffer
    OSH_SCATTER_IN_PLACE,   // in the committed buffer, after the overwritten positions are saved
} osh_scatter_step;

// The positions of one batch row that a TensorScatter overwrites. They wrap around at the end of the axis.
typedef struct osh_scatter_range {
    int64_t begin, length;
} osh_scatter_range;

// The part of a command that holds no pointer.
typedef struct osh_command_header {
    osh_opcode opcode;
    uint64_t partition_id_hash;
    bool commits_last_run; // its results replace those of its state; otherwise they are discarded
    int state_id;
    osh_cache_step cache;
    osh_scatter_step scatter;
    bool may_replay; // this session may launch a CUDA graph, now or later
    osh_launch_mode mode;
    int64_t replay_index;
    int released_count, fetch_count, feed_count;
} osh_command_header;

typedef struct osh_command {
    osh_command_header header;
    const int32_t *released_states; // their ids
    const uint8_t *requests;        // an osh_fetch_request per fetch
    // This rank's shard of each feed. OSH_DATUM_KEPT stands for resident state, and has the global shape, which a
    // rewind has shortened along the append axis. With OSH_SCATTER_IN_PLACE one more datum per input follows: for a
    // cache, an osh_scatter_range for each of this rank's batch rows.
    const osh_datum *feeds;
} osh_command;

typedef struct osh_response {
    const uint8_t *io_flags; // by feed, and then by fetch
    int io_flag_count;
    const osh_datum *fetches;
    int fetch_count;
    // By fetch, or NULL: an arena that holds only that tensor's data, and that the session may detach.
    osh_arena *const *owners;
} osh_response;

#endif
