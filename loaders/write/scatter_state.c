// Finds the fixed-size caches that one TensorScatter may update in place, at positions that the inputs give.
#include "ir/ops/sources.h"
#include "loaders/write/state_analysis.h"

#include <string.h>

enum { PAST, UPDATE, WRITE_INDICES };

// Returns the normalized scatter axis of `node`, or 0 unless it is a TensorScatter that has only known attributes.
static int get_scatter_axis(const osh_node *node) {
    if (!osh_is_op(node, "TensorScatter") || !osh_input(node, PAST) || !osh_input(node, UPDATE))
        return 0;
    OSH_EACH (attr, node->attrs) {
        bool is_mode = !strcmp(attr->name, "mode") && attr->kind == OSH_ATTR_STRING &&
                       (!strcmp(attr->string, "linear") || !strcmp(attr->string, "circular"));
        if (!is_mode && (strcmp(attr->name, "axis") != 0 || attr->kind != OSH_ATTR_INT))
            return 0;
    }
    int rank = osh_input(node, PAST)->rank;
    int64_t axis = osh_get_int(node, "axis", -2);
    return rank < 2 || axis <= -rank || axis >= rank ? 0 : (int)(axis < 0 ? axis + rank : axis);
}

// Whether `value` is an input that every call has to feed, so that a runner has its data and its shape on the host.
static bool is_required_input(const osh_model *model, const osh_value *value) {
    OSH_EACH (state, model->states)
        if (model->graph->inputs.items[state->input] == value)
            return false;
    OSH_EACH (input, model->graph->inputs)
        if (*input == value)
            return !value->initial;
    return false;
}

// Sets the source of `length` in `scatter`. Returns false unless it is a constant or a dimension of an input.
static bool find_length_source(const osh_model *model, osh_expr length, osh_scatter_state *scatter) {
    if (length && osh_is_const(length)) {
        scatter->length = osh_const_value(length);
        return true;
    }
    OSH_EACH (input, model->graph->inputs) {
        for (int dim = 0; length && dim < (*input)->rank; dim++) {
            if ((*input)->dims[dim] == length && is_required_input(model, *input)) {
                scatter->length_input = *input;
                scatter->length_dim = dim;
                return true;
            }
        }
    }
    return false;
}

// ONNX Runtime rejects a bound output that contradicts the `declared` shape.
static bool matches_declared_shape(const osh_value *past, const osh_value *declared) {
    bool matches = declared->rank < 0 || declared->rank == past->rank;
    for (int dim = 0; matches && dim < declared->rank; dim++)
        matches = !declared->dims[dim] || !osh_is_const(declared->dims[dim]) || declared->dims[dim] == past->dims[dim];
    return matches;
}

static osh_scatter_state match_scatter_state(const osh_partition *partition, osh_state state) {
    const osh_model *model = partition->model;
    const osh_value *past = model->graph->inputs.items[state.input];
    const osh_node *node = model->graph->outputs.items[state.output]->producer;
    int axis = get_scatter_axis(node);
    if (!axis || osh_input(node, PAST) != past || past->initial || past->type == OSH_STRING ||
        osh_dtype_bits(past->type) < 8 || !matches_declared_shape(past, model->declared_outputs.items[state.output]) ||
        osh_is_dim_sharded(partition->graph->inputs.items[state.input], axis) ||
        osh_is_dim_sharded(partition->graph->outputs.items[state.output], axis))
        return (osh_scatter_state){0};
    const osh_value *update = osh_input(node, UPDATE);
    osh_scatter_state scatter = {.axis = axis,
                                 .is_circular = !strcmp(osh_get_string(node, "mode", "linear"), "circular"),
                                 .indices = osh_input(node, WRITE_INDICES)};
    bool is_known = (!scatter.indices || is_required_input(model, scatter.indices)) && update->rank == past->rank &&
                    find_length_source(model, update->dims[axis], &scatter);
    return is_known ? scatter : (osh_scatter_state){0};
}

void osh_find_scatter_candidates(osh_state_analysis *analysis) {
    const osh_model *model = analysis->partition->model;
    for (int i = 0; !model->training && i < model->states.count; i++)
        analysis->scatters[i] = match_scatter_state(analysis->partition, model->states.items[i]);
}

// How the nodes of a rank's graph, and of its subgraphs, access a value.
typedef struct value_access {
    int read_count;   // of its elements
    int output_count; // as an output of the graph or of a subgraph
    bool may_be_written;
} value_access;

// ONNX Runtime never reuses the buffer of a graph's input or output. But a kernel outside the standard domain, such as
// that of PagedAttention, may write into an operand.
static bool has_read_only_inputs(const osh_node *node) {
    return !*node->domain || !strcmp(node->domain, OSH_DOMAIN) ||
           (!strcmp(node->domain, OSH_MICROSOFT) && !strcmp(node->op_type, "FusedMatMul"));
}

// Whether the outputs of `node` are known to have buffers of their own, even after ONNX Runtime's optimizations.
static bool has_separate_outputs(const osh_node *node) {
    return osh_is_op(node, "Attention") || osh_is_op(node, "MatMul") || osh_is_op(node, "Shape") ||
           osh_is_op(node, "Size") || (has_read_only_inputs(node) && !strcmp(node->op_type, "FusedMatMul"));
}

// Visits the nodes last to first, so that a write to a value counts for every value whose buffer it may share.
// `is_result_written` says whether an output of `graph` may be written. Returns whether an input of it may be.
static bool record_accesses(value_access *accesses, const osh_graph *graph, bool is_result_written) {
    OSH_EACH (output, graph->outputs) {
        accesses[(*output)->id].output_count++;
        accesses[(*output)->id].may_be_written |= is_result_written;
    }
    for (int i = graph->nodes.count - 1; i >= 0; i--) {
        const osh_node *node = graph->nodes.items[i];
        bool may_write = !has_read_only_inputs(node);
        OSH_EACH (output, node->outputs)
            may_write |= *output && accesses[(*output)->id].may_be_written && !has_separate_outputs(node);
        // A loop's body may also write what its previous iteration returned.
        OSH_EACH (attr, node->attrs)
            if (attr->kind == OSH_ATTR_GRAPH)
                may_write |= record_accesses(accesses, attr->graph, may_write || attr->graph->inputs.count);
        OSH_EACH (input, node->inputs) {
            if (*input && !osh_is_op(node, "Shape") && !osh_is_op(node, "Size")) {
                accesses[(*input)->id].read_count++;
                accesses[(*input)->id].may_be_written |= may_write;
            }
        }
    }
    bool is_input_written = false;
    OSH_EACH (input, graph->inputs)
        is_input_written |= accesses[(*input)->id].may_be_written;
    return is_input_written;
}

static const osh_value *find_by_name(const osh_values *values, const char *name) {
    OSH_EACH (value, *values)
        if (!strcmp((*value)->name, name))
            return *value;
    return NULL;
}

// The ranks reproduce the original model, so a TensorScatter from a rank's `past` to its `present` writes that rank's
// shard of the original's positions.
static bool is_scattered_in_place(const osh_scatter_state *scatter, const osh_value *past, const osh_value *present,
                                  const value_access *accesses) {
    if (!past || !present || get_scatter_axis(present->producer) != scatter->axis ||
        osh_input(present->producer, PAST) != past)
        return false;
    value_access past_access = accesses[past->id], present_access = accesses[present->id];
    return past_access.read_count == 1 && !past_access.output_count && present_access.output_count == 1 &&
           !present_access.may_be_written;
}

void osh_check_scatter_rank(osh_state_analysis *analysis, osh_arena *scratch, const osh_graph *graph) {
    const osh_model *model = analysis->partition->model;
    value_access *accesses = NULL;
    for (int i = 0; i < model->states.count; i++) {
        if (!analysis->scatters[i].axis)
            continue;
        if (!accesses) {
            accesses = OSH_NEW(scratch, value_access, osh_number(scratch, graph).values.count);
            record_accesses(accesses, graph, false);
        }
        osh_state state = model->states.items[i];
        const osh_value *past = find_by_name(&graph->inputs, model->graph->inputs.items[state.input]->name);
        const osh_value *present = find_by_name(&graph->outputs, model->declared_outputs.items[state.output]->name);
        if ((past || present) && !is_scattered_in_place(&analysis->scatters[i], past, present, accesses))
            analysis->scatters[i] = (osh_scatter_state){0};
    }
}
