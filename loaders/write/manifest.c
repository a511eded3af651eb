// manifest.json, as docs/format.md specifies it.
#include "loaders/write/writer.h"
#include "support/text.h"

#include <assert.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

enum { FORMAT_VERSION = 1, FINITE_CHECK_VERSION = 2 };

// A reader of version 1 would ignore `check_finite`, and return an overflowed sum.
static int get_format_version(const osh_writer *writer) {
    osh_numbering all = osh_number(writer->arena, writer->partition->graph);
    OSH_EACH (node, all.nodes)
        if (!strcmp((*node)->domain, OSH_DOMAIN) && osh_get_int(*node, OSH_CHECK_FINITE, 0))
            return FINITE_CHECK_VERSION;
    return FORMAT_VERSION;
}

bool osh_can_describe(const osh_step *steps, bool at_boundary) {
    for (; steps; steps = steps->previous) {
        const osh_cut *cut = steps->layout.kind == OSH_SPLIT ? steps->layout.cut : NULL;
        for (int i = 0; cut && i < cut->count; i++)
            if (!osh_is_const(cut->segments[i].outer) ||
                (!osh_is_const(cut->segments[i].grain) && (at_boundary || cut->count > 1)))
                return false;
    }
    return true;
}

// jansson gives NULL when it runs out of memory, and takes NULL as a reason to fail, so the failure spreads to the
// root.
static void append(json_t **array, json_t *item) {
    if (json_array_append_new(*array, item)) {
        json_decref(*array);
        *array = NULL;
    }
}

json_t *osh_manifest_text(osh_arena *arena, const char *string) {
    json_t *exact = json_string(string);
    return exact ? exact : json_string(osh_printable(arena, string));
}

static json_t *describe_segments(const osh_cut *cut) {
    json_t *segments = json_array();
    for (const osh_segment *segment = cut->segments; segment < cut->segments + cut->count; segment++) {
        json_int_t grain = osh_is_const(segment->grain) ? osh_const_value(segment->grain) : 1;
        json_int_t outer = osh_const_value(segment->outer);
        append(&segments, segment->whole ? json_pack("{sI}", "whole", grain)
                                         : json_pack("{sIsI}", "outer", outer, "grain", grain));
    }
    return segments;
}

static json_t *describe_layout(const osh_step *step) {
    if (!step)
        return json_array();
    json_t *steps = describe_layout(step->previous);
    osh_layout layout = step->layout;
    int axis = step->axis.index;
    if (layout.kind == OSH_SPLIT)
        append(&steps, json_pack("{sisssiso}", "axis", axis, "kind", "split", "dim", layout.dim, "segments",
                                 describe_segments(layout.cut)));
    else if (layout.kind == OSH_ON)
        append(&steps, json_pack("{sisssi}", "axis", axis, "kind", "on", "coord", layout.coord));
    else if (layout.kind == OSH_PARTIAL)
        append(&steps,
               json_pack("{sissss}", "axis", axis, "kind", "partial", "op", osh_reduction_name(layout.reduction)));
    return steps;
}

static json_t *describe_shape(osh_arena *arena, const osh_value *value) {
    if (value->rank < 0)
        return json_null();
    json_t *shape = json_array();
    for (int i = 0; i < value->rank; i++) {
        osh_expr size = value->dims[i];
        const osh_symbol *symbol = size ? osh_as_symbol(size) : NULL;
        if (size && osh_is_const(size))
            append(&shape, json_integer(osh_const_value(size)));
        else
            append(&shape, symbol && symbol->name ? osh_manifest_text(arena, symbol->name) : json_null());
    }
    return shape;
}

// `whole` is the model's tensor, and `held` what the ranks have of it.
static json_t *describe_port(osh_arena *arena, const char *name, const osh_value *whole, const osh_value *held) {
    assert(osh_can_describe(held->steps, true));
    return json_pack("{sosososo}", "name", osh_manifest_text(arena, name), "type",
                     whole->type ? json_string(osh_dtype_name(whole->type)) : json_null(), "shape",
                     describe_shape(arena, whole), "layout", describe_layout(held->steps));
}

static json_t *describe_inputs(const osh_writer *writer) {
    const osh_values *inputs = &writer->partition->model->graph->inputs;
    json_t *ports = json_array();
    for (int i = 0; i < inputs->count; i++)
        append(&ports, describe_port(writer->arena, inputs->items[i]->name, inputs->items[i],
                                     writer->partition->graph->inputs.items[i]));
    return ports;
}

// What was inferred comes before what was declared, which may be stale.
static json_t *describe_outputs(const osh_writer *writer) {
    const osh_model *model = writer->partition->model;
    json_t *ports = json_array();
    for (int i = 0; i < model->declared_outputs.count; i++) {
        const osh_value *declared = model->declared_outputs.items[i], *inferred = model->graph->outputs.items[i];
        append(&ports, describe_port(writer->arena, declared->name, inferred->rank >= 0 ? inferred : declared,
                                     writer->partition->graph->outputs.items[i]));
    }
    return ports;
}

// Like `append`, sets `object` to NULL on failure.
static void set_member(json_t **object, const char *key, json_t *value) {
    if (json_object_set_new(*object, key, value)) {
        json_decref(*object);
        *object = NULL;
    }
}

static json_t *describe_scatter(osh_arena *arena, const osh_scatter_state *scatter) {
    json_t *length = scatter->length_input
                         ? json_pack("{sosi}", "input", osh_manifest_text(arena, scatter->length_input->name), "dim",
                                     scatter->length_dim)
                         : json_integer(scatter->length);
    json_t *description = json_pack("{sissso}", "axis", scatter->axis, "mode",
                                    scatter->is_circular ? "circular" : "linear", "length", length);
    if (scatter->indices)
        set_member(&description, "indices", osh_manifest_text(arena, scatter->indices->name));
    return description;
}

static json_t *describe_state(const osh_writer *writer) {
    const osh_model *model = writer->partition->model;
    const osh_state_analysis *analysis = &writer->state_analysis;
    json_t *pairs = json_array();
    for (int i = 0; i < model->states.count; i++) {
        osh_state state = model->states.items[i];
        json_t *pair = json_pack(
            "{soso}", "input", osh_manifest_text(writer->arena, model->graph->inputs.items[state.input]->name),
            "output", osh_manifest_text(writer->arena, model->declared_outputs.items[state.output]->name));
        if (analysis->updates[i].append_axis >= 0)
            set_member(&pair, "append_axis", json_integer(analysis->updates[i].append_axis));
        if (analysis->updates[i].is_constant)
            set_member(&pair, "constant", json_true());
        if (analysis->in_place[i].is_in_place)
            set_member(&pair, "in_place", json_true());
        if (analysis->scatters[i].axis)
            set_member(&pair, "scatter", describe_scatter(writer->arena, &analysis->scatters[i]));
        append(&pairs, pair);
    }
    return pairs;
}

static json_t *describe_kv_cache(osh_arena *arena, const osh_kv_cache *kv_cache) {
    json_t *description =
        json_pack("{sos{sosi}}", "mask", osh_manifest_text(arena, kv_cache->mask->name), "tokens", "input",
                  osh_manifest_text(arena, kv_cache->tokens->name), "dim", kv_cache->token_dim);
    if (kv_cache->max_length != INT64_MAX)
        set_member(&description, "max_length", json_integer(kv_cache->max_length));
    return description;
}

static json_t *describe_cuda_graph(osh_arena *arena, const char *obstacle) {
    return obstacle ? json_pack("{sbso}", "allowed", false, "reason", osh_manifest_text(arena, obstacle))
                    : json_pack("{sb}", "allowed", true);
}

static json_t *describe_sizes(const osh_writer *writer) {
    json_t *sizes = json_array();
    OSH_EACH (input, writer->partition->model->graph->inputs) {
        for (int dim = 0; dim < (*input)->rank; dim++) {
            const osh_symbol *symbol = osh_as_symbol((*input)->dims[dim]);
            if (!symbol || !writer->takes_size[symbol->index])
                continue;
            writer->takes_size[symbol->index] = false;
            append(&sizes, json_pack("{sososi}", "name", json_sprintf(OSH_SIZE_INPUT_PREFIX "%d", symbol->index),
                                     "input", osh_manifest_text(writer->arena, (*input)->name), "dim", dim));
        }
    }
    return sizes;
}

static json_t *describe_tensors(const osh_writer *writer) {
    json_t *tensors = json_array();
    OSH_EACH (entry, writer->listed)
        append(&tensors,
               json_pack("{sososo}", "name", osh_manifest_text(writer->arena, (*entry)->value->original->name), "local",
                         osh_manifest_text(writer->arena, (*entry)->name), "layout",
                         describe_layout((*entry)->value->steps)));
    return tensors;
}

static json_t *describe_training(const osh_writer *writer) {
    const osh_training_note *note = writer->partition->model->training;
    if (!note)
        return json_null();
    json_t *options = json_array();
    for (int i = 0; i < note->option_count; i++)
        append(&options, osh_manifest_text(writer->arena, note->options[i]));
    return json_pack("{sisisiso}", "inputs", note->inputs, "outputs", note->outputs, "loss", note->loss, "options",
                     options);
}

void osh_write_manifest(const osh_writer *writer) {
    const osh_mesh *mesh = &writer->partition->mesh;
    json_t *axes = json_array(), *ranks = json_array();
    for (int axis = 0; axis < mesh->count; axis++)
        append(&axes, json_pack("{sosi}", "name", osh_manifest_text(writer->arena, osh_or_empty(mesh->names[axis])),
                                "size", mesh->sizes[axis]));
    for (int rank = 0; rank < osh_mesh_ranks(mesh); rank++)
        append(&ranks, writer->partition->staged ? json_pack("{sO}", "schedule", writer->schedules.items[rank])
                                                 : json_pack("{so}", "file", json_sprintf(OSH_RANK_FILE, rank)));
    json_t *manifest = json_pack("{ss si ss ss ss so so so so so so so so}", "format", "onnxshard", "version",
                                 get_format_version(writer), "target", writer->partition->target, "provider",
                                 osh_get_provider_name(writer->cx->provider), "id", writer->id, "mesh", axes, "ranks",
                                 ranks, "inputs", describe_inputs(writer), "outputs", describe_outputs(writer), "state",
                                 describe_state(writer), "sizes", describe_sizes(writer), "tensors",
                                 describe_tensors(writer), "training", describe_training(writer));
    const osh_state_analysis *analysis = &writer->state_analysis;
    if (analysis->kv_cache.mask)
        set_member(&manifest, "kv_cache", describe_kv_cache(writer->arena, &analysis->kv_cache));
    if (analysis->has_cuda_graph)
        set_member(&manifest, "cuda_graph", describe_cuda_graph(writer->arena, analysis->cuda_graph_obstacle));
    char *json = json_dumps(manifest, JSON_INDENT(1));
    json_decref(manifest);
    if (!json)
        osh_fail(writer->arena, "out of memory");
    osh_arena_defer(writer->arena, free, json);
    size_t length = strlen(json);
    json[length] = '\n';
    osh_output_folder_add(writer->folder, OSH_MANIFEST_FILE, json, length + 1, 0);
}
