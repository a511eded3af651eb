// The price of changing a tensor's layout between the node that makes it and one that reads it.
#include "ir/ops/wide_sums.h"
#include "passes/decode_step.h"
#include "passes/price_scale.h"
#include "passes/targets/targets.h"
#include "passes/train/price_back.h"

#include <math.h>

// Later axes will divide the time that this one saves, but not the latency that it adds between hosts.
static double undivided_latency(const osh_pricer *pricer) {
    const osh_cutter *cutter = pricer->cutter;
    if (pricer->machine->level_count == 1)
        return 0;
    const osh_plan *plan = cutter->plan;
    const osh_level *level = osh_level_crossed(plan, 1U << cutter->axis.index);
    int later = osh_mesh_ranks(&plan->request->mesh) / osh_mesh_ranks(&plan->mesh) / cutter->axis.size;
    return level == pricer->machine->levels ? 0 : OSH_MAX(later - 1, 0) * level->latency;
}

static double price_communication(const osh_pricer *pricer, const osh_value *value, osh_move move, double seconds) {
    const osh_cutter *cutter = pricer->cutter;
    seconds += undivided_latency(pricer);

    if (only_widens(cutter) &&
        !(pricer->widens[value->id] && (move == OSH_MOVE_ALL_REDUCE || move == OSH_MOVE_ALL_GATHER)))
        return DEMANDED + NANO * seconds;
    bool by_head = cutter->goal == OSH_AUTO && value->rank >= 4 && osh_cache_length(cutter->plan->model);
    return NANO * seconds * link_premium(cutter) * (by_head ? CACHE_GROWTH : 1);
}

// Segments are taken apart and put together by copies around the move.
static double segment_seconds(const osh_pricer *pricer, const osh_cut *cut, double bytes) {
    return cut->count > 1 ? 2 * cut->count * pricer->machine->launch + osh_copy_seconds(pricer->machine, 4 * bytes)
           : osh_cut_is_contiguous(cut) ? 0
                                        : 2 * pricer->machine->launch;
}

double osh_price_halo(osh_pricer *pricer, const osh_value *value, osh_layout from, int dim, osh_tile tile) {
    osh_context *cx = pricer->cutter->cx;
    osh_valuation *typical = &pricer->cutter->typical;
    double size = osh_evaluate(typical, value->dims[dim]), strip = pricer->bytes[value->id] / fmax(size, 1);
    double result =
        strip * fmax(osh_evaluate(typical, tile.covered.end) - osh_evaluate(typical, tile.covered.begin), 0);
    double copy = osh_copy_seconds(pricer->machine, 2 * result), missing = 0;
    if (from.kind == OSH_WHOLE)
        return NANO * copy;
    osh_range held = osh_cut_range(cx, from.cut);
    if (held.begin == tile.covered.begin && held.end == tile.covered.end)
        return 0;
    for (int i = 0; i < OSH_SAMPLED_RANKS; i++)
        missing = fmax(missing, osh_missing_positions(&pricer->samples[i], tile.needed, held, size));
    if (missing == 0 && osh_is_const(value->dims[dim]))
        return NANO * copy;
    osh_axis axis = pricer->cutter->axis;
    if (osh_traits_of(pricer->cutter->plan->request->target)->spell) // every rank's edges arrive
        missing *= axis.size - 1;
    double seconds = osh_collective_seconds(pricer->cutter->plan, 1U << axis.index, OSH_HALO_EXCHANGE, axis.size,
                                            missing * strip, 2 * result);
    return price_communication(pricer, value, OSH_MOVE_REBALANCE, seconds);
}

static double price_step(osh_pricer *pricer, const osh_value *value, osh_move move, osh_layout from, osh_layout to) {
    const osh_machine *machine = pricer->machine;
    bool is_wide = osh_same_layout(from, osh_partial(OSH_SUM)) && osh_has_wide_parts(pricer->cutter->cx, value);
    double bytes = pricer->bytes[value->id] * (1 + is_wide), input = bytes * osh_part_held(pricer, value, from),
           result = bytes * osh_part_held(pricer, value, to);
    bool folded = pricer->cutter->tensors[value->id].folded;
    switch (move) {
    case OSH_MOVE_SLICE:
        if (is_tied(pricer->cutter, value)) // the part would be stored beside the whole
            return MISALIGNED;
        return folded ? 2 * TIE
                      : NANO * (osh_copy_seconds(machine, 2 * result) + segment_seconds(pricer, to.cut, result));
    case OSH_MOVE_KEEP_ON_LAST:
        return folded ? 2 * TIE : NANO * osh_copy_seconds(machine, result);
    case OSH_MOVE_ALL_REDUCE:
        return price_communication(pricer, value, move, osh_exchange_seconds(pricer, OSH_ALL_REDUCE, input, result));
    case OSH_MOVE_REDUCE_SCATTER:
        return price_communication(pricer, value, move,
                                   osh_exchange_seconds(pricer, OSH_REDUCE_SCATTER, input, result));
    case OSH_MOVE_ALL_TO_ALL:
        return price_communication(pricer, value, move, osh_exchange_seconds(pricer, OSH_ALL_TO_ALL, input, result));
    case OSH_MOVE_ALL_GATHER: {
        double each = osh_exchange_seconds(pricer, OSH_ALL_GATHER, input / from.cut->count, result / from.cut->count);
        return price_communication(pricer, value, move,
                                   from.cut->count * each + segment_seconds(pricer, from.cut, result));
    }
    default: {
        osh_range range = osh_cut_range(pricer->cutter->cx, to.cut);
        return osh_price_halo(pricer, value, from, to.dim, (osh_tile){range, range});
    }
    }
}

static bool can_move(const osh_value *value) {
    return osh_dtype_is_ordinary(value->type) && value->rank < OSH_MAX_RANK;
}

// With some seeds a tensor is held in any layout, and with others mostly as it is made or read.
static double price_random_move(const osh_pricer *pricer) {
    return 0.2 * (double)(osh_mix(pricer->cutter->plan->request->seed) % 3);
}

// Only the slices of a weight are stored if only they are read, which is not what its pin asks for.
static bool must_be_read_whole(const osh_cutter *cutter, const osh_value *value) {
    const osh_tensor_choice *tensor = &cutter->tensors[value->id];
    return value->weight && (value->pin || tensor->saved) && tensor->layouts.count == 1 &&
           tensor->layouts.items[0].kind == OSH_WHOLE;
}

void osh_add_price_traits(const osh_pricer *pricer, const osh_value *value, osh_traits *traits) {
    const osh_cutter *cutter = pricer->cutter;
    const uintptr_t facts[] = {value->type,
                               (uintptr_t)value->rank,
                               value->weight != NULL,
                               osh_has_wide_parts(cutter->cx, value),
                               pricer->widens[value->id],
                               cutter->tensors[value->id].folded,
                               cutter->tensors[value->id].active,
                               is_tied(cutter, value),
                               cutter->kernels.blocked[value->id],
                               must_be_read_whole(cutter, value)};
    for (int i = 0; i < OSH_COUNT(facts) + OSH_MAX(value->rank, 0); i++)
        OSH_PUSH(cutter->scratch, traits,
                 i < OSH_COUNT(facts) ? facts[i] : (uintptr_t)value->dims[i - OSH_COUNT(facts)]);
}

// Between convolutions, a tensor leaves their order of elements for any move, and goes back to it.
static double price_reordering(osh_pricer *pricer, const osh_value *value, osh_layout from, osh_layout to) {
    if (!pricer->cutter->kernels.blocked[value->id])
        return 0;
    double bytes = pricer->bytes[value->id];
    return NANO * (osh_reorder_seconds(pricer->machine, bytes * osh_part_held(pricer, value, from)) +
                   osh_reorder_seconds(pricer->machine, bytes * osh_part_held(pricer, value, to)));
}

double osh_price_move(osh_pricer *pricer, const osh_value *value, osh_layout from, osh_layout to) {
    osh_move move = osh_choose_move(from, to);
    if (move == OSH_MOVE_NOTHING)
        return 0;
    if (move == OSH_MOVE_SLICE && value->weight ? must_be_read_whole(pricer->cutter, value) : !can_move(value))
        return INFINITY;
    if (pricer->cutter->goal == OSH_RANDOM_GOAL)
        return price_random_move(pricer);
    if (move == OSH_MOVE_THROUGH_WHOLE || !osh_target_has_move(pricer->cutter->plan->request->target, move, from, to))
        return osh_price_move(pricer, value, from, osh_whole()) + osh_price_move(pricer, value, osh_whole(), to);
    return price_step(pricer, value, move, from, to) + price_reordering(pricer, value, from, to) +
           NANO * link_premium(pricer->cutter) * osh_move_back_seconds(pricer, value, from, to);
}

double osh_price_tile(osh_pricer *pricer, const osh_value *value, osh_layout from, const osh_strategy *strategy,
                      int input) {
    osh_layout wanted = osh_operand_layout(strategy, input);
    if (!can_move(value))
        return INFINITY;
    double price = osh_can_tile(from, wanted.dim) ? 0 : osh_price_move(pricer, value, from, wanted);
    if (pricer->cutter->goal == OSH_RANDOM_GOAL)
        return price;
    osh_tile tile = strategy->factor->reach(strategy->factor, input, osh_cut_range(pricer->cutter->cx, strategy->cut));
    double halo = osh_price_halo(pricer, value, osh_can_tile(from, wanted.dim) ? from : wanted, wanted.dim, tile);
    return price + halo * (1 + pricer->cutter->tensors[value->id].active) +
           (halo > 0 && price == 0 ? price_reordering(pricer, value, from, wanted) : 0);
}
