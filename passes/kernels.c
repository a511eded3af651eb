#include "passes/kernels.h"

#include "ir/ops/cuda_kernels.h"

static bool *find_folded(osh_arena *arena, const osh_numbering *all) {
    bool *folded = OSH_NEW(arena, bool, all->values.count);
    OSH_EACH (at, all->values) {
        const osh_value *value = *at;
        folded[value->id] = osh_is_constant(value) && !value->role;
        for (int i = 0; value->contents && i < osh_contents_count(value); i++)
            folded[value->id] &= value->contents[i]->facts.newest_symbol < 0;
    }
    OSH_EACH (node, all->nodes) {
        bool constant = (*node)->op->rule && !((*node)->op->flags & (OSH_NOT_FOLDED | OSH_RANDOM));
        OSH_EACH (input, (*node)->inputs)
            constant &= !*input || folded[(*input)->id];
        OSH_EACH (output, (*node)->outputs)
            if (*output)
                folded[(*output)->id] = constant;
    }
    return folded;
}

typedef struct finder {
    osh_kernels kernels;
    int *uses;
    int *room; // how many more nodes the kernel that makes a value can take in
} finder;

// A convolution takes in a sum and then an activation.
enum { MOST_FUSED = 2 };

static bool runs_blocked(const osh_kernels *kernels, const osh_node *node, const osh_value *result) {
    if (node->cx->provider != OSH_PROVIDER_CPU || result->type != OSH_FLOAT32 || result->rank != 4)
        return false;
    if (node->op->flags & OSH_BLOCKED)
        return true;
    bool follows = node->op->flags & (OSH_POINTWISE | OSH_PER_CHANNEL | OSH_NO_EMPTY_PLANE);
    OSH_EACH (input, node->inputs)
        follows &= !*input || kernels->folded[(*input)->id] || kernels->blocked[(*input)->id];
    return follows;
}

static void note_read(osh_kernels *kernels, const osh_value *value, bool blocked) {
    kernels->resident[value->id] = kernels->folded[value->id];
    kernels->reordered[value->id] |= !kernels->folded[value->id] && kernels->blocked[value->id] != blocked;
}

static void note_outputs(osh_kernels *kernels, const osh_graph *graph) {
    OSH_EACH (output, graph->outputs)
        if (*output)
            note_read(kernels, *output, false);
}

bool osh_is_folded(const osh_kernels *kernels, const osh_node *node) {
    return osh_output(node, 0) && kernels->folded[osh_output(node, 0)->id];
}

static void place_node(finder *at, const osh_node *node) {
    osh_kernels *kernels = &at->kernels;
    const osh_value *result = osh_output(node, 0);
    if (osh_is_folded(kernels, node))
        return;
    bool blocked = result && runs_blocked(kernels, node, result);
    int room = 0;
    OSH_EACH (input, node->inputs) {
        if (!*input)
            continue;
        note_read(kernels, *input, blocked);
        room = OSH_MAX(room, at->uses[(*input)->id] == 1 ? at->room[(*input)->id] : 0);
    }
    const osh_value *sigmoid = node->cx->provider == OSH_PROVIDER_CUDA ? osh_find_fused_sigmoid(node) : NULL;
    if (sigmoid && result && at->uses[sigmoid->id] == 1)
        kernels->fused[result->id] = true;
    if (!blocked)
        return;
    kernels->blocked[result->id] = true;
    kernels->fused[result->id] = room && node->op->flags & (OSH_POINTWISE | OSH_PER_CHANNEL);
    at->room[result->id] = node->op->flags & OSH_BLOCKED ? MOST_FUSED : kernels->fused[result->id] ? room - 1 : 0;
}

osh_kernels osh_find_kernels(osh_arena *arena, const osh_graph *graph, const osh_numbering *all) {
    int count = all->values.count;
    finder at = {{find_folded(arena, all), OSH_NEW(arena, bool, count), OSH_NEW(arena, bool, count),
                  OSH_NEW(arena, bool, count), OSH_NEW(arena, bool, count)},
                 OSH_NEW(arena, int, count),
                 OSH_NEW(arena, int, count)};
    OSH_EACH (node, all->nodes)
        OSH_EACH (input, (*node)->inputs)
            if (*input)
                at.uses[(*input)->id]++;
    OSH_EACH (node, all->nodes)
        place_node(&at, *node);
    OSH_EACH (node, all->nodes)
        OSH_EACH (attr, (*node)->attrs)
            if (attr->kind == OSH_ATTR_GRAPH)
                note_outputs(&at.kernels, attr->graph);
    note_outputs(&at.kernels, graph);
    return at.kernels;
}
