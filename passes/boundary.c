#include "passes/boundary.h"

// A part that is one run of the whole is read in place.
static bool is_copied(osh_valuation *at, const osh_value *input) {
    for (const osh_step *step = input->steps; step; step = step->previous) {
        if (step->layout.kind != OSH_SPLIT)
            continue;
        if (!osh_cut_is_contiguous(step->layout.cut))
            return true;
        for (int dim = 0; dim < step->layout.dim; dim++)
            if (osh_evaluate(at, input->dims[dim]) > 1)
                return true;
    }
    return false;
}

static bool is_joined(const osh_value *output) {
    for (const osh_step *step = output->steps; step; step = step->previous)
        if (step->layout.kind != OSH_ON)
            return true;
    return false;
}

bool osh_is_fetched(const osh_plan *plan, const osh_value *output, const int *coords) {
    unsigned placed = plan->stages.size ? 1U << plan->stages.index : 0;
    for (const osh_step *step = output->steps; step; step = step->previous)
        placed |= 1U << step->axis.index;
    for (int axis = 0; axis < plan->mesh.count; axis++)
        if (coords[axis] && !(placed >> axis & 1))
            return false;
    return true;
}

osh_boundary osh_count_boundary(const osh_plan *plan, osh_valuation *at, const osh_graph *graph) {
    double split = 0, fetched = 0, joined = 0, pieces = OSH_MAX(plan->micro_batches, 1);
    OSH_EACH (input, graph->inputs)
        if (*input && !(*input)->initial && is_copied(at, *input))
            split += pieces * osh_typical_bytes(at, *input);
    OSH_EACH (output, graph->outputs) {
        double bytes =
            *output && osh_is_fetched(plan, *output, at->coords) ? pieces * osh_typical_bytes(at, *output) : 0;
        fetched += bytes;
        joined += *output && is_joined(*output) ? bytes : 0;
    }
    // Outputs last until the next call has succeeded.
    return (osh_boundary){split + joined, split + (1 - 1 / pieces) * fetched + 2 * joined};
}
