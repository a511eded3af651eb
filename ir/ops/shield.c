// What the shields share: one walk, and two ways to keep the optimiser from an input.
#include "ir/ops/shield.h"

#include "ir/ops/sources.h"

void osh_shield_each(osh_context *cx, osh_graph *graph, void (*shield)(osh_builder *, osh_node *, const void *data),
                     const void *data) {
    osh_graph old = *graph;
    osh_builder builder = {cx, graph};
    graph->nodes = (__typeof__(graph->nodes)){0};
    OSH_EACH (node, old.nodes) {
        OSH_EACH (attr, (*node)->attrs)
            if (attr->kind == OSH_ATTR_GRAPH)
                osh_shield_each(cx, attr->graph, shield, data);
        shield(&builder, *node, data);
        osh_append_node(&builder, *node);
    }
}

// A Reshape alone would not do: Transposes and quantisers are moved across one, and a product is fused across it.
void osh_fence_input(osh_builder *builder, osh_node *node, int input) {
    osh_context *cx = builder->cx;
    osh_value *x = osh_input(node, input);
    if (osh_is_op(x->producer, "Reshape") && osh_is_op(osh_input(x->producer, 0)->producer, "Flatten"))
        return;
    osh_node *flatten = OSH_DRAFT(builder, "Flatten", x);
    osh_set_int(flatten, "axis", 0);
    osh_value *flat = osh_finish_as(builder, flatten, x->type, -1, NULL);
    osh_value *shape = osh_finish_as(builder, OSH_DRAFT(builder, "Shape", x), OSH_INT64, -1, NULL);
    osh_node *restore = OSH_DRAFT(builder, "Reshape", flat, shape);
    osh_set_int(restore, "allowzero", 1);
    osh_add_output(restore, osh_value_like(cx, x));
    osh_append_node(builder, restore);
    osh_set_input(node, input, osh_output(restore, 0));
}

void osh_fence_after(osh_builder *builder, osh_node *node, int input, const char *op_type) {
    if (osh_find_source(osh_input(node, input), op_type, NULL))
        osh_fence_input(builder, node, input);
}

static bool is_dynamic_input(const osh_value *value) {
    bool dynamic = false;
    for (int dim = 0; dim < value->rank; dim++)
        dynamic |= !osh_is_const(value->dims[dim]);
    return dynamic && !value->producer && !value->binds && !osh_is_constant(value);
}

// A DequantizeLinear is folded only on its way to a QuantizeLinear, which takes no bool.
static osh_value *emit_hidden_truth(osh_builder *builder) {
    osh_node *one = OSH_DRAFT(builder, "DequantizeLinear", osh_emit_scalar(builder, OSH_UINT8, 1),
                              osh_emit_scalar(builder, OSH_FLOAT32, 1));
    return osh_emit_cast(builder, osh_finish_as(builder, one, OSH_FLOAT32, 0, NULL), OSH_BOOL);
}

static bool is_hidden_truth(const osh_value *value) {
    return value->type == OSH_BOOL && osh_is_op(value->producer, "Cast") &&
           osh_is_op(osh_input(value->producer, 0)->producer, "DequantizeLinear");
}

// False also when the steps run out.
static bool is_surely_hidden(const osh_value *value, int *steps) {
    if (!value || osh_is_constant(value) || --*steps < 0)
        return false;
    const osh_node *node = value->producer;
    if (!node || node->op->flags & OSH_COLLECTIVE || is_hidden_truth(value))
        return true;
    if (osh_is_op(node, "Shape") || osh_is_op(node, "Size"))
        return osh_input(node, 0) && is_dynamic_input(osh_input(node, 0));
    OSH_EACH (input, node->inputs)
        if (is_surely_hidden(*input, steps))
            return true;
    return false;
}

void osh_hide_input(osh_builder *builder, osh_node *node, int input) {
    enum { MOST_STEPS = 64 };
    osh_value *x = osh_input(node, input);
    if (is_surely_hidden(x, &(int){MOST_STEPS}))
        return;
    osh_value *truth = emit_hidden_truth(builder);
    osh_set_input(node, input,
                  x->type == OSH_BOOL
                      ? osh_finish_as(builder, OSH_DRAFT(builder, "And", truth, x), OSH_BOOL, x->rank, x->dims)
                      : osh_emit_select(builder, truth, x, x));
}
