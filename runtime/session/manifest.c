#include "runtime/session/manifest.h"

#include "runtime/onnxruntime/protobuf.h"
#include "runtime/session/datum.h"
#include "runtime/transport/transport.h"
#include "support/json.h"
#include "support/map.h"
#include "support/text.h"

#include <inttypes.h>
#include <jansson.h>
#include <string.h>

enum { MAX_FORMAT_VERSION = 2 };

typedef struct reader {
    osh_arena *arena;
    const char *path;
    const json_t *root;
    osh_manifest *manifest;
    OSH_LIST(osh_entry_placement) axes; // each with just its size and stride
} reader;

static _Noreturn void report_malformed(const reader *in, const char *key) {
    osh_fail(in->arena, "%s: \"%s\" is missing or invalid", in->path, key);
}

static const char *read_string(const reader *in, const json_t *object, const char *key) {
    const char *string = json_string_value(json_object_get(object, key));
    if (!string)
        report_malformed(in, key);
    return string;
}

static int64_t read_integer(const reader *in, const json_t *object, const char *key, int64_t min, int64_t max) {
    const json_t *number = json_object_get(object, key);
    if (!json_is_integer(number) || json_integer_value(number) < min || json_integer_value(number) > max)
        report_malformed(in, key);
    return json_integer_value(number);
}

static const json_t *read_array(const reader *in, const json_t *object, const char *key) {
    const json_t *array = json_object_get(object, key);
    if (!json_is_array(array))
        report_malformed(in, key);
    return array;
}

// NULL, which counts as empty, when it is left out.
static const json_t *read_optional_array(const reader *in, const json_t *object, const char *key) {
    const json_t *array = json_object_get(object, key);
    return array && !json_is_null(array) ? read_array(in, object, key) : NULL;
}

const char *osh_manifest_resolve_file(osh_arena *arena, const osh_manifest *manifest, const char *name) {
    if (strchr(name, '/'))
        osh_fail(arena, "%s/manifest.json: the rank file %s is not in the folder", manifest->path, name);
    return osh_format(arena, "%s/%s", manifest->path, name);
}

static void read_mesh(reader *in) {
    const json_t *mesh = read_array(in, in->root, "mesh"), *files = read_array(in, in->root, "ranks"), *item;
    size_t index;
    int ranks = 1;
    json_array_foreach (mesh, index, item) {
        int size = (int)read_integer(in, item, "size", 1, OSH_MAX_RUNTIME_RANKS);
        if ((ranks *= size) > OSH_MAX_RUNTIME_RANKS)
            osh_fail(in->arena, "%s: the mesh has more than %d ranks", in->path, OSH_MAX_RUNTIME_RANKS);
        OSH_PUSH(in->arena, &in->axes, (osh_entry_placement){.size = size});
    }
    int stride = ranks;
    OSH_EACH (axis, in->axes)
        axis->stride = stride /= axis->size;
    if (json_array_size(files) != (size_t)ranks)
        osh_fail(in->arena, "%s: the mesh has %d ranks, but \"ranks\" lists %zu", in->path, ranks,
                 json_array_size(files));
    in->manifest->files = OSH_NEW(in->arena, const char *, ranks);
    const json_t **schedules =
        strcmp(in->manifest->target, "stages") ? NULL : OSH_NEW(in->arena, const json_t *, ranks);
    json_array_foreach (files, index, item) {
        in->manifest->files[index] =
            schedules ? osh_format(in->arena, "the schedule of rank %zu", index)
                      : osh_manifest_resolve_file(in->arena, in->manifest, read_string(in, item, "file"));
        if (schedules)
            schedules[index] = json_object_get(item, "schedule");
    }
    in->manifest->schedules = schedules;
    in->manifest->ranks = ranks;
}

static void read_segments(const reader *in, const json_t *segments, osh_entry_placement *step) {
    const json_t *item;
    size_t index;
    bool splits = false;
    json_array_foreach (segments, index, item) {
        osh_entry_segment segment = {0};
        if (json_object_get(item, "whole")) {
            segment.whole = read_integer(in, item, "whole", 0, INT64_MAX);
        } else {
            segment.outer = read_integer(in, item, "outer", 1, INT64_MAX);
            segment.grain = read_integer(in, item, "grain", 1, INT64_MAX);
            splits = true;
        }
        OSH_PUSH(in->arena, &step->segments, segment);
    }
    if (!splits)
        report_malformed(in, "segments");
}

static osh_entry_placement read_step(const reader *in, const json_t *object) {
    osh_entry_placement step = in->axes.items[read_integer(in, object, "axis", 0, in->axes.count - 1)];
    const char *kind = read_string(in, object, "kind");
    if (!strcmp(kind, "split")) {
        step.kind = OSH_ENTRY_SHARDED;
        step.dim = (int)read_integer(in, object, "dim", 0, INT32_MAX);
        read_segments(in, read_array(in, object, "segments"), &step);
    } else if (!strcmp(kind, "on")) {
        step.kind = OSH_ENTRY_SINGLE_RANK;
        step.coord = (int)read_integer(in, object, "coord", 0, step.size - 1);
    } else if (!strcmp(kind, "partial")) {
        step.kind = OSH_ENTRY_PARTIAL;
        step.op = osh_parse_reduce_op(read_string(in, object, "op"));
        if (step.op == OSH_REDUCE_OP_COUNT)
            report_malformed(in, "op");
    } else {
        report_malformed(in, "kind");
    }
    return step;
}

static osh_entry read_entry(const reader *in, const json_t *object, bool intermediate) {
    osh_entry entry = {.port = {.name = read_string(in, object, "name"), .rank = -1}, .pair = -1, .append_axis = -1};
    entry.local = intermediate ? read_string(in, object, "local") : entry.port.name;
    const json_t *layout = read_array(in, object, "layout"), *item;
    size_t index;
    json_array_foreach (layout, index, item) {
        osh_entry_placement step = read_step(in, item);
        OSH_EACH (earlier, entry.steps)
            if (earlier->stride == step.stride && earlier->size == step.size)
                report_malformed(in, "axis");
        if (step.size > 1)
            OSH_PUSH(in->arena, &entry.steps, step);
    }
    osh_value_info *port = &entry.port;
    const char *type = json_string_value(json_object_get(object, "type"));
    if (type) {
        port->kind = OSH_DATUM_TENSOR;
        while (strcmp(osh_dtype_name(port->type), type) != 0)
            if (++port->type == OSH_DTYPE_COUNT)
                report_malformed(in, "type");
    }
    const json_t *shape = read_optional_array(in, object, "shape");
    port->rank = shape ? 0 : -1;
    port->sizes = OSH_NEW(in->arena, int64_t, json_array_size(shape));
    port->names = OSH_NEW(in->arena, const char *, json_array_size(shape));
    json_array_foreach (shape, index, item) {
        port->sizes[port->rank] = json_is_integer(item) ? json_integer_value(item) : -1;
        port->names[port->rank++] = json_string_length(item) ? json_string_value(item) : NULL;
    }
    return entry;
}

static int read_entry_index(const reader *in, const json_t *object, const char *key, const osh_entry *entries,
                            int count) {
    const char *name = read_string(in, object, key);
    for (int i = 0; i < count; i++)
        if (!strcmp(entries[i].port.name, name))
            return i;
    report_malformed(in, key);
}

static bool is_sharded_along(const osh_entry *entry, int dim) {
    OSH_EACH (step, entry->steps)
        if (step->kind == OSH_ENTRY_SHARDED && step->dim == dim)
            return true;
    return false;
}

static void read_scatter(const reader *in, const json_t *object, osh_entry *input, const osh_entry *output) {
    const osh_manifest *manifest = in->manifest;
    const json_t *length = json_object_get(object, "length");
    const char *mode = read_string(in, object, "mode");
    osh_scatter_update scatter = {.axis = (int)read_integer(in, object, "axis", 1, OSH_MAX_RUNTIME_DIMS - 1),
                                  .is_circular = !strcmp(mode, "circular"),
                                  .indices = -1,
                                  .length_input = -1};
    if (json_object_get(object, "indices"))
        scatter.indices = read_entry_index(in, object, "indices", manifest->feeds.items, manifest->input_count);
    if (json_is_object(length)) {
        scatter.length_input = read_entry_index(in, length, "input", manifest->feeds.items, manifest->input_count);
        scatter.length_dim = (int)read_integer(in, length, "dim", 0, INT32_MAX);
    } else {
        scatter.length = read_integer(in, object, "length", 0, INT64_MAX);
    }
    if ((!scatter.is_circular && strcmp(mode, "linear") != 0) || input->append_axis >= 0 || manifest->schedules ||
        input->port.type == OSH_STRING || osh_dtype_bits(input->port.type) < 8 ||
        is_sharded_along(input, scatter.axis) || is_sharded_along(output, scatter.axis))
        report_malformed(in, "scatter");
    input->scatter = scatter;
}

static void read_state_update(const reader *in, const json_t *object, osh_entry *input, const osh_entry *output) {
    if (json_object_get(object, "append_axis")) {
        int axis = (int)read_integer(in, object, "append_axis", 0, OSH_MAX_RUNTIME_DIMS - 1);
        bool has_byte_elements = osh_dtype_bits(input->port.type) >= 8;
        if (has_byte_elements && !is_sharded_along(input, axis) && !is_sharded_along(output, axis))
            input->append_axis = axis;
    }
    input->is_constant = json_is_true(json_object_get(object, "constant"));
    input->is_in_place = json_is_true(json_object_get(object, "in_place"));
    if (input->is_in_place && input->append_axis < 0)
        report_malformed(in, "in_place");
    if (json_object_get(object, "scatter"))
        read_scatter(in, json_object_get(object, "scatter"), input, output);
}

static void read_kv_cache(const reader *in) {
    osh_manifest *manifest = in->manifest;
    const json_t *object = json_object_get(in->root, "kv_cache"), *tokens = json_object_get(object, "tokens");
    manifest->kv_cache.mask = -1;
    if (!object)
        return;
    manifest->kv_cache = (osh_kv_cache_inputs){
        .mask = read_entry_index(in, object, "mask", manifest->feeds.items, manifest->input_count),
        .tokens = read_entry_index(in, tokens, "input", manifest->feeds.items, manifest->input_count),
        .token_dim = (int)read_integer(in, tokens, "dim", 0, INT32_MAX),
        .max_length =
            json_object_get(object, "max_length") ? read_integer(in, object, "max_length", 0, INT64_MAX) : INT64_MAX};
}

static const char *read_cuda_graph_obstacle(const reader *in) {
    const json_t *object = json_object_get(in->root, "cuda_graph");
    if (!object)
        return in->manifest->schedules ? "the ranks are stages"
                                       : "the manifest has no \"cuda_graph\"; partition the model again";
    return json_is_true(json_object_get(object, "allowed")) ? NULL : read_string(in, object, "reason");
}

static void read_entries(const reader *in) {
    osh_manifest *manifest = in->manifest;
    const json_t *inputs = read_array(in, in->root, "inputs"), *outputs = read_array(in, in->root, "outputs"), *item;
    size_t index;
    const json_t *state = read_optional_array(in, in->root, "state"),
                 *sizes = read_optional_array(in, in->root, "sizes");
    const json_t *tensors = read_optional_array(in, in->root, "tensors");
    json_array_foreach (inputs, index, item)
        OSH_PUSH(in->arena, &manifest->feeds, read_entry(in, item, false));
    json_array_foreach (outputs, index, item)
        OSH_PUSH(in->arena, &manifest->fetches, read_entry(in, item, false));
    manifest->input_count = manifest->feeds.count;
    manifest->output_count = manifest->fetches.count;
    json_array_foreach (state, index, item) {
        int input = read_entry_index(in, item, "input", manifest->feeds.items, manifest->input_count);
        int output = read_entry_index(in, item, "output", manifest->fetches.items, manifest->output_count);
        manifest->feeds.items[input].pair = output;
        manifest->fetches.items[output].pair = input;
        read_state_update(in, item, &manifest->feeds.items[input], &manifest->fetches.items[output]);
    }
    json_array_foreach (sizes, index, item) {
        osh_entry size = {.local = read_string(in, item, "name"), .pair = -1, .append_axis = -1};
        size.port.name = size.local;
        size.source = read_entry_index(in, item, "input", manifest->feeds.items, manifest->input_count);
        size.dim = (int)read_integer(in, item, "dim", 0, INT32_MAX);
        OSH_PUSH(in->arena, &manifest->feeds, size);
    }
    json_array_foreach (tensors, index, item)
        OSH_PUSH(in->arena, &manifest->fetches, read_entry(in, item, true));
}

static void read_training(const reader *in) {
    osh_manifest *manifest = in->manifest;
    const json_t *training = json_object_get(in->root, "training"), *item;
    manifest->model_inputs = manifest->input_count;
    manifest->model_outputs = manifest->output_count;
    if (!json_is_object(training))
        return;
    manifest->model_inputs = (int)read_integer(in, training, "inputs", 0, manifest->input_count);
    manifest->model_outputs = (int)read_integer(in, training, "outputs", 1, manifest->output_count);
    manifest->loss = (int)read_integer(in, training, "loss", 0, manifest->model_outputs - 1);
    const json_t *options = read_array(in, training, "options");
    size_t index;
    json_array_foreach (options, index, item) {
        if (!json_is_string(item) || json_array_size(options) % 2)
            report_malformed(in, "options");
        OSH_PUSH(in->arena, &manifest->training, json_string_value(item));
    }
}

const osh_manifest *osh_manifest_read(osh_arena *arena, const char *path) {
    osh_manifest *manifest = OSH_NEW(arena, osh_manifest, 1);
    manifest->path = osh_format(arena, "%s", path);
    reader in = {arena, osh_format(arena, "%s/manifest.json", path), .manifest = manifest};
    json_t *root = osh_read_json(arena, in.path, "onnxshard", MAX_FORMAT_VERSION);
    in.root = root;
    manifest->target = read_string(&in, root, "target");
    manifest->id = read_string(&in, root, "id");
    read_mesh(&in);
    read_entries(&in);
    read_training(&in);
    read_kv_cache(&in);
    manifest->cuda_graph_obstacle = read_cuda_graph_obstacle(&in);
    return manifest;
}

typedef struct binding {
    const char *input;
    int64_t size;
} binding;

static void check_shape(osh_arena *arena, const osh_value_info *port, const osh_datum *input, osh_map *bindings) {
    if (input->count != port->rank)
        osh_fail(arena, "input '%s' is %s, but must have %d dimensions", port->name, osh_datum_describe(arena, input),
                 port->rank);
    for (int d = 0; d < port->rank; d++) {
        if (port->sizes[d] >= 0 && port->sizes[d] != input->shape[d])
            osh_fail(arena, "input '%s' is %s, but dimension %d must be %" PRId64, port->name,
                     osh_datum_describe(arena, input), d, port->sizes[d]);
        if (!port->names[d])
            continue;
        binding **bound = (binding **)osh_name_slot(arena, bindings, port->names[d]);
        if (!*bound)
            *bound = OSH_COPY(arena, binding, (&(binding){port->name, input->shape[d]}), 1);
        if ((*bound)->size != input->shape[d])
            osh_fail(arena, "dimension '%s' is %" PRId64 " in input '%s', but %" PRId64 " in input '%s'",
                     port->names[d], (*bound)->size, (*bound)->input, input->shape[d], port->name);
    }
}

void osh_check_inputs(osh_arena *arena, const osh_value_info *infos, const osh_datum *inputs, int count) {
    osh_map bindings = {0};
    for (int i = 0; i < count; i++) {
        const osh_value_info *port = &infos[i];
        const osh_datum *input = &inputs[i];
        osh_datum_kind kind = input->kind == OSH_DATUM_KEPT ? OSH_DATUM_TENSOR : (osh_datum_kind)input->kind;
        if (!kind && port->kind && !port->optional && !port->has_default)
            osh_fail(arena, "input '%s' is missing", port->name);
        if (!kind || !port->kind)
            continue;
        if (kind != port->kind)
            osh_fail(arena, "input '%s' cannot be %s", port->name, osh_datum_describe(arena, input));
        if (kind != OSH_DATUM_TENSOR)
            continue;
        if (port->type && input->type != (int32_t)port->type)
            osh_fail(arena, "input '%s' is %s, but must be %s", port->name, osh_dtype_name(input->type),
                     osh_dtype_name(port->type));
        if (osh_datum_elements(arena, input) && !input->data && input->kind != OSH_DATUM_KEPT)
            osh_fail(arena, "input '%s' has no data", port->name);
        if (port->rank >= 0)
            check_shape(arena, port, input, &bindings);
    }
}
