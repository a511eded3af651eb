#include "passes/resident.h"

#include "ir/ops/cpu_kernels.h"
#include "passes/boundary.h"
#include "passes/replay.h"

#include <math.h>

// The kernels of convolutions are reordered, and the matrices of products packed.
typedef struct rearranged {
    double kernels;      // all of them
    double most_at_once; // beside the results
} rearranged;

static rearranged rearranged_bytes(const osh_census *self) {
    enum { COPIES_OF_A_KERNEL = 3 };
    rearranged bytes = {0};
    OSH_EACH (node, self->all->nodes) {
        const osh_value *result = osh_output(*node, 0);
        bool reorders = (*node)->op->flags & OSH_BLOCKED && result && self->kernels->blocked[result->id];
        OSH_EACH (input, (*node)->inputs) {
            if (!*input || !(*node)->op->work || !self->kernels->folded[(*input)->id])
                continue;
            bool is_widened = (*input)->type == OSH_FLOAT16 && osh_widens_half(*node);
            double own = (1 + is_widened) * osh_typical_bytes(self->at, *input);
            bytes.kernels += reorders ? own : 0;
            bytes.most_at_once = fmax(bytes.most_at_once, reorders ? COPIES_OF_A_KERNEL * own : own);
        }
    }
    return bytes;
}

// A weight is mapped from its file, so of a table only the pages around the rows that are looked up become resident.
static double unread_table_bytes(const osh_census *self, int pieces) {
    enum { MAPPED_AT_A_FAULT = 64 << 10 }; // by Linux
    double *read = OSH_NEW(self->at->arena, double, self->all->values.count), unread = 0;
    OSH_EACH (node, self->all->nodes) {
        const osh_op *op = (*node)->op;
        const osh_value *result = osh_output(*node, 0);
        bool looks_up = op->flags & OSH_READS_SOME && result && !self->kernels->folded[result->id] &&
                        !osh_get_int(*node, "axis", 0);
        for (int i = 0; i < (*node)->inputs.count; i++) {
            const osh_value *table = osh_input(*node, i);
            if (!table || !table->weight)
                continue;
            double bytes = osh_typical_bytes(self->at, table);
            if (looks_up && i < 32 && op->weight_inputs >> i & 1 && table->rank > 0 && bytes > 0) {
                double row = bytes / osh_evaluate(self->at, table->dims[0]);
                bytes = pieces * osh_typical_bytes(self->at, result) * fmax(MAPPED_AT_A_FAULT / row, 1);
            }
            read[table->id] += bytes;
        }
    }
    OSH_EACH (value, self->all->values)
        if (read[(*value)->id] > 0 && !(*value)->role)
            unread += fmax(osh_typical_bytes(self->at, *value) - read[(*value)->id], 0);
    return unread;
}

// A constant in float16 that a kernel needs in float32 is cast once, and dropped unless another kernel reads it.
static double loaded_bytes(const osh_census *self) {
    enum { WIDE = 1, NARROW = 2 };
    unsigned *reads = OSH_NEW(self->at->arena, unsigned, self->all->values.count);
    OSH_EACH (node, self->all->nodes)
        OSH_EACH (input, (*node)->inputs)
            if (*input && (*input)->type == OSH_FLOAT16 && self->kernels->folded[(*input)->id] &&
                !osh_is_folded(self->kernels, *node))
                reads[(*input)->id] |= osh_widens_half(*node) ? WIDE : NARROW;
    double bytes = osh_count_weights(self);
    OSH_EACH (value, self->all->values)
        if (reads[(*value)->id] & WIDE)
            bytes += (reads[(*value)->id] & NARROW ? 2 : 1) * osh_typical_bytes(self->at, *value);
    return bytes;
}

double osh_count_loading(const osh_census *census) {
    return loaded_bytes(census) + rearranged_bytes(census).kernels;
}

// What a rank takes beside its constants.
static double running_bytes(const osh_plan *plan, const osh_census *census, const osh_graph *graph) {
    bool *is_held = OSH_NEW(census->at->arena, bool, census->all->values.count);
    double bytes = osh_count_boundary(plan, census->at, graph).held + osh_count_waiting(plan, census->at, graph);
    OSH_EACH (input, graph->inputs)
        bytes += *input ? osh_typical_bytes(census->at, *input) : 0;
    OSH_EACH (output, graph->outputs)
        if (*output)
            is_held[(*output)->id] = osh_is_fetched(plan, *output, census->at->coords);
    return bytes + osh_replay(census, graph, is_held);
}

double osh_count_resident(const osh_plan *plan, osh_valuation *at, const osh_graph *graph) {
    graph = osh_in_running_order(at->arena, graph);
    osh_numbering all = osh_number(at->arena, graph);
    osh_kernels kernels = osh_find_kernels(at->arena, graph, &all);
    const osh_census census = {at, &all, &kernels, osh_find_lifetimes(at, graph, &all)};
    double beside = fmax(rearranged_bytes(&census).most_at_once, running_bytes(plan, &census, graph));
    return loaded_bytes(&census) + beside - unread_table_bytes(&census, OSH_MAX(plan->micro_batches, 1));
}
