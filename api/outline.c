// The plan as a list of decisions, one to a line, for diffs. It leaves out predicted times, which move too easily.
#include "api/report.h"
#include "support/text.h"

static void write_layout(const osh_figures *figures, osh_text *text, const osh_step *step) {
    if (step->previous)
        write_layout(figures, text, step->previous);
    osh_append(text, "%s %s %s", step->previous ? ";" : "", osh_axes_name(figures->plan, 1U << step->axis.index),
               osh_layout_text(figures->cx, step->layout));
}

static void write_tensor(const osh_figures *figures, osh_text *text, const char *role, const osh_value *value) {
    if (!value->steps || !value->original)
        return;
    osh_append(text, "%s %s:", role, osh_printable(text->arena, value->original->name));
    write_layout(figures, text, value->steps);
    osh_append(text, "\n");
}

const char *osh_plan_outline(const osh_figures *figures) {
    const osh_plan *plan = figures->plan;
    osh_arena *arena = figures->cx->arena;
    osh_text text = {.arena = arena};
    double weights = 0;
    for (int rank = 0; rank < figures->rank_count; rank++)
        weights = OSH_MAX(weights, figures->ranks[rank].estimate.memory.weights);
    osh_append(&text, "weights per rank: %s of %s\n", osh_format_bytes(arena, weights),
               osh_format_bytes(arena, figures->unsplit.memory.weights));
    for (int axis = 0; axis < plan->mesh.count; axis++)
        osh_append(&text, "axis %s of %d: %d nodes split, %d whole\n", osh_axes_name(plan, 1U << axis),
                   plan->mesh.sizes[axis], plan->axes[axis].split.count, plan->axes[axis].whole.count);
    OSH_EACH (input, plan->graph->inputs)
        write_tensor(figures, &text, "input", *input);
    osh_values placed = osh_placed_tensors(plan);
    OSH_EACH (value, placed)
        if ((*value)->original->weight)
            write_tensor(figures, &text, "weight", *value);
    OSH_EACH (output, plan->graph->outputs)
        write_tensor(figures, &text, "output", *output);
    OSH_EACH (transfer, figures->transfers) {
        osh_append(&text, "%s along %s for %s: %s\n", transfer->op_type, osh_axes_name(plan, transfer->mesh_axes),
                   osh_printable(arena, transfer->cause ? transfer->cause : "a helper"),
                   osh_format_bytes(arena, transfer->received));
    }
    return text.bytes;
}
