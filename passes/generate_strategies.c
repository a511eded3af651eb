// Carries candidate splits forward and backward through the rules, to a fixed point. That is how the MatMul before a
// Split and a Reshape learns to split by head.
#include "passes/targets/targets.h"
#include "passes/train/train.h"
#include "support/text.h"

#include <string.h>

enum { CUTS_PER_DIM = 10, CUTS_PER_FACTOR = 10 };

typedef struct finding {
    const osh_value *value;
    osh_layout layout;
} finding;

typedef struct generator {
    osh_cutter *cutter;
    OSH_LIST(finding) queue;
} generator;

typedef struct sighting {
    const osh_value *value;
    const osh_symbol *wanted;
    bool found, any_missing;
} sighting;

static void compare_symbol(const osh_symbol *symbol, void *data) {
    sighting *look = data;
    look->found |= symbol == look->wanted;
}

static void look_for_symbol(const osh_symbol *symbol, void *data) {
    sighting *look = data;
    look->wanted = symbol;
    look->found = false;
    osh_visit_sizes(look->value, symbol->index, compare_symbol, look);
    look->any_missing |= !look->found;
}

// A size that some node finds at run time is surely known by the time of a value only if its shape has that size.
static bool is_known_in_time(const generator *gen, const osh_value *value, const osh_cut *cut) {
    sighting look = {value};
    int first = gen->cutter->all.first_bound;
    osh_visit_symbols(cut->units, first, look_for_symbol, &look);
    for (int i = 0; i < cut->count; i++) {
        osh_visit_symbols(cut->segments[i].outer, first, look_for_symbol, &look);
        osh_visit_symbols(cut->segments[i].grain, first, look_for_symbol, &look);
    }
    return !look.any_missing;
}

static bool is_known_at_places(const generator *gen, const osh_factor *factor, const osh_cut *cut) {
    OSH_EACH (place, factor->places) {
        const osh_cut *placed = osh_cut_at_place(factor, place, cut);
        if (placed && !is_known_in_time(gen, osh_operand(factor->rule->node, place->operand), placed))
            return false;
    }
    return true;
}

static void offer_layout(generator *gen, const osh_value *value, osh_layout layout) {
    osh_tensor_choice *tensor = &gen->cutter->tensors[value->id];
    int on_dim = 0;
    if (tensor->per_use || value->type == OSH_STRING || (layout.kind == OSH_SPLIT && !layout.cut))
        return;
    OSH_EACH (known, tensor->layouts) {
        if (osh_same_layout(*known, layout))
            return;
        on_dim += known->kind == layout.kind && known->dim == layout.dim;
    }
    if (on_dim == CUTS_PER_DIM || (layout.kind == OSH_SPLIT && !is_known_in_time(gen, value, layout.cut)))
        return;
    OSH_PUSH(gen->cutter->scratch, &tensor->layouts, layout);
    if (layout.kind == OSH_SPLIT)
        OSH_PUSH(gen->cutter->scratch, &gen->queue, (finding){value, layout});
}

static void offer_cut(generator *gen, const osh_factor *factor, const osh_cut *cut) {
    const osh_node *node = factor->rule->node;
    osh_node_choice *choice = &gen->cutter->nodes[node->id];
    int on_factor = 0;
    if (!cut)
        return;
    OSH_EACH (known, choice->strategies) {
        if (known->factor == factor && known->cut == cut)
            return;
        on_factor += known->factor == factor;
    }
    if (on_factor == CUTS_PER_FACTOR || !osh_factor_allows(factor, cut) ||
        (choice->active && !osh_suits_training(factor, cut)))
        return;
    if (gen->cutter->all.first_bound < gen->cutter->cx->symbols.count && !is_known_at_places(gen, factor, cut))
        return;
    OSH_PUSH(gen->cutter->scratch, &choice->strategies, (osh_strategy){factor, cut});
    OSH_EACH (place, factor->places)
        offer_layout(gen, osh_operand(node, place->operand),
                     osh_split(place->dim, osh_cut_at_place(factor, place, cut)));
}

static void spread(generator *gen, finding found) {
    const osh_tensor_choice *tensor = &gen->cutter->tensors[found.value->id];
    OSH_EACH (contact, tensor->contacts) {
        OSH_EACH (factor, gen->cutter->nodes[contact->node->id].rule->factors) {
            const osh_place *place = osh_find_place(*factor, contact->operand);
            if (place && place->dim == found.layout.dim)
                offer_cut(gen, *factor, osh_cut_from_place(*factor, place, found.layout.cut));
        }
    }
    OSH_EACH (link, tensor->links) {
        bool is_target = (*link)->to == found.value;
        osh_layout other;
        if (osh_layout_across(*link, is_target, found.layout, &other))
            offer_layout(gen, is_target ? (*link)->from : (*link)->to, other);
    }
    // A size that changes from trip to trip has one symbol inside the body, and another outside.
    const osh_value *twin = tensor->leader ? tensor->leader : tensor->follower;
    if (twin && twin->rank == found.value->rank && twin->dims[found.layout.dim] == found.value->dims[found.layout.dim])
        offer_layout(gen, twin, found.layout);
}

static bool seeds_factor(const osh_cutter *cutter, const osh_factor *factor) {
    switch (cutter->goal) {
    case OSH_DATA:
    case OSH_PROPAGATE:
        return false;
    case OSH_SPATIAL:
        return factor->spatial;
    case OSH_TENSOR: // no weight has a dynamic dimension
        return factor->size->facts.newest_symbol < 0;
    default:
        return true;
    }
}

// The dimension that the value's pin splits along this axis, or -1.
static int pinned_dim(const osh_cutter *cutter, const osh_value *value) {
    for (int dim = 0; value->pin && dim < value->rank; dim++)
        if (value->pin->axes[dim] >> cutter->named_axis & 1)
            return dim;
    return -1;
}

// The segments that an annotation states for that dimension, or NULL.
static const osh_cut *pinned_cut(const osh_cutter *cutter, const osh_value *value) {
    osh_context *cx = cutter->cx;
    int dim = pinned_dim(cutter, value);
    if (dim < 0 || !value->pin->spec)
        return NULL;
    OSH_EACH (stated, value->pin->spec->dims)
        if (stated->outer && stated->mesh_axes == value->pin->axes[dim] && osh_is(value->dims[dim], stated->size))
            return osh_cut_new(cx, cutter->axis, osh_const(cx, stated->size / stated->outer / stated->grain),
                               &(osh_segment){osh_const(cx, stated->outer), osh_const(cx, stated->grain)}, 1);
    return NULL;
}

static void spread_all(generator *gen) {
    for (int i = 0; i < gen->queue.count; i++)
        spread(gen, gen->queue.items[i]);
    gen->queue.count = 0;
}

static bool has_dynamic_segments(const char *layout) {
    const char *segments = strchrnul(layout, '[');
    return segments[strspn(segments, "[]0123456789, whole")];
}

static void seed_saved(generator *gen, const osh_value *value) {
    const osh_cutter *cutter = gen->cutter;
    osh_tensor_choice *tensor = &cutter->tensors[value->id];
    const char *saved = tensor->saved;
    osh_layout layout;
    OSH_EACH (known, tensor->layouts)
        if (!saved || osh_layout_matches(cutter->cx, *known, saved))
            return;
    // Dynamic segments cannot be read back, so if the search has not met them, only the dimension counts.
    if (saved && has_dynamic_segments(saved))
        saved = tensor->saved = osh_format(cutter->cx->arena, "%.*s", (int)strcspn(saved, "["), saved);
    if (saved && !cutter->plan->model->unsplittable &&
        osh_parse_split(cutter->cx, saved, cutter->axis, value->dims, value->rank, &layout))
        offer_layout(gen, value, layout);
}

static void seed_factor(generator *gen, const osh_factor *factor) {
    osh_context *cx = gen->cutter->cx;
    offer_cut(gen, factor, osh_cut_plain(cx, gen->cutter->axis, factor->size));
    osh_expr grain = osh_const(cx, gen->cutter->plan->request->align), units = osh_div_exact(cx, factor->size, grain);
    if (units && factor->rule->node->op->work && units->facts.low >= gen->cutter->axis.size)
        offer_cut(gen, factor, osh_cut_new(cx, gen->cutter->axis, units, &(osh_segment){cx->one, grain}, 1));
}

static void seed(generator *gen) {
    osh_cutter *cutter = gen->cutter;
    OSH_EACH (at, cutter->all.values) {
        const osh_value *value = *at;
        int dim = pinned_dim(cutter, value);
        offer_layout(gen, value, osh_split(dim, pinned_cut(cutter, value)));
        if (dim < 0 && cutter->goal == OSH_DATA && cutter->tensors[value->id].input_part && value->rank > 0 &&
            value->dims[0]->facts.high > 1)
            dim = 0;
        if (dim >= 0)
            offer_layout(gen, value, osh_split(dim, osh_cut_plain(cutter->cx, cutter->axis, value->dims[dim])));
    }
    OSH_EACH (node, cutter->all.nodes)
        OSH_EACH (factor, cutter->nodes[(*node)->id].rule->factors)
            if (seeds_factor(cutter, *factor))
                seed_factor(gen, *factor);
}

// A strategy that seeds few splits would never meet the segments that suit a pinned tensor. So all splits spread
// first, and only those that meet the pins are kept, to spread anew.
static void seed_pins_with_segments(generator *gen) {
    osh_cutter *cutter = gen->cutter;
    OSH_LIST(finding) pinned = {0};
    OSH_EACH (node, cutter->all.nodes)
        OSH_EACH (factor, cutter->nodes[(*node)->id].rule->factors)
            seed_factor(gen, *factor);
    spread_all(gen);
    OSH_EACH (value, cutter->all.values) {
        osh_tensor_choice *tensor = &cutter->tensors[(*value)->id];
        OSH_EACH (layout, tensor->layouts)
            if (layout->kind == OSH_SPLIT && layout->dim == pinned_dim(cutter, *value))
                OSH_PUSH(cutter->scratch, &pinned, (finding){*value, *layout});
        tensor->layouts.count = 1;
    }
    OSH_EACH (node, cutter->all.nodes)
        cutter->nodes[(*node)->id].strategies.count = 1;
    OSH_EACH (each, pinned)
        offer_layout(gen, each->value, each->layout);
}

static bool can_be_partial(const osh_cutter *cutter, const osh_node *node, const osh_linearity *linear) {
    bool any = false;
    for (int i = 0; i < node->inputs.count; i++) {
        const osh_value *input = osh_input(node, i);
        if (input && linear->inputs >> OSH_MIN(i, 63) & 1)
            OSH_EACH (layout, cutter->tensors[input->id].layouts)
                any |= osh_same_layout(*layout, osh_partial(linear->reduction));
    }
    return any;
}

// A partial result starts at a reduction and may pass through linear operators.
static void add_partials(generator *gen, const osh_node *node) {
    osh_node_choice *choice = &gen->cutter->nodes[node->id];
    OSH_EACH (linear, choice->rule->linear)
        if (can_be_partial(gen->cutter, node, linear))
            OSH_PUSH(gen->cutter->scratch, &choice->strategies, (osh_strategy){.linear = linear});
    OSH_EACH (strategy, choice->strategies) {
        bool reduces = strategy->linear || (strategy->factor && strategy->factor->kind == OSH_REDUCTION);
        for (int i = 0; reduces && i < node->outputs.count; i++)
            if (osh_output(node, i))
                offer_layout(gen, osh_output(node, i), osh_operand_layout(strategy, OSH_OUT(i)));
    }
}

// Whether a node can leave a partial result depends on how the earlier axes ran it. If it no longer does, the saved
// layout is made from the whole result.
static void offer_saved_partial(generator *gen, const osh_value *value) {
    const osh_tensor_choice *tensor = &gen->cutter->tensors[value->id];
    if (!tensor->saved || !gen->cutter->axis.index || !value->producer || tensor->born_held ||
        !osh_dtype_is_float(value->type))
        return;
    for (osh_reduction reduction = OSH_SUM; reduction <= OSH_MINIMUM; reduction++)
        if (osh_layout_matches(gen->cutter->cx, osh_partial(reduction), tensor->saved))
            offer_layout(gen, value, osh_partial(reduction));
}

// The manifest states a boundary layout in numbers. Micro-batches are joined before the boundary.
static bool suits_boundary(osh_layout layout) {
    for (int i = 0; layout.kind == OSH_SPLIT && i < layout.cut->count; i++)
        if (!osh_is_const(layout.cut->segments[i].outer) || !osh_is_const(layout.cut->segments[i].grain))
            return false;
    return layout.kind != OSH_PARTIAL;
}

// A rank joins its micro-batches of an output, so its parts of them would not be one range of the whole.
static bool splits_joined_dim(const osh_plan *plan, const osh_value *value, osh_layout layout) {
    for (int i = 0; plan->micro_batches && layout.kind == OSH_SPLIT && i < plan->graph->outputs.count; i++)
        if (plan->graph->outputs.items[i] == value && plan->micro_dims[i] == layout.dim)
            return true;
    return false;
}

static bool may_hold(const osh_cutter *cutter, const osh_value *value, osh_layout layout) {
    const osh_tensor_choice *tensor = &cutter->tensors[value->id];
    bool is_stated = cutter->axis.index != OSH_MICRO_AXIS || layout.kind == OSH_PARTIAL;
    if (is_stated && tensor->at_boundary && (tensor->born_held || value->producer) && !suits_boundary(layout))
        return false;
    if (tensor->at_boundary && splits_joined_dim(cutter->plan, value, layout))
        return false;
    if (tensor->sealed && layout.kind != OSH_WHOLE)
        return false;
    if (tensor->saved && !osh_layout_matches(cutter->cx, layout, tensor->saved))
        return false;
    if (value->role && layout.kind == OSH_SPLIT && (value->role == OSH_TRACKED || !osh_can_update(layout.cut)))
        return false;
    if (pinned_cut(cutter, value) && cutter->axis.index != OSH_MICRO_AXIS)
        return osh_same_layout(layout, osh_split(pinned_dim(cutter, value), pinned_cut(cutter, value)));
    if (value->pin && cutter->axis.index != OSH_MICRO_AXIS)
        return pinned_dim(cutter, value) == (layout.kind == OSH_SPLIT ? layout.dim : -1) && layout.kind != OSH_PARTIAL;
    bool born_whole =
        !tensor->born_held && (!value->producer || cutter->nodes[value->producer->id].strategies.count == 1);
    return !born_whole || tensor->saved || layout.kind == OSH_WHOLE;
}

static void narrow_layouts(const osh_cutter *cutter, const osh_value *value) {
    osh_tensor_choice *tensor = &cutter->tensors[value->id];
    int kept = 0;
    OSH_EACH (layout, tensor->layouts)
        if (may_hold(cutter, value, *layout))
            tensor->layouts.items[kept++] = *layout;
    tensor->layouts.count = kept;
    if (!kept && tensor->saved)
        osh_fail(cutter->cx->arena, "the saved plan holds '%s' as '%s' along mesh axis %d, which this tensor cannot be",
                 value->original->name, tensor->saved, cutter->axis.index);
    if (!kept && !tensor->per_use)
        osh_fail(cutter->cx->arena, "%s: tensor '%s' cannot be split that way", value->pin->text,
                 value->original->name);
}

static void keep_whole(const osh_cutter *cutter, osh_node_choice *choice, const char *reason) {
    choice->rule = OSH_COPY(cutter->scratch, osh_rule, &(osh_rule){.limit = reason}, 1);
    choice->strategies.count = 1;
}

void osh_generate_strategies(osh_cutter *cutter) {
    static const char CHEAP[] = "it is cheap, and its inputs are whole";
    // The batch starts at the inputs alone, so it must spread through the cheap nodes that read them.
    bool spreads_through_cheap = cutter->goal == OSH_DATA;
    generator gen = {cutter};
    const char *unsplittable = cutter->plan->model->unsplittable;
    OSH_EACH (value, cutter->all.values)
        OSH_PUSH(cutter->scratch, &cutter->tensors[(*value)->id].layouts, osh_whole());
    OSH_EACH (node, cutter->all.nodes) {
        osh_node_choice *choice = &cutter->nodes[(*node)->id];
        const char *limit = unsplittable                              ? unsplittable
                            : choice->sealed                          ? "it is inside a body that cannot communicate"
                            : choice->cheap && !spreads_through_cheap ? CHEAP
                                                                      : NULL;
        OSH_PUSH(cutter->scratch, &choice->strategies, (osh_strategy){0});
        if (limit)
            keep_whole(cutter, choice, limit);
        else
            choice->rule = osh_limit_rule(cutter->plan->request->target, osh_describe(cutter->scratch, *node));
    }
    if (!unsplittable && cutter->plan->request->pins.count && cutter->goal != OSH_AUTO)
        seed_pins_with_segments(&gen);
    if (!unsplittable)
        seed(&gen);
    spread_all(&gen);
    // What a saved plan has beyond these comes last, so that an unchanged one is searched as it was.
    OSH_EACH (value, cutter->all.values)
        seed_saved(&gen, *value);
    spread_all(&gen);
    OSH_EACH (node, cutter->all.nodes) {
        if (spreads_through_cheap && cutter->nodes[(*node)->id].cheap)
            keep_whole(cutter, &cutter->nodes[(*node)->id], CHEAP);
        add_partials(&gen, *node);
    }
    OSH_EACH (value, cutter->all.values) {
        offer_saved_partial(&gen, *value);
        narrow_layouts(cutter, *value);
    }
}
