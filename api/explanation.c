// What `plan --explain` prints.
#include "api/report.h"
#include "loaders/annotations/spec.h"
#include "support/text.h"

#include <math.h>
#include <string.h>

enum { MOST_RUNNERS_UP = 5 };

static void write_choices(osh_text *text, const osh_explanation *explanation, const char *axis) {
    osh_arena *arena = text->arena;
    osh_append(text, "%s along %s:\n", osh_printable(arena, explanation->subject), axis);
    for (int i = 0; i < OSH_MIN(explanation->alternatives.count, 1 + MOST_RUNNERS_UP); i++) {
        const osh_alternative *each = &explanation->alternatives.items[i];
        const char *cost = each->chosen      ? "chosen"
                           : each->ruled_out ? "ruled out"
                                             : osh_format(arena, "%c%s", each->seconds < 0 ? '-' : '+',
                                                          osh_format_time(arena, fabs(each->seconds)));
        osh_append(text, "  %-10s %s\n", cost, osh_printable(arena, each->text));
    }
    if (explanation->limit)
        osh_append(text, "  There are no others, because %s.\n", osh_printable(arena, explanation->limit));
    osh_append(text, "\n");
}

static void note_values(osh_arena *arena, const osh_values *values, osh_map *names) {
    OSH_EACH (value, *values)
        if (*value && (*value)->name)
            *osh_name_slot(arena, names, (*value)->name) = *value;
}

// The tensor itself, or the operands of the node.
static osh_map related_tensors(const osh_figures *figures, const char *name) {
    osh_arena *arena = figures->cx->arena;
    osh_numbering all = osh_number(arena, figures->plan->model->graph);
    osh_map names = {0};
    *osh_name_slot(arena, &names, name) = (void *)name;
    OSH_EACH (node, all.nodes) {
        if ((*node)->name && !strcmp((*node)->name, name)) {
            note_values(arena, &(*node)->inputs, &names);
            note_values(arena, &(*node)->outputs, &names);
        }
    }
    return names;
}

static void write_stage(osh_text *text, const osh_plan *plan, const osh_value *value, const osh_step *step,
                        osh_map *written) {
    const char *line = osh_format(text->arena, "'%s' is on stage %d of %s.\n", osh_printable(text->arena, value->name),
                                  step->layout.coord, osh_axes_name(plan, 1U << step->axis.index));
    void **slot = osh_name_slot(text->arena, written, line);
    if (!*slot)
        osh_append(text, "%s", line);
    *slot = written;
}

// A weight is on each stage that reads it.
static void write_stages(osh_text *text, const osh_plan *plan, const osh_map *related) {
    osh_numbering all = osh_number(text->arena, plan->graph);
    osh_map written = {0};
    OSH_EACH (value, all.values)
        if (osh_stage_step(*value) && (*value)->name && osh_name_get(related, (*value)->name))
            write_stage(text, plan, *value, osh_stage_step(*value), &written);
    OSH_EACH (node, all.nodes) {
        const osh_step *step = osh_output(*node, 0) ? osh_stage_step(osh_output(*node, 0)) : NULL;
        OSH_EACH (input, (*node)->inputs)
            if (step && *input && (*input)->weight && (*input)->name && osh_name_get(related, (*input)->name))
                write_stage(text, plan, *input, step, &written);
    }
}

const char *osh_plan_explanation(const osh_figures *figures) {
    const osh_plan *plan = figures->plan;
    osh_arena *arena = figures->cx->arena;
    osh_text text = {.arena = arena};
    osh_map related = related_tensors(figures, plan->request->explain);
    for (int axis = 0; axis < plan->mesh.count; axis++)
        OSH_EACH (explanation, plan->axes[axis].explanations)
            write_choices(&text, explanation, osh_axes_name(plan, 1U << axis));
    write_stages(&text, plan, &related);
    size_t before = text.length;
    OSH_EACH (transfer, figures->transfers)
        if (transfer->cause && osh_name_get(&related, transfer->cause))
            osh_append(&text, "%s of '%s' along %s, %s received: %s.\n", transfer->op_type,
                       osh_printable(arena, transfer->cause), osh_axes_name(plan, transfer->mesh_axes),
                       osh_format_bytes(arena, transfer->received),
                       osh_printable(arena, transfer->purpose ? transfer->purpose : "training needs it"));
    if (text.length == before)
        osh_append(&text, "It causes no collective.\n");
    return text.bytes;
}
