// Reads a rank's schedule, loads its files, and gives each name a slot.
#include "runtime/schedule/schedule.h"
#include "runtime/session/datum.h"
#include "support/json.h"
#include "support/map.h"
#include "support/text.h"

#include <inttypes.h>
#include <limits.h>
#include <string.h>

typedef struct scope {
    struct scope *outer;
    osh_block *block;
    osh_map names; // to a definition
} scope;

typedef struct definition {
    int slot, last_step; // of the block that defines it
    osh_value_info port;
} definition;

typedef struct reader {
    osh_arena *arena;
    const osh_manifest *manifest;
    osh_stage_loader *load;
    void *context;
    OSH_LIST(definition *) slots;
} reader;

static _Noreturn void report_malformed(const reader *in, const char *what) {
    osh_fail(in->arena, "%s/manifest.json: in the schedule, \"%s\" is missing or invalid", in->manifest->path, what);
}

static json_t *field(const reader *in, const json_t *object, const char *key, json_type type) {
    json_t *value = json_object_get(object, key);
    if (!value || json_typeof(value) != type)
        report_malformed(in, key);
    return value;
}

static int number(const reader *in, const json_t *object, const char *key) {
    json_int_t value = json_integer_value(field(in, object, key, JSON_INTEGER));
    if (value < INT_MIN || value > INT_MAX)
        report_malformed(in, key);
    return (int)value;
}

static const char *text(const reader *in, const json_t *object, const char *key) {
    return json_string_value(field(in, object, key, JSON_STRING));
}

static int define(reader *in, scope *current_scope, osh_value_info port) {
    if (!*port.name)
        return -1;
    definition *defined =
        OSH_COPY(in->arena, definition, (&(definition){in->slots.count, current_scope->block->steps.count, port}), 1);
    *osh_name_slot(in->arena, &current_scope->names, port.name) = defined;
    OSH_PUSH(in->arena, &in->slots, defined);
    OSH_PUSH(in->arena, &current_scope->block->own, defined->slot);
    return defined->slot;
}

static int use(reader *in, scope *current_scope, const char *name) {
    for (; current_scope && *name; current_scope = current_scope->outer) {
        definition *found = osh_name_get(&current_scope->names, name);
        if (found) {
            found->last_step = current_scope->block->steps.count;
            return found->slot;
        }
    }
    if (*name)
        osh_fail(in->arena, "%s/manifest.json: the schedule reads '%s' before it makes it", in->manifest->path, name);
    return -1;
}

static osh_slots read_names(reader *in, scope *current_scope, const json_t *object, const char *key, bool defines) {
    const json_t *names = field(in, object, key, JSON_ARRAY), *name;
    osh_slots slots = {0};
    size_t index;
    json_array_foreach (names, index, name) {
        if (!json_is_string(name))
            report_malformed(in, key);
        osh_value_info port = {json_string_value(name), .rank = -1};
        OSH_PUSH(in->arena, &slots, defines ? define(in, current_scope, port) : use(in, current_scope, port.name));
    }
    return slots;
}

static void read_run(reader *in, scope *current_scope, const json_t *object, osh_schedule_step *step) {
    step->name = text(in, object, "file");
    step->session =
        in->load(in->context, osh_manifest_resolve_file(in->arena, in->manifest, step->name), !current_scope->outer);
    OSH_EACH (input, step->session->inputs) {
        int slot = use(in, current_scope, input->name);
        OSH_PUSH(in->arena, &step->inputs, slot);
        if (slot >= 0 && !in->slots.items[slot]->port.kind)
            in->slots.items[slot]->port = *input;
    }
    OSH_EACH (output, step->session->outputs)
        OSH_PUSH(in->arena, &step->outputs, define(in, current_scope, *output));
}

static void read_collective(const reader *in, const json_t *attributes, osh_schedule_step *step) {
    osh_collective_args *args = &step->collective;
    osh_collective_opcode kind = args->kind;
    args->id = number(in, attributes, "id");
    args->name = osh_format(in->arena, "%s (id %" PRId64 ")", step->name, args->id);
    args->group = (osh_group){number(in, attributes, "group_start"), number(in, attributes, "group_stride"),
                              number(in, attributes, "group_size")};
    if (kind == OSH_KIND_ALL_REDUCE || kind == OSH_KIND_REDUCE_SCATTER)
        args->op = osh_parse_reduce_op(text(in, attributes, "op"));
    if (args->op == OSH_REDUCE_OP_COUNT)
        report_malformed(in, "op");
    if (kind == OSH_KIND_ALL_GATHER || osh_get_range_length(kind))
        args->axis = number(in, attributes, kind == OSH_KIND_ALL_TO_ALL ? "split_axis" : "axis");
    args->concat_axis = kind == OSH_KIND_ALL_TO_ALL ? number(in, attributes, "concat_axis") : 0;
    args->accumulate = kind == OSH_KIND_HALO_EXCHANGE && number(in, attributes, "accumulate");
    args->peer = kind == OSH_KIND_SEND || kind == OSH_KIND_RECV ? number(in, attributes, "peer") : 0;
    args->type = kind == OSH_KIND_RECV ? (osh_dtype)number(in, attributes, "dtype") : OSH_UNTYPED;
    if (step->inputs.count != (kind != OSH_KIND_RECV) + !!osh_get_range_length(kind))
        report_malformed(in, "inputs");
    if (step->outputs.count != (kind != OSH_KIND_SEND))
        report_malformed(in, "outputs");
}

static osh_datum *read_types(const reader *in, const json_t *object, const char *key, int count) {
    const json_t *types = field(in, object, key, JSON_ARRAY);
    osh_datum *tensors = OSH_NEW(in->arena, osh_datum, count);
    for (int i = 0; i < count; i++) {
        const json_t *type = json_array_get(types, (size_t)i), *sizes = field(in, type, "shape", JSON_ARRAY);
        int64_t *shape = OSH_NEW(in->arena, int64_t, json_array_size(sizes));
        for (size_t dim = 0; dim < json_array_size(sizes); dim++)
            shape[dim] = json_integer_value(json_array_get(sizes, dim));
        tensors[i] = (osh_datum){OSH_DATUM_TENSOR, number(in, type, "type"), (int64_t)json_array_size(sizes), shape};
        if (tensors[i].type < 0 || tensors[i].type >= OSH_DTYPE_COUNT)
            report_malformed(in, "type");
    }
    return tensors;
}

static void read_steps(reader *in, scope *current_scope, const json_t *object);
static void find_dead_slots(const reader *in, osh_block *block);

static const osh_block *read_body(reader *in, scope *outer, const json_t *attributes, const char *key) {
    const json_t *object = field(in, attributes, key, JSON_OBJECT);
    scope current_scope = {outer, OSH_NEW(in->arena, osh_block, 1)};
    read_steps(in, &current_scope, object);
    find_dead_slots(in, current_scope.block);
    current_scope.block->input_types = read_types(in, object, "input_types", current_scope.block->inputs.count);
    current_scope.block->output_types = read_types(in, object, "output_types", current_scope.block->outputs.count);
    return current_scope.block;
}

// A Loop has none of these attributes, and so stacks along dimension 0.
static osh_scan_axis *read_axes(const reader *in, const json_t *attributes, const char *side, int count) {
    const json_t *axes = json_object_get(attributes, osh_format(in->arena, "scan_%s_axes", side));
    const json_t *directions = json_object_get(attributes, osh_format(in->arena, "scan_%s_directions", side));
    osh_scan_axis *all = OSH_NEW(in->arena, osh_scan_axis, count);
    for (size_t i = 0; i < (size_t)count; i++)
        all[i] = (osh_scan_axis){json_integer_value(json_array_get(axes, i)),
                                 json_integer_value(json_array_get(directions, i))};
    return all;
}

static void read_control_flow(reader *in, const json_t *attributes, osh_schedule_step *step) {
    const osh_block *body = step->bodies[0], *other = step->bodies[1];
    bool is_loop = step->kind == OSH_STEP_LOOP;
    int scanned = step->kind == OSH_STEP_SCAN ? number(in, attributes, "num_scan_inputs") : 0;
    step->carried = other || scanned < 0 ? 0 : step->inputs.count - 2 * is_loop - scanned;
    bool fits = other ? step->inputs.count == 1 && !body->inputs.count && !other->inputs.count &&
                            other->outputs.count == step->outputs.count
                      : scanned >= !is_loop && step->carried >= 0 && step->carried <= step->outputs.count &&
                            body->inputs.count == step->inputs.count;
    if (!fits || body->outputs.count != step->outputs.count + is_loop)
        osh_fail(in->arena, "%s/manifest.json: the inputs and outputs of %s do not match its body's",
                 in->manifest->path, step->name);
    step->scanned = read_axes(in, attributes, "input", scanned);
    step->stacked = read_axes(in, attributes, "output", step->outputs.count - step->carried);
    for (int i = 0; i < step->outputs.count; i++) {
        int outside = step->outputs.items[i], inside = body->outputs.items[i + is_loop];
        if (outside >= 0 && inside >= 0) {
            in->slots.items[outside]->port.kind = in->slots.items[inside]->port.kind;
            in->slots.items[outside]->port.optional = in->slots.items[inside]->port.optional;
        }
    }
}

static osh_schedule_step read_step(reader *in, scope *current_scope, const json_t *object) {
    const char *op = text(in, object, "op");
    osh_schedule_step step = {OSH_STEP_RUN};
    if (!strcmp(op, "Run")) {
        read_run(in, current_scope, object, &step);
        return step;
    }
    const json_t *attributes = field(in, object, "attributes", JSON_OBJECT);
    step.name = osh_format(in->arena, "%s '%s'", op, text(in, object, "name"));
    step.inputs = read_names(in, current_scope, object, "inputs", false);
    if (!strcmp(op, "If")) {
        step.kind = OSH_STEP_IF;
        step.bodies[0] = read_body(in, current_scope, attributes, "then_branch");
        step.bodies[1] = read_body(in, current_scope, attributes, "else_branch");
    } else if (!strcmp(op, "Loop") || !strcmp(op, "Scan")) {
        step.kind = strcmp(op, "Loop") ? OSH_STEP_SCAN : OSH_STEP_LOOP;
        step.bodies[0] = read_body(in, current_scope, attributes, "body");
    } else {
        step.kind = OSH_STEP_COLLECTIVE;
        while (strcmp(osh_get_collective_name(step.collective.kind), op) != 0)
            if (++step.collective.kind == OSH_KIND_BARRIER)
                report_malformed(in, "op");
    }
    step.outputs = read_names(in, current_scope, object, "outputs", true);
    if (step.bodies[0])
        read_control_flow(in, attributes, &step);
    else
        read_collective(in, attributes, &step);
    return step;
}

static void read_steps(reader *in, scope *current_scope, const json_t *object) {
    const json_t *steps = field(in, object, "steps", JSON_ARRAY), *step;
    size_t index;
    current_scope->block->inputs = read_names(in, current_scope, object, "inputs", true);
    json_array_foreach (steps, index, step)
        OSH_PUSH(in->arena, &current_scope->block->steps, read_step(in, current_scope, step));
    current_scope->block->outputs = read_names(in, current_scope, object, "outputs", false);
}

static void find_dead_slots(const reader *in, osh_block *block) {
    OSH_EACH (slot, block->own)
        if (in->slots.items[*slot]->last_step < block->steps.count)
            OSH_PUSH(in->arena, &block->steps.items[in->slots.items[*slot]->last_step].dead_slots, *slot);
}

static osh_value_info get_slot_info(const reader *in, int slot) {
    if (slot < 0)
        report_malformed(in, "a name");
    return in->slots.items[slot]->port;
}

const osh_stages *osh_stages_load(osh_arena *arena, const osh_manifest *manifest, int rank, bool traced,
                                  osh_stage_loader *load, void *context) {
    reader in = {arena, manifest, load, context};
    osh_stages *stages = OSH_NEW(arena, osh_stages, 1);
    scope top = {NULL, &stages->top};
    read_steps(&in, &top, manifest->schedules[rank]);
    for (int i = manifest->output_count; traced && i < manifest->fetches.count; i++)
        if (osh_name_get(&top.names, manifest->fetches.items[i].local))
            OSH_PUSH(arena, &stages->top.outputs, use(&in, &top, manifest->fetches.items[i].local));
    find_dead_slots(&in, &stages->top);
    OSH_EACH (slot, stages->top.inputs)
        OSH_PUSH(arena, &stages->interface.inputs, get_slot_info(&in, *slot));
    OSH_EACH (slot, stages->top.outputs)
        OSH_PUSH(arena, &stages->interface.outputs, get_slot_info(&in, *slot));
    stages->slot_count = in.slots.count;
    return stages;
}
