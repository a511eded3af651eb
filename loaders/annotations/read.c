// Picks one of a model's device configurations, and reads its nodes' annotations.
#include "loaders/annotations/annotations.h"
#include "loaders/annotations/grid.h"
#include "support/sort.h"
#include "support/text.h"

#include <stdlib.h>
#include <string.h>

typedef struct annotated_node {
    const Onnx__NodeProto *proto;
    const Onnx__NodeDeviceConfigurationProto *notes;
    const char *label;
    int stage; // as its specs have it, or -1
} annotated_node;

typedef struct reader {
    osh_arena *arena;
    osh_map configurations; // by name
    const Onnx__DeviceConfigurationProto *chosen;
    OSH_LIST(annotated_node) nodes; // for any configuration, and then for the chosen one
    osh_grid grid;
    osh_annotations result;
} reader;

static void find_nodes(reader *at, const Onnx__GraphProto *graph) {
    for (size_t i = 0; i < graph->n_node; i++) {
        const Onnx__NodeProto *node = graph->node[i];
        for (size_t j = 0; j < node->n_device_configurations; j++) {
            const char *name =
                *osh_or_empty(node->name) || !node->n_output ? osh_or_empty(node->name) : node->output[0];
            annotated_node found = {node, node->device_configurations[j],
                                    osh_format(at->arena, "%s '%s'", osh_or_empty(node->op_type), name), -1};
            const char *id = osh_or_empty(found.notes->configuration_id);
            if (!osh_name_get(&at->configurations, id))
                osh_fail(at->arena, "%s is annotated for the configuration '%s', which the model does not define",
                         found.label, id);
            if (found.notes->n_sharding_spec || found.notes->has_pipeline_stage)
                OSH_PUSH(at->arena, &at->nodes, found);
        }
        for (size_t j = 0; j < node->n_attribute; j++)
            if (node->attribute[j]->g)
                find_nodes(at, node->attribute[j]->g);
    }
}

static void index_configurations(reader *at, const Onnx__ModelProto *model) {
    for (size_t i = 0; i < model->n_configuration; i++) {
        Onnx__DeviceConfigurationProto *each = model->configuration[i];
        const char *name = osh_or_empty(each->name);
        void **slot = osh_name_slot(at->arena, &at->configurations, name);
        if (*slot)
            osh_fail(at->arena, "the model has two device configurations named '%s'", name);
        if (each->num_devices < 1 || each->num_devices > OSH_MAX_RANKS)
            osh_fail(at->arena, "the device configuration '%s' needs a num_devices from 1 to %d", name, OSH_MAX_RANKS);
        if (each->n_device && each->n_device != (size_t)each->num_devices)
            osh_fail(at->arena, "the device configuration '%s' has %d devices, but names %zu", name, each->num_devices,
                     each->n_device);
        *slot = each;
    }
}

// False if there is nothing to follow.
static bool choose(reader *at, const Onnx__ModelProto *model, osh_annotation_query query) {
    osh_text known = {.arena = at->arena};
    int matches = 0;
    for (size_t i = 0; i < model->n_configuration; i++) {
        const Onnx__DeviceConfigurationProto *each = model->configuration[i];
        const char *name = osh_or_empty(each->name);
        osh_append(&known, "%s'%s' on %d devices", i ? ", " : "", name, each->num_devices);
        if ((!query.configuration || !strcmp(name, query.configuration)) &&
            (!query.ranks || query.ranks == each->num_devices))
            at->chosen = each, matches++;
    }
    // One rank runs any model whole.
    if (!query.configuration && matches != 1 && (!at->nodes.count || query.ranks == 1))
        return false;
    if (matches > 1)
        osh_fail(at->arena, "the model is annotated for %s; choose one with --annotations NAME", known.bytes);
    if (!matches)
        osh_fail(at->arena, "the model is annotated for %s, not for %s%s; --annotations none ignores that",
                 known.length ? known.bytes : "no configuration",
                 query.configuration ? osh_format(at->arena, "'%s'", query.configuration) : "one",
                 query.ranks ? osh_format(at->arena, " on %d devices", query.ranks) : "");
    int kept = 0;
    OSH_EACH (node, at->nodes)
        if (osh_name_get(&at->configurations, osh_or_empty(node->notes->configuration_id)) == at->chosen)
            at->nodes.items[kept++] = *node;
    at->nodes.count = kept;
    return true;
}

static bool is_among(char *const *names, size_t count, const char *name) {
    for (size_t i = 0; *name && i < count; i++)
        if (!strcmp(names[i], name))
            return true;
    return false;
}

static _Noreturn void fail_on_two_stages(const reader *at, const annotated_node *node) {
    osh_fail(at->arena, "%s is annotated for two different pipeline stages", node->label);
}

static void survey_node(reader *at, annotated_node *node) {
    bool is_placed = false; // by an output
    for (size_t i = 0; i < node->notes->n_sharding_spec; i++) {
        const char *name = osh_or_empty(node->notes->sharding_spec[i]->tensor_name);
        osh_annotation spec = {name, osh_format(at->arena, "the annotation of '%s' on %s", name, node->label),
                               is_among(node->proto->output, node->proto->n_output, name), node->proto};
        if (!spec.is_output && !is_among(node->proto->input, node->proto->n_input, name))
            osh_fail(at->arena, "%s names no input or output of that node", spec.text);
        osh_grid_load(&at->grid, node->notes->sharding_spec[i], spec.text);
        osh_grid_note_strides(&at->grid);
        int stage = osh_grid_stage(&at->grid);
        if (stage >= 0 && spec.is_output && is_placed && stage != node->stage)
            fail_on_two_stages(at, node);
        if (stage >= 0 && (spec.is_output || node->stage < 0))
            node->stage = stage;
        is_placed |= stage >= 0 && spec.is_output;
        OSH_PUSH(at->arena, &at->result.specs, spec);
    }
}

// Stages may be numbered from anywhere. Where no spec says which devices a stage has, they are consecutive ones.
static void number_stages(reader *at) {
    OSH_LIST(int) numbers = {0};
    osh_map seen = {0};
    OSH_EACH (node, at->nodes) {
        void **slot = osh_map_slot(at->arena, &seen, &node->notes->pipeline_stage, sizeof(int32_t));
        if (node->notes->has_pipeline_stage && !*slot) {
            OSH_PUSH(at->arena, &numbers, node->notes->pipeline_stage);
            *slot = node;
        }
    }
    osh_grid *grid = &at->grid;
    if (numbers.count < 2)
        return;
    if (grid->stages ? numbers.count > grid->stages : grid->devices % numbers.count)
        osh_fail(at->arena, "the annotations have %d pipeline stages, which cannot share the %d devices equally",
                 numbers.count, grid->devices);
    grid->stages = grid->stages ? grid->stages : numbers.count;
    grid->stage_stride = grid->stage_stride ? grid->stage_stride : grid->devices / grid->stages;
    qsort(numbers.items, (size_t)numbers.count, sizeof(int), osh_compare_ints);
    OSH_EACH (node, at->nodes) {
        const int *number =
            bsearch(&node->notes->pipeline_stage, numbers.items, (size_t)numbers.count, sizeof(int), osh_compare_ints);
        if (node->stage < 0 && node->notes->has_pipeline_stage)
            node->stage = (int)(number - numbers.items);
    }
}

// A name such as "dp=2,tp=4", which is what --annotate writes. Of no axes if the name is anything else.
static osh_mesh mesh_in_name(const reader *at) {
    osh_mesh mesh = {0};
    int64_t ranks = 1;
    char *rest = osh_format(at->arena, "%s", osh_or_empty(at->chosen->name));
    for (char *axis; (axis = strsep(&rest, ","));) {
        char *equals = axis + strcspn(axis, "=+ "), *end = equals;
        int64_t size = *equals == '=' ? strtoll(equals + 1, &end, 10) : 0;
        if (equals == axis || *end || size < 1 || size > OSH_MAX_RANKS / ranks || mesh.count == OSH_MICRO_AXIS)
            return (osh_mesh){0};
        *equals = 0;
        ranks *= size;
        mesh.names[mesh.count] = axis;
        mesh.sizes[mesh.count++] = (int)size;
    }
    return ranks == at->grid.devices ? mesh : (osh_mesh){0};
}

static int find_stage_axis(const reader *at) {
    const osh_mesh *mesh = &at->result.mesh;
    for (int axis = mesh->count - 1, stride = 1; axis >= 0; stride *= mesh->sizes[axis--])
        if (stride == at->grid.stage_stride && mesh->sizes[axis] == at->grid.stages)
            return axis;
    if (at->grid.stages)
        osh_fail(at->arena, "the mesh has no axis for the annotations' %d pipeline stages", at->grid.stages);
    return -1;
}

static void read_specs(reader *at, osh_context *cx) {
    osh_annotations *result = &at->result;
    osh_annotation *spec = result->specs.items;
    OSH_EACH (node, at->nodes) {
        // A node may have several entries for one configuration.
        void **own = osh_map_slot(at->arena, &result->by_node, (const void *)&node->proto, sizeof(void *));
        *own = *own ? *own : OSH_COPY(at->arena, osh_specs, &(osh_specs){spec}, 1);
        ((osh_specs *)*own)->count += (int)node->notes->n_sharding_spec;
        for (const annotated_node *twin = node; twin-- > at->nodes.items && twin->proto == node->proto;)
            if (twin->stage >= 0 && node->stage >= 0 && twin->stage != node->stage && twin->notes->has_pipeline_stage &&
                node->notes->has_pipeline_stage)
                fail_on_two_stages(at, node);
        for (size_t i = 0; i < node->notes->n_sharding_spec; i++, spec++) {
            osh_grid_load(&at->grid, node->notes->sharding_spec[i], spec->text);
            osh_grid_read_dims(&at->grid, &result->mesh, spec);
            OSH_EACH (dim, spec->dims)
                if (result->stage_axis >= 0 && dim->mesh_axes >> result->stage_axis & 1)
                    osh_fail(at->arena, "%s splits the tensor across pipeline stages", spec->text);
        }
        for (size_t i = 0; node->stage >= 0 && i < node->proto->n_output; i++)
            *osh_name_slot(at->arena, &result->stages, node->proto->output[i]) =
                (void *)osh_layout_text(cx, (osh_layout){OSH_ON, .coord = node->stage});
    }
}

const osh_annotations *osh_read_annotations(const osh_model *model, osh_annotation_query query) {
    const Onnx__ModelProto *proto = ((const osh_model_record *)model->loaded)->proto;
    reader *at = OSH_COPY(model->cx->arena, reader, &(reader){model->cx->arena}, 1);
    index_configurations(at, proto);
    find_nodes(at, proto->graph);
    if (!choose(at, proto, query) || (!at->nodes.count && query.ranks))
        return NULL;
    at->grid = osh_grid_new(at->arena, at->chosen->num_devices);
    OSH_EACH (node, at->nodes)
        survey_node(at, node);
    number_stages(at);
    at->result.mesh = query.mesh ? *query.mesh : mesh_in_name(at);
    if (!at->result.mesh.count)
        at->result.mesh = osh_grid_mesh(&at->grid);
    at->result.stage_axis = find_stage_axis(at);
    read_specs(at, model->cx);
    return &at->result;
}
