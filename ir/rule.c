#include "ir/rule.h"

#include <assert.h>

osh_value *osh_operand(const osh_node *node, int operand) {
    return operand < 0 ? osh_output(node, OSH_OUT(operand)) : osh_input(node, operand);
}

bool osh_makes_size(const osh_node *node) {
    OSH_EACH (output, node->outputs)
        if (*output && (*output)->binds)
            return true;
    return false;
}

static bool has_known_ranks(const osh_node *node) {
    for (int operand = -node->outputs.count; operand < node->inputs.count; operand++) {
        const osh_value *value = osh_operand(node, operand);
        if (value && (value->rank < 0 || value->type == OSH_UNTYPED))
            return false;
    }
    return true;
}

// A window with one output may still read a split input, of which only what it needs then travels.
static bool has_room(const osh_factor *factor) {
    if (factor->size->facts.high != 1)
        return factor->size->facts.high > 1;
    OSH_EACH (place, factor->places)
        if (!place->block_count && osh_operand(factor->rule->node, place->operand)->dims[place->dim]->facts.high > 1)
            return true;
    return false;
}

osh_rule *osh_describe(osh_arena *arena, const osh_node *node) {
    osh_rule *rule = OSH_NEW(arena, osh_rule, 1);
    *rule = (osh_rule){node->cx, arena, node};
    if (!node->op->rule)
        rule->limit = "the operator has no sharding rule";
    else if (!(node->op->flags & OSH_EXPLAINS_ONLY) && (!has_known_ranks(node) || node->is_unchecked))
        rule->limit = "an operand's type or rank is unknown";
    else
        node->op->rule(rule, node);
    int kept = 0;
    OSH_EACH (at, rule->factors) {
        osh_factor *factor = *at;
        if (factor->fixed)
            rule->limit = factor->fixed;
        else if (has_room(factor))
            rule->factors.items[kept++] = factor;
    }
    rule->factors.count = kept;
    return rule;
}

osh_factor *osh_add_factor(osh_rule *rule, const char *name, osh_factor_kind kind, osh_expr size) {
    osh_factor *factor = OSH_NEW(rule->arena, osh_factor, 1);
    *factor = (osh_factor){rule, name, kind, size};
    OSH_PUSH(rule->arena, &rule->factors, factor);
    return factor;
}

// Completes and adds a place, and returns its dimension's size; NULL if there is no such dimension.
static osh_expr add_place(osh_factor *factor, osh_place place) {
    const osh_value *value = osh_operand(factor->rule->node, place.operand);
    if (!value)
        return NULL;
    place.dim += place.dim < 0 ? value->rank : 0;
    if (place.dim < 0 || place.dim >= value->rank) {
        factor->fixed = "an operand has fewer dimensions than the operator needs";
        return NULL;
    }
    if (place.operand < 0 && value->binds >> place.dim & 1)
        factor->fixed = "the size of its result is known only at run time";
    OSH_PUSH(factor->rule->arena, &factor->places, place);
    return value->dims[place.dim];
}

osh_factor *osh_dim_factor(osh_rule *rule, const char *name, osh_factor_kind kind, int operand, int dim) {
    osh_factor *factor = osh_add_factor(rule, name, kind, rule->cx->one);
    osh_expr size = add_place(factor, (osh_place){operand, dim});
    if (size) {
        factor->size = size;
        factor->tag = factor->places.items[0].dim;
    }
    return factor;
}

void osh_place_at(osh_factor *factor, int operand, int dim) {
    osh_expr size = add_place(factor, (osh_place){operand, dim});
    if (size && size != factor->size && osh_is_const(size) && osh_is_const(factor->size))
        factor->fixed = "the sizes of its operands disagree";
}

void osh_place_within(osh_factor *factor, int operand, int dim, osh_expr outer, osh_expr grain) {
    if (osh_is(outer, 1) && osh_is(grain, 1))
        osh_place_at(factor, operand, dim);
    else
        osh_place_blocks(factor, operand, dim, &(osh_segment){outer, grain}, 1);
}

void osh_place_blocks(osh_factor *factor, int operand, int dim, const osh_segment *blocks, int count) {
    osh_context *cx = factor->rule->cx;
    osh_expr size =
        add_place(factor, (osh_place){operand, dim, count, OSH_COPY(factor->rule->arena, osh_segment, blocks, count)});
    osh_expr total = cx->zero;
    for (int i = 0; i < count; i++) {
        osh_expr repeats = blocks[i].whole ? blocks[i].outer : osh_mul(cx, blocks[i].outer, factor->size);
        total = osh_add(cx, total, osh_mul(cx, repeats, blocks[i].grain));
    }
    if (size && size != total)
        factor->fixed = "the sizes of its operands are not known to agree";
}

void osh_place_broadcast(osh_factor *factor, int operand, int dim) {
    const osh_value *value = osh_operand(factor->rule->node, operand);
    dim += value && dim < 0 ? value->rank : 0;
    if (!value || dim < 0 || dim >= value->rank || osh_is(value->dims[dim], 1))
        return;
    if (osh_spans(value->dims[dim], factor->size))
        osh_place_at(factor, operand, dim);
    else
        factor->fixed = "a dynamic dimension may be 1 and broadcast";
}

void osh_place_window(osh_factor *factor, int operand, int dim) {
    add_place(factor, (osh_place){operand, dim, .window = true});
}

void osh_parallel_except(osh_rule *rule, uint32_t dims) {
    for (int dim = 0; dim < osh_input(rule->node, 0)->rank; dim++) {
        if (dims >> dim & 1)
            continue;
        osh_factor *factor = osh_dim_factor(rule, "dimension", OSH_PARALLEL, 0, dim);
        for (int i = 0; i < rule->node->outputs.count; i++)
            osh_place_at(factor, OSH_OUT(i), dim);
    }
}

void osh_add_linear(osh_rule *rule, uint64_t inputs, osh_reduction reduction) {
    OSH_PUSH(rule->arena, &rule->linear, (osh_linearity){inputs, reduction});
}

void osh_add_movement(osh_rule *rule, uint64_t inputs) {
    for (osh_reduction reduction = OSH_SUM; reduction <= OSH_MINIMUM; reduction++)
        osh_add_linear(rule, inputs, reduction);
}

// The same units over another size where that is exact, so that a strided window stays within its rank.
static const osh_cut *rescale(osh_context *cx, const osh_cut *cut, osh_expr size) {
    if (!osh_cut_is_contiguous(cut))
        return NULL;
    osh_expr grain = osh_div_exact(cx, size, cut->units);
    if (!grain || !osh_is_const(grain))
        return osh_cut_plain(cx, cut->axis, size);
    return osh_cut_new(cx, cut->axis, cut->units, &(osh_segment){cx->one, grain}, 1);
}

// Sizes that are equal only because the operator demands it: each is cut by its own, so a mismatch still shows.
static const osh_cut *translate(osh_context *cx, const osh_cut *cut, osh_expr from, osh_expr to) {
    if (from == to)
        return cut;
    return cut == osh_cut_plain(cx, cut->axis, from) ? osh_cut_plain(cx, cut->axis, to) : NULL;
}

static osh_expr size_at(const osh_factor *factor, const osh_place *place) {
    return osh_operand(factor->rule->node, place->operand)->dims[place->dim];
}

const osh_cut *osh_cut_at_place(const osh_factor *factor, const osh_place *place, const osh_cut *cut) {
    osh_context *cx = factor->rule->cx;
    if (place->window)
        return rescale(cx, cut, size_at(factor, place));
    if (!place->block_count)
        return translate(cx, cut, factor->size, size_at(factor, place));
    osh_segment segments[8 * OSH_MAX_SEGMENTS];
    int count = 0;
    for (const osh_segment *block = place->blocks; block != place->blocks + place->block_count; block++) {
        bool folds = block->whole || cut->count == 1; // the block's repeats fold into one segment
        int64_t repeats = folds ? 1 : osh_is_const(block->outer) ? osh_const_value(block->outer) : INT32_MAX;
        if (repeats > (OSH_COUNT(segments) - count) / cut->count)
            return NULL;
        for (int i = 0; i < (block->whole ? 1 : repeats * cut->count); i++) {
            osh_segment next = block->whole ? (osh_segment){cx->one, cx->one, true} : cut->segments[i % cut->count];
            next.outer = folds ? osh_mul(cx, next.outer, block->outer) : next.outer;
            next.grain = osh_mul(cx, next.grain, block->grain);
            segments[count++] = next;
        }
    }
    return osh_cut_new(cx, cut->axis, cut->units, segments, count);
}

static const osh_segment *first_split(const osh_segment *segments, int count) {
    for (int i = 0; i < count; i++)
        if (!segments[i].whole && !osh_is(segments[i].outer, 0) && !osh_is(segments[i].grain, 0))
            return &segments[i];
    return NULL;
}

// The only cut of the factor that could give `cut` at this place.
static const osh_cut *guess_factor_cut(const osh_factor *factor, const osh_place *place, const osh_cut *cut) {
    osh_context *cx = factor->rule->cx;
    const osh_segment *block = first_split(place->blocks, place->block_count);
    osh_segment segments[OSH_MAX_SEGMENTS];
    if (!block)
        return NULL;
    if (place->block_count == 1 && block->outer == cx->one) {
        for (int i = 0; i < cut->count; i++) {
            segments[i] = cut->segments[i];
            segments[i].grain = osh_div_exact(cx, segments[i].grain, block->grain);
            if (!segments[i].grain)
                return NULL;
        }
        return osh_cut_new(cx, cut->axis, cut->units, segments, cut->count);
    }
    osh_expr grain = osh_div_exact(cx, first_split(cut->segments, cut->count)->grain, block->grain);
    osh_expr outer = grain ? osh_div_exact(cx, factor->size, osh_mul(cx, cut->units, grain)) : NULL;
    return outer ? osh_cut_new(cx, cut->axis, cut->units, &(osh_segment){outer, grain}, 1) : NULL;
}

const osh_cut *osh_cut_from_place(const osh_factor *factor, const osh_place *place, const osh_cut *cut) {
    osh_context *cx = factor->rule->cx;
    if (place->window)
        return rescale(cx, cut, factor->size);
    if (!place->block_count)
        return translate(cx, cut, size_at(factor, place), factor->size);
    const osh_cut *guess = guess_factor_cut(factor, place, cut);
    return guess && osh_cut_at_place(factor, place, guess) == cut ? guess : NULL;
}

// A node that is skipped on an empty shard could not make the outputs, or the parts of them, that every rank holds,
// nor tell a size that depends on data.
static bool needs_every_rank(const osh_factor *factor, const osh_cut *cut) {
    const osh_node *node = factor->rule->node;
    if (!(node->op->flags & OSH_TAKES_EMPTY) && osh_makes_size(node))
        return true;
    if (factor->kind != OSH_PARALLEL || node->op->flags & OSH_TAKES_EMPTY)
        return false;
    for (int i = 0; i < node->outputs.count; i++) {
        const osh_place *place = osh_find_place(factor, OSH_OUT(i));
        if (osh_output(node, i) && (!place || osh_cut_has_whole_segment(osh_cut_at_place(factor, place, cut))))
            return true;
    }
    return false;
}

// The last rank adds the bias, and is skipped too when there is nothing at all to reduce.
static bool may_lose_bias(const osh_factor *factor) {
    const osh_node *node = factor->rule->node;
    bool has_bias = false;
    for (unsigned inputs = factor->kind == OSH_REDUCTION ? factor->added_once : 0; inputs; inputs &= inputs - 1)
        has_bias |= osh_input(node, __builtin_ctz(inputs)) != NULL;
    return has_bias && (!(node->op->flags & OSH_TAKES_EMPTY) || node->op->work) && factor->size->facts.low < 1 &&
           factor->size->facts.newest_symbol >= 0;
}

bool osh_factor_allows(const osh_factor *factor, const osh_cut *cut) {
    osh_context *cx = factor->rule->cx;
    // A segment that every rank holds would be counted once by each.
    if (factor->kind != OSH_PARALLEL && osh_cut_has_whole_segment(cut))
        return false;
    if ((factor->demands & OSH_CONTIGUOUS || factor->kind == OSH_WINDOW) && !osh_cut_is_contiguous(cut))
        return false;
    if (may_lose_bias(factor))
        return false;
    if (factor->demands & OSH_EVEN && !osh_is(cut->units, cut->axis.size))
        return false;
    OSH_EACH (place, factor->places) {
        osh_dtype type = osh_operand(factor->rule->node, place->operand)->type;
        if (type == OSH_STRING || !osh_cut_at_place(factor, place, cut))
            return false;
    }
    if ((factor->demands & OSH_NONEMPTY || needs_every_rank(factor, cut)) &&
        osh_share(cx, cut->units, cut->axis)->facts.low < 1)
        return false;
    return !factor->accepts || factor->accepts(factor, cut);
}

const osh_place *osh_find_place(const osh_factor *factor, int operand) {
    // Operators with many operands place them in order, after the one that named the factor.
    for (int guess = OSH_MAX(operand, OSH_OUT(operand)), i = guess; i < factor->places.count && i <= guess + 1; i++)
        if (factor->places.items[i].operand == operand)
            return &factor->places.items[i];
    OSH_EACH (place, factor->places)
        if (place->operand == operand)
            return place;
    return NULL;
}

osh_layout osh_operand_layout(const osh_strategy *strategy, int operand) {
    const osh_factor *factor = strategy->factor;
    if (strategy->linear && (operand < 0 || strategy->linear->inputs >> OSH_MIN(operand, 63) & 1))
        return osh_partial(strategy->linear->reduction);
    if (!factor)
        return osh_whole();
    const osh_place *place = osh_find_place(factor, operand);
    if (place)
        return osh_split(place->dim, osh_cut_at_place(factor, place, strategy->cut));
    if (factor->kind == OSH_REDUCTION && (operand < 0 || (operand < 32 && factor->added_once >> operand & 1)))
        return osh_partial(factor->reduction);
    return osh_whole();
}
