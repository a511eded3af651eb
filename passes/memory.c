#include "passes/memory.h"

#include "ir/extent.h"
#include "ir/scratch.h"

#include <math.h>

static int last_step_in(const osh_graph *body, const osh_node *node) {
    return body->nodes.count ? osh_last_step(body->nodes.items[body->nodes.count - 1]) : node->id;
}

int osh_last_step(const osh_node *node) {
    int last = node->id;
    OSH_EACH (attr, node->attrs) {
        int own = attr->kind == OSH_ATTR_GRAPH ? last_step_in(attr->graph, node) : 0;
        last = OSH_MAX(last, own);
    }
    return last;
}

int osh_birth(const osh_numbering *all, const osh_value *value) {
    const osh_node *node = value->producer;
    return node && node->id < all->nodes.count && all->nodes.items[node->id] == node ? node->id : -1;
}

static void keep_until(osh_lifetime *lives, const osh_value *value, int step) {
    osh_lifetime *life = value ? &lives[lives[value->id].buffer] : NULL;
    if (life)
        life->last_use = OSH_MAX(life->last_use, step);
}

// All that a node with bodies reads from outside stays until it ends. Its outputs stand for those of the bodies.
static void note_bodies(osh_lifetime *lives, const osh_numbering *all, const osh_node *node) {
    int last = osh_last_step(node);
    for (int id = node->id; last > node->id && id <= last; id++)
        OSH_EACH (input, all->nodes.items[id]->inputs)
            if (*input && lives[lives[(*input)->id].buffer].birth <= node->id)
                keep_until(lives, *input, last);
    OSH_EACH (output, node->outputs)
        keep_until(lives, *output, last);
    OSH_EACH (attr, node->attrs) {
        if (attr->kind != OSH_ATTR_GRAPH)
            continue;
        OSH_EACH (input, attr->graph->inputs) {
            lives[(*input)->id].birth = node->id;
            keep_until(lives, *input, node->id);
        }
        OSH_EACH (output, attr->graph->outputs) {
            lives[(*output)->id].bytes *= osh_birth(all, *output) <= node->id;
            keep_until(lives, *output, last_step_in(attr->graph, node));
        }
    }
}

// The part that it has in common with another value, as a longer sequence has with a shorter.
static double shared_part(const osh_value *value) {
    return value->rank < 0 && value->extent && value->extent->shared > 0
               ? value->extent->shared / value->extent->elements
               : 0;
}

osh_lifetime *osh_find_lifetimes(osh_valuation *at, const osh_graph *graph, const osh_numbering *all) {
    osh_lifetime *lives = OSH_NEW(at->arena, osh_lifetime, all->values.count);
    OSH_EACH (value, all->values) {
        int birth = OSH_MAX(osh_birth(all, *value), 0);
        lives[(*value)->id] =
            (osh_lifetime){(*value)->id, birth, birth, osh_typical_bytes(at, *value) * (1 - shared_part(*value))};
    }
    OSH_EACH (node, all->nodes) {
        OSH_EACH (input, (*node)->inputs)
            keep_until(lives, *input, (*node)->id);
        if ((*node)->op->flags & OSH_VIEW && osh_output(*node, 0) && osh_input(*node, 0))
            lives[osh_output(*node, 0)->id].buffer = lives[osh_input(*node, 0)->id].buffer;
    }
    OSH_EACH (input, graph->inputs)
        keep_until(lives, *input, all->nodes.count);
    OSH_EACH (output, graph->outputs)
        keep_until(lives, *output, all->nodes.count);
    for (int id = all->nodes.count - 1; id >= 0; id--) // inner bodies first
        note_bodies(lives, all, all->nodes.items[id]);
    for (int id = all->nodes.count - 1; id >= 0; id--) {
        const osh_node *node = all->nodes.items[id];
        const osh_value *result = osh_output(node, 0);
        if (result && shared_part(result) > 0)
            keep_until(lives, osh_input(node, 0), lives[lives[result->id].buffer].last_use);
    }
    return lives;
}

bool *osh_find_kept(osh_arena *arena, const osh_numbering *all, const osh_kernels *kernels, const osh_lifetime *lives) {
    bool *kept = OSH_NEW(arena, bool, all->values.count);
    OSH_EACH (value, all->values)
        kept[lives[(*value)->id].buffer] |= kernels->resident[(*value)->id] && !(*value)->contents;
    return kept;
}

// While it loads, a rank holds every weight as it is stored.
double osh_count_weights(const osh_census *self) {
    const bool *is_kept = osh_find_kept(self->at->arena, self->all, self->kernels, self->lives);
    double stored = 0, kept = 0;
    OSH_EACH (value, self->all->values) {
        stored += (*value)->weight && !(*value)->contents ? osh_typical_bytes(self->at, *value) : 0;
        kept += is_kept[(*value)->id] ? osh_typical_bytes(self->at, *value) : 0;
    }
    return fmax(stored, kept);
}

static double peak_activations(const osh_census *self, const bool *excluded) {
    const osh_numbering *all = self->all;
    double *change = OSH_NEW(self->at->arena, double, all->nodes.count + 2), live = 0, peak = 0;
    for (int id = 0; id < all->values.count; id++) {
        const osh_lifetime *life = &self->lives[id];
        double bytes = life->buffer == id && !excluded[id] ? life->bytes : 0;
        change[life->birth] += bytes;
        change[life->last_use + 1] -= bytes;
    }
    for (int step = 0; step <= all->nodes.count; step++) {
        const osh_node *node = step < all->nodes.count ? all->nodes.items[step] : NULL;
        bool runs = node && !osh_is_folded(self->kernels, node);
        live += change[step];
        peak = fmax(peak, live + (runs ? osh_measure_scratch(self->at, node, NULL).bytes : 0));
    }
    return peak;
}

double osh_count_waiting(const osh_plan *plan, osh_valuation *at, const osh_graph *graph) {
    double bytes = 0;
    OSH_EACH (output, graph->outputs)
        if (*output && plan->micro_batches)
            bytes += (2 * plan->micro_batches - 1) * osh_typical_bytes(at, *output);
    return bytes;
}

osh_memory osh_count_memory(const osh_plan *plan, const osh_census *census, const osh_graph *graph) {
    osh_valuation *at = census->at;
    osh_memory memory = {.weights = osh_count_weights(census)};
    bool *no_activation = OSH_NEW(at->arena, bool, census->all->values.count);
    OSH_EACH (value, census->all->values)
        no_activation[(*value)->id] = census->kernels->folded[(*value)->id] || osh_is_constant(*value);
    OSH_EACH (state, plan->model->states) {
        const osh_value *past = graph->inputs.items[state->input];
        if (!past)
            continue;
        *(past->role ? &memory.weights : &memory.state) += osh_typical_bytes(at, past);
        no_activation[past->id] = true;
    }
    memory.peak_activations = peak_activations(census, no_activation) + osh_count_waiting(plan, at, graph);
    return memory;
}

osh_values osh_find_uncounted(osh_arena *arena, const osh_graph *graph) {
    osh_numbering all = osh_number(arena, graph);
    osh_values uncounted = {0};
    OSH_EACH (value, all.values)
        if (osh_is_unsized(*value) && (*value)->name)
            OSH_PUSH(arena, &uncounted, *value);
    return uncounted;
}
