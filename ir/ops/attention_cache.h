// How the fused attention operators update a KV cache.
#ifndef OSH_IR_OPS_ATTENTION_CACHE_H
#define OSH_IR_OPS_ATTENTION_CACHE_H

#include "ir/op.h"

// Returns the index of the input that output `output_index` of `node` extends along its second-to-last dimension, or -1
// if the node is not known to append.
int osh_find_past_operand(const osh_node *node, int output_index);

// A node whose past and present operands may be one buffer with spare capacity.
typedef struct osh_in_place_attention {
    const osh_value *past[2], *present[2]; // key, then value
    const osh_value *last_positions;       // seqlens_k
    int total_length_index;                // index of the input total_sequence_length
    osh_expr query_length;
    int64_t max_length; // row count of the rotary tables, or INT64_MAX without them
} osh_in_place_attention;

// Fills `attention` and returns true if the operator, attributes and operands of `node` are all known to be independent
// of the cache's capacity. `node` may be NULL.
bool osh_match_in_place_attention(const osh_node *node, osh_in_place_attention *attention);

#endif
