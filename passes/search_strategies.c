// Solves the cost tables, and records what was chosen and why.
#include "passes/choices.h"

#include <math.h>

static const char *why_whole(const osh_cutter *cutter, const osh_node_choice *choice) {
    if (choice->chosen.linear)
        return "it passes partial results on";
    if (choice->rule->limit)
        return choice->rule->limit;
    if (!choice->rule->factors.count)
        return "it has no dimension to split";
    if (choice->strategies.count == 1 || cutter->goal == OSH_TENSOR)
        return "the strategy splits none of its dimensions";
    return cutter->goal == OSH_RANDOM_GOAL ? "it was drawn so" : "splitting it would cost more than it saves";
}

static void note_unevenness(const osh_cutter *cutter, const osh_cut *cut, osh_axis_record *record) {
    int even = osh_is_const(cut->units) ? (int)osh_gcd_int(osh_const_value(cut->units), cut->axis.size) : 1;
    OSH_EACH (known, record->even_sizes)
        even = *known == even ? 1 : even;
    if (even > 1 && even < cut->axis.size)
        OSH_PUSH(cutter->cx->arena, &record->even_sizes, even);
}

static void record_node(osh_tables *at, const osh_node *node, osh_axis_record *record) {
    const osh_node_choice *choice = &at->cutter->nodes[node->id];
    record->most_strategies = OSH_MAX(record->most_strategies, choice->strategies.count);
    if (node->op->flags & OSH_COLLECTIVE || node->op->flows || !node->outputs.count)
        return;
    if (choice->chosen.factor && node->op->work)
        note_unevenness(at->cutter, choice->chosen.cut, record);
    if (choice->chosen.factor)
        OSH_PUSH(at->cutter->cx->arena, &record->split, (osh_split_node){node, choice->chosen.factor->name});
    if (choice->chosen.factor || node->op->flags & OSH_VIEW || choice->folded)
        return;
    osh_whole_node whole = {node, why_whole(at->cutter, choice),
                            osh_strategy_seconds(&at->pricer, node, &choice->chosen)};
    OSH_PUSH(at->cutter->cx->arena, &record->whole, whole);
}

// Not so a constant of which each reader gets its own slice.
static bool has_one_layout(const osh_cutter *cutter, const osh_value *value) {
    const osh_tensor_choice *tensor = &cutter->tensors[value->id];
    OSH_EACH (contact, tensor->contacts)
        if (value->weight && tensor->held.kind == OSH_WHOLE &&
            osh_operand_layout(&cutter->nodes[contact->node->id].chosen, contact->operand).kind == OSH_SPLIT)
            return false;
    return !tensor->per_use;
}

static _Noreturn void fail_on_pins(const osh_cutter *cutter) {
    static const char NO_MOVE[] = "a tensor would need a change of layout that its type or its place does not allow";
    const osh_request *request = cutter->plan->request;
    const char *demand = request->pins.count    ? request->pins.items[0].text
                         : request->annotations ? "the model's annotations"
                                                : "the saved plan";
    OSH_EACH (value, cutter->all.values)
        if ((*value)->pin && !osh_dtype_is_ordinary((*value)->type))
            demand = (*value)->pin->text;
    osh_fail(cutter->cx->arena, "%s cannot be met: %s", demand, NO_MOVE);
}

void osh_search_strategies(osh_cutter *cutter, osh_axis_record *record) {
    osh_tables at;
    osh_fill_tables(&at, cutter);
    osh_solution solution;
    if (!osh_recall_choices(&at, &solution))
        solution = osh_solve_tables(cutter->scratch, &at);
    if (isinf(solution.cost))
        fail_on_pins(cutter);
    record->was_short_of_memory = cutter->usage_limit > 0 && solution.peak_usage > 0.9 * cutter->usage_limit;
    OSH_EACH (node, cutter->all.nodes) {
        osh_node_choice *choice = &cutter->nodes[(*node)->id];
        choice->chosen = choice->strategies.items[solution.choices[at.node_variables[(*node)->id]]];
        record_node(&at, *node, record);
    }
    OSH_EACH (value, cutter->all.values) {
        osh_tensor_choice *tensor = &cutter->tensors[(*value)->id];
        tensor->held = tensor->layouts.items[solution.choices[tensor->variable]];
        if ((*value)->original && !(*value)->is_moved && has_one_layout(cutter, *value))
            OSH_PUSH(cutter->cx->arena, &record->held, (osh_held_tensor){(*value)->original->name, tensor->held});
    }
    osh_record_choices(cutter, record);
    if (cutter->plan->request->explain)
        osh_explain_choices(&at, &solution, record);
}
