// Sets `check_finite` on each collective that sums parts which were computed in half precision. A part that overflowed
// is infinite or NaN, and partial sums pass only through linear operators, so the first sum that it enters is too.
#include "ir/ops/internal.h"
#include "ir/ops/wide_sums.h"
#include "passes/passes.h"

#include <string.h>

static bool is_sum_collective(const osh_node *node) {
    return node->op->flags & OSH_COLLECTIVE && !strcmp(osh_get_string(node, "op", ""), osh_reduction_name(OSH_SUM));
}

// Returns whether `value` was not marked before.
static bool mark_value(bool *may_overflow, const osh_value *value) {
    if (!value || !osh_dtype_is_float(value->type) || may_overflow[value->id])
        return false;
    return may_overflow[value->id] = true;
}

// Marks what `node` computes from a marked value. Returns whether any mark is new.
static bool propagate_marks(bool *may_overflow, osh_node *node) {
    bool has_changed = false, reads_marked = osh_is_partial_sum_upcast(node);
    if (node->op->flows) {
        osh_flows flows = {0};
        node->op->flows(node, &flows);
        OSH_EACH (flow, flows) {
            if (*flow->from && may_overflow[(*flow->from)->id]) {
                has_changed |= mark_value(may_overflow, flow->to);
                has_changed |= mark_value(may_overflow, flow->also);
            }
        }
        return has_changed;
    }
    OSH_EACH (input, node->inputs)
        reads_marked |= *input && may_overflow[(*input)->id];
    if (reads_marked && is_sum_collective(node))
        osh_set_int(node, OSH_CHECK_FINITE, 1);
    else if (reads_marked)
        OSH_EACH (output, node->outputs)
            has_changed |= mark_value(may_overflow, *output);
    return has_changed;
}

void osh_add_finite_checks(osh_context *cx, osh_graph *graph) {
    if (!cx->keeps_half_weights)
        return;
    osh_arena *scratch = osh_arena_child(cx->arena);
    osh_numbering all = osh_number(scratch, graph);
    bool *may_overflow = OSH_NEW(scratch, bool, all.values.count);
    for (bool has_changed = true; has_changed;) {
        has_changed = false;
        OSH_EACH (node, all.nodes)
            has_changed |= propagate_marks(may_overflow, *node);
    }
    osh_arena_free(scratch);
}
