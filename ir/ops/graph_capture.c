#include "ir/ops/graph_capture.h"

#include "ir/ops/attention_cache.h"
#include "support/text.h"

#include <string.h>

static bool contains_name(const char *const *names, int name_count, const char *name) {
    for (int i = 0; i < name_count; i++)
        if (!strcmp(names[i], name))
            return true;
    return false;
}

// Returns the predicate of a sentence whose subject is `node`, or NULL.
static const char *find_operator_obstacle(const osh_node *node) {
    static const char *const known_domains[] = {"", OSH_MICROSOFT, OSH_DOMAIN, "ai.onnx.ml"};
    // ONNX Runtime's operators that have no row in the operator table.
    static const char *const random_operators[] = {"BiasDropout", "BitmaskBiasDropout", "BitmaskDropout"};
    static const char *const opaque_operators[] = {"EPContext", "Snpe"};
    OSH_EACH (attr, node->attrs)
        if (attr->kind == OSH_ATTR_GRAPH)
            return "has a subgraph";
    if (!contains_name(known_domains, OSH_COUNT(known_domains), node->domain))
        return "is an operator of a custom domain";
    if (node->op->flags & OSH_RANDOM ||
        (*node->domain && contains_name(random_operators, OSH_COUNT(random_operators), node->op_type)))
        return "generates random numbers";
    if (*node->domain && contains_name(opaque_operators, OSH_COUNT(opaque_operators), node->op_type))
        return "runs a precompiled model";
    if (*node->domain && !strcmp(node->op_type, "FusedConv") && !osh_input(node, 2))
        return "reallocates its zero bias when a shape changes";
    return NULL;
}

static bool is_numeric_tensor(const osh_value *value) {
    return value->type != OSH_UNTYPED && value->type != OSH_STRING;
}

static bool has_data_dependent_size(const osh_value *value) {
    for (uint32_t dims = value->binds; dims; dims &= dims - 1)
        if (!osh_as_symbol(value->dims[__builtin_ctz(dims)])->abbreviates)
            return true;
    return false;
}

// Such a node's output shapes follow from those of the model's inputs even in the forms that inference does not cover.
static bool is_attention_with_known_length(const osh_node *node) {
    osh_in_place_attention attention;
    if (!osh_match_in_place_attention(node, &attention))
        return false;
    return osh_input(node, attention.total_length_index)->contents;
}

// Returns the predicate of a sentence whose subject is `node`, or NULL.
static const char *find_operand_obstacle(const osh_node *node, bool is_rank_graph) {
    OSH_EACH (input, node->inputs)
        if (*input && !is_numeric_tensor(*input))
            return "has an input that is not known to be a numeric tensor";
    OSH_EACH (output, node->outputs) {
        if (*output && !is_numeric_tensor(*output))
            return "has an output that is not known to be a numeric tensor";
        if (*output && !is_rank_graph && ((*output)->rank < 0 || has_data_dependent_size(*output)) &&
            !is_attention_with_known_length(node))
            return "has an output whose shape is not determined by the shapes of the model's inputs";
    }
    return NULL;
}

const char *osh_find_capture_obstacle(osh_arena *arena, const osh_graph *graph, bool is_rank_graph) {
    OSH_EACH (input, graph->inputs)
        if (!is_numeric_tensor(*input))
            return osh_format(arena, "input '%s' is not a numeric tensor", (*input)->name);
    OSH_EACH (node, graph->nodes) {
        const char *obstacle = find_operator_obstacle(*node);
        obstacle = obstacle ? obstacle : find_operand_obstacle(*node, is_rank_graph);
        if (obstacle)
            return osh_format(arena, "%s %s", osh_node_label(*node), obstacle);
    }
    return NULL;
}
