#include "passes/estimate.h"

#include "passes/boundary.h"
#include "passes/cost.h"
#include "passes/resident.h"

#include <math.h>

double osh_total_memory(const osh_estimate *estimate) {
    return estimate->memory.weights + estimate->memory.state + estimate->memory.peak_activations;
}

double osh_total_seconds(const osh_estimate *estimate) {
    return estimate->compute_seconds + estimate->communication_seconds;
}

static double halo_bytes(osh_valuation *at, const osh_node *node, const osh_mesh *mesh) {
    const osh_value *x = osh_input(node, 0), *tile = osh_output(node, 0);
    const osh_expr *ranges = osh_input(node, 1)->contents;
    int dim = (int)osh_get_int(node, "axis", 0), last[OSH_MAX_AXES];
    osh_range held = {ranges[0], osh_add(at->cx, ranges[0], x->dims[dim])};
    for (int axis = 0; axis < mesh->count; axis++)
        last[axis] = mesh->sizes[axis] - 1;
    double size = osh_evaluate(at, osh_substitute(at->cx, held.end, node->mesh_axes, last));
    double positions = osh_missing_positions(at, (osh_range){ranges[3], ranges[4]}, held, size);
    return positions * osh_typical_bytes(at, tile) / fmax(osh_evaluate(at, tile->dims[dim]), 1);
}

static osh_transfer measure_transfer(osh_valuation *at, const osh_node *node, const osh_mesh *mesh, double input) {
    osh_collective_kind kind = osh_collective_of(node);
    double result = osh_output(node, 0) ? osh_typical_bytes(at, osh_output(node, 0)) : 0;
    osh_transfer transfer = {
        (int)osh_get_int(node, "id", 0), node->op_type, node->cause, node->purpose, node->mesh_axes, result};
    transfer.received = kind == OSH_HALO_EXCHANGE ? halo_bytes(at, node, mesh)
                                                  : osh_received_bytes(kind, osh_group_size(mesh, node), input, result);
    return transfer;
}

static void scale(osh_estimate *estimate, double times) {
    estimate->work *= times;
    estimate->compute_seconds *= times;
    estimate->communication_seconds *= times;
    OSH_EACH (transfer, estimate->transfers) {
        transfer->result *= times;
        transfer->received *= times;
    }
}

typedef struct timer {
    const osh_plan *plan;
    const osh_machine *machine;
    osh_valuation *at;
    const osh_kernels *kernels;
    osh_arena *arena; // of the transfers
} timer;

static void add_graph(const timer *self, const osh_graph *graph, osh_estimate *sum);

// Of several bodies the slowest counts, though the collectives of all are listed.
static void add_bodies(const timer *self, const osh_node *node, osh_estimate *sum) {
    osh_estimate slowest = {0};
    OSH_EACH (attr, node->attrs) {
        if (attr->kind != OSH_ATTR_GRAPH)
            continue;
        osh_estimate body = {0};
        add_graph(self, attr->graph, &body);
        scale(&body, node->op->trips ? node->op->trips(self->at, node) : 1);
        OSH_EACH (transfer, body.transfers)
            OSH_PUSH(self->arena, &sum->transfers, *transfer);
        slowest = osh_total_seconds(&body) > osh_total_seconds(&slowest) ? body : slowest;
    }
    sum->work += slowest.work;
    sum->compute_seconds += slowest.compute_seconds;
    sum->communication_seconds += slowest.communication_seconds;
}

static void add_graph(const timer *self, const osh_graph *graph, osh_estimate *sum) {
    const osh_mesh *mesh = &self->plan->mesh;
    const osh_machine *machine = self->machine;
    OSH_EACH (each, graph->nodes) {
        const osh_node *node = *each;
        const osh_value *result = osh_output(node, 0);
        if (node->op->flags & OSH_COLLECTIVE) {
            double input = osh_input(node, 0) ? osh_typical_bytes(self->at, osh_input(node, 0)) : 0;
            osh_transfer transfer = measure_transfer(self->at, node, mesh, input);
            sum->communication_seconds +=
                osh_collective_seconds(self->plan, node->mesh_axes, osh_collective_of(node), osh_group_size(mesh, node),
                                       transfer.received, input + transfer.result);
            OSH_PUSH(self->arena, &sum->transfers, transfer);
        } else if (result && !self->kernels->folded[result->id]) {
            sum->work += osh_node_work(self->at, node);
            sum->compute_seconds += osh_node_seconds(machine, self->at, self->kernels, node, 1, NULL);
        }
        if (result && self->kernels->reordered[result->id])
            sum->compute_seconds += osh_reorder_seconds(machine, osh_typical_bytes(self->at, result));
        add_bodies(self, node, sum);
    }
}

// Also fills in the coordinates of its last micro-batch.
static osh_graph *rank_graph(const osh_plan *plan, osh_arena *arena, int rank, int *coords) {
    osh_mesh_coords(&plan->mesh, rank, coords);
    coords[OSH_MICRO_AXIS] = OSH_MAX(plan->micro_batches - 1, 0);
    osh_context *cx = plan->model->cx;
    osh_arena *outer = cx->arena;
    cx->arena = arena;
    osh_graph *graph = plan->stages.size ? osh_extract_stage(plan, coords[plan->stages.index]) : plan->graph;
    cx->arena = outer;
    return graph;
}

// The search has no use for the figures of loading and of the boundary.
static osh_estimate estimate_rank(osh_arena *arena, const osh_plan *plan, int rank, bool is_reported) {
    const osh_model *model = plan->model;
    osh_arena *scratch = osh_arena_child(arena);
    int coords[OSH_MAX_AXES];
    const osh_graph *graph = rank_graph(plan, scratch, rank, coords);
    osh_valuation at = {model->cx, scratch, coords};
    osh_numbering all = osh_number(scratch, graph);
    osh_kernels kernels = osh_find_kernels(scratch, graph, &all);
    osh_census census = {&at, &all, &kernels, osh_find_lifetimes(&at, graph, &all)};
    osh_estimate estimate = {osh_count_memory(plan, &census, graph)};
    if (is_reported) {
        estimate.loading = model->cx->provider == OSH_PROVIDER_CPU ? osh_count_loading(&census) : 0;
        estimate.boundary_seconds =
            2 * osh_count_boundary(plan, &at, graph).copied / plan->request->machine.memory_bandwidth;
    }
    osh_machine machine = osh_machine_as_felt(&plan->request->machine, osh_total_memory(&estimate));
    add_graph(&(timer){plan, &machine, &at, &kernels, arena}, graph, &estimate);
    scale(&estimate, OSH_MAX(plan->micro_batches, 1));
    osh_arena_free(scratch);
    return estimate;
}

osh_estimate osh_estimate_rank(osh_arena *arena, const osh_plan *plan, int rank) {
    return estimate_rank(arena, plan, rank, true);
}

double osh_estimate_resident(const osh_plan *plan, int rank) {
    osh_arena *scratch = osh_arena_child(plan->model->cx->arena);
    int coords[OSH_MAX_AXES];
    const osh_graph *graph = rank_graph(plan, scratch, rank, coords);
    double resident = osh_count_resident(plan, &(osh_valuation){plan->model->cx, scratch, coords}, graph);
    osh_arena_free(scratch);
    return resident;
}

osh_outlook osh_estimate_plan(const osh_plan *plan) {
    osh_arena *scratch = osh_arena_child(plan->model->cx->arena);
    osh_outlook outlook = {0};
    int stride = 1, last = osh_mesh_ranks(&plan->mesh) - 1, pieces = OSH_MAX(plan->micro_batches, 1);
    for (int axis = plan->stages.index + 1; axis < plan->mesh.count; axis++)
        stride *= plan->mesh.sizes[axis];
    double slowest = 0;
    for (int back = 0; back < OSH_MAX(plan->stages.size, 1); back++) {
        osh_estimate stage = estimate_rank(scratch, plan, last - back * stride, false);
        outlook.seconds += osh_total_seconds(&stage) / pieces;
        slowest = fmax(slowest, osh_total_seconds(&stage) / pieces);
        outlook.weights = fmax(outlook.weights, stage.memory.weights);
        outlook.work = fmax(outlook.work, stage.work);
        outlook.memory = fmax(outlook.memory, osh_total_memory(&stage));
    }
    outlook.seconds += (pieces - 1) * slowest;
    osh_arena_free(scratch);
    return outlook;
}

osh_outlook osh_estimate_exactly(const osh_plan *plan) {
    osh_outlook outlook = osh_estimate_plan(plan);
    osh_arena *scratch = osh_arena_child(plan->model->cx->arena);
    osh_numbering all = osh_number(scratch, plan->graph);
    bool has_halos = false;
    OSH_EACH (node, all.nodes)
        has_halos |= (*node)->op->flags & OSH_COLLECTIVE && osh_collective_of(*node) == OSH_HALO_EXCHANGE;
    for (int rank = 0; has_halos && rank < osh_mesh_ranks(&plan->mesh); rank++) {
        osh_estimate estimate = estimate_rank(scratch, plan, rank, false);
        outlook.memory = fmax(outlook.memory, osh_total_memory(&estimate));
    }
    osh_arena_free(scratch);
    return outlook;
}
