#include "passes/cost.h"

#include "ir/ops/cuda_kernels.h"
#include "ir/ops/wide_matmul.h"
#include "ir/rule.h"

#include <math.h>

double osh_node_work(osh_valuation *at, const osh_node *node) {
    return node->op->work && osh_output(node, 0) ? fmax(node->op->work(at, node), 0) : 0;
}

// Traffic beyond the cache's size also pushes out part of what was there.
static double cached_bytes(double cache, double traffic) {
    return traffic <= cache ? traffic : cache * cache / traffic;
}

static double passing_seconds(const osh_machine *machine, double bytes) {
    double cached = cached_bytes(machine->cache, bytes);
    return (cached > 0 ? cached / machine->cache_bandwidth : 0) + (bytes - cached) / machine->memory_bandwidth;
}

double osh_copy_seconds(const osh_machine *machine, double traffic) {
    return machine->launch + passing_seconds(machine, traffic);
}

// It goes through many planes at once, and takes about as long as two copies.
double osh_reorder_seconds(const osh_machine *machine, double bytes) {
    return 2 * osh_copy_seconds(machine, 2 * bytes);
}

// `cache` is half of what a rank has, and a whole call can use all of it.
osh_machine osh_machine_as_felt(const osh_machine *machine, double memory) {
    osh_machine felt = *machine;
    double hits = memory > 0 ? cached_bytes(2 * machine->cache, memory) / memory : 0;
    if (machine->cold_launch > 0)
        felt.launch += (1 - hits) * (machine->cold_launch - machine->launch);
    if (hits > 0) {
        felt.memory_bandwidth = 1 / ((1 - hits) / machine->memory_bandwidth + hits / machine->cache_bandwidth);
        felt.product_bandwidth *= felt.memory_bandwidth / machine->memory_bandwidth;
    }
    return felt;
}

// Bytes that a node moves. Stored ones come from main memory, and the others were made just before.
typedef struct node_bytes {
    double stored, passing;
} node_bytes;

static node_bytes node_traffic(osh_valuation *at, const osh_kernels *kernels, const osh_node *node,
                               const double *parts) {
    node_bytes bytes = {0};
    double written = 0;
    for (int operand = -node->outputs.count; operand < node->inputs.count; operand++) {
        const osh_value *value = osh_operand(node, operand);
        if (!value || (node->cx->provider == OSH_PROVIDER_CUDA && !osh_cuda_accesses_operand(node, operand)))
            continue;
        double own = osh_typical_bytes(at, value) * (parts ? parts[operand + node->outputs.count] : 1);
        written += operand < 0 ? own : 0;
        bool is_table = !operand || (operand > 0 && operand < 32 && node->op->weight_inputs >> operand & 1);
        own = is_table && node->op->flags & OSH_READS_SOME ? fmin(own, written) : own;
        *(kernels->folded[value->id] || !value->producer ? &bytes.stored : &bytes.passing) += own;
    }
    // The kernel before has the operand in hand, and writes this result in its place.
    if (osh_output(node, 0) && kernels->fused[osh_output(node, 0)->id])
        bytes.passing = fmax(bytes.passing - 2 * written, 0);
    return bytes;
}

double osh_node_seconds(const osh_machine *machine, osh_valuation *at, const osh_kernels *kernels, const osh_node *node,
                        double share, const double *parts) {
    bool is_cuda = node->cx->provider == OSH_PROVIDER_CUDA;
    if (is_cuda && osh_output(node, 0) && kernels->fused[osh_output(node, 0)->id])
        return 0;
    double launches = machine->launch * (is_cuda ? osh_count_cuda_launches(node) : 1);
    if (node->op->flags & OSH_VIEW || node->op->flows)
        return launches;
    node_bytes bytes = node_traffic(at, kernels, node, parts);
    double work = share * osh_node_work(at, node) * (is_cuda ? osh_get_cuda_work_fraction(at, node) : 1);
    bool is_half = work > 0 && (osh_dtype_bits(osh_output(node, 0)->type) == 16 || osh_is_wide_matmul(node));
    double arithmetic = work / (is_half ? machine->half_flops : machine->flops);
    double stored = bytes.stored / machine->memory_bandwidth;
    // A core that is busy computing fetches less far ahead, so matrices arrive more slowly as the arithmetic grows.
    if (machine->product_bandwidth > 0 && !(node->op->flags & OSH_BLOCKED))
        stored = fmin(stored + arithmetic, fmax(bytes.stored / machine->product_bandwidth, stored));
    double moving = stored + passing_seconds(machine, bytes.passing);
    return launches + (1 - machine->overlap) * moving + fmax(arithmetic, machine->overlap * moving);
}

int osh_group_size(const osh_mesh *mesh, const osh_node *node) {
    int size = 1;
    for (int axis = 0; axis < mesh->count; axis++)
        size *= node->mesh_axes >> axis & 1 ? mesh->sizes[axis] : 1;
    return size;
}

double osh_received_bytes(osh_collective_kind kind, int ranks, double input, double result) {
    double others = (ranks - 1.0) / ranks;
    switch (kind) {
    case OSH_ALL_REDUCE:
        return 2 * others * input;
    case OSH_REDUCE_SCATTER:
        return (ranks - 1) * result;
    case OSH_SEND:
        return 0;
    case OSH_RECV:
    case OSH_TRANSFER:
        return result;
    default:
        return others * result;
    }
}

double osh_missing_positions(osh_valuation *at, osh_range needed, osh_range held, double size) {
    double begin = fmax(osh_evaluate(at, needed.begin), 0), end = fmin(osh_evaluate(at, needed.end), size);
    double at_hand = fmin(end, osh_evaluate(at, held.end)) - fmax(begin, osh_evaluate(at, held.begin));
    return fmax(end - begin, 0) - fmax(at_hand, 0);
}

// The outermost of the axes decides how far apart a group's ranks are.
const osh_level *osh_level_crossed(const osh_plan *plan, unsigned axes) {
    int ranks = osh_mesh_ranks(&plan->request->mesh), block = ranks;
    for (int axis = 0; axis < plan->mesh.count && !(axes >> axis & 1); axis++)
        block /= plan->mesh.sizes[axis];
    return osh_level_holding(&plan->request->machine, OSH_MAX(block, 1), ranks);
}

double osh_collective_seconds(const osh_plan *plan, unsigned axes, osh_collective_kind kind, int ranks, double received,
                              double traffic) {
    const osh_level *level = osh_level_crossed(plan, axes);
    double rounds = kind >= OSH_HALO_EXCHANGE ? 1 : log2(ranks);
    const osh_machine *machine = &plan->request->machine;
    return machine->launch + rounds * level->latency +
           fmax(received / level->bandwidth, passing_seconds(machine, traffic));
}
