// Traces a state output back to its input, through the operators that only rearrange or extend it.
#include "ir/ops/state_update.h"

#include "ir/ops/attention_cache.h"
#include "ir/ops/input_dependencies.h"
#include "ir/ops/sources.h"

#include <string.h>

enum { NO_DIM = -1, MAX_TRACE_STEPS = 256 };

// A value, described as a rearrangement of the state input.
typedef struct state_view {
    int rank;
    int source_dims[OSH_MAX_RANK]; // the input's dimension for each of the value's; NO_DIM for one of size 1
    int append_dim;                // the input's dimension that was extended, or NO_DIM
    int selected_dim;              // the input's dimension of which the value has one index only, or NO_DIM
    int64_t selected_index;
    osh_dtype narrowest_type;
    bool rounds_past_only;          // the past was rounded to `narrowest_type`, and the new positions were not
    osh_input_set initialized_from; // inputs of a branch that computes the state without reading it
} state_view;

typedef struct state_tracer {
    const osh_value *source; // the state input
    const osh_input_set *dependencies;
    int remaining_steps;
} state_tracer;

static bool trace_value(state_tracer *tracer, const osh_value *value, state_view *view);

static state_view get_source_view(const osh_value *source) {
    state_view view = {source->rank, .append_dim = NO_DIM, .selected_dim = NO_DIM, .narrowest_type = source->type};
    for (int dim = 0; dim < source->rank; dim++)
        view.source_dims[dim] = osh_is(source->dims[dim], 1) ? NO_DIM : dim;
    return view;
}

// Ignores `selected_index` and `initialized_from`.
static bool are_views_compatible(const state_view *a, const state_view *b) {
    return a->rank == b->rank && !memcmp(a->source_dims, b->source_dims, (size_t)a->rank * sizeof(int)) &&
           a->append_dim == b->append_dim && a->selected_dim == b->selected_dim &&
           a->narrowest_type == b->narrowest_type && a->rounds_past_only == b->rounds_past_only;
}

// Returns NO_DIM if `axis` is out of range.
static int normalize_axis(int64_t axis, int rank) {
    return axis < -rank || axis >= rank ? NO_DIM : (int)(axis < 0 ? axis + rank : axis);
}

static bool is_standard_float(osh_dtype type) {
    return type == OSH_FLOAT16 || type == OSH_BFLOAT16 || type == OSH_FLOAT32 || type == OSH_FLOAT64;
}

// Rounding is idempotent, so it leaves the past unchanged if the new positions are rounded to the same type.
static bool apply_cast(state_view *view, osh_dtype from, osh_dtype to) {
    if (from == to)
        return true;
    if (!is_standard_float(from) || !is_standard_float(to))
        return false;
    if (osh_dtype_bits(to) < osh_dtype_bits(view->narrowest_type)) {
        view->narrowest_type = to;
        view->rounds_past_only = true;
    }
    if (to == view->narrowest_type && view->append_dim != NO_DIM)
        view->rounds_past_only = false;
    return to == view->narrowest_type || osh_dtype_bits(to) > osh_dtype_bits(view->narrowest_type);
}

static bool apply_transpose(state_view *view, const osh_node *node) {
    state_view input = *view;
    for (int dim = 0; dim < input.rank; dim++) {
        int input_dim = normalize_axis(osh_get_int_at(node, "perm", dim, input.rank - 1 - dim), input.rank);
        if (input_dim == NO_DIM)
            return false;
        view->source_dims[dim] = input.source_dims[input_dim];
    }
    return true;
}

// Accepts `output` if it has the sizes of `input`, apart from dimensions of size 1 and the one that was selected from.
static bool apply_reshape(state_view *view, const osh_value *input, const osh_value *output) {
    state_view input_view = *view;
    int input_dim = 0;
    view->rank = output->rank;
    for (int dim = 0; dim <= output->rank; dim++) {
        while (input_dim < input_view.rank && input_view.source_dims[input_dim] == NO_DIM)
            input_dim++;
        if (dim == output->rank)
            break;
        if (osh_is(output->dims[dim], 1))
            view->source_dims[dim] = NO_DIM;
        else if (input_dim < input_view.rank && output->dims[dim] == input->dims[input_dim])
            view->source_dims[dim] = input_view.source_dims[input_dim++];
        else
            return false;
    }
    return input_dim == input_view.rank;
}

static bool get_single_integer(const osh_value *value, int64_t *integer) {
    int64_t integers[OSH_MAX_CONTENTS];
    if (osh_const_ints(value, integers) != 1)
        return false;
    *integer = integers[0];
    return true;
}

// Gets the `axis` and the first `index` along it of the part of input 0 that output `output_index` of `node` is.
static bool get_selection(const osh_node *node, int output_index, int64_t *axis, int64_t *index) {
    *axis = osh_get_int(node, "axis", 0);
    if (osh_is_op(node, "Gather"))
        return get_single_integer(osh_input(node, 1), index);
    if (osh_is_op(node, "Slice"))
        return get_single_integer(osh_input(node, 1), index) &&
               (!osh_input(node, 3) || get_single_integer(osh_input(node, 3), axis));
    if (!osh_is_op(node, "Split"))
        return false;
    int dim = normalize_axis(*axis, osh_input(node, 0)->rank);
    OSH_EACH (part, node->outputs)
        if (dim == NO_DIM || !*part || dim >= (*part)->rank || !osh_is((*part)->dims[dim], 1))
            return false;
    *index = output_index;
    return true;
}

// Takes the key or the value out of a tensor that stacks both.
static bool apply_selection(state_view *view, const osh_node *node, int output_index) {
    int64_t axis, index;
    if (view->selected_dim != NO_DIM || !get_selection(node, output_index, &axis, &index))
        return false;
    int dim = normalize_axis(axis, view->rank);
    if (dim == NO_DIM || view->source_dims[dim] == NO_DIM || view->source_dims[dim] == view->append_dim)
        return false;
    view->selected_dim = view->source_dims[dim];
    view->selected_index = index;
    view->source_dims[dim] = NO_DIM;
    return apply_reshape(view, osh_input(node, 0), osh_output(node, output_index));
}

static bool apply_append(const state_tracer *tracer, state_view *view, int dim, osh_dtype type) {
    int source_dim = view->source_dims[dim];
    if (source_dim == NO_DIM || osh_is_const(tracer->source->dims[source_dim]) ||
        (view->append_dim != NO_DIM && view->append_dim != source_dim))
        return false;
    view->append_dim = source_dim;
    view->rounds_past_only &= type != view->narrowest_type;
    return true;
}

// `view` describes input 0. Accepts `node` if its inputs are all the indices of the selected dimension, in order.
static bool trace_stack(state_tracer *tracer, const osh_node *node, int dim, state_view *view) {
    if (view->selected_dim == NO_DIM || view->selected_index != 0 ||
        !osh_is(tracer->source->dims[view->selected_dim], node->inputs.count))
        return false;
    for (int i = 1; i < node->inputs.count; i++) {
        state_view part;
        if (!trace_value(tracer, osh_input(node, i), &part) || !are_views_compatible(view, &part) ||
            part.selected_index != i)
            return false;
        view->initialized_from |= part.initialized_from;
    }
    view->source_dims[dim] = view->selected_dim;
    view->selected_dim = NO_DIM;
    view->selected_index = 0;
    return true;
}

static bool trace_concat(state_tracer *tracer, const osh_node *node, state_view *view) {
    int dim = normalize_axis(osh_get_int(node, "axis", 0), view->rank);
    if (dim == NO_DIM || node->inputs.count == 1)
        return dim != NO_DIM;
    return view->source_dims[dim] == NO_DIM ? trace_stack(tracer, node, dim, view)
                                            : apply_append(tracer, view, dim, osh_input(node, 0)->type);
}

static bool is_empty_constant(const state_tracer *tracer, const osh_value *value) {
    bool is_empty = false;
    for (int dim = 0; dim < value->rank; dim++)
        is_empty |= osh_is(value->dims[dim], 0);
    return is_empty && !tracer->dependencies[value->id];
}

// In a merged decoder the caller selects the branch: one starts the cache, and the other continues it. The latter
// returns an empty constant for an encoder cache, which stands for the unchanged input.
static bool trace_branches(state_tracer *tracer, const osh_node *node, int output_index, state_view *view) {
    static const char *const names[] = {"then_branch", "else_branch"};
    const osh_value *results[2], *condition = osh_input(node, 0);
    state_view views[2];
    bool is_traced[2];
    for (int i = 0; i < 2; i++) {
        const osh_attr *branch = osh_find_attr(node, names[i], OSH_ATTR_GRAPH);
        if (!branch || output_index >= branch->graph->outputs.count)
            return false;
        results[i] = branch->graph->outputs.items[output_index];
        is_traced[i] = trace_value(tracer, results[i], &views[i]);
    }
    if (is_traced[0] && is_traced[1]) {
        *view = views[0];
        view->initialized_from |= views[1].initialized_from;
        return are_views_compatible(view, &views[1]) && view->selected_index == views[1].selected_index;
    }
    if (!condition || condition->producer || osh_is_constant(condition) ||
        tracer->dependencies[condition->id] & OSH_STATE_INPUTS)
        return false;
    int continuing = is_traced[0] || (!is_traced[1] && is_empty_constant(tracer, results[0])) ? 0 : 1;
    if (!is_traced[continuing] && !is_empty_constant(tracer, results[continuing]))
        return false;
    *view = is_traced[continuing] ? views[continuing] : get_source_view(tracer->source);
    view->initialized_from |= tracer->dependencies[results[!continuing]->id];
    return !(view->initialized_from & OSH_STATE_INPUTS);
}

static bool trace_output(state_tracer *tracer, const osh_node *node, int output_index, state_view *view) {
    if (osh_is_op(node, "If"))
        return trace_branches(tracer, node, output_index, view);
    int past_index = osh_find_past_operand(node, output_index);
    const osh_value *input = osh_input(node, OSH_MAX(past_index, 0)), *output = osh_output(node, output_index);
    if (!trace_value(tracer, input, view))
        return false;
    if (past_index >= 0)
        return apply_append(tracer, view, view->rank - 2, input->type);
    if (osh_is_op(node, "Identity") || osh_is_op(node, "Cast"))
        return apply_cast(view, input->type, output->type);
    if (osh_is_op(node, "Transpose"))
        return apply_transpose(view, node);
    if (osh_is_op(node, "Concat"))
        return trace_concat(tracer, node, view);
    if (osh_is_op(node, "Reshape") || osh_is_op(node, "Squeeze") || osh_is_op(node, "Unsqueeze"))
        return output->rank >= 0 && apply_reshape(view, input, output);
    return output->rank >= 0 && apply_selection(view, node, output_index);
}

// Fills `view` and returns true if `value` is a rearrangement of the state input, possibly extended.
static bool trace_value(state_tracer *tracer, const osh_value *value, state_view *view) {
    if (!value || --tracer->remaining_steps < 0)
        return false;
    if (value == tracer->source) {
        *view = get_source_view(value);
        return true;
    }
    const osh_node *node = value->producer;
    // A branch that ignores the state is not searched. An If may return a constant in place of the state.
    if (!node || (!(tracer->dependencies[value->id] & OSH_STATE_INPUTS) && !osh_is_op(node, "If") &&
                  !osh_is_op(node, "Cast") && !osh_is_op(node, "Identity")))
        return false;
    for (int i = 0; i < node->outputs.count; i++)
        if (osh_output(node, i) == value)
            return trace_output(tracer, node, i, view) && view->rank == value->rank;
    return false;
}

// Fills `view` and returns true if the output of `state` has the layout and the type of its input.
static bool trace_state(const osh_model *model, osh_state state, const osh_input_set *dependencies, state_view *view) {
    const osh_value *input = model->graph->inputs.items[state.input];
    const osh_value *output = model->graph->outputs.items[state.output];
    const osh_value *declared = model->declared_outputs.items[state.output];
    if (input->rank < 0 || input->type == OSH_UNTYPED || input->type != output->type ||
        !trace_value(&(state_tracer){input, dependencies, MAX_TRACE_STEPS}, output, view))
        return false;
    state_view expected = get_source_view(input);
    expected.append_dim = view->append_dim;
    expected.narrowest_type = view->narrowest_type;
    // One name for the lengths of the past and the present declares a fixed-size buffer.
    return are_views_compatible(view, &expected) && (view->append_dim == NO_DIM || declared->rank != input->rank ||
                                                     declared->dims[view->append_dim] != input->dims[view->append_dim]);
}

osh_state_update *osh_classify_state_updates(osh_arena *arena, const osh_model *model) {
    int state_count = model->states.count;
    osh_state_update *updates = OSH_NEW(arena, osh_state_update, state_count);
    for (int i = 0; i < state_count; i++)
        updates[i].append_axis = NO_DIM;
    if (!state_count || model->training)
        return updates;
    osh_input_dependencies dependencies = osh_find_input_dependencies(arena, model);
    osh_input_set *initialized_from = OSH_NEW(arena, osh_input_set, state_count);
    // Every appended position depends on the decoded tokens, so a floating-point input that some appending state does
    // not depend on holds something else, such as the encoder's output.
    osh_input_set context_inputs = 0;
    for (int i = 0; i < state_count; i++) {
        state_view view;
        if (!trace_state(model, model->states.items[i], dependencies.by_value, &view))
            continue;
        updates[i] = (osh_state_update){view.append_dim, view.append_dim == NO_DIM};
        initialized_from[i] = view.initialized_from;
        const osh_value *output = model->graph->outputs.items[model->states.items[i].output];
        if (view.append_dim != NO_DIM)
            context_inputs |= dependencies.float_inputs & ~dependencies.by_value[output->id];
    }
    for (int i = 0; i < state_count; i++)
        updates[i].is_constant &= !(initialized_from[i] & ~context_inputs);
    return updates;
}
