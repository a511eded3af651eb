// The passes, in order.
#include "ir/infer.h"
#include "ir/verify.h"
#include "passes/cut.h"
#include "passes/train/train.h"

static void check(const osh_plan *plan, const char *pass) {
    if (plan->request->check_ir)
        osh_verify_graph(plan->model->cx, plan->graph, pass);
}

osh_plan osh_unsplit_plan(const osh_plan *plan) {
    return (osh_plan){plan->request, plan->model, .graph = plan->model->graph};
}

static osh_cutter start_cut(const osh_plan *plan, osh_axis axis, int named_axis, osh_goal goal) {
    osh_context *cx = plan->model->cx;
    osh_arena *scratch = osh_arena_child(cx->arena);
    const osh_request *request = plan->request;
    osh_cutter cutter = {cx,
                         scratch,
                         plan,
                         axis,
                         named_axis,
                         0,
                         goal,
                         request->split_io,
                         request->split_io,
                         !request->whole_io,
                         .typical = {cx, scratch}};
    for (int earlier = 0; earlier < plan->mesh.count; earlier++)
        cutter.siblings |= (unsigned)(plan->axes[earlier].named_axis == named_axis) << earlier;
    return cutter;
}

static osh_graph *cut(osh_cutter *cutter, osh_axis_record *record) {
    if (cutter->goal == OSH_PIPELINE)
        return osh_cut_stages(cutter, record);
    osh_survey(cutter);
    osh_generate_strategies(cutter);
    osh_search_strategies(cutter, record);
    return osh_localize(cutter);
}

static osh_graph *end_cut(osh_cutter *cutter, osh_graph *graph) {
    osh_arena_free(cutter->scratch);
    osh_remove_dead(cutter->cx, graph);
    return graph;
}

// Micro-batches are a data-parallel axis that runs through time.
static void cut_micro_batches(osh_plan *plan, int count) {
    osh_cutter cutter = start_cut(plan, (osh_axis){OSH_MICRO_AXIS, count}, OSH_MICRO_AXIS, OSH_DATA);
    cutter.inputs_stay = cutter.state_stays = false;
    cutter.outputs_stay = true;
    osh_adopt_micro_batches(plan, end_cut(&cutter, cut(&cutter, &(osh_axis_record){0})), cutter.axis);
}

// An early axis assumes that the later ones divide what it leaves, and that earlier stages share it out.
static double usage_limit(const osh_plan *plan, osh_planned_axis planned) {
    const osh_request *request = plan->request;
    double limit =
        plan->memory_budget * request->mesh.sizes[planned.named_axis] / planned.size * OSH_MAX(plan->stages.size, 1);
    for (int axis = 0; axis < plan->mesh.count; axis++)
        limit /= plan->axes[axis].named_axis == planned.named_axis ? plan->mesh.sizes[axis] : 1;
    for (int later = planned.named_axis + 1; later < request->mesh.count; later++)
        limit *= request->goals[later] == OSH_DATA ? 1 : request->mesh.sizes[later];
    return limit;
}

osh_cutter osh_begin_axis(osh_plan *plan, osh_planned_axis planned) {
    osh_axis axis = {plan->mesh.count, planned.size};
    if (planned.goal == OSH_PIPELINE && plan->stages.size)
        osh_fail(plan->model->cx->arena, "only one mesh axis can be a pipeline");
    int micro_batches = planned.micro_batches ? osh_settle_micro_batches(plan, planned.micro_batches) : 0;
    if (micro_batches > 1)
        cut_micro_batches(plan, micro_batches);
    osh_cutter cutter = start_cut(plan, axis, planned.named_axis, planned.goal);
    cutter.saved_layouts = planned.layouts;
    cutter.saved_choices = planned.choices;
    cutter.usage_limit = usage_limit(plan, planned);
    plan->axes[axis.index] = (osh_axis_record){planned.named_axis, planned.goal, .micro_batches = micro_batches};
    return cutter;
}

void osh_end_axis(osh_plan *plan, osh_cutter *cutter, osh_graph *graph) {
    osh_axis axis = cutter->axis;
    plan->graph = end_cut(cutter, graph);
    plan->stages = cutter->goal == OSH_PIPELINE ? axis : plan->stages;
    plan->mesh.sizes[axis.index] = axis.size;
    plan->mesh.names[plan->mesh.count++] = plan->request->mesh.names[cutter->named_axis];
    check(plan, "localizing");
    if (axis.index)
        osh_merge_collectives(plan->model->cx, plan->graph);
    check(plan, "merging collectives");
}

osh_plan osh_cut_axis(const osh_plan *before, osh_planned_axis planned) {
    osh_plan plan = *before;
    if (planned.goal == OSH_PIPELINE)
        osh_prepare_pipeline(&plan, &planned);
    osh_cutter cutter = osh_begin_axis(&plan, planned);
    osh_end_axis(&plan, &cutter, cut(&cutter, &plan.axes[cutter.axis.index]));
    return plan;
}

static void infer_shapes(osh_plan *plan) {
    osh_remove_dead(plan->model->cx, plan->graph);
    osh_infer_graph(plan->model->cx, plan->graph, false);
    osh_remove_dead(plan->model->cx, plan->graph);
}

// The model is settled once this has run.
static void apply_request(osh_plan *plan) {
    osh_model *model = (osh_model *)plan->model;
    if (plan->request->training.enabled)
        plan->training = osh_prepare_training(model, plan->request);
    osh_apply_request(model, plan->request);
}

static void partition(osh_plan *plan) {
    *plan = plan->request->memory_limit > 0 ? osh_cut_to_fit(plan) : osh_cut_mesh(plan, plan->request->saved);
}

static void backward(osh_plan *plan) {
    *plan = osh_train(plan);
}

static void number_collectives(osh_plan *plan) {
    osh_number_collectives(plan->model->cx, plan->graph, &plan->mesh);
    osh_add_finite_checks(plan->model->cx, plan->graph);
}

const osh_pass osh_pipeline[] = {
    {"infer-shapes", "type every value with symbolic sizes, and work out the arithmetic on them", infer_shapes},
    {"apply-request", "find the state, the pinned tensors, the typical sizes and the weights to train", apply_request},
    {"partition", "cut the graph along every mesh axis, in the best factors that fit the memory limit", partition},
    {"backward", "with --train: insert the mirrors, and add the gradients and the optimiser", backward},
    {"number-collectives", "give each collective its id and its group of ranks", number_collectives},
    {0},
};

void osh_run_pass(const osh_pass *pass, osh_plan *plan) {
    pass->run(plan);
    check(plan, pass->name);
}
