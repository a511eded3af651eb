#include "loaders/write/state_analysis.h"

#include "ir/ops/graph_capture.h"
#include "support/text.h"

#include <string.h>

static const char *find_copied_state(const osh_state_analysis *analysis) {
    const osh_model *model = analysis->partition->model;
    for (int i = 0; i < model->states.count; i++)
        if (!analysis->in_place[i].is_in_place && !analysis->scatters[i].axis)
            return osh_format(analysis->arena, "state '%s' is not updated in place",
                              model->graph->inputs.items[model->states.items[i].input]->name);
    return NULL;
}

osh_state_analysis osh_begin_state_analysis(osh_arena *arena, const osh_partition *partition) {
    const osh_model *model = partition->model;
    osh_state_analysis analysis = {.partition = partition,
                                   .arena = arena,
                                   .updates = osh_classify_state_updates(arena, model),
                                   .in_place = OSH_NEW(arena, osh_in_place_state, model->states.count),
                                   .scatters = OSH_NEW(arena, osh_scatter_state, model->states.count),
                                   .has_cuda_graph = !strcmp(partition->target, "onnxshard")};
    if (!analysis.has_cuda_graph)
        return analysis;
    osh_find_in_place_candidates(&analysis);
    osh_find_scatter_candidates(&analysis);
    analysis.cuda_graph_obstacle =
        model->training ? "the model is a training step (--train)" : find_copied_state(&analysis);
    if (!analysis.cuda_graph_obstacle)
        analysis.cuda_graph_obstacle = osh_find_capture_obstacle(arena, model->graph, false);
    return analysis;
}

void osh_analyze_rank_state(osh_state_analysis *analysis, osh_arena *scratch, const osh_graph *graph) {
    if (analysis->kv_cache.mask)
        osh_check_in_place_rank(analysis, scratch, graph);
    osh_check_scatter_rank(analysis, scratch, graph);
    if (analysis->has_cuda_graph && !analysis->cuda_graph_obstacle)
        analysis->cuda_graph_obstacle = osh_find_capture_obstacle(analysis->arena, graph, true);
}

void osh_finish_state_analysis(osh_state_analysis *analysis, const bool *has_size_input) {
    if (analysis->kv_cache.mask)
        osh_resolve_in_place_states(analysis, has_size_input);
    if (analysis->has_cuda_graph && !analysis->cuda_graph_obstacle)
        analysis->cuda_graph_obstacle = find_copied_state(analysis);
    if (analysis->kv_cache.mask && !analysis->cuda_graph_obstacle)
        analysis->cuda_graph_obstacle = osh_find_padding_obstacle(analysis);
}
