// Where a dequantised tensor with one constant scale is moved, ONNX Runtime quantises and dequantises it again. Without
// a zero point it does so as uint8, which clips the values. It refuses the model if the type is int32, or if a body
// reads the moved tensor. A split adds such moves and bodies.
#include "ir/ops/shield.h"

#include "ir/ops/quantize.h"
#include "ir/ops/sources.h"

#include <string.h>

enum { X, SCALE, ZERO_POINT };

typedef struct dequantizer {
    const osh_node *node;
    bool needs_shield;
} dequantizer;

// Of a value that holds a dequantiser's results.
typedef struct origin {
    dequantizer *source;
    const osh_graph *graph;
    bool moved;
} origin;

typedef struct tracer {
    osh_arena *arena;
    osh_map origins; // by the value's address
    int dequantizers;
} tracer;

static bool dequantizes_per_tensor(const osh_node *node) {
    const osh_value *scale = osh_input(node, SCALE);
    return !strcmp(node->op_type, "DequantizeLinear") && osh_input(node, X) && scale && scale->rank >= 0 &&
           scale->rank <= 1 && osh_is_per_tensor(node, SCALE);
}

bool osh_can_be_repeated(const osh_node *node) {
    osh_dtype type = osh_input(node, X)->type;
    if (osh_get_int(node, "output_dtype", 0))
        return false;
    return osh_input(node, ZERO_POINT) ? type != OSH_INT32 : type == OSH_UINT8;
}

static const origin *origin_of(const tracer *at, const osh_value *value) {
    return at->dequantizers ? osh_map_get(&at->origins, (const void *)&value, sizeof(void *)) : NULL;
}

static void note_use(const tracer *at, const osh_graph *graph, const osh_value *value, bool by_quantizer) {
    const origin *from = origin_of(at, value);
    if (from && from->moved)
        from->source->needs_shield |=
            from->graph != graph || (!by_quantizer && !osh_can_be_repeated(from->source->node));
}

static void note_result(tracer *at, const osh_graph *graph, const osh_node *node) {
    const origin *from = origin_of(at, osh_input(node, X));
    origin made = {.graph = graph};
    if (dequantizes_per_tensor(node)) {
        made.source = OSH_COPY(at->arena, dequantizer, &(dequantizer){node}, 1);
        at->dequantizers++;
    } else if (from && (osh_only_moves(node) || osh_stand_in(node) == osh_input(node, X))) {
        made.source = from->source;
        made.moved = from->moved || osh_only_moves(node);
    }
    if (made.source && osh_output(node, 0))
        *osh_map_slot(at->arena, &at->origins, (const void *)node->outputs.items, sizeof(void *)) =
            OSH_COPY(at->arena, origin, &made, 1);
}

static void trace(tracer *at, const osh_graph *graph) {
    OSH_EACH (node, graph->nodes) {
        OSH_EACH (input, (*node)->inputs)
            note_use(at, graph, *input, !strcmp((*node)->op_type, "QuantizeLinear"));
        OSH_EACH (attr, (*node)->attrs)
            if (attr->kind == OSH_ATTR_GRAPH)
                trace(at, attr->graph);
        note_result(at, graph, *node);
    }
    OSH_EACH (output, graph->outputs)
        note_use(at, graph, *output, false);
}

static void shield(osh_builder *builder, osh_node *node, const void *data) {
    const origin *made = origin_of(data, osh_output(node, 0));
    if (made && made->source->node == node && made->source->needs_shield)
        osh_hide_scale(builder, node);
}

void osh_shield_dequantizers(osh_context *cx, osh_graph *graph) {
    tracer at = {osh_arena_child(cx->arena)};
    trace(&at, graph);
    if (at.dequantizers)
        osh_shield_each(cx, graph, shield, &at);
    osh_arena_free(at.arena);
}
