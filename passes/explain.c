// Finds the runners-up of one choice by solving again with each in turn forced, so that each is judged by the best
// plan around it.
#include "passes/tables.h"
#include "support/text.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static osh_alternative judge(osh_tables *tables, const osh_solution *best, int variable, int choice, const char *text) {
    if (best->choices[variable] == choice)
        return (osh_alternative){text, true};
    osh_arena *scratch = osh_arena_child(tables->cutter->scratch);
    osh_variable *entry = &tables->problem.variables.items[variable];
    const double *costs = entry->costs;
    double *forced = OSH_NEW(scratch, double, entry->choices);
    for (int i = 0; i < entry->choices; i++)
        forced[i] = i == choice ? costs[i] : INFINITY;
    entry->costs = forced;
    osh_solution other = osh_solve_tables(scratch, tables);
    entry->costs = costs;
    osh_arena_free(scratch);
    double extra = other.cost - best->cost;
    return (osh_alternative){text, false, osh_breaks_demand(extra) || (best->fits && !other.fits),
                             1e-9 * fmax(extra, 0)};
}

static int best_first(const void *left, const void *right) {
    const osh_alternative *a = left, *b = right;
    if (a->chosen != b->chosen || a->ruled_out != b->ruled_out)
        return a->chosen != b->chosen ? b->chosen - a->chosen : a->ruled_out - b->ruled_out;
    return a->ruled_out || a->seconds == b->seconds ? strcmp(a->text, b->text) : a->seconds < b->seconds ? -1 : 1;
}

void osh_add_explanation(osh_context *cx, osh_axis_record *record, osh_explanation explanation) {
    if (explanation.alternatives.count)
        qsort(explanation.alternatives.items, (size_t)explanation.alternatives.count, sizeof(osh_alternative),
              best_first);
    OSH_PUSH(cx->arena, &record->explanations, explanation);
}

static const char *strategy_text(osh_context *cx, const osh_node *node, const osh_strategy *strategy) {
    osh_text text = {.arena = cx->arena};
    if (!strategy->factor)
        return strategy->linear
                   ? osh_format(cx->arena, "on partial %ss", osh_reduction_name(strategy->linear->reduction))
                   : "whole";
    osh_append(&text, "by %s:", strategy->factor->name);
    for (int i = 0; i < OSH_MIN(node->inputs.count, 3); i++)
        if (osh_input(node, i) && !osh_input(node, i)->contents)
            osh_append(&text, "%s %s", i ? "," : "", osh_layout_text(cx, osh_operand_layout(strategy, i)));
    osh_append(&text, " -> %s", osh_layout_text(cx, osh_operand_layout(strategy, OSH_OUT(0))));
    return text.bytes;
}

static void explain_node(osh_tables *tables, const osh_solution *best, const osh_node *node, osh_axis_record *record) {
    osh_context *cx = tables->cutter->cx;
    const osh_node_choice *choice = &tables->cutter->nodes[node->id];
    osh_explanation explanation = {osh_format(cx->arena, "How %s runs", osh_node_label(node)), choice->rule->limit};
    for (int i = 0; i < choice->strategies.count; i++)
        OSH_PUSH(cx->arena, &explanation.alternatives,
                 judge(tables, best, tables->node_variables[node->id], i,
                       strategy_text(cx, node, &choice->strategies.items[i])));
    osh_add_explanation(cx, record, explanation);
}

static void explain_tensor(osh_tables *tables, const osh_solution *best, const osh_value *value,
                           osh_axis_record *record) {
    osh_context *cx = tables->cutter->cx;
    const osh_tensor_choice *tensor = &tables->cutter->tensors[value->id];
    osh_explanation explanation = {osh_format(cx->arena, "How '%s' is held", value->original->name),
                                   value->pin        ? "it is pinned"
                                   : tensor->saved   ? "the saved plan says so"
                                   : tensor->per_use ? "it is small, so each use takes its own part"
                                                     : NULL};
    for (int i = 0; i < tensor->layouts.count; i++)
        OSH_PUSH(cx->arena, &explanation.alternatives,
                 judge(tables, best, tensor->variable, i, osh_layout_text(cx, tensor->layouts.items[i])));
    osh_add_explanation(cx, record, explanation);
}

void osh_explain_choices(osh_tables *tables, const osh_solution *solution, osh_axis_record *record) {
    const char *name = tables->cutter->plan->request->explain;
    OSH_EACH (each, tables->cutter->all.nodes) {
        bool asked = (*each)->name && !strcmp((*each)->name, name);
        OSH_EACH (output, (*each)->outputs)
            asked |= *output && (*output)->name && !strcmp((*output)->name, name);
        if (asked)
            explain_node(tables, solution, *each, record);
    }
    OSH_EACH (value, tables->cutter->all.values)
        if ((*value)->original && !(*value)->is_moved && !strcmp((*value)->original->name, name))
            explain_tensor(tables, solution, *value, record);
}
