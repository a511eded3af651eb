// SequenceMap runs whole, and its body cannot communicate. One that draws random numbers, which the ranks must share,
// becomes the Loop that it stands for.
#include "ir/extent.h"
#include "ir/ops/control.h"

bool osh_draws(const osh_graph *body) {
    OSH_EACH (node, body->nodes) {
        if ((*node)->op->flags & OSH_RANDOM)
            return true;
        OSH_EACH (attr, (*node)->attrs)
            if (attr->kind == OSH_ATTR_GRAPH && osh_draws(attr->graph))
                return true;
    }
    return false;
}

static osh_value *add_input(osh_builder *inside, osh_dtype type, int rank) {
    osh_value *input = osh_value_new(inside->cx, NULL);
    osh_set_type(inside->cx, input, type, rank, NULL);
    OSH_PUSH(inside->cx->arena, &inside->graph->inputs, input);
    return input;
}

static void map_by_loop(osh_builder *builder, osh_node *node) {
    osh_context *cx = builder->cx;
    const osh_graph *each = osh_body(node, "body");
    if (!osh_draws(each))
        return;
    if (each->inputs.count != node->inputs.count || each->outputs.count != node->outputs.count)
        osh_reject(node, "its inputs and outputs do not match its body's");
    osh_builder inside = {cx, osh_graph_new(cx, each->name)};
    osh_value *trip = add_input(&inside, OSH_INT64, 0), *going = add_input(&inside, OSH_BOOL, 0);
    for (int i = 0; i < node->inputs.count; i++) {
        osh_value *given = osh_required(node, i);
        osh_node *take = osh_is_tensor(given) ? OSH_DRAFT(&inside, "Identity", given)
                                              : OSH_DRAFT(&inside, "SequenceAt", given, trip);
        osh_add_output(take, each->inputs.items[i]);
        osh_append_node(&inside, take);
    }
    OSH_EACH (step, each->nodes)
        osh_append_node(&inside, *step);

    osh_node *loop = OSH_DRAFT(builder, "Loop", OSH_EMIT(builder, "SequenceLength", osh_required(node, 0)),
                               osh_emit_scalar(builder, OSH_BOOL, 1));
    OSH_PUSH(cx->arena, &inside.graph->outputs, going);
    OSH_EACH (item, each->outputs) {
        osh_node *start = osh_node_new(cx, "", "SequenceEmpty");
        osh_set_int(start, "dtype", (*item)->type);
        osh_add_input(loop, osh_finish(builder, start));
        osh_value *so_far = add_input(&inside, OSH_UNTYPED, -1);
        osh_copy_foreign_type(cx, osh_output(start, 0), so_far);
        osh_value *longer = OSH_EMIT(&inside, "SequenceInsert", so_far, *item);
        OSH_PUSH(cx->arena, &inside.graph->outputs, longer);
    }
    osh_set_attr(loop, (osh_attr){"body", OSH_ATTR_GRAPH, .graph = inside.graph});
    loop->name = node->name;
    loop->outputs = node->outputs;
    *node = *loop;
}

static void expect_map(osh_sizer *sizer, const osh_node *node) {
    const osh_graph *each = osh_body(node, "body");
    for (int i = 0; i < each->inputs.count; i++)
        osh_expect(sizer, each->inputs.items[i], osh_member_of(osh_extent_of(sizer, osh_input(node, i))));
    const osh_extent *results = osh_expect_body(sizer, each, true);
    double members = osh_extent_of(sizer, osh_input(node, 0)).members;
    for (int i = 0; i < each->outputs.count; i++)
        osh_expect(sizer, osh_output(node, i), osh_repeated(results[i], members));
}

const osh_op osh_sequence_map_ops[] = {
    {"SequenceMap", NULL, OSH_ANY_INPUTS, .simplify = map_by_loop,
     .splits = "nothing; one whose body draws random numbers becomes a Loop", .expect = expect_map},
    {0},
};
