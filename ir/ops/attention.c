// Fused attention: the standard operator, and ONNX Runtime's GroupQueryAttention, MultiHeadAttention and Attention.
//
// Each reads its sizes from the node and spells every operand's dimensions in these letters:
//   b batch        s queries       h query heads      B, S, H the same, or 1 and stretched
//   g KV heads     d head size     e size of a value head
//   q h*d          k g*d           v g*e              o h*e          p q, k and v in a row
//   t keys that are attended to    c length of the cache             2 two          . anything else
#include "ir/ops/common.h"
#include "ir/scratch.h"

#include <string.h>

enum { STANDARD, GROUP_QUERY, MULTI_HEAD, PROJECTING, PROJECTING_QUANTISED };
enum { MOST_INPUTS = 12, MOST_OUTPUTS = 4 };

typedef struct attention {
    const osh_node *node;
    osh_expr batch, queries, heads, kv_heads, head_size, value_size;
    osh_expr total, cache; // NULL when it depends on data
    const char *inputs[MOST_INPUTS], *outputs[MOST_OUTPUTS];
    const char *heads_attr, *kv_heads_attr;  // NULL when the shapes tell
    const char *batch_fixed, *queries_fixed; // why it cannot be split, or NULL
} attention;

static const char CAUSAL[] = "a query's position decides what it attends to";

static int rank_of(const osh_node *node, int input) {
    return osh_input(node, input) ? osh_input(node, input)->rank : -1;
}

static osh_expr per_head(const attention *it, osh_expr hidden, osh_expr heads) {
    return heads == it->node->cx->zero ? NULL : osh_div_exact(it->node->cx, hidden, heads);
}

// The length of the cache in a past input, whose last dimension is the head size.
static osh_expr past_length(const osh_node *node, int input) {
    int rank = rank_of(node, input);
    return rank < 2 ? node->cx->zero : osh_input(node, input)->dims[rank - 2];
}

// Keys and values are [batch, keys, hidden] or [batch, heads, keys, size].
static void read_keys(attention *it, int past) {
    const osh_value *key = osh_input(it->node, 1), *value = osh_input(it->node, 2);
    bool by_head = key->rank == 4;
    it->inputs[1] = by_head ? "bg.d" : "b.k";
    it->inputs[2] = by_head ? "bg.e" : "b.v";
    it->inputs[past] = "bg.d";
    it->inputs[past + 1] = "bg.e";
    it->head_size = by_head ? key->dims[3] : per_head(it, key->dims[2], it->kv_heads);
    it->value_size = by_head ? value->dims[3] : per_head(it, value->dims[2], it->kv_heads);
    it->total = it->cache = osh_add(it->node->cx, past_length(it->node, past), key->dims[key->rank - 2]);
}

static bool has_keys(const osh_node *node) {
    return (rank_of(node, 1) == 3 || rank_of(node, 1) == 4) && rank_of(node, 2) == rank_of(node, 1);
}

static bool read_standard(attention *it) {
    enum { MASK = 3, PAST, LENGTHS = 6 };
    const osh_node *node = it->node;
    const osh_value *query = osh_input(node, 0);
    if (!has_keys(node) || query->rank != rank_of(node, 1) || rank_of(node, MASK) > 4)
        return false;
    if (query->rank == 4) {
        it->heads = query->dims[1];
        it->kv_heads = osh_input(node, 1)->dims[1];
        it->heads_attr = it->kv_heads_attr = NULL;
        it->inputs[0] = "bhsd";
        it->outputs[0] = "bhse";
    }
    read_keys(it, PAST);
    it->inputs[MASK] = &"BHS."[4 - OSH_MAX(rank_of(node, MASK), 0)];
    it->inputs[LENGTHS] = "b";
    it->queries_fixed = osh_get_int(node, "is_causal", 0) ? CAUSAL : NULL;
    return true;
}

static bool read_group_query(attention *it) {
    enum { PAST = 3, LENGTHS = 5, TOTAL, COS, SIN, POSITIONS, BIAS, SINK };
    const osh_node *node = it->node;
    osh_context *cx = node->cx;
    if (has_keys(node)) {
        read_keys(it, PAST);
    } else {
        it->inputs[0] = "bsp";
        it->inputs[PAST] = it->inputs[PAST + 1] = "bg.d";
        osh_expr packed_heads = osh_add(cx, it->heads, osh_affine(cx, it->kv_heads, 2, 0));
        it->head_size = it->value_size = per_head(it, osh_input(node, 0)->dims[2], packed_heads);
    }
    const osh_value *total = osh_required(node, TOTAL);
    it->total = total->contents && osh_contents_count(total) == 1 ? total->contents[0] : NULL;
    it->cache = it->total ? osh_max(cx, it->total, past_length(node, PAST)) : NULL;
    it->inputs[LENGTHS] = rank_of(node, LENGTHS) == 2 ? "b." : "b";
    it->inputs[TOTAL] = total->rank ? "." : "";
    it->inputs[COS] = it->inputs[SIN] = it->inputs[POSITIONS] = "..";
    it->inputs[BIAS] = "BH..";
    it->inputs[SINK] = "h";
    it->queries_fixed = CAUSAL;
    if (osh_input(node, POSITIONS))
        it->batch_fixed = "ONNX Runtime gives every prompt the positions of the first";
    return true;
}

// A mask of lengths, of keys, or of queries by keys, which is the same for every head.
static void read_padding(attention *it, int mask) {
    int rank = rank_of(it->node, mask);
    it->inputs[mask] = rank == 1 ? "b" : rank == 2 ? "B." : rank == 3 ? "bs." : "b...";
    if (rank == 1 && osh_input(it->node, mask)->dims[0] != it->batch)
        it->batch_fixed = "its mask may hold several lists of positions";
    if (rank == 4 || osh_get_int(it->node, "unidirectional", 0))
        it->queries_fixed = CAUSAL;
}

// With the past's length as an input, the cache is a buffer of fixed size that is filled in place.
static void read_shared_buffer(attention *it, int past, int length) {
    it->inputs[length] = rank_of(it->node, length) ? "." : "";
    if (!osh_input(it->node, length) || !osh_input(it->node, past))
        return;
    it->cache = past_length(it->node, past);
    it->total = NULL;
    it->queries_fixed = CAUSAL;
}

static bool read_multi_head(attention *it) {
    enum { BIAS = 3, MASK, ATTENTION_BIAS, PAST, PAST_LENGTH = 8, BEAMS };
    if (!has_keys(it->node))
        return false;
    read_keys(it, PAST);
    read_padding(it, MASK);
    read_shared_buffer(it, PAST, PAST_LENGTH);
    it->inputs[BIAS] = "p";
    it->inputs[ATTENTION_BIAS] = "BHs.";
    it->inputs[BEAMS] = "...";
    if (osh_input(it->node, BEAMS))
        it->batch_fixed = "beams read each other's caches";
    return true;
}

// A scale or zero point of the weights: one for all, or one for each column.
static void read_per_column(attention *it, int input) {
    int rank = rank_of(it->node, input);
    it->inputs[input] = !rank ? "" : rank == 1 && osh_is(osh_input(it->node, input)->dims[0], 1) ? "." : "p";
}

// These multiply their input by the packed weights of the queries, keys and values first.
static bool read_projecting(attention *it) {
    const osh_node *node = it->node;
    osh_context *cx = node->cx;
    bool quantised = node->op->variant == PROJECTING_QUANTISED;
    int mask = quantised ? 5 : 3, past = quantised ? 8 : 4;
    if (rank_of(node, 1) != 2)
        return false;
    it->head_size = it->value_size = per_head(it, osh_input(node, 1)->dims[1], osh_affine(cx, it->heads, 3, 0));
    if (osh_find_attr(node, "qkv_hidden_sizes", OSH_ATTR_INTS)) {
        it->head_size = per_head(it, osh_const(cx, osh_get_int_at(node, "qkv_hidden_sizes", 0, 0)), it->heads);
        it->value_size = per_head(it, osh_const(cx, osh_get_int_at(node, "qkv_hidden_sizes", 2, 0)), it->heads);
    }
    it->total = it->cache = osh_add(cx, past_length(node, past), it->queries);
    it->inputs[0] = "bs.";
    it->inputs[1] = ".p";
    it->inputs[2] = "p";
    it->inputs[past] = "2bg.d";
    it->outputs[1] = "2bgcd";
    read_padding(it, mask);
    it->queries_fixed = "its queries are also its keys";
    if (quantised) {
        for (int input = 3; input < past; input++)
            if (input != mask)
                read_per_column(it, input);
    } else {
        it->inputs[5] = "BHs.";
        read_shared_buffer(it, past, 6);
    }
    return true;
}

// False for a form that is not understood, which then stays whole.
static bool read_attention(const osh_node *node, attention *it) {
    static bool (*const readers[])(attention *) = {read_standard, read_group_query, read_multi_head, read_projecting,
                                                   read_projecting};
    int variant = node->op->variant;
    const osh_value *query = osh_required(node, 0);
    if (query->rank != 3 && !(query->rank == 4 && variant == STANDARD))
        return false;
    *it = (attention){node, query->dims[0], query->dims[query->rank - 2], .inputs = {"bsq"},
                      .outputs = {"bso", "bgcd", "bgce", "bhst"}};
    it->heads_attr = variant == STANDARD ? "q_num_heads" : "num_heads";
    it->kv_heads_attr = variant == STANDARD || variant == GROUP_QUERY ? "kv_num_heads" : it->heads_attr;
    it->heads = osh_get_size(node, it->heads_attr, 0);
    it->kv_heads = osh_get_size(node, it->kv_heads_attr, 0);
    if (!readers[variant](it) || !it->head_size || !it->value_size || !per_head(it, it->heads, it->kv_heads))
        return false;
    for (int i = 0; i < node->inputs.count; i++)
        if (osh_input(node, i) &&
            (i >= MOST_INPUTS || !it->inputs[i] || (int)strlen(it->inputs[i]) != rank_of(node, i)))
            return false;
    return node->outputs.count <= MOST_OUTPUTS;
}

static osh_expr size_of(const attention *it, char letter) {
    osh_context *cx = it->node->cx;
    static const char letters[] = "bshgdetco2";
    const osh_expr sizes[] = {it->batch,       it->queries,   it->heads,
                              it->kv_heads,    it->head_size, it->value_size,
                              it->total,       it->cache,     osh_mul(cx, it->heads, it->value_size),
                              osh_const(cx, 2)};
    return sizes[strchr(letters, letter) - letters];
}

static bool infer_attention(osh_node *node) {
    attention it;
    if (!read_attention(node, &it))
        return false;
    for (int i = 0; i < node->outputs.count; i++) {
        osh_value *output = osh_output(node, i);
        if (!output)
            continue;
        // Only the standard operator's values may have a type of their own.
        int typed_like = node->op->variant == PROJECTING_QUANTISED || (node->op->variant == STANDARD && i == 2) ? 2 : 0;
        osh_set_type(node->cx, output, osh_required(node, typed_like)->type, (int)strlen(it.outputs[i]), NULL);
        for (int dim = 0; dim < output->rank; dim++)
            output->dims[dim] = size_of(&it, it.outputs[i][dim]);
    }
    return true;
}

// Drops the attributes that only repeat the shapes, so that they need not follow a split.
static void simplify_attention(osh_builder *builder, osh_node *node) {
    (void)builder;
    attention it;
    if (!read_attention(node, &it))
        return;
    if (!it.heads_attr) {
        osh_remove_attr(node, "q_num_heads");
        osh_remove_attr(node, "kv_num_heads");
    }
    if (node->op->variant == PROJECTING && it.head_size == it.value_size &&
        osh_input(node, 1)->dims[1] == osh_affine(node->cx, osh_mul(node->cx, it.heads, it.head_size), 3, 0))
        osh_remove_attr(node, "qkv_hidden_sizes");
}

typedef struct factors {
    osh_factor *batch, *queries;
    osh_factor *kv_heads; // each takes its group of query heads along
    osh_factor *group;    // the query heads that share a KV head; leaves the keys and values whole
} factors;

static void place_query_heads(const factors *all, int operand, int dim, osh_expr width) {
    osh_context *cx = all->group->rule->cx;
    osh_place_within(all->kv_heads, operand, dim, cx->one, osh_mul(cx, all->group->size, width));
    osh_place_within(all->group, operand, dim, all->kv_heads->size, width);
}

static void place_packed(const attention *it, const factors *all, int operand, int dim) {
    osh_context *cx = it->node->cx;
    osh_segment by_kv_head[] = {
        {cx->one, osh_mul(cx, all->group->size, it->head_size)}, {cx->one, it->head_size}, {cx->one, it->value_size}};
    osh_segment by_group[] = {{it->kv_heads, it->head_size},
                              {it->kv_heads, osh_add(cx, it->head_size, it->value_size), .whole = true}};
    osh_place_blocks(all->kv_heads, operand, dim, by_kv_head, OSH_COUNT(by_kv_head));
    osh_place_blocks(all->group, operand, dim, by_group, OSH_COUNT(by_group));
}

static void place_letter(const attention *it, const factors *all, int operand, int dim, char letter) {
    osh_expr one = it->node->cx->one, size = osh_operand(it->node, operand)->dims[dim];
    if (letter == 'b' || letter == 's')
        osh_place_at(letter == 'b' ? all->batch : all->queries, operand, dim);
    else if (letter == 'B' || letter == 'S')
        osh_place_broadcast(letter == 'B' ? all->batch : all->queries, operand, dim);
    else if (letter == 'H' && size != one && !osh_spans(size, it->heads))
        all->kv_heads->fixed = all->group->fixed = "its mask may be for each head or for all";
    else if (letter == 'h' || (letter == 'H' && size != one))
        place_query_heads(all, operand, dim, one);
    else if (letter == 'q' || letter == 'o')
        place_query_heads(all, operand, dim, letter == 'q' ? it->head_size : it->value_size);
    else if (letter == 'g')
        osh_place_at(all->kv_heads, operand, dim);
    else if (letter == 'k' || letter == 'v')
        osh_place_within(all->kv_heads, operand, dim, one, letter == 'k' ? it->head_size : it->value_size);
    else if (letter == 'p')
        place_packed(it, all, operand, dim);
}

enum { BY_KV_HEAD, WITHIN_GROUP };

static void localize_heads(osh_site *site) {
    osh_context *cx = site->cx;
    attention it;
    osh_node *local = osh_site_copy(site);
    if (!read_attention(site->node, &it) || !it.heads_attr)
        return;
    bool by_kv_head = site->factor->tag == BY_KV_HEAD;
    osh_expr others = by_kv_head ? per_head(&it, it.heads, it.kv_heads) : it.kv_heads;
    osh_expr heads = osh_mul(cx, site->cut->local_size, others);
    osh_set_size(local, it.kv_heads_attr, by_kv_head ? site->cut->local_size : it.kv_heads);
    osh_set_size(local, it.heads_attr, heads);
    if (osh_find_attr(local, "qkv_hidden_sizes", OSH_ATTR_INTS)) {
        int64_t keys = osh_const_value(osh_mul(cx, heads, it.head_size));
        osh_set_ints(local, "qkv_hidden_sizes",
                     (int64_t[]){keys, keys, osh_const_value(osh_mul(cx, heads, it.value_size))}, 3);
    }
}

static void attention_rule(osh_rule *rule, const osh_node *node) {
    attention it;
    if (!read_attention(node, &it)) {
        rule->limit = "its operands are not in a form that is known";
        return;
    }
    factors all;
    all.batch = osh_add_factor(rule, "batch", OSH_PARALLEL, it.batch);
    all.queries = osh_add_factor(rule, "queries", OSH_PARALLEL, it.queries);
    all.kv_heads = osh_add_factor(rule, "KV heads", OSH_PARALLEL, it.kv_heads);
    all.group = osh_add_factor(rule, "heads of a group", OSH_PARALLEL, per_head(&it, it.heads, it.kv_heads));
    all.batch->fixed = it.batch_fixed;
    all.queries->fixed = it.queries_fixed;
    all.kv_heads->localize = all.group->localize = localize_heads;
    all.kv_heads->tag = BY_KV_HEAD;
    all.group->tag = WITHIN_GROUP;
    for (int operand = -node->outputs.count; operand < node->inputs.count; operand++) {
        const osh_value *value = osh_operand(node, operand);
        for (int dim = 0; value && dim < value->rank; dim++)
            place_letter(&it, &all, operand, dim,
                         (operand < 0 ? it.outputs[OSH_OUT(operand)] : it.inputs[operand])[dim]);
    }
    // A list of sizes cannot differ between ranks.
    if (osh_find_attr(node, "qkv_hidden_sizes", OSH_ATTR_INTS))
        all.kv_heads->demands |= OSH_EVEN;
    // A rank that skips the node would not know how long the outputs are.
    OSH_EACH (factor, rule->factors)
        (*factor)->demands |= it.total ? 0 : OSH_NONEMPTY;
}

static osh_expr keys_of(const attention *it) {
    return it->total ? it->total : it->cache ? it->cache : it->queries;
}

static double attention_work(osh_valuation *at, const osh_node *node) {
    attention it;
    if (!read_attention(node, &it))
        return 0;
    double queries = osh_evaluate(at, it.batch) * osh_evaluate(at, it.queries);
    double keys = osh_evaluate(at, keys_of(&it));
    double widths = osh_evaluate(at, it.heads) * (osh_evaluate(at, it.head_size) + osh_evaluate(at, it.value_size));
    return 2 * queries *
           (keys * widths + (node->op->variant >= PROJECTING ? osh_typical_elements(at, osh_input(node, 1)) : 0));
}

// MultiHeadAttention works through the scores block by block if it has nothing but queries, keys, values and a bias.
static bool is_flash(const osh_node *node) {
    enum { MASK = 4 };
    bool plain = node->op->variant == MULTI_HEAD && !osh_get_int(node, "unidirectional", 0) && rank_of(node, 1) == 3;
    for (int operand = -node->outputs.count; operand < node->inputs.count; operand++)
        plain &= !osh_operand(node, operand) || (operand >= OSH_OUT(0) && operand < MASK);
    return plain;
}

// CUDA's flash and memory-efficient kernels store no scores. They need half precision and an aligned head size, and
// cannot return the scores or apply an arbitrary padding mask.
static bool is_fused_on_cuda(const osh_node *node, const attention *parsed) {
    enum { SCORES = 3, HEAD_ALIGNMENT = 8, MAX_HEAD_SIZE = 256 };
    int variant = node->op->variant;
    int64_t head_size = osh_is_const(parsed->head_size) ? osh_const_value(parsed->head_size) : 1;
    bool has_padding_mask = variant >= MULTI_HEAD && rank_of(node, variant == MULTI_HEAD ? 4 : 3) > 1;
    return osh_dtype_bits(osh_input(node, 0)->type) == 16 && head_size % HEAD_ALIGNMENT == 0 &&
           head_size <= MAX_HEAD_SIZE && !has_padding_mask && !osh_output(node, SCORES);
}

// The elements of the mask that the kernel makes to add to the scores.
static double mask_elements(const osh_scratch *scratch, double queries, double keys) {
    const osh_node *node = scratch->node;
    int variant = node->op->variant, input = variant == MULTI_HEAD ? 4 : variant == PROJECTING_QUANTISED ? 5 : 3;
    const osh_value *mask = osh_input(node, input);
    bool is_causal = osh_get_int(node, variant == STANDARD ? "is_causal" : "unidirectional", 0);
    if (variant == GROUP_QUERY || !(mask || is_causal))
        return 0;
    if (variant != STANDARD)
        return osh_local_size(scratch, 0, 0) * queries * keys;
    return !mask ? queries * keys : is_causal || mask->type == OSH_BOOL ? osh_local_elements(scratch, input, 0) : 0;
}

// The scores of all heads are there at once. ONNX Runtime's own operators also order their operands by head.
static void attention_scratch(osh_scratch *scratch) {
    const osh_node *node = scratch->node;
    attention it;
    if (!read_attention(node, &it))
        return;
    int variant = node->op->variant;
    double width = osh_element_bytes(scratch, OSH_OUT(0)), result = osh_local_bytes(scratch, OSH_OUT(0));
    double value_size = OSH_MAX(osh_evaluate(scratch->at, it.value_size), 1);
    double keys = osh_evaluate(scratch->at, variant == GROUP_QUERY && it.cache ? it.cache : keys_of(&it));
    if (variant >= PROJECTING)
        osh_take(scratch, osh_local_elements(scratch, 0, 0) / OSH_MAX(osh_local_size(scratch, 0, 2), 1) *
                              osh_local_size(scratch, 1, 1) * width);
    for (int i = 0; (variant == GROUP_QUERY || variant == MULTI_HEAD) && i < 3; i++) {
        double copy = rank_of(node, i) == 3 ? osh_local_bytes(scratch, i) : 0;
        osh_take(scratch, i < 2 && osh_get_int(node, "do_rotary", 0) ? 2 * copy : copy);
    }
    if (node->cx->provider == OSH_PROVIDER_CUDA ? is_fused_on_cuda(node, &it) : is_flash(node))
        return;
    osh_take(scratch, result / width / value_size * keys * (variant == GROUP_QUERY ? sizeof(float) : width));
    osh_take(scratch, mask_elements(scratch, osh_local_size(scratch, 0, rank_of(node, 0) - 2), keys) * width);
    osh_take(scratch, variant >= MULTI_HEAD ? result : 0);
}

#define ATTENTION(name, domain, variant, weights, text)                                                                \
    {                                                                                                                  \
        name, domain, OSH_DEVICE_SCRATCH, variant, infer_attention, simplify_attention, attention_rule, NULL,          \
            attention_work, weights, .splits = (text), .scratch = attention_scratch                                    \
    }

const osh_op osh_attention_ops[] = {
    ATTENTION("Attention", NULL, STANDARD, 0, "batch, KV heads, the heads of a group; queries, unless it is causal"),
    ATTENTION("GroupQueryAttention", OSH_MICROSOFT, GROUP_QUERY, 0, "batch, KV heads, the heads of a group"),
    ATTENTION("MultiHeadAttention", OSH_MICROSOFT, MULTI_HEAD, 0, "batch, heads; queries, unless it is causal"),
    ATTENTION("Attention", OSH_MICROSOFT, PROJECTING, 1 << 1, "batch, heads"),
    ATTENTION("QAttention", OSH_MICROSOFT, PROJECTING_QUANTISED, 1 << 1, "batch, heads"),
    {0},
};
