// The plan for programs; docs/planning.md describes the fields.
#include "api/report.h"
#include "support/json.h"
#include "support/text.h"

#include <math.h>

enum { PLAN_VERSION = 1 };

static json_t *text(const osh_figures *figures, const char *string) {
    return osh_json_name(figures->cx->arena, string);
}

static json_t *whole_number(double value) {
    return value < 0x1p62 ? json_integer(llround(value)) : json_real(value);
}

// The resident size and the peak while loading are modelled for the CPU provider only.
static json_t *describe_rank(const osh_plan *plan, int rank_index, const osh_rank_figures *rank) {
    const osh_estimate *own = &rank->estimate;
    bool is_cpu = plan->request->machine.provider == OSH_PROVIDER_CPU;
    json_t *loading = is_cpu ? whole_number(own->loading) : json_null();
    json_t *resident = is_cpu ? whole_number(osh_estimate_resident(plan, rank_index)) : json_null();
    return json_pack("{sosososososososfsfsf}", "weights", whole_number(own->memory.weights), "state",
                     whole_number(own->memory.state), "peak_activations", whole_number(own->memory.peak_activations),
                     "while_loading", loading, "resident", resident, "work", whole_number(own->work), "received",
                     whole_number(rank->received), "seconds", osh_total_seconds(own), "compute_seconds",
                     own->compute_seconds, "communication_seconds", own->communication_seconds);
}

static json_t *describe_node(const osh_figures *figures, const osh_node *node, const char *key, const char *remark) {
    const osh_value *output = NULL; // the first that is not omitted
    OSH_EACH (each, node->outputs)
        output = output ? output : *each;
    return json_pack("{sosososo}", "node", text(figures, node->name), "op", text(figures, node->op_type), "output",
                     text(figures, output ? output->name : NULL), key, text(figures, remark));
}

static json_t *describe_axis(const osh_figures *figures, int axis) {
    const osh_plan *plan = figures->plan;
    const osh_axis_record *record = &plan->axes[axis];
    json_t *whole = json_array(), *split = json_array();
    OSH_EACH (each, record->split)
        json_array_append_new(split, describe_node(figures, each->node, "by", each->factor));
    OSH_EACH (each, record->whole)
        json_array_append_new(whole, describe_node(figures, each->node, "reason", each->reason));
    return json_pack("{sosisssisoso}", "name", text(figures, plan->mesh.names[axis]), "size", plan->mesh.sizes[axis],
                     "strategy", osh_goal_name(record->goal), "most_strategies", record->most_strategies, "split",
                     split, "whole", whole);
}

static json_t *describe_transfer(const osh_figures *figures, const osh_transfer *transfer) {
    json_t *axes = json_array();
    for (int axis = 0; axis < figures->plan->mesh.count; axis++)
        if (transfer->mesh_axes >> axis & 1)
            json_array_append_new(axes, json_integer(axis));
    return json_pack("{sssososososo}", "op", transfer->op_type, "cause", text(figures, transfer->purpose), "axes", axes,
                     "tensor", text(figures, transfer->cause), "bytes", whole_number(transfer->result), "received",
                     whole_number(transfer->received));
}

static json_t *describe_layouts(const osh_figures *figures) {
    osh_context *cx = figures->cx;
    osh_values placed = osh_placed_tensors(figures->plan);
    json_t *layouts = json_object();
    OSH_EACH (each, placed) {
        const osh_value *value = *each;
        const char *name = osh_printable(cx->arena, value->original->name);
        json_t *steps = json_array();
        for (const osh_step *step = value->steps; step; step = step->previous)
            json_array_insert_new(
                steps, 0, json_pack("{siss}", "axis", step->axis.index, "layout", osh_layout_text(cx, step->layout)));
        json_object_set_new(layouts, name, steps);
    }
    return layouts;
}

static json_t *describe_uncounted(const osh_figures *figures) {
    osh_values uncounted = osh_find_uncounted(figures->cx->arena, figures->plan->model->graph);
    json_t *names = json_array();
    OSH_EACH (value, uncounted)
        json_array_append_new(names, text(figures, (*value)->name));
    return names;
}

const char *osh_plan_json(const osh_figures *figures) {
    json_t *mesh = json_array(), *dims = json_object(), *ranks = json_array(), *collectives = json_array();
    for (int axis = 0; axis < figures->plan->mesh.count; axis++)
        json_array_append_new(mesh, describe_axis(figures, axis));
    OSH_EACH (symbol, figures->cx->symbols)
        if ((*symbol)->is_input && (*symbol)->name)
            json_object_set_new(dims, osh_printable(figures->cx->arena, (*symbol)->name),
                                json_integer((*symbol)->typical));
    for (int rank = 0; rank < figures->rank_count; rank++)
        json_array_append_new(ranks, describe_rank(figures->plan, rank, &figures->ranks[rank]));
    OSH_EACH (transfer, figures->transfers)
        json_array_append_new(collectives, describe_transfer(figures, transfer));
    osh_plan whole = osh_unsplit_plan(figures->plan);
    json_t *unsplit = describe_rank(&whole, 0, &(osh_rank_figures){figures->unsplit});
    json_t *plan =
        json_pack("{sssisssisosfsfsososososo}", "format", "onnxshard-plan", "version", PLAN_VERSION, "provider",
                  osh_get_provider_name(figures->plan->request->machine.provider), "micro_batches",
                  OSH_MAX(figures->plan->micro_batches, 1), "dims", dims, "speedup", osh_speedup(figures),
                  "run_seconds", figures->seconds + figures->boundary_seconds, "unsplit", unsplit, "ranks", ranks,
                  "collectives", collectives, "mesh", mesh, "layouts", describe_layouts(figures));
    if (figures->plan->why_one_piece)
        json_object_set_new(plan, "why_one_piece",
                            json_string(osh_printable(figures->cx->arena, figures->plan->why_one_piece)));
    json_object_set_new(plan, "uncounted", describe_uncounted(figures));
    if (figures->plan->request->explain)
        json_object_set_new(plan, "explanation", json_string(osh_plan_explanation(figures)));
    return osh_json_text(figures->cx->arena, plan);
}
