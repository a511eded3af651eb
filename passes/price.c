// The price of running a node by a strategy, and of holding a tensor in a layout.
#include "ir/ops/wide_sums.h"
#include "passes/price_scale.h"
#include "passes/train/price_back.h"

#include <math.h>

// A lookup is as fast in a whole table as in a part. Holding a decoder's matrix, or a tied one, costs this part of the
// time to read it, so that a large table is split although that takes a small collective.
static const double TABLE_RENT = 0.1;

bool osh_breaks_demand(double extra) {
    return extra >= PREFERRED / 2;
}

static void mark_widening(osh_pricer *pricer, const osh_node *node) {
    for (int operand = OSH_OUT(0); node->mesh_axes & pricer->cutter->siblings && operand <= 0; operand++)
        if (osh_operand(node, operand))
            pricer->widens[osh_operand(node, operand)->id] = true;
}

osh_pricer osh_pricer_new(osh_cutter *cutter) {
    const osh_plan *plan = cutter->plan;
    int values = cutter->all.values.count, operands = 0, last = cutter->axis.size - 1;
    osh_pricer pricer = {cutter, &plan->request->machine, OSH_NEW(cutter->scratch, double, values),
                         OSH_NEW(cutter->scratch, bool, values)};
    pricer.seed = osh_mix(osh_mix(plan->request->seed) + (uint64_t)cutter->axis.index);
    OSH_EACH (value, cutter->all.values)
        pricer.bytes[(*value)->id] = osh_typical_bytes(&cutter->typical, *value);
    OSH_EACH (node, cutter->all.nodes) {
        operands = OSH_MAX(operands, (*node)->inputs.count + (*node)->outputs.count);
        mark_widening(&pricer, *node);
    }
    pricer.parts = OSH_NEW(cutter->scratch, double, operands);
    const int sampled[OSH_SAMPLED_RANKS] = {0, 1, OSH_MAX(last - 1, 0), last};
    for (int i = 0; i < OSH_SAMPLED_RANKS; i++) {
        int *coords = OSH_NEW(cutter->scratch, int, OSH_MAX_AXES);
        for (int axis = 0; axis < plan->mesh.count; axis++)
            coords[axis] = plan->mesh.sizes[axis] - 1;
        coords[cutter->axis.index] = sampled[i];
        pricer.samples[i] = (osh_valuation){cutter->cx, cutter->scratch, coords};
    }
    return pricer;
}

// In [0, 1), and the same for a choice whatever others there are.
static double draw(const osh_pricer *pricer, int id, int choice, const osh_cut *cut) {
    const uint64_t key[] = {pricer->seed, (uint64_t)id, (uint64_t)choice, cut ? (uint64_t)cut->units->id : 0};
    return ldexp((double)(osh_hash(key, sizeof key) >> 11), -53);
}

static double fraction(osh_pricer *pricer, const osh_cut *cut, osh_expr size) {
    double whole = osh_evaluate(&pricer->cutter->typical, size);
    return whole > 0 ? fmin(fmax(osh_evaluate(&pricer->cutter->typical, cut->local_size) / whole, 0), 1) : 1;
}

double osh_part_held(osh_pricer *pricer, const osh_value *value, osh_layout layout) {
    return layout.kind == OSH_SPLIT ? fraction(pricer, layout.cut, value->dims[layout.dim]) : 1;
}

double osh_exchange_seconds(const osh_pricer *pricer, osh_collective_kind kind, double input, double result) {
    osh_axis axis = pricer->cutter->axis;
    return osh_collective_seconds(pricer->cutter->plan, 1U << axis.index, kind, axis.size,
                                  osh_received_bytes(kind, axis.size, input, result), input + result);
}

// Convolutions work on blocks of channels, and a block that is partly used takes as long as a full one.
static double share_of_work(osh_pricer *pricer, const osh_strategy *strategy) {
    enum { CHANNELS = 1, BLOCK = 16 };
    const osh_factor *factor = strategy->factor;
    const osh_node *node = factor->rule->node;
    const osh_place *place = osh_find_place(factor, OSH_OUT(0));
    double share = fraction(pricer, strategy->cut, factor->size);
    place = place ? place : osh_find_place(factor, 0);
    if (!(node->op->flags & OSH_BLOCKED) || !pricer->cutter->kernels.blocked[osh_output(node, 0)->id] || !place ||
        place->dim != CHANNELS)
        return share;
    double blocks = osh_evaluate(&pricer->cutter->typical, osh_operand(node, place->operand)->dims[CHANNELS]) / BLOCK;
    return ceil(share * blocks - 1e-9) / fmax(ceil(blocks), 1);
}

double osh_strategy_seconds(osh_pricer *pricer, const osh_node *node, const osh_strategy *strategy) {
    osh_valuation *typical = &pricer->cutter->typical;
    const osh_factor *factor = strategy->factor;
    if (pricer->cutter->nodes[node->id].folded || node->op->flags & OSH_VIEW)
        return 0;
    for (int i = 0; i < node->outputs.count + node->inputs.count; i++)
        pricer->parts[i] = 1;
    for (int i = 0; factor && i < factor->places.count; i++) {
        const osh_place *place = &factor->places.items[i];
        osh_layout layout = osh_split(place->dim, osh_cut_at_place(factor, place, strategy->cut));
        pricer->parts[node->outputs.count + place->operand] =
            osh_part_held(pricer, osh_operand(node, place->operand), layout);
    }
    if (node->op->flags & OSH_COLLECTIVE) {
        double part = factor ? fraction(pricer, strategy->cut, factor->size) : 1;
        double result = osh_output(node, 0) ? part * pricer->bytes[osh_output(node, 0)->id] : 0;
        double input = osh_input(node, 0) ? part * pricer->bytes[osh_input(node, 0)->id] : 0;
        osh_collective_kind kind = osh_collective_of(node);
        int ranks = osh_group_size(&pricer->cutter->plan->mesh, node);
        return osh_collective_seconds(pricer->cutter->plan, node->mesh_axes, kind, ranks,
                                      kind == OSH_HALO_EXCHANGE ? 0 : osh_received_bytes(kind, ranks, input, result),
                                      result);
    }
    double share = factor ? share_of_work(pricer, strategy) : 1;
    double seconds = osh_node_seconds(pricer->machine, typical, &pricer->cutter->kernels, node, share, pricer->parts);
    if (!factor || factor->kind != OSH_COUPLED)
        return seconds;
    // Each statistic takes two more passes over the data, and its exchange.
    double exchanged = 4 * fmax(osh_evaluate(typical, factor->exchanged), 0);
    return seconds +
           factor->exchanges * (2 * seconds + osh_exchange_seconds(pricer, OSH_ALL_REDUCE, exchanged, exchanged));
}

// Whether the strategy reads a weight matrix whole.
static bool keeps_matrix(const osh_cutter *cutter, const osh_node *node, const osh_strategy *strategy) {
    for (int i = 0; i < node->inputs.count && i < 32; i++)
        if (node->op->weight_inputs >> i & 1 && osh_input(node, i) && cutter->tensors[osh_input(node, i)->id].matrix &&
            osh_operand_layout(strategy, i).kind != OSH_SPLIT)
            return true;
    return false;
}

static double price_whole_matrix(const osh_cutter *cutter) {
    return only_widens(cutter) ? PREFERRED : DEMANDED;
}

// Each node shuffles its strategies and deals one to each seed, so seeds 0 to k-1 try every one of k strategies.
static bool is_drawn(const osh_cutter *cutter, const osh_node *node, int index) {
    uint64_t seed = cutter->plan->request->seed, count = (uint64_t)cutter->nodes[node->id].strategies.count, place = 0;
    uint64_t shuffle =
        osh_hash((uint64_t[]){seed / count, (uint64_t)node->id, (uint64_t)cutter->axis.index}, 3 * sizeof seed);
    for (uint64_t other = 0; other < count; other++)
        place += osh_mix(shuffle + other) < osh_mix(shuffle + (uint64_t)index);
    return place == seed % count;
}

static bool is_aligned(const osh_cut *cut, int64_t align) {
    for (int i = 0; i < cut->count; i++)
        if (!osh_is_const(cut->segments[i].grain) || osh_const_value(cut->segments[i].grain) % align)
            return false;
    return true;
}

// Whether a product's shards are not multiples of --align, although they could be.
static bool misses_alignment(const osh_cutter *cutter, const osh_node *node, const osh_strategy *strategy) {
    int64_t align = cutter->plan->request->align;
    if (!align || !node->op->work || !strategy->factor || is_aligned(strategy->cut, align))
        return false;
    OSH_EACH (other, cutter->nodes[node->id].strategies)
        if (other->factor == strategy->factor && is_aligned(other->cut, align))
            return true;
    return false;
}

double osh_price_strategy(osh_pricer *pricer, const osh_node *node, const osh_strategy *strategy) {
    const osh_cutter *cutter = pricer->cutter;
    const osh_node_choice *choice = &cutter->nodes[node->id];
    const osh_factor *factor = strategy->factor;
    if (choice->strategies.count == 1)
        return 0;
    int index = (int)(strategy - choice->strategies.items);
    if (cutter->goal == OSH_RANDOM_GOAL)
        return is_drawn(cutter, node, index) ? 0 : 10 + draw(pricer, node->id, index, NULL);
    // Ties go to reducing early, and to the outermost dimension.
    double price = strategy->linear ? TIE : factor ? TIE * 1e-2 * factor->places.items[0].dim : 0;
    // Reducing before this Cast would round the sum again, and keep the collectives of two axes from merging.
    price += osh_is_partial_sum_upcast(node) && !strategy->linear ? 2 * TIE : 0;
    price +=
        misses_alignment(cutter, node, strategy) || osh_defies_annotations(cutter, node, strategy) ? MISALIGNED : 0;
    bool coupled = factor && factor->kind == OSH_COUPLED;
    double seconds = osh_strategy_seconds(pricer, node, strategy) * osh_passes_over(cutter, node);
    price += NANO * link_premium(cutter) * osh_mirrors_seconds(pricer, node, strategy);
    if (cutter->goal == OSH_TENSOR) {
        // Only arithmetic counts: splitting the small operators between the products is sequence parallelism.
        price += (coupled ? TENSOR_LINK_PREMIUM : node->op->work != NULL) * NANO * seconds;
        price += coupled && only_widens(cutter) ? DEMANDED : 0;
        return price + (keeps_matrix(cutter, node, strategy) ? price_whole_matrix(cutter) : 0);
    }
    bool must_split = cutter->goal != OSH_AUTO && !choice->folded && !(node->op->flags & (OSH_VIEW | OSH_COLLECTIVE));
    return price + NANO * seconds + (must_split && !factor && !strategy->linear ? DEMANDED : 0);
}

static double price_reading(osh_pricer *pricer, const osh_value *value, osh_layout layout) {
    return NANO * pricer->bytes[value->id] * osh_part_held(pricer, value, layout) / pricer->machine->memory_bandwidth;
}

// A KV cache outgrows its typical length, and prompts are longer than the typical step. So holding it costs several
// more readings, and a head is not cut across, which would sum a score for every pair of a prompt's tokens.
static double price_cache(osh_pricer *pricer, const osh_value *value, osh_layout layout) {
    enum { LENGTH = 2, HEAD_SIZE };
    const osh_tensor_choice *tensor = &pricer->cutter->tensors[value->id];
    if (!tensor->at_boundary || !tensor->links.count || value->producer || value->rank != 4 ||
        !osh_as_symbol(value->dims[LENGTH]))
        return 0;
    return layout.kind == OSH_SPLIT && layout.dim == HEAD_SIZE ? MISALIGNED
                                                               : CACHE_GROWTH * price_reading(pricer, value, layout);
}

static bool is_looked_up(const osh_tensor_choice *tensor) {
    OSH_EACH (contact, tensor->contacts)
        if (!contact->operand && contact->node->op->flags & OSH_READS_SOME)
            return true;
    return false;
}

double osh_price_holding(osh_pricer *pricer, const osh_value *value, osh_layout layout) {
    const osh_cutter *cutter = pricer->cutter;
    const osh_tensor_choice *tensor = &cutter->tensors[value->id];
    if (tensor->layouts.count == 1)
        return 0;
    if (cutter->goal == OSH_RANDOM_GOAL)
        return 0.5 * draw(pricer, -1 - value->id, layout.dim * 4 + (int)layout.kind, layout.cut);
    double price = tensor->born_held ? TIE * osh_part_held(pricer, value, layout) : 0;
    price += cutter->goal == OSH_TENSOR ? 0 : NANO * osh_update_seconds(pricer, value, layout);
    if (cutter->goal == OSH_TENSOR && value->weight && tensor->matrix && layout.kind != OSH_SPLIT)
        price += price_whole_matrix(cutter);
    if (is_tied(cutter, value) ||
        (value->weight && tensor->matrix && (cutter->plan->model->states.count || is_looked_up(tensor))))
        price += TABLE_RENT * price_reading(pricer, value, layout);
    return price + (cutter->goal == OSH_AUTO ? price_cache(pricer, value, layout) : 0);
}
