// Estimates every rank of a plan.
#include "api/report.h"
#include "support/text.h"

#include <math.h>

static void add_rank(osh_figures *figures, int rank) {
    const osh_plan *plan = figures->plan;
    osh_arena *arena = figures->cx->arena, *scratch = osh_arena_child(arena);
    osh_estimate estimate = osh_estimate_rank(scratch, plan, rank);
    for (int i = 0; i < estimate.transfers.count; i++) {
        const osh_transfer *own = &estimate.transfers.items[i];
        while (figures->transfers.count <= own->id)
            OSH_PUSH(arena, &figures->transfers, (osh_transfer){.received = -1});
        osh_transfer *largest = &figures->transfers.items[own->id];
        if (own->received > largest->received)
            *largest = (osh_transfer){own->id, own->op_type, own->cause, own->purpose, own->mesh_axes, largest->result};
        largest->result = fmax(largest->result, own->result);
        largest->received = fmax(largest->received, own->received);
        figures->ranks[rank].received += own->received;
    }
    figures->seconds = fmax(figures->seconds, osh_total_seconds(&estimate));
    figures->boundary_seconds += estimate.boundary_seconds;
    estimate.transfers = (__typeof__(estimate.transfers)){0};
    figures->ranks[rank].estimate = estimate;
    osh_arena_free(scratch);
}

osh_figures osh_measure_plan(const osh_plan *plan) {
    osh_context *cx = plan->model->cx;
    osh_figures figures = {plan, cx, .rank_count = osh_mesh_ranks(&plan->mesh)};
    osh_plan whole = osh_unsplit_plan(plan);
    figures.unsplit = osh_estimate_rank(cx->arena, &whole, 0);
    figures.ranks = OSH_NEW(cx->arena, osh_rank_figures, figures.rank_count);
    for (int rank = 0; rank < figures.rank_count; rank++)
        add_rank(&figures, rank);
    if (plan->stages.size)
        figures.seconds = osh_estimate_plan(plan).seconds;
    return figures;
}

double osh_speedup(const osh_figures *figures) {
    return figures->seconds > 0 ? osh_total_seconds(&figures->unsplit) / figures->seconds : 1;
}

const char *osh_axes_name(const osh_plan *plan, unsigned axes) {
    osh_text text = {.arena = plan->model->cx->arena};
    for (int named = 0; named < plan->request->mesh.count; named++) {
        unsigned factors = 0;
        for (int axis = 0; axis < plan->mesh.count; axis++)
            factors |= (unsigned)(plan->axes[axis].named_axis == named) << axis;
        const char *name = osh_printable(text.arena, plan->request->mesh.names[named]);
        if (factors && (axes & factors) == factors)
            osh_append(&text, "%s%s", text.length ? "+" : "", name);
        for (int axis = 0; (axes & factors) != factors && axis < plan->mesh.count; axis++)
            if (axes & factors & 1U << axis)
                osh_append(&text, "%s%s.%d", text.length ? "+" : "", name, axis - __builtin_ctz(factors));
    }
    return osh_text_string(&text);
}

osh_values osh_placed_tensors(const osh_plan *plan) {
    osh_arena *arena = plan->model->cx->arena;
    osh_numbering all = osh_number(arena, plan->graph);
    osh_values placed = {0};
    osh_map chosen = {0};
    OSH_EACH (value, all.values) {
        void **slot = (*value)->original ? osh_name_slot(arena, &chosen, (*value)->original->name) : NULL;
        if (slot && (!*slot || (*value)->pin))
            *slot = *value;
    }
    OSH_EACH (value, all.values)
        if ((*value)->steps && (*value)->original && osh_name_get(&chosen, (*value)->original->name) == *value)
            OSH_PUSH(arena, &placed, *value);
    return placed;
}
