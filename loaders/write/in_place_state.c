// Finds the state pairs for which one buffer with spare capacity may be bound as both the input and the output.
#include "ir/ops/attention_cache.h"
#include "ir/ops/length_patterns.h"
#include "loaders/write/state_analysis.h"

static const osh_value *get_state_input(const osh_model *model, int state_index) {
    return model->graph->inputs.items[model->states.items[state_index].input];
}

// Returns the symbol of the append axis of an input, or NULL.
static const osh_symbol *get_past_length(const osh_state_analysis *analysis, int state_index) {
    int axis = analysis->updates[state_index].append_axis;
    return axis < 0 ? NULL : osh_as_symbol(get_state_input(analysis->partition->model, state_index)->dims[axis]);
}

// Whether the rank files leave the length of the input and of the output dynamic and unsharded.
static bool has_free_length(const osh_state_analysis *analysis, int state_index) {
    const osh_partition *partition = analysis->partition;
    osh_state state = partition->model->states.items[state_index];
    int axis = analysis->updates[state_index].append_axis;
    if (!get_past_length(analysis, state_index) || get_state_input(partition->model, state_index)->initial)
        return false;
    const osh_value *declared = partition->model->declared_outputs.items[state.output];
    return !(axis < declared->rank && declared->dims[axis] && osh_is_const(declared->dims[axis])) &&
           !osh_is_dim_sharded(partition->graph->inputs.items[state.input], axis) &&
           !osh_is_dim_sharded(partition->graph->outputs.items[state.output], axis);
}

// Fills in the inputs that determine the lengths of `node`. `state_by_id` is 1 + the index of a state input, else 0.
static bool find_length_inputs(const osh_model *model, const int *state_by_id, const osh_node *node,
                               const osh_in_place_attention *attention, osh_kv_cache *kv_cache) {
    const osh_value *mask = osh_find_summed_mask(attention->last_positions);
    const osh_value *total = osh_input(node, attention->total_length_index);
    if (!mask || !total->contents || total->contents[0] != mask->dims[1] || mask->dims[1] == attention->query_length)
        return false;
    *kv_cache = (osh_kv_cache){0};
    OSH_EACH (input, model->graph->inputs) {
        if (state_by_id[(*input)->id] || (*input)->initial)
            continue;
        if (*input == mask)
            kv_cache->mask = mask;
        for (int dim = 0; *input != mask && !kv_cache->tokens && dim < (*input)->rank; dim++) {
            if ((*input)->dims[dim] == attention->query_length && (dim == 1 || !osh_is_const((*input)->dims[dim]))) {
                kv_cache->tokens = *input;
                kv_cache->token_dim = dim;
            }
        }
    }
    return kv_cache->mask && kv_cache->tokens;
}

static void add_candidate(osh_state_analysis *analysis, const int *state_by_id, const osh_node *node) {
    const osh_model *model = analysis->partition->model;
    osh_in_place_attention attention;
    osh_kv_cache kv_cache;
    if (!osh_match_in_place_attention(node, &attention))
        return;
    int pair[2];
    for (int i = 0; i < 2; i++) {
        pair[i] = state_by_id[attention.past[i]->id] - 1;
        if (pair[i] < 0 || model->graph->outputs.items[model->states.items[pair[i]].output] != attention.present[i] ||
            !has_free_length(analysis, pair[i]))
            return;
    }
    if (!find_length_inputs(model, state_by_id, node, &attention, &kv_cache))
        return;
    if (!analysis->kv_cache.mask)
        analysis->kv_cache = kv_cache;
    if (kv_cache.mask != analysis->kv_cache.mask || kv_cache.tokens != analysis->kv_cache.tokens ||
        kv_cache.token_dim != analysis->kv_cache.token_dim)
        return;
    for (int i = 0; i < 2; i++)
        analysis->in_place[pair[i]] = (osh_in_place_state){true, node, pair[!i]};
}

void osh_find_in_place_candidates(osh_state_analysis *analysis) {
    const osh_model *model = analysis->partition->model;
    if (!model->states.count || model->training)
        return;
    int *state_by_id = OSH_NEW(analysis->arena, int, osh_number(analysis->arena, model->graph).values.count);
    for (int i = 0; i < model->states.count; i++)
        state_by_id[get_state_input(model, i)->id] = i + 1;
    OSH_EACH (node, model->graph->nodes)
        add_candidate(analysis, state_by_id, *node);
}

// Returns whether the state pair was in place.
static bool reject_state(const osh_state_analysis *analysis, int state_index) {
    osh_in_place_state *state = &analysis->in_place[state_index];
    if (!state->is_in_place)
        return false;
    state->is_in_place = analysis->in_place[state->partner].is_in_place = false;
    return true;
}

// Returns the body in which an empty-shard guard runs its attention node, or NULL for any other `node`. A candidate's
// node is in the top graph of the original, so in a rank's graph only such a guard puts it in a body without inputs.
static const osh_graph *find_guarded_body(const osh_node *node) {
    osh_in_place_attention attention;
    OSH_EACH (attr, node->attrs) {
        const osh_graph *body = attr->kind == OSH_ATTR_GRAPH && !node->loaded ? attr->graph : NULL;
        if (body && !body->inputs.count && body->outputs.count == node->outputs.count && body->outputs.count &&
            osh_match_in_place_attention(body->outputs.items[0]->producer, &attention))
            return body;
    }
    return NULL;
}

typedef struct use_counter {
    int *use_counts;        // by id
    const int *append_axes; // by id, of the caches
} use_counter;

// `node` is NULL for the outputs of a graph. Reading a size other than the append axis is not a use of a cache.
static void count_uses(const use_counter *counter, const osh_node *node, const osh_values *values) {
    for (int i = 0; i < values->count; i++) {
        const osh_value *value = values->items[i], *source = osh_find_shape_source(value);
        if (source && (!node || osh_may_read_dimension(node, i, counter->append_axes[source->id])))
            counter->use_counts[source->id]++;
        if (value && !(node && osh_find_shape_source(osh_output(node, 0))))
            counter->use_counts[value->id]++;
    }
}

// The other body of a guard is skipped: it reads the capacity only to shape outputs that have no elements.
static void count_graph_uses(const use_counter *counter, const osh_graph *graph) {
    OSH_EACH (node, graph->nodes) {
        const osh_graph *guarded_body = find_guarded_body(*node);
        count_uses(counter, *node, &(*node)->inputs);
        OSH_EACH (attr, (*node)->attrs)
            if (attr->kind == OSH_ATTR_GRAPH && (!guarded_body || attr->graph == guarded_body))
                count_graph_uses(counter, attr->graph);
    }
    count_uses(counter, NULL, &graph->outputs);
}

static bool is_updated_in_place(const osh_value *input, const osh_value *output, const int *use_counts) {
    if (!input || !output || !output->producer || use_counts[input->id] != 1 || use_counts[output->id] != 1)
        return false;
    const osh_node *producer = output->producer;
    const osh_graph *guarded_body = find_guarded_body(producer);
    for (int i = 0; guarded_body && i < producer->outputs.count; i++)
        if (osh_output(producer, i) == output)
            return is_updated_in_place(input, guarded_body->outputs.items[i], use_counts);
    osh_in_place_attention attention;
    return osh_match_in_place_attention(producer, &attention) &&
           ((attention.past[0] == input && attention.present[0] == output) ||
            (attention.past[1] == input && attention.present[1] == output));
}

static osh_map index_by_name(osh_arena *arena, const osh_values *values) {
    osh_map by_name = {0};
    OSH_EACH (value, *values)
        *osh_name_slot(arena, &by_name, (*value)->name) = *value;
    return by_name;
}

void osh_check_in_place_rank(osh_state_analysis *analysis, osh_arena *scratch, const osh_graph *graph) {
    const osh_model *model = analysis->partition->model;
    int value_count = osh_number(scratch, graph).values.count, *append_axes = OSH_NEW(scratch, int, value_count);
    osh_map inputs = index_by_name(scratch, &graph->inputs), outputs = index_by_name(scratch, &graph->outputs);
    for (int i = 0; i < model->states.count; i++) {
        const osh_value *input = osh_name_get(&inputs, get_state_input(model, i)->name);
        if (input)
            append_axes[input->id] = analysis->updates[i].append_axis;
    }
    use_counter counter = {OSH_NEW(scratch, int, value_count), append_axes};
    count_graph_uses(&counter, graph);
    bool has_candidate = false;
    for (int i = 0; i < model->states.count; i++) {
        const osh_value *input = osh_name_get(&inputs, get_state_input(model, i)->name);
        const osh_value *output =
            osh_name_get(&outputs, model->declared_outputs.items[model->states.items[i].output]->name);
        if ((input || output) && !is_updated_in_place(input, output, counter.use_counts))
            reject_state(analysis, i);
        has_candidate |= analysis->in_place[i].is_in_place;
    }
    if (!has_candidate)
        analysis->kv_cache = (osh_kv_cache){0};
}

// Rejects each cache whose length is a symbol that must also have its logical value: as a size that a rank is fed, or
// as a dimension of another input. Returns whether it rejected any.
static bool reject_shared_lengths(const osh_state_analysis *analysis, const bool *has_size_input) {
    const osh_model *model = analysis->partition->model;
    const osh_values *inputs = &model->graph->inputs;
    bool *is_shared = OSH_NEW(analysis->arena, bool, model->cx->symbols.count), has_rejected = false;
    uint32_t *capacity_dims = OSH_NEW(analysis->arena, uint32_t, inputs->count);
    for (int i = 0; i < model->states.count; i++)
        if (analysis->in_place[i].is_in_place)
            capacity_dims[model->states.items[i].input] = 1U << analysis->updates[i].append_axis;
    for (int i = 0; i < inputs->count; i++) {
        for (int dim = 0; dim < inputs->items[i]->rank; dim++) {
            const osh_symbol *symbol = osh_as_symbol(inputs->items[i]->dims[dim]);
            if (symbol && !(capacity_dims[i] >> dim & 1))
                is_shared[symbol->index] = true;
        }
    }
    for (int i = 0; i < model->states.count; i++) {
        const osh_symbol *length = get_past_length(analysis, i);
        if (length && (is_shared[length->index] || has_size_input[length->index]))
            has_rejected |= reject_state(analysis, i);
    }
    return has_rejected;
}

void osh_resolve_in_place_states(osh_state_analysis *analysis, const bool *has_size_input) {
    while (reject_shared_lengths(analysis, has_size_input))
        continue;
    osh_kv_cache kv_cache = analysis->kv_cache;
    kv_cache.max_length = INT64_MAX;
    analysis->kv_cache = (osh_kv_cache){0};
    for (int i = 0; i < analysis->partition->model->states.count; i++) {
        osh_in_place_attention attention;
        if (analysis->in_place[i].is_in_place && osh_match_in_place_attention(analysis->in_place[i].node, &attention)) {
            kv_cache.max_length = OSH_MIN(kv_cache.max_length, attention.max_length);
            analysis->kv_cache = kv_cache;
        }
    }
}
