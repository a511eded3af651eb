// The plan at a glance.
#include "api/report.h"
#include "support/text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_RANK_ROWS = 8, MOST_REASONS = 5, MOST_OPS_NAMED = 4, MOST_SIZES = 8 };

typedef struct writer {
    const osh_figures *figures;
    const osh_plan *plan;
    osh_arena *arena;
    osh_text text;
} writer;

static void write_heading(writer *out) {
    const osh_plan *plan = out->plan;
    const osh_mesh *named = &plan->request->mesh;
    osh_append(&out->text, "%d rank%s:", out->figures->rank_count, out->figures->rank_count > 1 ? "s" : "");
    for (int i = 0; i < named->count; i++) {
        osh_append(&out->text, "%s %s=", i ? "," : "", osh_printable(out->arena, named->names[i]));
        for (int axis = 0, factors = 0; axis < plan->mesh.count; axis++)
            if (plan->axes[axis].named_axis == i)
                osh_append(&out->text, "%s%d", factors++ ? "x" : "", plan->mesh.sizes[axis]);
        osh_append(&out->text, "%s (%s)", named->sizes[i] == 1 ? "1" : "", osh_goal_name(plan->request->goals[i]));
    }
    if (plan->request->machine.provider == OSH_PROVIDER_CUDA)
        osh_append(&out->text, "\nPlanned for the CUDA execution provider");
    if (plan->request->machine.provider == OSH_PROVIDER_GENERIC)
        osh_append(&out->text,
                   "\nPlanned for a generic execution provider: only the kernels of CPU and CUDA are known");
    int listed = 0;
    OSH_EACH (symbol, out->figures->cx->symbols)
        if ((*symbol)->is_input && (*symbol)->name && listed++ < MOST_SIZES)
            osh_append(&out->text, "%s %s=%" PRId64, listed == 1 ? "\nCosts assume" : ",",
                       osh_printable(out->arena, (*symbol)->name), (*symbol)->typical);
    osh_append(&out->text, "%s\n", listed > MOST_SIZES ? ", ... (see --dim)" : listed ? " (see --dim)" : "");
}

static const char *format_row(const writer *out, const char *const cells[6]) {
    const char *state = out->plan->model->states.count ? osh_format(out->arena, " %11s", cells[1]) : "";
    return osh_format(out->arena, "%11s%s %17s %12s %11s %10s", cells[0], state, cells[2], cells[3], cells[4],
                      cells[5]);
}

static const char *format_rank(const writer *out, const osh_rank_figures *rank) {
    osh_arena *arena = out->arena;
    const osh_estimate *own = &rank->estimate;
    return format_row(
        out, (const char *[]){osh_format_bytes(arena, own->memory.weights), osh_format_bytes(arena, own->memory.state),
                              osh_format_bytes(arena, own->memory.peak_activations), osh_format_work(arena, own->work),
                              osh_format_bytes(arena, rank->received), osh_format_time(arena, osh_total_seconds(own))});
}

// Neighbours that look alike share a row. A long table keeps its last row, which is the largest.
static void write_ranks(writer *out) {
    const osh_figures *figures = out->figures;
    osh_append(&out->text, "\n%-11s%s\n", "rank",
               format_row(out, (const char *[]){"weights", "state", "peak activations", "work", "receives", "time"}));
    osh_append(&out->text, "%-11s%s\n", "unsplit", format_rank(out, &(osh_rank_figures){figures->unsplit}));
    for (int first = 0, end, rows = 0; first < figures->rank_count; first = end) {
        const char *row = format_rank(out, &figures->ranks[first]);
        for (end = first + 1; end < figures->rank_count && !strcmp(row, format_rank(out, &figures->ranks[end]));)
            end++;
        if (++rows < MOST_RANK_ROWS || end == figures->rank_count)
            osh_append(&out->text, "%-11s%s\n",
                       osh_format(out->arena, end - first > 1 ? "%d-%d" : "%d", first, end - 1), row);
        else if (rows == MOST_RANK_ROWS)
            osh_append(&out->text, "...\n");
    }
}

static void write_loading(writer *out) {
    const double noticeably = 1.2;
    double loading = 0, running = 0;
    for (int rank = 0; rank < out->figures->rank_count; rank++) {
        loading = OSH_MAX(loading, out->figures->ranks[rank].estimate.loading);
        running = OSH_MAX(running, osh_total_memory(&out->figures->ranks[rank].estimate));
    }
    if (loading > noticeably * running)
        osh_append(&out->text, "On a CPU, a rank may take %s to load its weights.\n",
                   osh_format_bytes(out->arena, loading));
}

static void write_uncounted(writer *out) {
    if (!(out->plan->request->memory_limit > 0))
        return;
    osh_values uncounted = osh_find_uncounted(out->arena, out->plan->model->graph);
    if (!uncounted.count)
        return;
    osh_append(&out->text, "The memory limit may not hold: nothing tells the size of ");
    for (int i = 0; i < OSH_MIN(uncounted.count, MOST_OPS_NAMED); i++)
        osh_append(&out->text, "%s'%s'", i ? ", " : "", osh_printable(out->arena, uncounted.items[i]->name));
    if (uncounted.count > MOST_OPS_NAMED)
        osh_append(&out->text, " and %d more, which --json lists", uncounted.count - MOST_OPS_NAMED);
    osh_append(&out->text, ".\n");
}

// Things counted under one label, in order of first appearance.
typedef struct tally {
    const char *label;
    int count;
    double amount;
    OSH_LIST(const char *) ops;
} tally;
typedef OSH_LIST(tally) tallies;

static tally *count_under(osh_arena *arena, tallies *all, const char *label, double amount) {
    int index = 0;
    while (index < all->count && strcmp(all->items[index].label, label) != 0)
        index++;
    if (index == all->count)
        OSH_PUSH(arena, all, (tally){label});
    all->items[index].count++;
    all->items[index].amount += amount;
    return &all->items[index];
}

static void write_collectives(writer *out) {
    tallies kinds = {0};
    OSH_EACH (transfer, out->figures->transfers)
        count_under(
            out->arena, &kinds,
            osh_format(out->arena, "%-15s %-9s", transfer->op_type, osh_axes_name(out->plan, transfer->mesh_axes)),
            transfer->received);
    osh_append(&out->text, kinds.count ? "\ncollective      along      calls  received per rank\n"
                                       : "\nThe ranks do not communicate.\n");
    OSH_EACH (kind, kinds)
        osh_append(&out->text, "%s %6d %18s\n", kind->label, kind->count, osh_format_bytes(out->arena, kind->amount));
}

static int by_amount(const void *left, const void *right) {
    const tally *a = left, *b = right;
    return a->amount != b->amount ? (a->amount < b->amount ? 1 : -1) : strcmp(a->label, b->label);
}

static void write_reason(writer *out, const tally *reason) {
    osh_append(&out->text, "  %d node%s, %s (", reason->count, reason->count > 1 ? "s" : "",
               osh_format_time(out->arena, reason->amount));
    for (int i = 0; i < reason->ops.count; i++)
        osh_append(&out->text, "%s%s", i ? ", " : "",
                   i < MOST_OPS_NAMED ? osh_printable(out->arena, reason->ops.items[i]) : "...");
    osh_append(&out->text, "): %s\n", osh_printable(out->arena, reason->label));
}

static const char *describe_pieces(const writer *out) {
    const osh_plan *plan = out->plan;
    if (plan->micro_batches)
        return osh_format(out->arena, "The batch runs in up to %d overlapping pieces.", plan->micro_batches);
    const char *reason = plan->why_one_piece            ? osh_printable(out->arena, plan->why_one_piece)
                         : plan->training               ? "training takes one batch at a time"
                         : plan->request->micro_batches ? "--micro-batches says so"
                         : plan->request->saved && !plan->request->annotations
                             ? "the saved plan says so"
                             : "more pieces would not help at these sizes (see --dim and --micro-batches)";
    return osh_format(out->arena, "The batch runs in one piece, so one stage works at a time:\n  %s", reason);
}

static void write_whole(writer *out, int axis) {
    const osh_axis_record *record = &out->plan->axes[axis];
    if (record->goal == OSH_PIPELINE) {
        osh_append(&out->text, "\nAlong %s, the nodes run in %d stages. %s\n", osh_axes_name(out->plan, 1U << axis),
                   out->plan->stages.size, describe_pieces(out));
        return;
    }
    tallies reasons = {0};
    OSH_EACH (whole, record->whole) {
        tally *reason = count_under(out->arena, &reasons, whole->reason, whole->seconds);
        bool named = reason->ops.count > MOST_OPS_NAMED;
        OSH_EACH (op, reason->ops)
            named |= !strcmp(*op, whole->node->op_type);
        if (!named)
            OSH_PUSH(out->arena, &reason->ops, whole->node->op_type);
    }
    osh_append(&out->text, "\nAlong %s, %d of %d nodes are split.%s\n", osh_axes_name(out->plan, 1U << axis),
               record->split.count, record->split.count + record->whole.count,
               reasons.count ? " Whole on every rank:" : "");
    if (reasons.count)
        qsort(reasons.items, (size_t)reasons.count, sizeof(tally), by_amount);
    for (int i = 0; i < OSH_MIN(reasons.count, MOST_REASONS); i++)
        write_reason(out, &reasons.items[i]);
    if (reasons.count > MOST_REASONS)
        osh_append(&out->text, "  and others; --json lists them all\n");
}

const char *osh_plan_summary(const osh_figures *figures) {
    const double noticeably = 1.05;
    osh_arena *arena = figures->cx->arena;
    writer out = {figures, figures->plan, arena, {.arena = arena}};
    write_heading(&out);
    write_ranks(&out);
    write_loading(&out);
    write_uncounted(&out);
    write_collectives(&out);
    for (int axis = 0; axis < figures->plan->mesh.count; axis++)
        write_whole(&out, axis);
    if (!figures->plan->stages.size && figures->plan->request->micro_batches > 1)
        osh_append(&out.text,
                   "\nThe batch runs in one piece: --micro-batches is for a pipeline, and no axis is one.\n");
    if (figures->seconds + figures->boundary_seconds > noticeably * figures->seconds)
        osh_append(&out.text, "\nTo split whole inputs and join the outputs, as `run` does, takes %s more a call.\n",
                   osh_format_time(arena, figures->boundary_seconds));
    bool helps = osh_speedup(figures) >= noticeably || figures->rank_count == 1;
    osh_append(&out.text, "\nPredicted speed-up: %.2fx.%s\n", osh_speedup(figures),
               helps ? "" : " At these sizes, splitting this way will not make the model faster.");
    return out.text.bytes;
}
