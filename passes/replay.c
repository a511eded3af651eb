#include "passes/replay.h"

#include "ir/ops/cpu_kernels.h"
#include "ir/scratch.h"
#include "passes/heap.h"
#include "support/sort.h"

#include <stdlib.h>

typedef OSH_LIST(int) positions;

// For each node of the graph, by position, the nodes that it waits for, in order. Tokens will chain the collectives.
static positions *find_sources(osh_arena *arena, const osh_graph *graph) {
    osh_numbering all = osh_number(arena, graph);
    positions *sources = OSH_NEW(arena, positions, graph->nodes.count);
    int *position = OSH_NEW(arena, int, all.nodes.count), collective = -1;
    for (int i = 0; i < graph->nodes.count; i++) {
        const osh_node *outer = graph->nodes.items[i];
        for (int id = outer->id, last = osh_last_step(outer); id <= last; id++) {
            const osh_node *node = all.nodes.items[id];
            position[id] = i;
            OSH_EACH (input, node->inputs)
                if (*input && osh_birth(&all, *input) >= 0 && osh_birth(&all, *input) < outer->id)
                    OSH_PUSH(arena, &sources[i], position[(*input)->producer->id]);
            if (node->op->flags & OSH_COLLECTIVE && collective >= 0 && collective < i)
                OSH_PUSH(arena, &sources[i], collective);
            collective = node->op->flags & OSH_COLLECTIVE ? i : collective;
        }
        OSH_EACH (attr, outer->attrs)
            for (int k = 0; attr->kind == OSH_ATTR_GRAPH && k < attr->graph->outputs.count; k++) {
                int birth = osh_birth(&all, attr->graph->outputs.items[k]);
                if (birth >= 0 && birth < outer->id)
                    OSH_PUSH(arena, &sources[i], position[birth]);
            }
        if (sources[i].count)
            qsort(sources[i].items, (size_t)sources[i].count, sizeof(int), osh_compare_ints);
    }
    return sources;
}

// Depth first from the last node back, and through the latest source of each node first.
osh_graph *osh_in_running_order(osh_arena *arena, const osh_graph *graph) {
    positions *sources = find_sources(arena, graph), path = {0};
    bool *is_seen = OSH_NEW(arena, bool, graph->nodes.count);
    osh_graph *ordered = OSH_COPY(arena, osh_graph, graph, 1);
    ordered->nodes = (__typeof__(ordered->nodes)){0};
    for (int leaf = graph->nodes.count - 1; leaf >= 0; leaf--) {
        if (!is_seen[leaf])
            OSH_PUSH(arena, &path, leaf);
        while (path.count) {
            int top = path.items[path.count - 1];
            is_seen[top] = true;
            int next = sources[top].count ? sources[top].items[--sources[top].count] : -1;
            if (next < 0)
                OSH_PUSH(arena, &ordered->nodes, graph->nodes.items[path.items[--path.count]]);
            else if (!is_seen[next])
                OSH_PUSH(arena, &path, next);
        }
    }
    return ordered;
}

// One allocation, which tensors of one shape use in turn.
typedef struct block {
    double bytes;
    int end; // the moment after which it is released, or NEXT_CALL
    osh_chunk *chunk, *earlier_chunk;
    struct block *next_idle;
} block;
typedef OSH_LIST(block *) blocks;

// Each node has two moments: it runs, and then its results are reordered.
enum { MOMENTS = 2, NEXT_CALL = -1 };

// A block that a tensor is done with, and the list that it then waits in.
typedef struct vacancy {
    block *own, **idle;
} vacancy;
typedef OSH_LIST(vacancy) vacancies;

typedef struct planner {
    const osh_census *census;
    osh_arena *arena;
    blocks *taken;        // by moment
    vacancies *vacancies; // by moment
    int *last_as_made;    // by buffer: the last moment at which it is read in the order of elements that it is made in
    block **block_of;     // by buffer
    osh_map idle;         // by shape: blocks, the latest first
} planner;

static bool is_widened(const osh_value *value) {
    while (value->type == OSH_FLOAT16 && value->producer && value->producer->op->flags & OSH_VIEW &&
           osh_input(value->producer, 0))
        value = osh_input(value->producer, 0);
    return value->type == OSH_FLOAT16 && value->producer && osh_widens_half(value->producer);
}

static double bytes_of(const planner *self, const osh_value *value) {
    return self->census->lives[value->id].bytes * (1 + is_widened(value));
}

static block *add_block(planner *self, double bytes, int moment) {
    block *fresh = OSH_COPY(self->arena, block, (&(block){bytes, moment}), 1);
    if (bytes > 0)
        OSH_PUSH(self->arena, &self->taken[moment], fresh);
    return fresh;
}

// NULL if ONNX Runtime cannot tell the shape from any other, which it cannot for a blocked image of unknown size.
static block **idle_like(planner *self, const osh_value *value, bool is_blocked) {
    if (value->rank <= 0 ||
        (is_blocked && !(value->rank == 4 && osh_is_const(value->dims[2]) && osh_is_const(value->dims[3]))))
        return NULL;
    int key[1 + OSH_MAX_RANK] = {osh_dtype_bits(value->type) * (1 + is_widened(value))};
    for (int dim = 0; dim < value->rank; dim++)
        key[1 + dim] = value->dims[dim]->id;
    return (block **)osh_map_slot(self->arena, &self->idle, key, (size_t)(1 + value->rank) * sizeof *key);
}

// The block of an input that the node writes over, or NULL.
static block *overwritten(planner *self, const osh_node *node, const osh_value *result) {
    int candidates = self->census->kernels->fused[result->id] ? node->inputs.count : osh_may_run_in_place(node);
    for (int i = 0; i < candidates && result == osh_output(node, 0); i++) {
        const osh_value *input = osh_input(node, i);
        block *own = input ? self->block_of[self->census->lives[input->id].buffer] : NULL;
        if (own && own->end == MOMENTS * node->id && own->bytes == bytes_of(self, result))
            return own;
    }
    return NULL;
}

// Gives a value in one order of elements a block, unless it has `own`. An idle block stays allocated until the next
// tensor of its shape is made, however long that takes.
static block *occupy(planner *self, const osh_value *value, bool is_blocked, block *own, int begin, int end) {
    block **idle = idle_like(self, value, is_blocked);
    if (!own && idle && *idle && end < MOMENTS * self->census->all->nodes.count) {
        own = *idle;
        *idle = own->next_idle;
    }
    own = own ? own : add_block(self, bytes_of(self, value), begin);
    own->end = end;
    if (idle)
        OSH_PUSH(self->arena, &self->vacancies[end], (vacancy){own, idle});
    return own;
}

static void place(planner *self, const osh_node *node, const osh_value *value) {
    const osh_kernels *kernels = self->census->kernels;
    int now = MOMENTS * node->id, end = MOMENTS * self->census->lives[value->id].last_use;
    bool is_output = end == MOMENTS * self->census->all->nodes.count, is_blocked = kernels->blocked[value->id];
    bool is_reordered = kernels->reordered[value->id];
    block *own = occupy(self, value, is_blocked, is_output ? NULL : overwritten(self, node, value), now,
                        is_reordered && !is_output ? OSH_MAX(self->last_as_made[value->id], now + 1) : end);
    self->block_of[value->id] = own;
    if (is_reordered)
        occupy(self, value, !is_blocked, NULL, now + 1, OSH_MAX(end, now + 1));
    if (is_output && is_widened(value)) { // it is cast back
        add_block(self, own->bytes, now);
        own->bytes /= 2;
    }
}

static void add_scratch(planner *self, const osh_node *node) {
    osh_scratch scratch = osh_measure_scratch(self->census->at, node, NULL);
    bool is_wide = osh_output(node, 0) && is_widened(osh_output(node, 0));
    for (int i = 0; i < scratch.count; i++)
        add_block(self, scratch.buffers[i] * (1 + is_wide), MOMENTS * node->id);
    OSH_EACH (input, node->inputs) {
        if (!*input || (*input)->type != OSH_FLOAT16 || self->census->kernels->folded[(*input)->id] ||
            node->op->flags & OSH_VIEW || is_widened(*input) == osh_widens_half(node))
            continue;
        add_block(self, osh_typical_bytes(self->census->at, *input) * (1 + osh_widens_half(node)), MOMENTS * node->id);
    }
}

static void plan_node(planner *self, const osh_node *node) {
    const osh_census *census = self->census;
    if (osh_is_folded(census->kernels, node))
        return;
    OSH_EACH (output, node->outputs)
        if (*output && census->lives[(*output)->id].buffer == (*output)->id && census->lives[(*output)->id].bytes > 0)
            place(self, node, *output);
    add_scratch(self, node);
    for (int moment = MOMENTS * node->id; moment < MOMENTS * (node->id + 1); moment++) {
        OSH_EACH (left, self->vacancies[moment]) {
            if (left->own->end == moment && *left->idle != left->own) {
                left->own->next_idle = *left->idle;
                *left->idle = left->own;
            }
        }
    }
}

static void note_reads(planner *self, const osh_node *node) {
    const bool *blocked = self->census->kernels->blocked;
    OSH_EACH (input, node->inputs)
        if (*input && blocked[(*input)->id] == (osh_output(node, 0) && blocked[osh_output(node, 0)->id]))
            self->last_as_made[self->census->lives[(*input)->id].buffer] = MOMENTS * node->id;
}

double osh_replay(const osh_census *census, const osh_graph *graph, const bool *is_held) {
    enum { CALLS = 4 }; // later ones find the arena much as it was
    osh_arena *arena = census->at->arena;
    int moments = MOMENTS * (census->all->nodes.count + 1);
    planner self = {census,
                    arena,
                    OSH_NEW(arena, blocks, moments),
                    OSH_NEW(arena, vacancies, moments),
                    OSH_NEW(arena, int, census->all->values.count),
                    OSH_NEW(arena, block *, census->all->values.count)};
    OSH_EACH (node, census->all->nodes)
        note_reads(&self, *node);
    OSH_EACH (node, census->all->nodes)
        plan_node(&self, *node);
    OSH_EACH (output, graph->outputs) {
        block *own = *output && is_held[(*output)->id] ? self.block_of[census->lives[(*output)->id].buffer] : NULL;
        if (own)
            own->end = NEXT_CALL;
    }
    blocks *released = OSH_NEW(arena, blocks, moments), held = {0};
    for (int moment = 0; moment < moments; moment++)
        OSH_EACH (own, self.taken[moment])
            OSH_PUSH(arena, (*own)->end == NEXT_CALL ? &held : &released[(*own)->end], *own);
    osh_heap heap = {arena};
    for (int call = 0; call < CALLS; call++) {
        for (int moment = 0; moment < moments; moment++) {
            OSH_EACH (own, self.taken[moment])
                (*own)->chunk = osh_heap_take(&heap, (*own)->bytes);
            OSH_EACH (own, released[moment])
                osh_heap_release(&heap, (*own)->chunk);
        }
        OSH_EACH (own, held) {
            osh_heap_release(&heap, (*own)->earlier_chunk);
            (*own)->earlier_chunk = (*own)->chunk;
        }
    }
    return heap.touched;
}
