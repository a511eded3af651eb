// manifest.json, checked. See docs/format.md.
#ifndef OSH_RUNTIME_MANIFEST_H
#define OSH_RUNTIME_MANIFEST_H

#include "onnxshard/runtime.h"
#include "runtime/collectives/strided_view.h"
#include "support/arena.h"

// What a model declares about an input or output.
typedef struct osh_value_info {
    const char *name;
    osh_datum_kind kind; // OSH_DATUM_ABSENT when unknown
    bool optional;       // of an optional type
    bool has_default;    // an initializer that may be overridden
    osh_dtype type;      // of a tensor, or of the tensors in a sequence
    int rank;            // -1 when unknown
    int64_t *sizes;      // -1 when not fixed
    const char **names;  // NULL when not named
    bool is_on_device;   // of a loaded model: its kernels read or write it in device memory
} osh_value_info;

typedef struct osh_entry_segment {
    int64_t outer, grain, whole; // `outer` is 0 in a whole one
} osh_entry_segment;

typedef struct osh_entry_placement {
    enum { OSH_ENTRY_SHARDED, OSH_ENTRY_SINGLE_RANK, OSH_ENTRY_PARTIAL } kind;
    int size, stride; // of its mesh axis: rank r is at coordinate r / stride % size
    int dim, coord;
    osh_reduce_op op;
    OSH_LIST(osh_entry_segment) segments;
} osh_entry_placement;

// How a TensorScatter updates a state in place. `axis` is 0 if none does.
typedef struct osh_scatter_update {
    int axis;
    bool is_circular;
    int indices;                  // the input with each batch row's first position, or -1 for zeros
    int length_input, length_dim; // where the update's length is; `length_input` is -1 if it is `length`
    int64_t length;
} osh_scatter_update;

// An input, output, size or intermediate tensor.
typedef struct osh_entry {
    osh_value_info port;
    const char *local; // its name in the rank files
    OSH_LIST(osh_entry_placement) steps;
    int pair;        // the other side of a state pair, or -1
    int source, dim; // of a size: the input that it measures
    // Of a state input. `append_axis` is -1 unless the state grows by appending along a dimension that is not sharded.
    int append_axis;
    bool is_constant, is_in_place;
    osh_scatter_update scatter;
} osh_entry;

// The inputs that give the lengths of the state that is updated in place.
typedef struct osh_kv_cache_inputs {
    int mask, tokens, token_dim; // `mask` is -1 if there is no such state
    int64_t max_length;
} osh_kv_cache_inputs;

typedef struct osh_manifest {
    const char *path, *id;
    int ranks;
    const char *target;
    const char **files;                    // by rank; for messages only if there are schedules
    const struct json_t *const *schedules; // by rank, for --target stages; else NULL
    OSH_LIST(osh_entry) feeds;             // the inputs, then the sizes
    OSH_LIST(osh_entry) fetches;           // the outputs, then the intermediate tensors
    int input_count, output_count;
    int model_inputs, model_outputs; // training adds the rest
    int loss;
    osh_kv_cache_inputs kv_cache;
    const char *cuda_graph_obstacle; // why the ranks cannot be captured, or NULL
    OSH_LIST(const char *) training; // the options, names and values in turn; none without --train
} osh_manifest;

const osh_manifest *osh_manifest_read(osh_arena *arena, const char *path);
// The path of a file that the manifest names. Fails unless it is in its directory.
const char *osh_manifest_resolve_file(osh_arena *arena, const osh_manifest *manifest, const char *name);

// Fails unless each input is what its port declares, and dimensions with one name have one size.
void osh_check_inputs(osh_arena *arena, const osh_value_info *infos, const osh_datum *inputs, int count);

#endif
