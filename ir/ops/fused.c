// What ONNX Runtime's optimiser fuses around attention: activations, normalisations, embeddings and products.
#include "ir/ops/common.h"
#include "ir/ops/gather.h"
#include "ir/ops/matmul.h"
#include "ir/scratch.h"

// Input 1, if there is one, is a bias along the last dimension.
static void activation_rule(osh_rule *rule, const osh_node *node) {
    (void)node;
    osh_parallel_except(rule, 0);
    if (rule->factors.count)
        osh_place_at(rule->factors.items[rule->factors.count - 1], 1, 0);
}

static bool infer_skip_norm(osh_node *node) {
    enum { SUM = 3 };
    const osh_value *x = osh_required(node, 0);
    if (x->rank < 2)
        osh_reject(node, "its input has fewer than 2 dimensions");
    for (int i = 0; i < node->outputs.count; i++) {
        osh_value *output = osh_output(node, i);
        bool statistic = i && i != SUM;
        if (output)
            osh_set_type(node->cx, output, statistic ? OSH_FLOAT32 : x->type, x->rank, x->dims);
        if (output && statistic)
            output->dims[x->rank - 1] = node->cx->one;
    }
    return true;
}

static void skip_norm_rule(osh_rule *rule, const osh_node *node) {
    enum { SKIP = 1 };
    int rank = osh_input(node, 0)->rank;
    osh_parallel_except(rule, 1U << (rank - 1));
    // Only the batch of the skip may be stretched.
    for (int dim = 0; dim < rank - 2; dim++)
        osh_place_broadcast(rule->factors.items[dim], SKIP, dim - rank);
    osh_place_at(rule->factors.items[rank - 2], SKIP, -2);
}

enum { IDS, SEGMENT_IDS, WORDS, MASK = 7, POSITION_IDS };
enum { MASK_LENGTHS = 1 };

static bool infer_embedding(osh_node *node) {
    const osh_value *ids = osh_required(node, IDS), *words = osh_required(node, WORDS);
    if (ids->rank != 2 || words->rank != 2)
        osh_reject(node, "its ids and its table must be matrices");
    osh_expr dims[] = {ids->dims[0], ids->dims[1], words->dims[1]};
    for (int i = 0; i < node->outputs.count; i++)
        if (osh_output(node, i))
            osh_set_type(node->cx, osh_output(node, i), i == MASK_LENGTHS ? OSH_INT32 : words->type,
                         i == MASK_LENGTHS ? 1 : 3, dims);
    return true;
}

// The ranks look the words up together. The operator then gets them as a table with a row for each token.
static void localize_words(osh_site *site) {
    osh_builder *builder = site->builder;
    osh_context *cx = site->cx;
    osh_value *ids = osh_emit_cast(builder, site->inputs[IDS], OSH_INT64), *zero = osh_size_scalar(cx, cx->zero), *held;
    // Unlike Gather, the operator refuses a negative id.
    ids =
        OSH_EMIT(builder, "Where", OSH_EMIT(builder, "Less", ids, zero), osh_size_scalar(cx, site->factor->size), ids);
    osh_value *found = OSH_EMIT(builder, "Gather", site->inputs[WORDS], osh_localize_indices(site, ids, &held));
    osh_node *rows =
        OSH_DRAFT(builder, "Flatten", osh_site_all_reduce(site, osh_mask_lookup(site, found, held, 0), OSH_SUM));
    osh_set_int(rows, "axis", 2);
    site->inputs[WORDS] = osh_finish(builder, rows);
    osh_value *tokens =
        OSH_EMIT(builder, "Range", zero, osh_size_scalar(cx, osh_elements(cx, ids)), osh_size_scalar(cx, cx->one));
    site->inputs[IDS] = osh_emit_cast(builder, osh_emit_reshape(builder, tokens, 2, ids->dims), OSH_INT32);
    osh_site_copy(site);
}

static void embedding_rule(osh_rule *rule, const osh_node *node) {
    osh_parallel_except(rule, 1 << 1);
    osh_factor *batch = rule->factors.items[0];
    batch->name = "batch";
    osh_place_at(batch, SEGMENT_IDS, 0);
    osh_place_at(batch, MASK, 0);
    osh_place_broadcast(batch, POSITION_IDS, 0);
    osh_factor *words = osh_dim_factor(rule, "table rows", OSH_PARALLEL, WORDS, 0);
    osh_couple(words, 0, 1, localize_words);
    words->exchanged = osh_elements(rule->cx, osh_required(node, OSH_OUT(0)));
    words->demands = OSH_CONTIGUOUS | OSH_NONEMPTY;
}

static const char *const batch_transposed[] = {"transBatchA", "transBatchB"};

// With its batch transposed, an operand is [rows, batch..., columns].
static bool rows_come_first(const osh_node *node, int input) {
    return osh_get_int(node, batch_transposed[input], 0) && osh_required(node, input)->rank > 2;
}

static int stored_dim(int dim, int rank) {
    return dim == rank - 1 ? dim : dim == rank - 2 ? 0 : dim + 1;
}

static bool infer_product(osh_node *node) {
    osh_node *plain = osh_node_copy(node);
    plain->outputs = node->outputs;
    for (int i = 0; i < 2; i++) {
        const osh_value *stored = osh_required(node, i);
        osh_set_input(plain, i, osh_value_like(node->cx, stored));
        for (int dim = 0; rows_come_first(node, i) && dim < stored->rank; dim++)
            osh_input(plain, i)->dims[dim] = stored->dims[stored_dim(dim, stored->rank)];
    }
    osh_infer_product(plain, osh_product_of(node, 1), osh_input(node, 0)->type);
    return true;
}

// ONNX Runtime fuses the Transpose back in.
static void untranspose_batch(osh_builder *builder, osh_node *node) {
    for (int i = 0; i < 2; i++) {
        if (!rows_come_first(node, i))
            continue;
        int64_t order[OSH_MAX_RANK];
        int rank = osh_input(node, i)->rank;
        for (int dim = 0; dim < rank; dim++)
            order[dim] = stored_dim(dim, rank);
        osh_node *transpose = OSH_DRAFT(builder, "Transpose", osh_input(node, i));
        osh_set_ints(transpose, "perm", order, rank);
        osh_set_input(node, i, osh_finish(builder, transpose));
        osh_remove_attr(node, batch_transposed[i]);
    }
}

static void product_rule(osh_rule *rule, const osh_node *node) {
    osh_product_factors factors = osh_add_product_factors(rule, osh_product_of(node, 1));
    osh_place_product_bias(factors, 2);
    if (osh_get_string(node, "activation", NULL))
        factors.inner->fixed = "its activation follows the sum";
}

static double product_work(osh_valuation *at, const osh_node *node) {
    return osh_product_work(at, node, osh_product_of(node, 1));
}

static void activation_scratch(osh_scratch *scratch) {
    if (osh_input(scratch->node, 1)) // a bias
        osh_take_copy(scratch);
}

#define ACTIVATION(name)                                                                                               \
    {                                                                                                                  \
        name, OSH_MICROSOFT, OSH_TAKES_EMPTY, 0, osh_infer_like_input, NULL, activation_rule,                          \
            .splits = "any dimension", .scratch = activation_scratch                                                   \
    }

const osh_op osh_fused_ops[] = {
    ACTIVATION("Gelu"),
    ACTIVATION("FastGelu"),
    ACTIVATION("BiasGelu"),
    ACTIVATION("QuickGelu"),
    {"SkipLayerNormalization", OSH_MICROSOFT, OSH_TAKES_EMPTY, 0, infer_skip_norm, NULL, skip_norm_rule,
     .splits = "any dimension but the normalised one"},
    {"SkipSimplifiedLayerNormalization", OSH_MICROSOFT, OSH_TAKES_EMPTY, 0, infer_skip_norm, NULL, skip_norm_rule},
    {"EmbedLayerNormalization", OSH_MICROSOFT, OSH_READS_SOME, 0, infer_embedding, NULL, embedding_rule,
     .weight_inputs = 1 << WORDS, .splits = "batch, table rows"},
    {"FusedMatMul", OSH_MICROSOFT, 0, 0, infer_product, untranspose_batch, product_rule, NULL, product_work, 3,
     .splits = "batch, rows, columns; the inner dimension, unless an activation follows"},
    {"FusedGemm", OSH_MICROSOFT, 0, 0, infer_product, NULL, product_rule, NULL, product_work, 3},
    {0},
};
