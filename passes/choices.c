#include "passes/choices.h"

#include "support/text.h"

#include <math.h>
#include <string.h>

const char *osh_choice_text(osh_context *cx, osh_choice choice) {
    const char *layout = osh_layout_text(cx, choice.layout);
    return choice.factor ? osh_format(cx->arena, "%s: %s", choice.factor, layout) : layout;
}

static osh_choice of_strategy(const osh_strategy *strategy) {
    if (!strategy->factor)
        return (osh_choice){NULL, strategy->linear ? osh_partial(strategy->linear->reduction) : osh_whole()};
    int index = 0; // factors may share a name
    while (strategy->factor->rule->factors.items[index] != strategy->factor)
        index++;
    return (osh_choice){strategy->factor->name, osh_split(index, strategy->cut)};
}

void osh_record_choices(const osh_cutter *cutter, osh_axis_record *record) {
    int count = cutter->all.values.count + cutter->all.nodes.count;
    osh_choice *next = OSH_NEW(cutter->cx->arena, osh_choice, count);
    record->choices = (__typeof__(record->choices)){.items = next, .count = count, .capacity = count};
    for (int id = 0; id < cutter->all.values.count; id++)
        *next++ = (osh_choice){NULL, cutter->tensors[id].held};
    for (int id = 0; id < cutter->all.nodes.count; id++)
        *next++ = of_strategy(&cutter->nodes[id].chosen);
}

// A size without a name is written as $ and a number, which depends on the cuts that were tried before.
static bool same_but_for_symbols(const char *one, const char *other) {
    while (*one && *one == *other) {
        bool is_symbol = *one == '$';
        one += 1 + (is_symbol ? strspn(one + 1, "0123456789") : 0);
        other += 1 + (is_symbol ? strspn(other + 1, "0123456789") : 0);
    }
    return *one == *other;
}

// The index of the candidate that was saved at this position, or -1.
static int find_candidate(const osh_cutter *cutter, int position, int count) {
    int values = cutter->all.values.count, similar = -1;
    for (int i = 0; i < count; i++) {
        osh_choice candidate = position < values ? (osh_choice){NULL, cutter->tensors[position].layouts.items[i]}
                                                 : of_strategy(&cutter->nodes[position - values].strategies.items[i]);
        const char *text = osh_choice_text(cutter->cx, candidate), *saved = cutter->saved_choices.items[position];
        if (!strcmp(text, saved))
            return i;
        similar = similar < 0 && same_but_for_symbols(text, saved) ? i : similar;
    }
    return similar;
}

static double cost_of(const osh_problem *problem, const int *choices) {
    double cost = 0;
    for (int i = 0; i < problem->variables.count; i++)
        cost += problem->variables.items[i].costs[choices[i]];
    OSH_EACH (edge, problem->edges)
        cost += edge->costs[choices[edge->from] * problem->variables.items[edge->to].choices + choices[edge->to]];
    return cost;
}

bool osh_recall_choices(const osh_tables *tables, osh_solution *solution) {
    const osh_cutter *cutter = tables->cutter;
    int values = cutter->all.values.count, count = values + cutter->all.nodes.count;
    if (!count || cutter->saved_choices.count != count || cutter->plan->is_short_of_memory)
        return false;
    int *choices = OSH_NEW(cutter->scratch, int, tables->problem.variables.count);
    for (int i = 0; i < count; i++) {
        int variable = i < values ? cutter->tensors[i].variable : tables->node_variables[i - values];
        choices[variable] = find_candidate(cutter, i, tables->problem.variables.items[variable].choices);
        if (choices[variable] < 0)
            return false;
    }
    *solution = (osh_solution){choices, cost_of(&tables->problem, choices), .fits = true};
    return !isinf(solution->cost);
}

void osh_record_starts(const osh_cutter *cutter, const int *starts, osh_axis_record *record) {
    for (int stage = 0; stage < cutter->axis.size; stage++)
        for (int position = starts[stage]; position < starts[stage + 1]; position++)
            OSH_PUSH(cutter->cx->arena, &record->choices, (osh_choice){NULL, {OSH_ON, .coord = stage}});
}

bool osh_recall_starts(const osh_cutter *cutter, int *starts) {
    int position = 0;
    for (int stage = 0; stage < cutter->axis.size; stage++) {
        const char *text = osh_layout_text(cutter->cx, (osh_layout){OSH_ON, .coord = stage});
        starts[stage] = position;
        while (position < cutter->saved_choices.count && !strcmp(cutter->saved_choices.items[position], text))
            position++;
    }
    starts[cutter->axis.size] = position;
    return position && position == cutter->saved_choices.count && position == cutter->plan->graph->nodes.count;
}
