#include "ir/ops/attention_cache.h"

#include <string.h>

// The inputs of GroupQueryAttention.
enum {
    QUERY,
    KEY,
    VALUE,
    PAST_KEY,
    PAST_VALUE,
    LAST_POSITIONS,
    TOTAL_LENGTH,
    COS,
    SIN,
    POSITION_IDS,
    ATTENTION_BIAS,
    HEAD_SINK,
    KEY_SCALE,
    VALUE_SCALE,
    QUERY_NORM,
    KEY_NORM,
};

// Masks of input indices.
enum {
    CAPACITY_INDEPENDENT_INPUTS = ((1 << POSITION_IDS) - 1) | 1 << HEAD_SINK | 1 << QUERY_NORM | 1 << KEY_NORM,
    APPENDING_INPUTS = CAPACITY_INDEPENDENT_INPUTS | 1 << POSITION_IDS | 1 << ATTENTION_BIAS,
};

typedef struct cache_operator {
    const char *op_type, *domain;
    int first_past, cache_count; // output 1 + i extends input first_past + i
    unsigned allowed_inputs;     // excludes those that turn the cache into a fixed-size buffer
    bool has_key_input;
} cache_operator;

static const cache_operator CACHE_OPERATORS[] = {
    {"GroupQueryAttention", OSH_MICROSOFT, .first_past = PAST_KEY, .cache_count = 2,
     .allowed_inputs = APPENDING_INPUTS},
    {"Attention", "", .first_past = 4, .cache_count = 2, .allowed_inputs = (1 << 6) - 1},
    {"MultiHeadAttention", OSH_MICROSOFT, .first_past = 6, .cache_count = 2, .allowed_inputs = (1 << 8) - 1,
     .has_key_input = true},
    {"Attention", OSH_MICROSOFT, .first_past = 4, .cache_count = 1, .allowed_inputs = (1 << 6) - 1},
    {"QAttention", OSH_MICROSOFT, .first_past = 8, .cache_count = 1, .allowed_inputs = (1 << 9) - 1},
};
static const cache_operator *const GROUP_QUERY = CACHE_OPERATORS;

static const cache_operator *find_cache_operator(const osh_node *node) {
    for (int i = 0; node && i < OSH_COUNT(CACHE_OPERATORS); i++)
        if (!strcmp(node->op_type, CACHE_OPERATORS[i].op_type) && !strcmp(node->domain, CACHE_OPERATORS[i].domain))
            return &CACHE_OPERATORS[i];
    return NULL;
}

static bool has_only_inputs(const osh_node *node, unsigned allowed_inputs) {
    for (int i = 0; i < node->inputs.count; i++)
        if (osh_input(node, i) && (i > KEY_NORM || !(allowed_inputs >> i & 1)))
            return false;
    return true;
}

static bool is_allowed_attribute(const osh_attr *attr) {
    // clang-format off
    static const char *const any_value[] = {
        "do_rotary", "is_causal", "kv_num_heads", "local_window_size", "mask_filter_value", "num_heads", "q_num_heads",
        "qk_matmul_output_mode", "qk_norm_epsilon", "qk_output", "qkv_hidden_sizes", "rotary_embedding_dim",
        "rotary_interleaved", "scale", "smooth_softmax", "softcap", "softmax_precision", "unidirectional"};
    // clang-format on
    static const struct {
        const char *name;
        int64_t value;
    } default_only[] = {
        {"causal", 1}, {"kv_cache_bit_width", 0}, {"past_present_share_buffer", 0}, {"sliding_window_cache", 0}};
    for (int i = 0; i < OSH_COUNT(any_value); i++)
        if (!strcmp(attr->name, any_value[i]))
            return true;
    for (int i = 0; i < OSH_COUNT(default_only); i++)
        if (!strcmp(attr->name, default_only[i].name))
            return attr->kind == OSH_ATTR_INT && attr->integer == default_only[i].value;
    return (!strcmp(attr->name, "k_quant_type") || !strcmp(attr->name, "v_quant_type")) &&
           attr->kind == OSH_ATTR_STRING && !strcmp(attr->string, "NONE");
}

// The length of GroupQueryAttention's present is max(total_sequence_length, past length), which must be able to grow.
static bool can_grow(const osh_node *node, const osh_value *past) {
    const osh_value *total = osh_input(node, TOTAL_LENGTH);
    if (!total || !total->contents)
        return total;
    return osh_contents_count(total) == 1 && !osh_is_const(total->contents[0]) &&
           total->contents[0] != past->dims[past->rank - 2];
}

int osh_find_past_operand(const osh_node *node, int output_index) {
    const cache_operator *row = find_cache_operator(node);
    if (!row || output_index < 1 || output_index > row->cache_count || !has_only_inputs(node, row->allowed_inputs))
        return -1;
    OSH_EACH (attr, node->attrs)
        if (!is_allowed_attribute(attr))
            return -1;
    int past_index = row->first_past + output_index - 1;
    const osh_value *past = osh_input(node, past_index), *key = osh_input(node, KEY);
    if (!past || past->rank != (row->cache_count == 2 ? 4 : 5))
        return -1;
    if (row->has_key_input && (!key || key->rank != 3)) // a key of rank 4 replaces the past
        return -1;
    return row != GROUP_QUERY || can_grow(node, past) ? past_index : -1;
}

// Sets `max_length` to the smallest row count of the rotary tables. Returns false if a row count is dynamic.
static bool get_max_length(const osh_node *node, int64_t *max_length) {
    *max_length = INT64_MAX;
    for (int i = COS; i <= SIN; i++) {
        const osh_value *table = osh_input(node, i);
        if (!table)
            continue;
        if (table->rank != 2 || !osh_is_const(table->dims[0]))
            return false;
        *max_length = OSH_MIN(*max_length, osh_const_value(table->dims[0]));
    }
    return true;
}

bool osh_match_in_place_attention(const osh_node *node, osh_in_place_attention *attention) {
    enum { QK_OUTPUT = 3 };
    if (!node || find_cache_operator(node) != GROUP_QUERY || !has_only_inputs(node, CAPACITY_INDEPENDENT_INPUTS) ||
        osh_get_int(node, "qk_output", 0))
        return false;
    for (int i = QK_OUTPUT; i < node->outputs.count; i++)
        if (osh_output(node, i))
            return false;
    const osh_value *query = osh_input(node, QUERY), *key = osh_input(node, KEY);
    // An empty key makes the cache read-only, so the key's length must be the query's.
    if (!query || query->rank != 3 || (key && (key->rank != 3 || key->dims[1] != query->dims[1])))
        return false;
    *attention = (osh_in_place_attention){.last_positions = osh_input(node, LAST_POSITIONS),
                                          .total_length_index = TOTAL_LENGTH,
                                          .query_length = query->dims[1]};
    for (int i = 0; i < 2; i++) {
        attention->past[i] = osh_input(node, PAST_KEY + i);
        attention->present[i] = osh_output(node, 1 + i);
        if (osh_find_past_operand(node, 1 + i) < 0 || !attention->present[i] || attention->past[i]->type != query->type)
            return false;
    }
    return attention->last_positions && get_max_length(node, &attention->max_length);
}
