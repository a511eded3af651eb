// The training passes in order, and the model that describes their result.
#include "passes/train/train.h"

#include "ir/clone.h"
#include "support/text.h"

int osh_stage_of(const osh_value *value) {
    for (const osh_step *step = value->steps; step; step = step->previous)
        if (step->layout.kind == OSH_ON)
            return step->layout.coord;
    return -1;
}

void osh_add_training_output(osh_trainer *trainer, osh_value *value, const char *name, const osh_step *steps) {
    osh_builder *builder = &trainer->builder;
    osh_value *output =
        osh_finish_as(builder, OSH_DRAFT(builder, "Identity", value), value->type, value->rank, value->dims);
    output->name = name;
    output->steps = steps;
    OSH_PUSH(trainer->cx->arena, &builder->graph->outputs, output);
}

// Gives the graph a copy of its own of each weight that changes, so that it can become an input.
static void own_weights(osh_context *cx, osh_values *uses, osh_map *sources, osh_map *copies) {
    OSH_EACH (use, *uses) {
        if (!*use || !(*use)->role)
            continue;
        const char *name = (*use)->original->name;
        void **source = osh_name_slot(cx->arena, sources, name), **copy = osh_name_slot(cx->arena, copies, name);
        if (*source && *source != *use)
            osh_fail(cx->arena, "cannot train: the plan stores weight '%s' in two layouts", name);
        *source = *use;
        *use = *copy = *copy ? *copy : osh_value_copy(cx, *use);
    }
}

static osh_parameters find_parameters(osh_context *cx, const osh_values *weights, const osh_map *copies) {
    osh_parameters found = {0};
    OSH_EACH (weight, *weights) {
        osh_value *held = osh_name_get(copies, (*weight)->name);
        if (!held)
            osh_fail(cx->arena, "cannot train: the plan does not keep weight '%s' as it is; --freeze it",
                     (*weight)->name);
        OSH_PUSH(cx->arena, &found, (osh_parameter){*weight, held});
    }
    return found;
}

static void take_statistic(osh_trainer *trainer, osh_parameter *statistic, osh_value *next) {
    int from = osh_stage_of(next), to = osh_stage_of(statistic->held);
    for (const osh_step *step = next->steps; step; step = step->previous)
        if (step->layout.kind != OSH_ON)
            osh_fail(trainer->cx->arena,
                     "cannot train: the running statistic '%s' must stay whole, so leave out --split-io",
                     statistic->whole->name);
    statistic->next = from == to ? next : osh_emit_transfer(&trainer->builder, next, trainer->stages, from, to);
}

static osh_trainer start(const osh_plan *plan, const osh_graph *forward, const osh_mesh *mesh) {
    osh_context *cx = plan->model->cx;
    osh_graph *graph = osh_graph_clone(cx, forward);
    osh_map sources = {0}, copies = {0};
    osh_numbering all = osh_number(cx->arena, graph);
    own_weights(cx, &graph->outputs, &sources, &copies);
    OSH_EACH (node, all.nodes) {
        own_weights(cx, &(*node)->inputs, &sources, &copies);
        OSH_EACH (attr, (*node)->attrs)
            if (attr->kind == OSH_ATTR_GRAPH)
                own_weights(cx, &attr->graph->outputs, &sources, &copies);
    }
    osh_trainer trainer = {cx,
                           &plan->request->training,
                           plan->training,
                           mesh,
                           mesh->count ? plan->stages : (osh_axis){0},
                           {cx, graph},
                           find_parameters(cx, &plan->training->trained, &copies),
                           find_parameters(cx, &plan->training->tracked, &copies)};
    trainer.mesh_axes = ((1U << mesh->count) - 1) & (trainer.stages.size ? ~(1U << trainer.stages.index) : ~0U);
    graph->outputs.count -= trainer.tracked.count;
    for (int i = 0; i < trainer.tracked.count; i++)
        take_statistic(&trainer, &trainer.tracked.items[i], graph->outputs.items[graph->outputs.count + i]);
    return trainer;
}

static void output_gradients(osh_trainer *trainer) {
    osh_sum_gradients(&trainer->builder, trainer->trained.items, trainer->trained.count);
    OSH_EACH (parameter, trainer->trained) {
        const osh_value *held = parameter->held;
        osh_value *gradient = parameter->gradient
                                  ? osh_emit_cast(&trainer->builder, parameter->gradient, held->type)
                                  : osh_emit_fill(&trainer->builder, held->type, 0, held->rank, held->dims);
        osh_add_training_output(trainer, gradient, osh_format(trainer->cx->arena, "%s.grad", held->name), held->steps);
    }
}

static osh_trainer train_graph(const osh_plan *plan, const osh_graph *forward, const osh_mesh *mesh) {
    osh_trainer trainer = start(plan, forward, mesh);
    osh_insert_mirrors(&trainer);
    osh_backward(&trainer);
    if (trainer.request->optimizer)
        osh_append_update(&trainer);
    else
        output_gradients(&trainer);
    osh_remove_dead(trainer.cx, trainer.builder.graph);
    return trainer;
}

static void claim_name(osh_arena *arena, osh_map *names, const char *name, bool added) {
    void **slot = osh_name_slot(arena, names, name);
    if (*slot && added)
        osh_fail(arena, "cannot train: two tensors would be named '%s'", name);
    *slot = (void *)name;
}

// The model's training step on one rank.
static osh_model *train_model(const osh_plan *plan) {
    const osh_model *forward = plan->model;
    osh_arena *arena = forward->cx->arena;
    osh_trainer whole = train_graph(plan, forward->graph, &(osh_mesh){0});
    osh_model *model = OSH_COPY(arena, osh_model, forward, 1);
    osh_map names = {0};
    model->graph = whole.builder.graph;
    const osh_training_request *request = whole.request;
    osh_training_note note = {forward->graph->inputs.count, forward->declared_outputs.count, plan->training->loss,
                              request->options.count, request->options.items};
    model->training = OSH_COPY(arena, osh_training_note, &note, 1);
    model->states.capacity = model->states.count;
    model->declared_outputs.capacity = model->declared_outputs.count;
    OSH_EACH (state, whole.states)
        OSH_PUSH(arena, &model->states, *state);
    osh_numbering all = osh_number(arena, forward->graph);
    OSH_EACH (value, all.values) // `merge` would take a moment for the frozen weight of the same name
        if ((*value)->weight && (*value)->name && !(*value)->role)
            claim_name(arena, &names, (*value)->name, false);
    OSH_EACH (output, forward->declared_outputs)
        claim_name(arena, &names, (*output)->name, false);
    for (int i = 0; i < model->graph->inputs.count; i++)
        claim_name(arena, &names, model->graph->inputs.items[i]->name, i >= forward->graph->inputs.count);
    for (int i = model->declared_outputs.count; i < model->graph->outputs.count; i++) {
        claim_name(arena, &names, model->graph->outputs.items[i]->name, true);
        OSH_PUSH(arena, &model->declared_outputs, osh_value_copy(model->cx, model->graph->outputs.items[i]));
    }
    return model;
}

osh_plan osh_train(const osh_plan *forward) {
    osh_plan plan = *forward;
    if (!plan.training)
        return plan;
    plan.model = train_model(forward);
    plan.graph = train_graph(forward, forward->graph, &forward->mesh).builder.graph;
    if (plan.graph->outputs.count != plan.model->graph->outputs.count)
        osh_fail(plan.model->cx->arena, "internal error: splitting changed which weights have a gradient");
    return plan;
}
