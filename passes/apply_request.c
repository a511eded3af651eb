// Ties the names in a request to the model: state, typical sizes and pins.
#include "ir/extent.h"
#include "passes/decode_step.h"
#include "passes/passes.h"
#include "support/suggest.h"
#include "support/text.h"

#include <fnmatch.h>
#include <string.h>

const char *osh_goal_name(osh_goal goal) {
    static const char *const names[OSH_GOAL_COUNT] = {"auto",     "data",      "tensor", "spatial",
                                                      "pipeline", "propagate", "random"};
    return names[goal];
}

static osh_map index_names(osh_arena *arena, const osh_values *values) {
    osh_map positions = {0};
    OSH_EACH (value, *values)
        *osh_name_slot(arena, &positions, (*value)->name) = (void *)value;
    return positions;
}

static int position_of(const osh_map *positions, const osh_values *values, const char *name) {
    osh_value **found = (osh_value **)osh_name_get(positions, name);
    return found ? (int)(found - values->items) : -1;
}

const char *osh_suggest_tensor(osh_arena *arena, const char *typed, const osh_values *values) {
    osh_guess guess = {typed};
    OSH_EACH (value, *values)
        osh_consider(&guess, (*value)->name);
    return osh_suggestion(arena, &guess, "");
}

static void find_states(osh_model *model, const osh_request *request) {
    static const char *const usual[][2] = {
        {"past_key_values", "present"}, {"past_key_values", "present_key_values"}, {"past", "present"}};
    osh_arena *arena = model->cx->arena;
    const osh_values *inputs = &model->graph->inputs, *outputs = &model->declared_outputs;
    osh_map input_names = index_names(arena, inputs), output_names = index_names(arena, outputs);
    bool *taken_input = OSH_NEW(arena, bool, inputs->count), *taken_output = OSH_NEW(arena, bool, outputs->count);
    OSH_EACH (names, request->states) {
        osh_state state = {position_of(&input_names, inputs, names->input),
                           position_of(&output_names, outputs, names->output)};
        if (state.input < 0 || state.output < 0)
            osh_fail(arena, "--state %s=%s: the model has no %s '%s'%s", names->input, names->output,
                     state.input < 0 ? "input" : "output", state.input < 0 ? names->input : names->output,
                     state.input < 0 ? osh_suggest_tensor(arena, names->input, inputs)
                                     : osh_suggest_tensor(arena, names->output, outputs));
        if (taken_input[state.input] || taken_output[state.output])
            osh_fail(arena, "--state %s=%s: one of the two is in another pair", names->input, names->output);
        taken_input[state.input] = taken_output[state.output] = true;
        OSH_PUSH(arena, &model->states, state);
    }
    for (int input = 0; input < inputs->count; input++) {
        const char *name = inputs->items[input]->name;
        for (int i = 0; i < OSH_COUNT(usual) && !taken_input[input]; i++) {
            size_t prefix = strlen(usual[i][0]);
            int output =
                strncmp(name, usual[i][0], prefix)
                    ? -1
                    : position_of(&output_names, outputs, osh_format(arena, "%s%s", usual[i][1], name + prefix));
            if (output >= 0 && !taken_output[output]) {
                taken_input[input] = taken_output[output] = true;
                OSH_PUSH(arena, &model->states, (osh_state){input, output});
            }
        }
    }
}

// One sample for each data-parallel rank and micro-batch, a common image, or a short sequence.
static int64_t usual_size(const osh_request *request, const osh_value *input, int dim, bool has_state, bool is_state) {
    int64_t batch = 1;
    for (int axis = 0; axis < request->mesh.count; axis++)
        batch *= request->goals[axis] == OSH_DATA ? request->mesh.sizes[axis]
                 : request->goals[axis] == OSH_PIPELINE && !has_state
                     ? osh_most_micro_batches(request, request->mesh.sizes[axis])
                     : 1;
    if (!dim && input->rank > 1)
        return batch;
    return input->rank < 4 || is_state ? 128 : dim == 1 ? 3 : 224;
}

static void set_typical_sizes(const osh_model *model, const osh_request *request) {
    osh_context *cx = model->cx;
    const osh_values *inputs = &model->graph->inputs;
    bool *is_state = OSH_NEW(cx->arena, bool, inputs->count);
    OSH_EACH (state, model->states)
        is_state[state->input] = true;
    OSH_EACH (symbol, cx->symbols)
        (*symbol)->typical = OSH_UNKNOWN_SIZE;
    for (int i = inputs->count - 1; i >= 0; i--) {
        for (int dim = inputs->items[i]->rank - 1; dim >= 0; dim--) {
            osh_symbol *symbol = osh_as_symbol(inputs->items[i]->dims[dim]);
            if (symbol) {
                symbol->is_input = true;
                symbol->typical = usual_size(request, inputs->items[i], dim, model->states.count, is_state[i]);
            }
        }
    }
    OSH_EACH (given, request->sizes) {
        osh_symbol *symbol = osh_name_get(&cx->symbols_by_name, given->name);
        symbol = symbol && symbol->is_input ? symbol : NULL;
        osh_text known = {.arena = cx->arena};
        osh_guess guess = {given->name};
        for (int i = 0; !symbol && i < cx->symbols.count; i++) {
            const char *name = cx->symbols.items[i]->is_input ? cx->symbols.items[i]->name : NULL;
            osh_consider(&guess, name);
            if (name)
                osh_append(&known, "%s%s", known.length ? ", " : "", name);
        }
        if (!symbol)
            osh_fail(cx->arena, "--dim %s: the model's inputs have no such dimension; they have %s%s", given->name,
                     known.length ? known.bytes : "none with a name", osh_suggestion(cx->arena, &guess, ""));
        symbol->typical = given->size;
    }
}

void osh_pin_value(osh_context *cx, osh_value *value, const osh_pin *pin) {
    if (value->rank != pin->rank && value->rank < 0)
        osh_fail(cx->arena, "%s: the number of dimensions of '%s' is not known", pin->text, value->name);
    if (value->rank != pin->rank)
        osh_fail(cx->arena, "%s has %d entries, but '%s' has %d dimensions", pin->text, pin->rank, value->name,
                 value->rank);
    for (int dim = 0; dim < pin->rank; dim++) {
        if (pin->axes[dim] && value->contents && !value->weight)
            osh_fail(cx->arena, "%s: '%s' is arithmetic on shapes, which every rank needs whole", pin->text,
                     value->name);
        if (pin->axes[dim] && value->dims[dim]->facts.high <= 1)
            osh_fail(cx->arena, "%s: dimension %d of '%s' has size %s, so it cannot be split", pin->text, dim,
                     value->name, osh_expr_text(cx, value->dims[dim]));
    }
    value->pin = pin;
}

// A later pin overrides an earlier one. A name with brackets in it also matches itself.
static void set_pins(const osh_model *model, const osh_request *request) {
    osh_numbering all = osh_number(model->cx->arena, model->graph);
    OSH_EACH (pin, request->pins) {
        bool matched = false;
        OSH_EACH (value, all.values) {
            if ((*value)->original && (!strcmp(pin->glob, (*value)->name) || !fnmatch(pin->glob, (*value)->name, 0))) {
                osh_pin_value(model->cx, *value, pin);
                matched = true;
            }
        }
        if (!matched)
            osh_fail(model->cx->arena, "%s: no tensor that the model computes with matches '%s'%s", pin->text,
                     pin->glob, osh_suggest_tensor(model->cx->arena, pin->glob, &all.values));
    }
}

static void note_name(osh_arena *arena, osh_map *names, const char *name) {
    if (name)
        *osh_name_slot(arena, names, name) = (void *)name;
}

static void check_names(const osh_model *model, const osh_request *request) {
    osh_arena *arena = model->cx->arena;
    osh_numbering all = osh_number(arena, model->graph);
    osh_map names = {0};
    OSH_EACH (value, all.values)
        note_name(arena, &names, (*value)->name);
    for (int axis = 0; request->saved && axis < request->saved->count; axis++)
        OSH_EACH (name, request->saved->axes[axis].names)
            if (!osh_name_get(&names, *name))
                osh_fail(arena, "the saved plan names the tensor '%s', which this model does not compute with", *name);
    OSH_EACH (node, all.nodes)
        note_name(arena, &names, (*node)->name);
    if (!request->explain || osh_name_get(&names, request->explain))
        return;
    osh_guess guess = {request->explain};
    OSH_EACH (value, all.values)
        osh_consider(&guess, (*value)->name);
    OSH_EACH (node, all.nodes)
        osh_consider(&guess, (*node)->name);
    osh_fail(arena,
             "--explain: the model computes with no tensor or node '%s'; arithmetic on shapes is worked out before "
             "planning%s",
             request->explain, osh_suggestion(arena, &guess, ""));
}

void osh_apply_request(osh_model *model, const osh_request *request) {
    model->cx->half_sums = request->half_sums;
    model->cx->provider = request->machine.provider;
    // Only our own runtime has WideMatMul and `check_finite`.
    model->cx->keeps_half_weights =
        request->machine.provider == OSH_PROVIDER_CUDA && request->target == OSH_OWN_OPERATORS;
    find_states(model, request);
    set_typical_sizes(model, request);
    osh_assume_decode_step(model, request);
    osh_expect_sizes(model->cx, model->graph);
    if (request->annotations)
        osh_pin_annotations(model, request->annotations);
    set_pins(model, request);
    if (request->saved || request->explain)
        check_names(model, request);
}
