// The facts in the manifest that let a runtime rewind a KV cache, keep it in place, and replay a step as a CUDA graph.
//
// What the operands mean is proven once, on the original model, whose results the ranks reproduce. How each rank
// accesses its buffers is checked on its final graph. A fact that is not proven is absent.
#ifndef OSH_LOADERS_WRITE_STATE_ANALYSIS_H
#define OSH_LOADERS_WRITE_STATE_ANALYSIS_H

#include "ir/ops/state_update.h"
#include "loaders/onnx.h"

// A state pair that is the key or value cache of an attention node.
typedef struct osh_in_place_state {
    bool is_in_place;
    const osh_node *node; // in the original model
    int partner;          // index of the state pair that is the node's other cache
} osh_in_place_state;

// A state pair that a TensorScatter updates in place. All zeros for any other. The values are the original's inputs.
typedef struct osh_scatter_state {
    int axis; // at least 1
    bool is_circular;
    const osh_value *indices;      // NULL if every row is written from position 0
    const osh_value *length_input; // its dimension `length_dim` is the update's length; NULL if that is `length`
    int length_dim;
    int64_t length;
} osh_scatter_state;

typedef struct osh_kv_cache {
    const osh_value *mask, *tokens; // inputs of the original model; NULL if no state is in place
    int token_dim;
    int64_t max_length; // INT64_MAX without rotary tables
} osh_kv_cache;

typedef struct osh_state_analysis {
    const osh_partition *partition;
    osh_arena *arena;
    const osh_state_update *updates; // by state pair
    osh_in_place_state *in_place;    // by state pair
    osh_scatter_state *scatters;     // by state pair
    osh_kv_cache kv_cache;
    bool has_cuda_graph;             // the target is one for which capture is analyzed
    const char *cuda_graph_obstacle; // NULL if capture is allowed
} osh_state_analysis;

// state_analysis.c
// Analyzes the original model, and numbers its graph.
osh_state_analysis osh_begin_state_analysis(osh_arena *arena, const osh_partition *partition);
// Retracts the facts that do not hold for `graph`, the final graph of a rank. May number it.
void osh_analyze_rank_state(osh_state_analysis *analysis, osh_arena *scratch, const osh_graph *graph);
// Call after the last rank. `has_size_input` says, by symbol index, whether some rank is fed that size.
void osh_finish_state_analysis(osh_state_analysis *analysis, const bool *has_size_input);

// in_place_state.c: the three phases, for `in_place` and `kv_cache`.
void osh_find_in_place_candidates(osh_state_analysis *analysis);
void osh_check_in_place_rank(osh_state_analysis *analysis, osh_arena *scratch, const osh_graph *graph);
void osh_resolve_in_place_states(osh_state_analysis *analysis, const bool *has_size_input);

// scatter_state.c: the first two phases, for `scatters`.
void osh_find_scatter_candidates(osh_state_analysis *analysis);
void osh_check_scatter_rank(osh_state_analysis *analysis, osh_arena *scratch, const osh_graph *graph);

// mask_padding.c
// Returns a sentence that says why zeros appended to each row of `kv_cache.mask` may change an output, or NULL.
const char *osh_find_padding_obstacle(const osh_state_analysis *analysis);

static inline bool osh_is_dim_sharded(const osh_value *value, int dim) {
    for (const osh_step *step = value->steps; step; step = step->previous)
        if (step->layout.kind == OSH_SPLIT && step->layout.dim == dim)
            return true;
    return false;
}

#endif
