// If. Its condition is whole, so every rank takes the same branch.
#include "ir/extent.h"
#include "ir/infer.h"
#include "ir/ops/control.h"

static const char *const BRANCHES[] = {"then_branch", "else_branch"};

osh_graph *osh_body(const osh_node *node, const char *name) {
    const osh_attr *attr = osh_find_attr(node, name, OSH_ATTR_GRAPH);
    if (!attr)
        osh_reject(node, "it has no '%s'", name);
    return attr->graph;
}

osh_expr osh_size_outside(osh_expr size, int first_symbol) {
    return size && size->facts.newest_symbol < first_symbol ? size : NULL;
}

bool osh_is_tensor(const osh_value *value) {
    return value && value->type != OSH_UNTYPED && value->rank >= 0;
}

void osh_add_flow(osh_node *node, osh_flows *flows, osh_flow flow) {
    if (osh_is_tensor(*flow.from) && osh_is_tensor(flow.to))
        OSH_PUSH(node->cx->arena, flows, flow);
}

// The branch that surely runs, or NULL.
static osh_graph *certain_branch(const osh_node *node) {
    int64_t condition[OSH_MAX_CONTENTS];
    return osh_const_ints(osh_required(node, 0), condition) == 1 ? osh_body(node, BRANCHES[!condition[0]]) : NULL;
}

static void join(osh_context *cx, osh_value *output, const osh_value *first, const osh_value *second,
                 int first_symbol) {
    if (first->type == OSH_UNTYPED || first->type != second->type)
        return;
    osh_set_type(cx, output, first->type, first->rank == second->rank ? first->rank : -1, NULL);
    for (int dim = 0; dim < output->rank; dim++)
        output->dims[dim] =
            first->dims[dim] == second->dims[dim] ? osh_size_outside(first->dims[dim], first_symbol) : NULL;
}

static bool infer_if(osh_node *node) {
    osh_context *cx = node->cx;
    int first_symbol = cx->symbols.count;
    osh_graph *certain = certain_branch(node), *branches[2];
    for (int i = 0; i < 2; i++) {
        branches[i] = osh_body(node, BRANCHES[i]);
        if (branches[i]->outputs.count != node->outputs.count)
            osh_reject(node, "it has %d outputs, and a branch has %d", node->outputs.count, branches[i]->outputs.count);
        osh_infer_graph(cx, branches[i], true);
    }
    cx->infer_foreign(node, cx->loader);
    for (int i = 0; i < node->outputs.count; i++) {
        osh_value *output = osh_output(node, i);
        const osh_value *taken = certain ? certain->outputs.items[i] : NULL;
        if (output && osh_is_tensor(taken)) {
            osh_set_type(cx, output, taken->type, taken->rank, taken->dims);
            output->contents = cx->symbols.count == first_symbol ? taken->contents : NULL;
        } else if (output) {
            osh_set_type(cx, output, output->type, -1, NULL);
            join(cx, output, branches[0]->outputs.items[i], branches[1]->outputs.items[i], first_symbol);
        }
    }
    return true;
}

// Puts the branch that surely runs in the node's place. The node itself becomes the last output's Identity.
static void inline_certain_branch(osh_builder *builder, osh_node *node) {
    const osh_graph *branch = certain_branch(node);
    if (!branch)
        return;
    OSH_EACH (inner, branch->nodes)
        osh_append_node(builder, *inner);
    osh_node *pending = NULL;
    for (int i = 0; i < node->outputs.count; i++) {
        if (!osh_output(node, i))
            continue;
        if (pending)
            osh_append_node(builder, pending);
        pending = OSH_DRAFT(builder, "Identity", branch->outputs.items[i]);
        osh_add_output(pending, osh_output(node, i));
    }
    if (pending) {
        *node = *pending;
        osh_output(node, 0)->producer = node;
    }
}

static void if_flows(osh_node *node, osh_flows *flows) {
    for (int branch = 0; branch < 2; branch++)
        for (int i = 0; i < node->outputs.count; i++)
            osh_add_flow(node, flows,
                         (osh_flow){&osh_body(node, BRANCHES[branch])->outputs.items[i], osh_output(node, i)});
}

static osh_value *carry_through_if(osh_node *node, osh_value *value, osh_threader thread, void *data) {
    for (int branch = 0; branch < 2; branch++) {
        osh_graph *body = osh_body(node, BRANCHES[branch]);
        OSH_PUSH(node->cx->arena, &body->outputs, thread(body, value, data));
    }
    osh_value *after = osh_value_like(node->cx, value);
    osh_add_output(node, after);
    return after;
}

static bool covers(osh_extent larger, osh_extent smaller) {
    bool all = true;
    for (int dim = 0; larger.rank == smaller.rank && dim < larger.rank; dim++)
        all &= larger.dims[dim] >= smaller.dims[dim];
    return all;
}

// If each branch is the larger in some dimension, neither bounds what is computed from the output.
static void expect_if(osh_sizer *sizer, const osh_node *node) {
    const osh_extent *first = osh_expect_body(sizer, osh_body(node, BRANCHES[0]), false);
    const osh_extent *second = osh_expect_body(sizer, osh_body(node, BRANCHES[1]), false);
    for (int i = 0; i < node->outputs.count; i++) {
        osh_value *output = osh_output(node, i);
        osh_expect(sizer, output, first[i].elements > second[i].elements ? first[i] : second[i]);
        if (output)
            output->is_expected &= covers(first[i], second[i]) || covers(second[i], first[i]);
    }
}

const osh_op osh_branch_ops[] = {
    {"If", NULL, OSH_TAKES_EMPTY | OSH_NOT_FOLDED, 0, infer_if, inline_certain_branch, .flows = if_flows,
     .carry = carry_through_if, .splits = "whatever its branches can; its outputs may stay split", .expect = expect_if},
    {0},
};
