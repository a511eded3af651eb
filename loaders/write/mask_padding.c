// Proves that padding the attention mask with zeros changes no output, so that its shape can stay fixed between steps.
#include "ir/ops/attention_cache.h"
#include "ir/ops/length_patterns.h"
#include "loaders/write/state_analysis.h"
#include "support/text.h"

typedef struct symbol_search {
    const osh_symbol *symbol;
    bool is_found;
} symbol_search;

static void match_symbol(const osh_symbol *symbol, void *data) {
    symbol_search *search = data;
    search->is_found |= symbol == search->symbol;
}

// Whether the shape or the known contents of `value` depend on dimension 1 of `mask`.
static bool depends_on_length(const osh_value *value, const osh_value *mask) {
    symbol_search search = {osh_as_symbol(mask->dims[1])};
    osh_visit_sizes(value, search.symbol->index, match_symbol, &search);
    return search.is_found;
}

// Whether input `input_index` of `node` depends on the length of `mask` in a way that padding may change.
static bool is_padding_visible(const osh_node *node, int input_index, const osh_value *mask, bool is_in_place) {
    const osh_value *input = osh_input(node, input_index);
    osh_in_place_attention attention;
    if (!input || !depends_on_length(input, mask))
        return false;
    if (osh_skip_integer_copies(input) == mask)
        return input_index != 0 || (!osh_is_row_sum(node) && osh_skip_integer_copies(osh_output(node, 0)) != mask);
    return !is_in_place || !osh_match_in_place_attention(node, &attention) ||
           input_index != attention.total_length_index;
}

static const char *find_boundary_obstacle(const osh_state_analysis *analysis) {
    const osh_model *model = analysis->partition->model;
    const osh_value *mask = analysis->kv_cache.mask;
    for (int i = 0; i < model->graph->inputs.count; i++) {
        const osh_value *input = model->graph->inputs.items[i];
        if (input != mask && depends_on_length(input, mask))
            return osh_format(analysis->arena, "input '%s' shares dimension 1 of '%s'", input->name, mask->name);
        if (input == mask &&
            (mask->dims[0] == mask->dims[1] || osh_is_dim_sharded(analysis->partition->graph->inputs.items[i], 1)))
            return osh_format(analysis->arena, "dimension 1 of '%s' is sharded or is also its batch size", mask->name);
    }
    bool *is_state = OSH_NEW(analysis->arena, bool, model->graph->outputs.count);
    OSH_EACH (state, model->states)
        is_state[state->output] = true;
    for (int i = 0; i < model->declared_outputs.count; i++)
        if (!is_state[i] && depends_on_length(model->graph->outputs.items[i], mask))
            return osh_format(analysis->arena, "output '%s' depends on dimension 1 of '%s'",
                              model->declared_outputs.items[i]->name, mask->name);
    return NULL;
}

// The graph has no subgraphs, and every state pair is in place.
const char *osh_find_padding_obstacle(const osh_state_analysis *analysis) {
    const osh_model *model = analysis->partition->model;
    const osh_value *mask = analysis->kv_cache.mask;
    bool *is_in_place = OSH_NEW(analysis->arena, bool, osh_number(analysis->arena, model->graph).nodes.count);
    for (int i = 0; i < model->states.count; i++)
        is_in_place[analysis->in_place[i].node->id] = true;
    OSH_EACH (node, model->graph->nodes)
        for (int i = 0; i < (*node)->inputs.count; i++)
            if (is_padding_visible(*node, i, mask, is_in_place[(*node)->id]))
                return osh_format(analysis->arena, "input %d of %s would change if '%s' were padded", i,
                                  osh_node_label(*node), mask->name);
    return find_boundary_obstacle(analysis);
}
