// Follows a rank's schedule. Each value lives in an arena of its own, which is freed with its last reference.
#include "runtime/schedule/schedule.h"
#include "runtime/session/datum.h"

#include <stdlib.h>
#include <string.h>

typedef struct value {
    osh_arena *arena; // holds this too
    int reference_count;
    bool is_borrowed; // the data is the caller's
    osh_datum datum;
} value;

typedef OSH_LIST(value *) values;

typedef struct schedule_interpreter {
    osh_arena *arena;
    osh_backend *host;
    const OrtRunOptions *options;
    value **slots;
} schedule_interpreter;

// Absent, and with one reference.
static value *new_value(const schedule_interpreter *interpreter) {
    osh_arena *arena = osh_arena_child(interpreter->arena);
    return OSH_COPY(arena, value, (&(value){arena, 1}), 1);
}

static value *retain_slot(const schedule_interpreter *interpreter, int slot) {
    value *retained = slot < 0 ? new_value(interpreter) : interpreter->slots[slot];
    retained->reference_count += slot >= 0;
    return retained;
}

static void release_value(value *retained) {
    if (retained && !--retained->reference_count)
        osh_arena_free(retained->arena);
}

// Consumes a reference. NULL empties the slot.
static void store_slot(const schedule_interpreter *interpreter, int slot, value *retained) {
    release_value(slot < 0 ? retained : interpreter->slots[slot]);
    if (slot >= 0)
        interpreter->slots[slot] = retained;
}

static osh_datum get_slot_datum(const schedule_interpreter *interpreter, int slot) {
    return slot < 0 ? (osh_datum){0} : interpreter->slots[slot]->datum;
}

static osh_datum deep_copy(osh_arena *arena, const osh_datum *datum) {
    return osh_datum_unpack(arena, osh_datum_pack(arena, datum, &(size_t){0}));
}

// Of any type and size where those are 0 and -1.
static osh_datum require_tensor(const schedule_interpreter *interpreter, const osh_schedule_step *step, osh_datum datum,
                                osh_dtype type, int64_t elements) {
    if (datum.kind != OSH_DATUM_TENSOR || (type && datum.type != (int32_t)type) ||
        (elements >= 0 && osh_datum_elements(interpreter->arena, &datum) != (size_t)elements))
        osh_fail(interpreter->arena, "%s cannot take %s", step->name, osh_datum_describe(interpreter->arena, &datum));
    return datum;
}

static bool is_true(const schedule_interpreter *interpreter, const osh_schedule_step *step, osh_datum condition) {
    return *(const uint8_t *)require_tensor(interpreter, step, condition, OSH_BOOL, 1).data;
}

static void run_file(const schedule_interpreter *interpreter, osh_arena *scratch, const osh_schedule_step *step) {
    osh_ort_binding *inputs = OSH_NEW(scratch, osh_ort_binding, step->inputs.count);
    osh_ort_binding *outputs = OSH_NEW(scratch, osh_ort_binding, step->outputs.count);
    value **produced = OSH_NEW(scratch, value *, step->outputs.count);
    for (int i = 0; i < step->inputs.count; i++)
        inputs[i].datum = get_slot_datum(interpreter, step->inputs.items[i]);
    for (int i = 0; i < step->outputs.count; i++) {
        produced[i] = new_value(interpreter);
        outputs[i].arena = produced[i]->arena;
    }
    osh_ort_session_run_bound(scratch, step->session, interpreter->options, inputs, outputs);
    for (int i = 0; i < step->outputs.count; i++) {
        produced[i]->datum = outputs[i].datum;
        store_slot(interpreter, step->outputs.items[i], produced[i]);
    }
}

typedef struct collective_result {
    osh_dtype type;
    int rank;
    int64_t dims[OSH_MAX_RUNTIME_DIMS];
    void *data;
} collective_result;

// This runs inside a collective, which a failure must not leave half-way, so it cannot use an arena.
static void *allocate_result(void *context, const int64_t *dims, int rank) {
    collective_result *result = context;
    size_t size = (size_t)osh_dtype_bits(result->type) / 8;
    result->rank = rank;
    for (int dim = 0; dim < rank; dim++) {
        result->dims[dim] = dims[dim];
        if (__builtin_mul_overflow(size, dims[dim], &size))
            return NULL;
    }
    return result->data = malloc(size ? size : 1);
}

static void run_collective(const schedule_interpreter *interpreter, const osh_schedule_step *step) {
    osh_collective_args args = step->collective;
    if (args.kind != OSH_KIND_RECV) {
        osh_datum x =
            require_tensor(interpreter, step, get_slot_datum(interpreter, step->inputs.items[0]), OSH_UNTYPED, -1);
        if (x.count > OSH_MAX_RUNTIME_DIMS)
            osh_fail(interpreter->arena, "%s cannot take more than %d dimensions", step->name, OSH_MAX_RUNTIME_DIMS);
        args.type = (osh_dtype)x.type, args.rank = (int)x.count, args.dims = x.shape, args.data = x.data;
    }
    if (osh_get_range_length(args.kind))
        args.range = require_tensor(interpreter, step, get_slot_datum(interpreter, step->inputs.items[1]), OSH_INT64,
                                    osh_get_range_length(args.kind))
                         .data;
    collective_result result = {args.type};
    args.allocate = allocate_result, args.context = &result;
    value *produced = new_value(interpreter);
    const char *error = osh_run_collective(interpreter->host, &args);
    osh_arena_defer(produced->arena, free, result.data);
    if (error)
        osh_fail(interpreter->arena, "%s", error);
    produced->datum = (osh_datum){OSH_DATUM_TENSOR, (int32_t)args.type, result.rank,
                                  OSH_COPY(produced->arena, int64_t, result.dims, result.rank), result.data};
    store_slot(interpreter, step->outputs.count ? step->outputs.items[0] : -1, produced);
}

static void run_block(const schedule_interpreter *interpreter, const osh_block *block, value **inputs, value **outputs);

static void branch(const schedule_interpreter *interpreter, osh_arena *scratch, const osh_schedule_step *step) {
    value **results = OSH_NEW(scratch, value *, step->outputs.count);
    run_block(interpreter,
              step->bodies[!is_true(interpreter, step, get_slot_datum(interpreter, step->inputs.items[0]))], NULL,
              results);
    for (int i = 0; i < step->outputs.count; i++)
        store_slot(interpreter, step->outputs.items[i], results[i]);
}

// A tensor seen as [outer, length, bytes] around one dimension.
typedef struct rows {
    int dim;
    size_t outer, length, bytes;
} rows;

static rows view_as_rows(const schedule_interpreter *interpreter, const osh_schedule_step *step, osh_datum tensor,
                         int64_t axis) {
    int bits = tensor.type == OSH_STRING ? 8 * (int)sizeof(char *) : osh_dtype_bits((osh_dtype)tensor.type);
    if (tensor.kind != OSH_DATUM_TENSOR || axis < -tensor.count || axis >= tensor.count || bits % 8)
        osh_fail(interpreter->arena, "%s cannot scan or stack %s", step->name,
                 osh_datum_describe(interpreter->arena, &tensor));
    rows view = {(int)(axis < 0 ? axis + tensor.count : axis), 1, .bytes = (size_t)bits / 8};
    for (int dim = 0; dim < tensor.count; dim++)
        if (dim != view.dim)
            *(dim < view.dim ? &view.outer : &view.bytes) *= (size_t)tensor.shape[dim];
    view.length = (size_t)tensor.shape[view.dim];
    return view;
}

// Strings are pointers into the source, which may be freed first.
static value *own_strings(value *produced) {
    if (produced->datum.type == OSH_STRING)
        produced->datum = deep_copy(produced->arena, &produced->datum);
    return produced;
}

static value *extract_row(const schedule_interpreter *interpreter, const osh_schedule_step *step, osh_datum all,
                          osh_scan_axis along, size_t trip) {
    rows view = view_as_rows(interpreter, step, all, along.axis);
    value *row = new_value(interpreter);
    int64_t *shape = OSH_NEW(row->arena, int64_t, all.count);
    for (int dim = 0; dim + 1 < all.count; dim++)
        shape[dim] = all.shape[dim + (dim >= view.dim)];
    row->datum = osh_datum_tensor(row->arena, (osh_dtype)all.type, shape, all.count - 1);
    size_t index = along.reversed ? view.length - 1 - trip : trip;
    for (size_t i = 0; view.bytes && i < view.outer; i++)
        memcpy((char *)row->datum.data + i * view.bytes,
               (const char *)all.data + (i * view.length + index) * view.bytes, view.bytes);
    return own_strings(row);
}

// Consumes the references to the rows.
static value *stack(const schedule_interpreter *interpreter, const osh_schedule_step *step, values each,
                    osh_datum declared, osh_scan_axis along) {
    osh_datum first = each.count ? require_tensor(interpreter, step, each.items[0]->datum, OSH_UNTYPED, -1) : declared;
    value *all = new_value(interpreter);
    int64_t *shape = OSH_NEW(all->arena, int64_t, first.count + 1);
    int axis =
        view_as_rows(interpreter, step, (osh_datum){OSH_DATUM_TENSOR, first.type, first.count + 1, shape}, along.axis)
            .dim;
    for (int dim = 0; dim <= first.count; dim++)
        shape[dim] = dim == axis ? each.count : first.shape[dim - (dim > axis)];
    all->datum = osh_datum_tensor(all->arena, (osh_dtype)first.type, shape, first.count + 1);
    rows view = view_as_rows(interpreter, step, all->datum, axis);
    for (size_t trip = 0; trip < view.length; trip++) {
        osh_datum row = require_tensor(interpreter, step, each.items[trip]->datum, (osh_dtype)first.type, -1);
        if (!osh_datum_same_shape(&row, &first))
            osh_fail(interpreter->arena, "%s stacks results whose shapes differ between trips", step->name);
        size_t index = along.reversed ? view.length - 1 - trip : trip;
        for (size_t i = 0; view.bytes && i < view.outer; i++)
            memcpy((char *)all->datum.data + (i * view.length + index) * view.bytes,
                   (const char *)row.data + i * view.bytes, view.bytes);
    }
    own_strings(all);
    OSH_EACH (row, each)
        release_value(*row);
    return all;
}

static int64_t count_trips(const schedule_interpreter *interpreter, const osh_schedule_step *step) {
    if (step->kind == OSH_STEP_LOOP) {
        osh_datum max_trips = get_slot_datum(interpreter, step->inputs.items[0]),
                  condition = get_slot_datum(interpreter, step->inputs.items[1]);
        return condition.kind && !is_true(interpreter, step, condition) ? 0
               : max_trips.kind ? *(const int64_t *)require_tensor(interpreter, step, max_trips, OSH_INT64, 1).data
                                : INT64_MAX;
    }
    size_t trips = 0;
    for (int i = step->carried; i < step->inputs.count; i++) {
        rows view = view_as_rows(interpreter, step, get_slot_datum(interpreter, step->inputs.items[i]),
                                 step->scanned[i - step->carried].axis);
        if (i > step->carried && view.length != trips)
            osh_fail(interpreter->arena, "%s scans inputs of different lengths", step->name);
        trips = view.length;
    }
    return (int64_t)trips;
}

// A scalar, or a vector of one if the body declares that.
static value *counter(const schedule_interpreter *interpreter, osh_datum declared, osh_dtype type, const void *bytes) {
    value *produced = new_value(interpreter);
    produced->datum = osh_datum_tensor(produced->arena, type, &(int64_t){1}, declared.count > 0);
    memcpy((void *)produced->datum.data, bytes, (size_t)osh_dtype_bits(type) / 8);
    return produced;
}

static void loop(const schedule_interpreter *interpreter, osh_arena *scratch, const osh_schedule_step *step) {
    const osh_block *body = step->bodies[0];
    int is_loop = step->kind == OSH_STEP_LOOP, stacked = step->outputs.count - step->carried;
    value **inputs = OSH_NEW(scratch, value *, body->inputs.count), **carried = inputs + (is_loop ? 2 : 0);
    value **outputs = OSH_NEW(scratch, value *, body->outputs.count), **results = outputs + is_loop;
    values *stacks = OSH_NEW(scratch, values, stacked);
    for (int i = 0; i < step->carried; i++)
        carried[i] = retain_slot(interpreter, step->inputs.items[2 * is_loop + i]);
    for (int64_t trip = 0, trips = count_trips(interpreter, step); trip < trips; trip++) {
        if (is_loop) {
            inputs[0] = counter(interpreter, body->input_types[0], OSH_INT64, &trip);
            inputs[1] = counter(interpreter, body->input_types[1], OSH_BOOL, &(bool){true});
        }
        for (int i = step->carried; !is_loop && i < step->inputs.count; i++)
            inputs[i] = extract_row(interpreter, step, get_slot_datum(interpreter, step->inputs.items[i]),
                                    step->scanned[i - step->carried], (size_t)trip);
        run_block(interpreter, body, inputs, outputs);
        memcpy((void *)carried, (void *)results, (size_t)step->carried * sizeof(value *));
        for (int i = 0; i < stacked; i++)
            OSH_PUSH(scratch, &stacks[i], results[step->carried + i]);
        if (is_loop) {
            trips = is_true(interpreter, step, outputs[0]->datum) ? trips : 0;
            release_value(outputs[0]);
        }
    }
    for (int i = 0; i < step->carried; i++)
        store_slot(interpreter, step->outputs.items[i], carried[i]);
    for (int i = 0; i < stacked; i++)
        store_slot(
            interpreter, step->outputs.items[step->carried + i],
            stack(interpreter, step, stacks[i], body->output_types[is_loop + step->carried + i], step->stacked[i]));
}

// Consumes a reference to each input, and returns one on each output.
static void run_block(const schedule_interpreter *interpreter, const osh_block *block, value **inputs,
                      value **outputs) {
    for (int i = 0; inputs && i < block->inputs.count; i++)
        store_slot(interpreter, block->inputs.items[i], inputs[i]);
    OSH_EACH (step, block->steps) {
        osh_arena *scratch = osh_arena_child(interpreter->arena);
        if (step->kind == OSH_STEP_RUN)
            run_file(interpreter, scratch, step);
        else if (step->kind == OSH_STEP_COLLECTIVE)
            run_collective(interpreter, step);
        else if (step->kind == OSH_STEP_IF)
            branch(interpreter, scratch, step);
        else
            loop(interpreter, scratch, step);
        osh_arena_free(scratch);
        OSH_EACH (slot, step->dead_slots)
            store_slot(interpreter, *slot, NULL);
    }
    for (int i = 0; i < block->outputs.count; i++)
        outputs[i] = retain_slot(interpreter, block->outputs.items[i]);
    OSH_EACH (slot, block->own)
        store_slot(interpreter, *slot, NULL);
}

osh_datum *osh_stages_run(osh_arena *arena, const osh_stages *stages, osh_backend *host, const OrtRunOptions *options,
                          const osh_datum *inputs) {
    const osh_block *top = &stages->top;
    schedule_interpreter interpreter = {arena, host, options, OSH_NEW(arena, value *, stages->slot_count)};
    value **passed = OSH_NEW(arena, value *, top->inputs.count),
          **produced = OSH_NEW(arena, value *, top->outputs.count);
    for (int i = 0; i < top->inputs.count; i++) {
        passed[i] = new_value(&interpreter);
        passed[i]->datum = inputs[i];
        passed[i]->is_borrowed = true;
    }
    run_block(&interpreter, top, passed, produced);
    osh_datum *outputs = OSH_NEW(arena, osh_datum, top->outputs.count);
    for (int i = 0; i < top->outputs.count; i++)
        outputs[i] = produced[i]->is_borrowed ? deep_copy(arena, &produced[i]->datum) : produced[i]->datum;
    return outputs;
}
