// Rewrites a graph as the one that each rank of an axis runs, following the chosen strategies.
#include "ir/ops/wide_matmul.h"
#include "ir/ops/wide_sums.h"
#include "ir/ops/window.h"
#include "passes/bands.h"
#include "support/text.h"

#include <assert.h>

typedef struct scope {
    const struct scope *outer;
    osh_builder builder;
} scope;

// A value in one layout, usable in `graph` and the bodies inside it.
typedef struct version {
    struct version *next;
    osh_layout layout;
    osh_value *local;
    const osh_graph *graph; // NULL for anywhere
} version;

typedef struct localizer {
    osh_cutter *cutter;
    version **versions;     // by id
    const osh_band **bands; // by node id
    const osh_node *reader; // whose inputs are being fetched, or NULL
} localizer;

static osh_value *remember(localizer *at, const scope *in, const osh_value *value, osh_layout layout,
                           osh_value *local) {
    version added = {at->versions[value->id], layout, local, osh_is_constant(local) ? NULL : in->builder.graph};
    at->versions[value->id] = OSH_COPY(at->cutter->scratch, version, &added, 1);
    return local;
}

static osh_value *recall(const localizer *at, const scope *in, const osh_value *value, osh_layout layout) {
    for (const version *known = at->versions[value->id]; known; known = known->next)
        for (const scope *outer = in; outer && osh_same_layout(known->layout, layout); outer = outer->outer)
            if (!known->graph || known->graph == outer->builder.graph)
                return known->local;
    return NULL;
}

static osh_layout held_layout(const localizer *at, const osh_value *value) {
    return at->cutter->tensors[value->id].held;
}

static osh_value *new_part(const localizer *at, const osh_value *value, osh_layout layout) {
    return osh_local_part(at->cutter->cx, value, at->cutter->axis, layout);
}

static const char *describe_move(const localizer *at, osh_layout from, osh_layout to) {
    osh_context *cx = at->cutter->cx;
    const char *reader = at->reader ? osh_node_label(at->reader) : "what follows";
    return osh_format(cx->arena, "it is %s, and %s needs it %s", osh_layout_text(cx, from), reader,
                      osh_layout_text(cx, to));
}

// Makes the layout `to` from `from`, which is at hand.
static osh_value *convert(localizer *at, scope *in, const osh_value *value, osh_layout from, osh_layout to) {
    osh_value *local = recall(at, in, value, to);
    if (local)
        return local;
    if (osh_choose_move(from, to) == OSH_MOVE_THROUGH_WHOLE)
        convert(at, in, value, from, osh_whole());
    if (recall(at, in, value, osh_whole()))
        from = osh_whole();
    in->builder.purpose = from.kind == OSH_WHOLE ? NULL : describe_move(at, from, to);
    osh_value *source = recall(at, in, value, from);
    local = osh_insert_collective(&in->builder, at->cutter->axis, value, source, from, to);
    local->is_moved |= local != source;
    return remember(at, in, value, to, local);
}

static const osh_node *first_reader(const localizer *at, const osh_value *value) {
    OSH_EACH (contact, at->cutter->tensors[value->id].contacts)
        if (contact->operand >= 0)
            return contact->node;
    return NULL;
}

// Takes in a value that has just come to be in some layout, and brings it to the held one.
static void define(localizer *at, scope *in, const osh_value *value, osh_layout layout, osh_value *local) {
    remember(at, in, value, layout, local);
    osh_layout held = held_layout(at, value);
    const osh_node *reader = at->reader;
    at->reader = first_reader(at, value);
    osh_value *kept = convert(at, in, value, layout, held);
    at->reader = reader;
    local->is_moved = true;
    kept->is_moved = value->is_moved;
    if (!value->pin)
        return;
    kept->pin = value->pin;
    at->versions[value->id] = NULL;
    remember(at, in, value, held, kept);
}

static osh_value *fetch(localizer *at, scope *in, const osh_value *value, osh_layout layout) {
    osh_layout held = held_layout(at, value);
    if (!at->versions[value->id]) {
        assert(osh_is_constant(value));
        define(at, in, value, held, new_part(at, value, held));
    }
    return convert(at, in, value, held, layout);
}

static osh_value *fetch_tile(localizer *at, scope *in, const osh_strategy *strategy, int input, osh_tile tile) {
    const osh_value *value = osh_input(strategy->factor->rule->node, input);
    osh_layout from = osh_operand_layout(strategy, input);
    int dim = from.dim;
    if (osh_can_tile(held_layout(at, value), dim))
        from = held_layout(at, value);

    osh_value *local = fetch(at, in, value, from);
    in->builder.purpose =
        osh_format(at->cutter->cx->arena, "%s reads positions that other ranks hold", osh_node_label(at->reader));
    return osh_exchange_halo(&in->builder, value, local, from, dim, tile);
}

static osh_value *fetch_wide(localizer *at, scope *in, const osh_node *node, int input) {
    osh_band_tensor *wide = osh_in_band(at->bands[node->id], osh_input(node, input));
    const osh_band_tensor *source = wide->source;
    if (!wide->local && source)
        wide->local =
            osh_emit_range_of(&in->builder, source->local, wide->dim, source->tile.covered.begin, wide->tile.covered);
    else if (!wide->local)
        wide->local = fetch_tile(at, in, &at->cutter->nodes[node->id].chosen, input, wide->tile);
    return wide->local;
}

// A use outside any rule: whole, unless it flows into another value.
static osh_value *fetch_use(localizer *at, scope *in, osh_value *const *use) {
    const osh_value_link *link = osh_link_at(at->cutter, use);
    osh_layout layout = osh_whole();
    if (link)
        osh_layout_across(link, true, held_layout(at, link->to), &layout);
    return fetch(at, in, *use, layout);
}

static osh_value *fetch_input(localizer *at, scope *in, const osh_node *node, int input) {
    const osh_strategy *strategy = &at->cutter->nodes[node->id].chosen;
    const osh_place *place = strategy->factor ? osh_find_place(strategy->factor, input) : NULL;
    if (node->op->flows)
        return fetch_use(at, in, &node->inputs.items[input]);
    if (place && at->bands[node->id])
        return fetch_wide(at, in, node, input);
    if (place && place->window)
        return fetch_tile(
            at, in, strategy, input,
            strategy->factor->reach(strategy->factor, input, osh_cut_range(at->cutter->cx, strategy->cut)));
    return fetch(at, in, osh_input(node, input), osh_operand_layout(strategy, input));
}

static osh_layout layout_at_birth(const localizer *at, const osh_value *value, osh_layout otherwise) {
    return at->cutter->tensors[value->id].born_held ? held_layout(at, value) : otherwise;
}

// One rank draws and the others take its values, so that the model stays as random as it was.
static void share_draws(osh_site *site) {
    osh_node *node = osh_site_draft(site);
    for (int i = 0; i < site->node->outputs.count; i++) {
        osh_add_output(node, site->outputs[i] ? osh_value_like(site->cx, site->outputs[i]) : NULL);
        if (site->outputs[i]) {
            osh_output(node, i)->binds = site->outputs[i]->binds;
            site->outputs[i]->binds = 0;
        }
    }
    osh_append_node(site->builder, node);
    for (int i = 0; i < node->outputs.count; i++)
        if (osh_output(node, i))
            osh_site_yield(site, i,
                           osh_emit_all_reduce(site->builder,
                                               osh_emit_keep_on_last(site->builder, osh_output(node, i), site->axis),
                                               site->axis, OSH_SUM));
}

static osh_graph *localize_graph(localizer *at, const scope *outer, const osh_graph *graph);

static void emit_node(localizer *at, scope *in, osh_site *site) {
    const osh_op *op = site->node->op;
    void (*hook)(osh_site *) = !site->factor ? NULL : site->factor->localize ? site->factor->localize : op->localize;
    if (hook) {
        hook(site);
    } else if (op->flags & OSH_RANDOM && !site->factor) {
        share_draws(site);
    } else {
        osh_node *local = osh_site_copy(site);
        OSH_EACH (attr, local->attrs)
            if (attr->kind == OSH_ATTR_GRAPH)
                attr->graph = localize_graph(at, in, attr->graph);
    }
}

// Returns whether it also made the rank's own part of the output.
static bool emit_in_band(osh_site *site, const osh_band *band, osh_layout layout) {
    osh_band_tensor *wide = osh_in_band(band, osh_output(site->node, 0));

    osh_range tile = wide->tile.covered;
    wide->local = osh_finish_resized(site->builder, osh_site_draft(site), site->outputs[0], wide->dim,
                                     osh_sub(site->cx, tile.end, tile.begin));
    if (!wide->leaves)
        return false;
    osh_site_yield(
        site, 0,
        osh_emit_range_of(site->builder, wide->local, wide->dim, tile.begin, osh_cut_range(site->cx, layout.cut)));
    return true;
}

static bool multiplies_by_weights(const osh_cutter *partitioner, const osh_node *node) {
    OSH_EACH (input, node->inputs) {
        const osh_tensor_choice *tensor = *input ? &partitioner->tensors[(*input)->id] : NULL;
        if (tensor && node->op->work && (tensor->matrix || tensor->folded || (*input)->role))
            return true;
    }
    return false;
}

static void localize_node(localizer *at, scope *in, const osh_node *node) {
    osh_cutter *cutter = at->cutter;
    const osh_strategy *strategy = &cutter->nodes[node->id].chosen;
    osh_site site = {cutter->cx,
                     &in->builder,
                     node,
                     strategy->factor,
                     strategy->cut,
                     cutter->axis,
                     OSH_NEW(cutter->scratch, osh_value *, node->inputs.count),
                     OSH_NEW(cutter->scratch, osh_value *, node->outputs.count)};
    at->reader = node;
    osh_layout *made = OSH_NEW(cutter->scratch, osh_layout, node->outputs.count);
    for (int i = 0; i < node->inputs.count; i++)
        if (osh_input(node, i))
            site.inputs[i] = fetch_input(at, in, node, i);
    for (int i = 0; i < node->outputs.count; i++) {
        if (osh_output(node, i)) {
            made[i] = layout_at_birth(at, osh_output(node, i), osh_operand_layout(strategy, OSH_OUT(i)));
            site.outputs[i] = new_part(at, osh_output(node, i), made[i]);
        }
    }
    in->builder.cause = osh_output(node, 0) ? osh_output(node, 0)->name : node->name;
    in->builder.purpose = strategy->factor && strategy->factor->kind == OSH_COUPLED
                              ? osh_format(cutter->cx->arena, "%s is split by its %s, and combines what the ranks find",
                                           osh_node_label(node), strategy->factor->name)
                              : "every rank needs the same values";
    bool owns_outputs = true;
    osh_upcast_method upcast = osh_choose_upcast_method(&site, strategy, multiplies_by_weights(cutter, node));
    osh_begin_upcast(&site, upcast);
    if (upcast == OSH_UPCAST_PRODUCT)
        osh_localize_as_wide_matmul(&site);
    else if (at->bands[node->id])
        owns_outputs = emit_in_band(&site, at->bands[node->id], made[0]);
    else
        emit_node(at, in, &site);
    osh_end_upcast(&site, strategy, upcast);
    at->reader = NULL;
    for (int i = 0; owns_outputs && i < node->outputs.count; i++)
        if (osh_output(node, i))
            define(at, in, osh_output(node, i), made[i], site.outputs[i]);
}

static osh_graph *localize_graph(localizer *at, const scope *outer, const osh_graph *graph) {
    osh_context *cx = at->cutter->cx;
    osh_graph *local = osh_graph_new(cx, graph->name);
    scope in = {outer, {cx, local}};
    local->loaded = graph->loaded;
    OSH_EACH (input, graph->inputs) {
        osh_layout layout = layout_at_birth(at, *input, osh_whole());
        osh_value *part = new_part(at, *input, layout);
        OSH_PUSH(cx->arena, &local->inputs, part);
        define(at, &in, *input, layout, part);
    }
    OSH_EACH (node, graph->nodes)
        localize_node(at, &in, *node);
    OSH_EACH (output, graph->outputs) {
        bool stays = !outer && at->cutter->outputs_stay && !osh_link_at(at->cutter, output);
        OSH_PUSH(cx->arena, &local->outputs,
                 stays ? fetch(at, &in, *output, held_layout(at, *output)) : fetch_use(at, &in, output));
    }
    return local;
}

osh_graph *osh_localize(osh_cutter *cutter) {
    localizer at = {cutter, OSH_NEW(cutter->scratch, version *, cutter->all.values.count), osh_find_bands(cutter)};
    return localize_graph(&at, NULL, cutter->plan->graph);
}
