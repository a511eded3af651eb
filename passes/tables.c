// States the choice of strategies as cost tables. Each node and each tensor is a variable, and each use an edge, so one
// AllReduce that feeds three consumers costs once.
#include "passes/tables.h"

#include "ir/scratch.h"
#include "passes/memory.h"
#include "passes/price_scale.h"
#include "passes/train/price_back.h"

#include <math.h>

static double *add_variable(osh_tables *at, int choices) {
    double *costs = OSH_NEW(at->cutter->scratch, double, choices);
    OSH_PUSH(at->cutter->scratch, &at->problem.variables, (osh_variable){choices, costs});
    return costs;
}

static double *add_edge(osh_tables *at, int from, int to) {
    const osh_variable *variables = at->problem.variables.items;
    double *costs = OSH_NEW(at->cutter->scratch, double, variables[from].choices *variables[to].choices);
    OSH_PUSH(at->cutter->scratch, &at->problem.edges, (osh_edge){from, to, costs});
    return costs;
}

static double *costs_of(const osh_tables *at, int variable) {
    return (double *)at->problem.variables.items[variable].costs;
}

static void add_to_key(osh_tables *at, uintptr_t first, const void *second) {
    OSH_PUSH(at->cutter->scratch, &at->key, first);
    OSH_PUSH(at->cutter->scratch, &at->key, (uintptr_t)second);
}

static void add_layout_to_key(osh_tables *at, osh_layout layout) {
    add_to_key(at, (uintptr_t)layout.dim << 8 | layout.kind, layout.cut);
}

// Also empties the key.
static void **slot_of_key(osh_tables *at, osh_map *map) {
    size_t size = (size_t)at->key.count * sizeof *at->key.items;
    at->key.count = 0;
    return osh_map_slot(at->cutter->scratch, map, at->key.items, size);
}

static const void *kind_of(osh_tables *at, const osh_value *value) {
    osh_add_price_traits(&at->pricer, value, &at->key);
    OSH_EACH (layout, at->cutter->tensors[value->id].layouts)
        add_layout_to_key(at, *layout);
    void **first = slot_of_key(at, &at->kinds);
    return *first ? *first : (*first = (void *)value);
}

static void add_tensor(osh_tables *at, const osh_value *value) {
    osh_tensor_choice *tensor = &at->cutter->tensors[value->id];
    at->tensor_kinds[value->id] = kind_of(at, value);
    tensor->variable = at->problem.variables.count;
    double *costs = add_variable(at, tensor->layouts.count);
    for (int i = 0; i < tensor->layouts.count; i++) {
        costs[i] = osh_price_holding(&at->pricer, value, tensor->layouts.items[i]);
        if (!value->producer && !tensor->born_held && !tensor->per_use)
            costs[i] += osh_price_move(&at->pricer, value, osh_whole(), tensor->layouts.items[i]);
    }
}

static bool reads_tile(const osh_strategy *strategy, int operand) {
    const osh_factor *factor = strategy->factor;
    const osh_place *place = factor && factor->kind == OSH_WINDOW ? osh_find_place(factor, operand) : NULL;
    return operand >= 0 && place && place->window;
}

static void **slot_of_operand(osh_tables *at, const osh_node *node, int operand) {
    add_to_key(at, operand < 0, at->tensor_kinds[osh_operand(node, operand)->id]);
    OSH_EACH (strategy, at->cutter->nodes[node->id].strategies) {
        add_layout_to_key(at, osh_operand_layout(strategy, operand));
        if (reads_tile(strategy, operand)) {
            osh_range owned = osh_cut_range(at->cutter->cx, strategy->cut);
            osh_tile tile = strategy->factor->reach(strategy->factor, operand, owned);
            add_to_key(at, (uintptr_t)tile.covered.begin, tile.covered.end);
            add_to_key(at, (uintptr_t)tile.needed.begin, tile.needed.end);
        }
    }
    return slot_of_key(at, &at->operand_tables);
}

// What it takes to get from each held layout to what each strategy reads, or from what it makes to the held layout.
static double *price_operand(osh_tables *at, const osh_node *node, int operand) {
    const osh_value *value = osh_operand(node, operand);
    const osh_node_choice *choice = &at->cutter->nodes[node->id];
    const osh_tensor_choice *tensor = &at->cutter->tensors[value->id];
    double *costs = OSH_NEW(at->cutter->scratch, double, choice->strategies.count * tensor->layouts.count),
           *next = costs;
    OSH_EACH (strategy, choice->strategies) {
        osh_layout wanted = osh_operand_layout(strategy, operand);
        OSH_EACH (held, tensor->layouts)
            *next++ = operand < 0                     ? osh_price_move(&at->pricer, value, wanted, *held)
                      : reads_tile(strategy, operand) ? osh_price_tile(&at->pricer, value, *held, strategy, operand)
                                                      : osh_price_move(&at->pricer, value, *held, wanted);
    }
    return costs;
}

static void add_operand(osh_tables *at, const osh_node *node, int operand) {
    const osh_tensor_choice *tensor = &at->cutter->tensors[osh_operand(node, operand)->id];
    if (operand < 0 ? tensor->born_held : node->op->flows && osh_link_at(at->cutter, &node->inputs.items[operand]))
        return;
    void **known = slot_of_operand(at, node, operand);
    const double *costs = *known ? *known : (*known = price_operand(at, node, operand));
    int variable = at->node_variables[node->id];
    if (tensor->layouts.count > 1)
        OSH_PUSH(at->cutter->scratch, &at->problem.edges, (osh_edge){variable, tensor->variable, costs});
    // With a single layout there is nothing to choose, and the table is a vector.
    for (int i = 0; tensor->layouts.count == 1 && i < at->problem.variables.items[variable].choices; i++)
        costs_of(at, variable)[i] += costs[i];
}

static void require_whole(osh_tables *at, osh_value *const *use) {
    const osh_tensor_choice *tensor = &at->cutter->tensors[(*use)->id];
    for (int i = 0; !osh_link_at(at->cutter, use) && i < tensor->layouts.count; i++)
        costs_of(at, tensor->variable)[i] += osh_price_move(&at->pricer, *use, tensor->layouts.items[i], osh_whole());
}

static void add_node(osh_tables *at, const osh_node *node) {
    const osh_node_choice *choice = &at->cutter->nodes[node->id];
    at->node_variables[node->id] = at->problem.variables.count;
    double *costs = add_variable(at, choice->strategies.count);
    for (int i = 0; i < choice->strategies.count; i++)
        costs[i] = osh_price_strategy(&at->pricer, node, &choice->strategies.items[i]);
    for (int operand = -node->outputs.count; operand < node->inputs.count; operand++)
        if (osh_operand(node, operand))
            add_operand(at, node, operand);
    OSH_EACH (attr, node->attrs)
        if (attr->kind == OSH_ATTR_GRAPH)
            OSH_EACH (output, attr->graph->outputs)
                require_whole(at, output);
}

static void add_link(osh_tables *at, const osh_value_link *link) {
    const osh_tensor_choice *from = &at->cutter->tensors[link->from->id], *to = &at->cutter->tensors[link->to->id];
    double *costs = add_edge(at, to->variable, from->variable);
    OSH_EACH (target, to->layouts) {
        osh_layout wanted;
        bool possible = osh_layout_across(link, true, *target, &wanted);
        OSH_EACH (held, from->layouts)
            *costs++ = possible ? osh_price_move(&at->pricer, link->from, *held, wanted) : INFINITY;
    }
}

static void add_follower(osh_tables *at, const osh_value *value) {
    const osh_tensor_choice *follower = &at->cutter->tensors[value->id];
    const osh_tensor_choice *leader = &at->cutter->tensors[follower->leader->id];
    osh_value_link link = {(osh_value *)follower->leader, (osh_value *)value};
    double *costs = add_edge(at, follower->variable, leader->variable);
    OSH_EACH (own, follower->layouts) {
        osh_layout wanted;
        bool possible = osh_layout_across(&link, true, *own, &wanted);
        OSH_EACH (other, leader->layouts)
            *costs++ = possible && osh_same_layout(wanted, *other) ? 0 : INFINITY;
    }
}

static double *add_usages(osh_tables *at, int variable, int begin, int end) {
    osh_variable *entry = &at->problem.variables.items[variable];
    double *usages = OSH_NEW(at->cutter->scratch, double, entry->choices);
    *entry = (osh_variable){entry->choices, entry->costs, usages, begin, end};
    return usages;
}

// A weight counts at all times, and a further copy of it while a node reads more than an even share.
static double operand_usage(osh_tables *at, const osh_lifetime *lives, const osh_node *node,
                            const osh_strategy *strategy, int operand) {
    const osh_value *value = osh_operand(node, operand);
    if (!value || at->cutter->nodes[node->id].folded || (operand < 0 && node->op->flags & OSH_VIEW))
        return 0;
    double part = osh_part_held(&at->pricer, value, osh_operand_layout(strategy, operand));
    bool resident = at->cutter->tensors[value->id].folded || !value->producer;
    return lives[value->id].bytes * (resident ? (part == 1) * (1 - 1.0 / at->cutter->axis.size) : part);
}

// The outputs that are returned whole, at a step after the last node. The limit assumes that later axes divide every
// tensor, so they count that much more. The result marks their buffers.
static const bool *add_whole_outputs(osh_tables *at, const osh_lifetime *lives) {
    const osh_cutter *cutter = at->cutter;
    bool *is_whole = OSH_NEW(cutter->scratch, bool, cutter->all.values.count);
    double later = cutter->usage_limit / cutter->plan->memory_budget / OSH_MAX(cutter->plan->stages.size, 1);
    add_variable(at, 1);
    int end = cutter->all.nodes.count;
    double *usage = add_usages(at, at->problem.variables.count - 1, end, end + 1);
    OSH_EACH (output, cutter->plan->graph->outputs) {
        int buffer = lives[(*output)->id].buffer;
        if (cutter->outputs_stay || osh_link_at(cutter, output) || is_whole[buffer])
            continue;
        is_whole[buffer] = true;
        *usage += later * lives[buffer].bytes;
    }
    return is_whole;
}

// A node counts its scratch, and its operands as it reads and makes them. Between nodes, a tensor counts as it is held.
static void add_memory(osh_tables *at) {
    const osh_cutter *cutter = at->cutter;
    const osh_lifetime *lives = osh_find_lifetimes(&at->cutter->typical, cutter->plan->graph, &cutter->all);
    const bool *is_kept = osh_find_kept(cutter->scratch, &cutter->all, &cutter->kernels, lives);
    at->problem.usage_limit = cutter->usage_limit;
    at->problem.penalty = MISALIGNED;
    const bool *is_returned_whole = add_whole_outputs(at, lives);
    bool *saved = OSH_NEW(cutter->scratch, bool, cutter->all.values.count);
    OSH_EACH (value, cutter->all.values)
        saved[lives[(*value)->id].buffer] |= osh_is_saved(cutter, *value);
    OSH_EACH (each, cutter->all.values) {
        const osh_value *value = *each;
        const osh_tensor_choice *tensor = &cutter->tensors[value->id];
        bool stays = value->weight || is_kept[value->id];
        int begin = stays ? 0 : lives[value->id].birth + (value->producer != NULL);
        int end = stays || saved[value->id] ? cutter->all.nodes.count : lives[value->id].last_use;
        end += end == cutter->all.nodes.count && !is_returned_whole[value->id];
        if (value->contents || lives[value->id].buffer != value->id || (tensor->folded && !is_kept[value->id]) ||
            begin >= end)
            continue;
        double *usages = add_usages(at, tensor->variable, begin, end);
        OSH_EACH (layout, tensor->layouts)
            *usages++ = osh_training_copies(cutter, value) * lives[value->id].bytes *
                        osh_part_held(&at->pricer, value, *layout);
    }
    OSH_EACH (each, cutter->all.nodes) {
        const osh_node *node = *each;
        double *usages = add_usages(at, at->node_variables[node->id], node->id, node->id + 1);
        OSH_EACH (strategy, cutter->nodes[node->id].strategies) {
            for (int operand = -node->outputs.count; operand < node->inputs.count; operand++)
                *usages += operand_usage(at, lives, node, strategy, operand);
            *usages++ +=
                cutter->nodes[node->id].folded ? 0 : osh_measure_scratch(&at->cutter->typical, node, strategy).bytes;
        }
    }
}

void osh_fill_tables(osh_tables *at, osh_cutter *cutter) {
    *at = (osh_tables){cutter, osh_pricer_new(cutter),
                       .node_variables = OSH_NEW(cutter->scratch, int, cutter->all.nodes.count),
                       .tensor_kinds = OSH_NEW(cutter->scratch, const void *, cutter->all.values.count)};
    OSH_EACH (value, cutter->all.values)
        add_tensor(at, *value);
    OSH_EACH (node, cutter->all.nodes)
        add_node(at, *node);
    OSH_EACH (link, cutter->links)
        add_link(at, *link);
    OSH_EACH (value, cutter->all.values)
        if (cutter->tensors[(*value)->id].leader)
            add_follower(at, *value);
    OSH_EACH (output, cutter->plan->graph->outputs)
        if (!cutter->outputs_stay)
            require_whole(at, output);
    if (cutter->usage_limit > 0)
        add_memory(at);
}

// Each byte costs far more than moving it would, and far less than ignoring the named strategy.
static osh_problem with_memory_as_cost(osh_arena *arena, osh_problem problem) {
    const double price_per_byte = 10;
    problem.usage_limit = 0;
    problem.variables.items = OSH_COPY(arena, osh_variable, problem.variables.items, problem.variables.count);
    OSH_EACH (variable, problem.variables) {
        double *costs = OSH_COPY(arena, double, variable->costs, variable->choices);
        for (int i = 0; variable->usages && i < variable->choices; i++)
            costs[i] += price_per_byte * variable->usages[i];
        variable->costs = costs;
    }
    return problem;
}

osh_solution osh_solve_tables(osh_arena *arena, const osh_tables *tables) {
    enum { EFFORT_PER_VARIABLE = 2000, LEAST_EFFORT = 2000000, LEAST_EFFORT_TO_FIT = 100000000 };
    int64_t effort = LEAST_EFFORT + (int64_t)EFFORT_PER_VARIABLE * tables->problem.variables.count;
    effort = tables->problem.usage_limit ? OSH_MAX(effort, LEAST_EFFORT_TO_FIT) : effort;
    osh_solution solution = osh_solve(arena, &tables->problem, effort);
    if (!tables->problem.usage_limit || (solution.fits && !isinf(solution.cost)))
        return solution;
    // The solver's smallest assignment minds no edges, so it may be slow or not allowed.
    osh_problem thrifty = with_memory_as_cost(arena, tables->problem);
    solution = osh_solve(arena, &thrifty, effort);
    solution.fits = false;
    return solution;
}
