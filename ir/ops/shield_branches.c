// ONNX Runtime puts a branch in the place of an If whose condition it can work out. It then frees the constants that it
// has folded in that branch, and reads them all the same. A split adds such constants, and such branches.
#include "ir/ops/shield.h"
#include "ir/ops/sources.h"

static void shield(osh_builder *builder, osh_node *node, const void *data) {
    (void)data;
    if (node->op->flows && osh_is_op(node, "If"))
        osh_hide_input(builder, node, 0);
}

void osh_shield_branches(osh_context *cx, osh_graph *graph) {
    osh_shield_each(cx, graph, shield, NULL);
}
