// The rewrites of quantised tensors that check too little; see shield_patterns.c.
#include "ir/ops/quantize.h"
#include "ir/ops/shield.h"
#include "ir/ops/sources.h"

enum { X, SCALE, ZERO_POINT };

// How a value was read before the shields were added.
typedef struct reading {
    const osh_graph *home; // NULL unless a node makes it
    int count;
    bool leaves; // as an output, or into a body
} reading;

typedef struct readings {
    osh_numbering all;
    reading *by_id;
} readings;

static void note_reads(const readings *read, const osh_values *values, const osh_graph *reader) {
    OSH_EACH (value, *values) {
        if (*value) {
            read->by_id[(*value)->id].count++;
            read->by_id[(*value)->id].leaves |= read->by_id[(*value)->id].home != reader;
        }
    }
}

static void survey(const readings *read, const osh_graph *graph) {
    OSH_EACH (node, graph->nodes) {
        note_reads(read, &(*node)->inputs, graph);
        OSH_EACH (attr, (*node)->attrs)
            if (attr->kind == OSH_ATTR_GRAPH)
                survey(read, attr->graph);
        OSH_EACH (output, (*node)->outputs)
            if (*output)
                read->by_id[(*output)->id].home = graph;
    }
    note_reads(read, &graph->outputs, NULL);
}

static reading reading_of(const readings *read, const osh_value *value) {
    bool is_old = value->id < read->all.values.count && read->all.values.items[value->id] == value;
    return is_old ? read->by_id[value->id] : (reading){0};
}

static bool is_split(const osh_value *value) {
    const osh_step *step = value->steps;
    while (step && step->layout.kind != OSH_SPLIT)
        step = step->previous;
    return step;
}

static bool differ(const osh_value *a, const osh_value *b) {
    double first, second;
    return osh_read_number(a, &first) && osh_read_number(b, &second) && first != second;
}

// DoubleQDQPairsRemover replaces two roundings in a row with one, to a grid of its own.
static bool rounds_again(const osh_node *node) {
    const osh_node *back = osh_find_source(osh_input(node, X), "DequantizeLinear", NULL);
    return back && osh_find_source(osh_input(back, X), "QuantizeLinear", NULL) &&
           (differ(osh_input(node, SCALE), osh_input(back, SCALE)) ||
            differ(osh_input(node, ZERO_POINT), osh_input(back, ZERO_POINT)));
}

// QDQFinalCleanupTransformer removes a quantiser that undoes a dequantiser, and writes out of bounds if a body reads
// it.
static bool undoes_for_body(const readings *read, const osh_node *node) {
    return reading_of(read, osh_output(node, 0)).leaves &&
           osh_find_source(osh_input(node, X), "DequantizeLinear", NULL);
}

// TransposeOptimizer quantises the input of a Transpose whose result is quantised, for an output or a body too.
static bool rounds_for_others(const readings *read, const osh_node *node) {
    const osh_node *transpose = osh_find_source(osh_input(node, X), "Transpose", osh_only_moves);
    const osh_value *value = transpose ? osh_output(transpose, 0) : NULL;
    bool shared = false;
    for (int steps = 0; value && value->producer && steps < OSH_MOST_SOURCE_STEPS; steps++) {
        if (osh_is_named(value->producer, "DequantizeLinear"))
            return false;
        shared |= reading_of(read, value).count > 1;
        value = osh_stand_in(value->producer);
    }
    return shared;
}

// ReluQuantFusion and ClipQuantFusion know the lowest value of integers of 8 and 16 bits only.
static bool loses_bounds(const osh_node *node) {
    const osh_value *x = osh_input(node, X), *zero = osh_input(node, ZERO_POINT);
    return zero && !osh_dtype_is_ordinary(zero->type) &&
           (osh_find_source(x, "Relu", NULL) || osh_find_source(x, "Clip", NULL));
}

static void shield_linear(osh_builder *builder, osh_node *node, bool is_typed) {
    const osh_value *x = osh_input(node, X), *scale = osh_input(node, SCALE);
    bool blocked = osh_get_int(node, "block_size", 0);
    // QDQPropagationTransformer copies this attribute to nodes of other types.
    if (is_typed)
        osh_remove_attr(node, "output_dtype");
    // A rank's only channel would be taken for a whole tensor, which invites all the other rewrites.
    if (!blocked && is_split(scale) && scale->rank == 1 && osh_has_one_element(scale))
        osh_hide_scale(builder, node);
    // TransposeOptimizer transposes a tensor without the scales of its blocks.
    if (blocked && x->producer && osh_dtype_is_ordinary(x->type))
        osh_fence_input(builder, node, X);
}

// TransposeOptimizer puts a pair of quantisers on the other side of a Transpose. With scales by channel it needs
// `perm`.
static bool lacks_perm(const osh_node *transpose, const osh_node *linear) {
    return transpose && osh_input(linear, SCALE)->rank && !osh_find_attr(transpose, "perm", OSH_ATTR_INTS);
}

static void shield_transpose(osh_builder *builder, osh_node *node) {
    const osh_node *source = osh_find_source(osh_input(node, X), "DequantizeLinear", NULL);
    if (source && (lacks_perm(node, source) || !osh_can_be_repeated(source)))
        osh_fence_input(builder, node, X);
}

// WhereDummyDq crashes on a dequantiser beside a scalar, unless all their operands are the graph's own constants.
static void shield_where(osh_builder *builder, osh_node *node) {
    for (int input = 1; input <= 2; input++)
        if (osh_input(node, 3 - input)->rank < 1 &&
            osh_find_source(osh_input(node, input), "DequantizeLinear", osh_only_moves))
            osh_fence_input(builder, node, input);
}

static void shield(osh_builder *builder, osh_node *node, const void *read) {
    osh_shield_group(builder, node);
    if (osh_is_named(node, "QuantizeLinear")) {
        shield_linear(builder, node, osh_input(node, ZERO_POINT));
        if (rounds_again(node) || undoes_for_body(read, node) || rounds_for_others(read, node) || loses_bounds(node) ||
            lacks_perm(osh_find_source(osh_input(node, X), "Transpose", NULL), node))
            osh_fence_input(builder, node, X);
    } else if (osh_is_named(node, "DequantizeLinear")) {
        shield_linear(builder, node, osh_get_int(node, "output_dtype", 0) == osh_input(node, SCALE)->type);
    } else if (osh_is_named(node, "Transpose")) {
        shield_transpose(builder, node);
    } else if (osh_is_named(node, "Where")) {
        shield_where(builder, node);
    }
}

void osh_shield_quantizers(osh_context *cx, osh_graph *graph) {
    osh_arena *scratch = osh_arena_child(cx->arena);
    readings read = {osh_number(scratch, graph)};
    read.by_id = OSH_NEW(scratch, reading, read.all.values.count);
    survey(&read, graph);
    osh_shield_each(cx, graph, shield, &read);
    osh_arena_free(scratch);
}
