// Gradients of If and Loop. A body on the way back first runs the forward body again. Training keeps these nodes whole,
// so neither communicates.
#include "ir/ops/control.h"
#include "ir/clone.h"
#include "ir/ops/gradients/common.h"

static osh_graph *copy_body(const osh_back *back, const char *name) {
    if (osh_draws(osh_body(back->node, name)))
        osh_lacks_gradient(back->node, "while its body draws random numbers");
    osh_graph *copy = osh_graph_clone(back->cx, osh_body(back->node, name));
    copy->loaded = NULL;
    return copy;
}

static osh_value *or_zeros(osh_builder *builder, osh_value *gradient, const osh_value *of) {
    return gradient ? gradient : osh_emit_fill(builder, of->type, 0, of->rank, of->dims);
}

// Gives the backward node an output that is the gradient of `of`.
static void add_result(osh_node *node, osh_contributions *results, osh_value *of) {
    osh_value *gradient = osh_value_like(node->cx, of);
    osh_add_output(node, gradient);
    OSH_PUSH(node->cx->arena, results, (osh_contribution){of, gradient});
}

static osh_contributions of_if(osh_back *back, const osh_values *captured) {
    static const char *const branches[] = {"then_branch", "else_branch"};
    osh_node *node = OSH_DRAFT(back->builder, "If", osh_input(back->node, 0));
    for (int i = 0; i < OSH_COUNT(branches); i++) {
        osh_builder branch = {back->cx, copy_body(back, branches[i])};
        osh_value **gradients = back->differentiate(&branch, &branch.graph->outputs, back->of_outputs, captured);
        branch.graph->outputs = (osh_values){0};
        for (int k = 0; k < captured->count; k++)
            OSH_PUSH(back->cx->arena, &branch.graph->outputs, or_zeros(&branch, gradients[k], captured->items[k]));
        osh_set_attr(node, (osh_attr){branches[i], OSH_ATTR_GRAPH, .graph = branch.graph});
    }
    osh_contributions results = {0};
    OSH_EACH (value, *captured)
        add_result(node, &results, *value);
    osh_append_node(back->builder, node);
    return results;
}

enum { TRIP, CONDITION, FIRST_CARRIED }; // among the inputs of a Loop and of its body

// Makes the forward Loop stack what its body gets as one input on each trip.
static osh_value *record(osh_node *loop, int input, osh_expr trips) {
    osh_context *cx = loop->cx;
    osh_graph *body = osh_body(loop, "body");
    osh_value *each = body->inputs.items[input], *stack = osh_value_new(cx, NULL);
    bool keeps_shape = osh_is_tensor(each) && each->rank < OSH_MAX_RANK && !each->binds;
    if (!keeps_shape)
        osh_lacks_gradient(loop, "while what it carries changes shape from trip to trip");
    osh_set_type(cx, stack, each->type, each->rank + 1, NULL);
    for (int dim = 0; dim < stack->rank; dim++)
        stack->dims[dim] = dim ? each->dims[dim - 1] : trips;
    if (!trips)
        osh_bind_unknown_sizes(cx, stack);
    OSH_PUSH(cx->arena, &body->outputs, each);
    osh_add_output(loop, stack);
    return stack;
}

static osh_value *add_body_input(osh_builder *body, const osh_value *like) {
    osh_value *input = osh_value_like(body->cx, like);
    OSH_PUSH(body->cx->arena, &body->graph->inputs, input);
    return input;
}

// Emits the trip of the forward Loop that a trip of the backward one undoes, and returns its number.
static osh_value *replay(const osh_back *back, osh_builder *body, const osh_graph *forward, osh_node *loop) {
    osh_context *cx = back->cx;
    osh_value *numbers = record(back->node, TRIP, NULL), *count = osh_size_scalar(cx, numbers->dims[0]);
    osh_value *trip = OSH_FORMULA(body, "Sub(Sub(n, 1), i)", "ni", count, add_body_input(body, count));
    osh_value *condition = add_body_input(body, osh_emit_scalar(body, OSH_BOOL, 1));
    osh_set_input(loop, TRIP, count);
    osh_set_input(loop, CONDITION, NULL);
    OSH_PUSH(cx->arena, &body->graph->outputs, condition);
    for (int i = 0; i < forward->inputs.count; i++) {
        osh_value *then = i == TRIP ? trip : OSH_EMIT(body, "Gather", record(back->node, i, numbers->dims[0]), trip);
        osh_node *copy = OSH_DRAFT(body, "Identity", osh_reshape_like(body, then, forward->inputs.items[i]));
        osh_add_output(copy, forward->inputs.items[i]);
        osh_append_node(body, copy);
    }
    OSH_EACH (node, forward->nodes)
        osh_append_node(body, *node);
    return trip;
}

// The backward Loop carries the gradient of each carried value, and a running sum for each captured one.
static osh_contributions of_loop(osh_back *back, const osh_values *captured) {
    osh_context *cx = back->cx;
    const osh_graph *forward = copy_body(back, "body");
    osh_builder body = {cx, osh_graph_new(cx, "back")};
    osh_node *loop = osh_draft(back->builder, "Loop", NULL, 0);
    osh_value *trip = replay(back, &body, forward, loop);
    osh_value **seeds = OSH_NEW(cx->arena, osh_value *, forward->outputs.count);
    osh_values wanted = {0};
    osh_contributions results = {0};
    for (int output = 0, input = FIRST_CARRIED; output + 1 < forward->outputs.count; output++, input++) {
        osh_value *gradient = back->of_outputs[output];
        if (input >= forward->inputs.count) {
            seeds[output + 1] = gradient ? OSH_EMIT(&body, "Gather", gradient, trip) : NULL;
        } else if (osh_dtype_is_float(forward->inputs.items[input]->type)) {
            osh_value *first = osh_input(back->node, input);
            osh_add_input(loop, or_zeros(back->builder, gradient, first));
            seeds[output + 1] = add_body_input(&body, first);
            OSH_PUSH(cx->arena, &wanted, forward->inputs.items[input]);
            add_result(loop, &results, first);
        }
    }
    int carried = wanted.count;
    OSH_EACH (value, *captured) {
        osh_add_input(loop, or_zeros(back->builder, NULL, *value));
        add_body_input(&body, *value);
        OSH_PUSH(cx->arena, &wanted, *value);
        add_result(loop, &results, *value);
    }
    osh_value **gradients = back->differentiate(&body, &forward->outputs, seeds, &wanted);
    for (int i = 0; i < wanted.count; i++) {
        osh_value *next = or_zeros(&body, gradients[i], wanted.items[i]);
        next = i < carried ? next : OSH_EMIT(&body, "Add", body.graph->inputs.items[FIRST_CARRIED + i], next);
        OSH_PUSH(cx->arena, &body.graph->outputs, next);
    }
    osh_set_attr(loop, (osh_attr){"body", OSH_ATTR_GRAPH, .graph = body.graph});
    osh_append_node(back->builder, loop);
    return results;
}

const osh_gradient osh_control_gradients[] = {
    {"If", .several_outputs = true, .through_bodies = of_if},
    {"Loop", .several_outputs = true, .through_bodies = of_loop},
    {0},
};
