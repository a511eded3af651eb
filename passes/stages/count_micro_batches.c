// Chooses how many pieces a pipeline's batch runs in. More pieces overlap better, but each reads the weights anew and
// waits for the links anew. A rough model gives the first guess, and whole plans on either side of it settle it.
#include "ir/rule.h"
#include "passes/cost.h"
#include "passes/estimate.h"

#include <math.h>

typedef OSH_LIST(int) counts;

int osh_most_micro_batches(const osh_request *request, int stages) {
    enum { EACH_STAGE = 4 };
    return request->micro_batches ? request->micro_batches : EACH_STAGE * stages;
}

// The typical batch of each data-parallel rank.
static double count_samples(const osh_plan *plan, const osh_graph *graph) {
    const osh_request *request = plan->request;
    if (!graph->inputs.count || graph->inputs.items[0]->rank < 1)
        return 1;
    osh_context *cx = plan->model->cx;
    double batch = osh_evaluate(&(osh_valuation){cx, cx->arena}, graph->inputs.items[0]->dims[0]);
    for (int axis = 0; axis < request->mesh.count; axis++)
        batch /= request->goals[axis] == OSH_DATA ? request->mesh.sizes[axis] : 1;
    return fmax(batch, 1);
}

int osh_settle_micro_batches(const osh_plan *plan, int planned) {
    const osh_request *request = plan->request;
    if (plan->training || request->micro_batches)
        return plan->training ? 1 : request->micro_batches;
    return planned > 0 ? planned
                       : (int)fmin(count_samples(plan, plan->graph), osh_most_micro_batches(request, -planned));
}

// Falling to 1: the counts that share the samples about evenly, and are not too close to each other.
static counts list_counts(const osh_plan *plan, int stages) {
    const double uneven = 0.05, apart = 0.8;
    double samples = floor(count_samples(plan, plan->model->graph));
    counts list = {0};
    if (plan->training || plan->request->micro_batches) {
        OSH_PUSH(plan->model->cx->arena, &list, osh_settle_micro_batches(plan, 1));
        return list;
    }
    for (int count = (int)fmin(samples, osh_most_micro_batches(plan->request, stages)); count > 0; count--)
        if (count * ceil(samples / count) - samples <= fmax(1, uneven * samples) &&
            (!list.count || count <= apart * list.items[list.count - 1]))
            OSH_PUSH(plan->model->cx->arena, &list, count);
    return list;
}

// The whole model, on a share of the batch.
static double piece_seconds(const osh_plan *plan, osh_valuation *at, const osh_kernels *kernels, double share) {
    double seconds = 0;
    OSH_LIST(double) parts = {0};
    OSH_EACH (node, plan->model->graph->nodes) {
        if (!osh_output(*node, 0) || osh_is_folded(kernels, *node))
            continue;
        parts.count = 0;
        for (int operand = -(*node)->outputs.count; operand < (*node)->inputs.count; operand++) {
            const osh_value *value = osh_operand(*node, operand);
            OSH_PUSH(at->arena, &parts, value && kernels->folded[value->id] ? 1 : share);
        }
        seconds += osh_node_seconds(&plan->request->machine, at, kernels, *node, share, parts.items);
    }
    return seconds;
}

// Takes the stages for equal, and the links for free.
int osh_count_micro_batches(const osh_plan *plan, int stages) {
    counts list = list_counts(plan, stages);
    if (list.count == 1)
        return list.items[0];
    const osh_graph *graph = plan->model->graph;
    osh_context *cx = plan->model->cx;
    osh_arena *scratch = osh_arena_child(cx->arena);
    osh_numbering all = osh_number(scratch, graph);
    osh_kernels kernels = osh_find_kernels(scratch, graph, &all);
    osh_valuation at = {cx, scratch};
    double batch = osh_evaluate(&at, graph->inputs.items[0]->dims[0]), samples = count_samples(plan, graph);
    double least = INFINITY;
    int best = 1;
    OSH_EACH (count, list) {
        double seconds = (*count + stages - 1) * piece_seconds(plan, &at, &kernels, ceil(samples / *count) / batch);
        best = seconds <= least ? *count : best;
        least = fmin(least, seconds);
    }
    osh_arena_free(scratch);
    return best;
}

typedef struct recut {
    osh_plan plan;
    osh_schedule schedule;
} recut;

static void cut_again(void *data) {
    recut *at = data;
    for (int axis = 0; axis < at->schedule.count; axis++)
        at->plan = osh_cut_axis(&at->plan, at->schedule.axes[axis]);
}

// Cuts the model along the axes of `like` again, with the batch in pieces from axis `first` on. False if a pin then
// cannot be met.
static bool try_count(const osh_plan *like, osh_schedule schedule, int first, int count, osh_plan *plan) {
    recut at = {osh_unsplit_plan(like), schedule};
    at.plan.memory_budget = like->memory_budget;
    at.plan.is_short_of_memory = like->is_short_of_memory;
    at.schedule.axes[first].micro_batches = count;
    if (osh_try(like->model->cx->arena, cut_again, &at))
        return false;
    *plan = at.plan;
    return true;
}

// Saved layouts may suit only the saved number of pieces. Another number is then cut after them, at the pipeline.
osh_plan osh_follow_schedule(const osh_plan *start, const osh_schedule *schedule) {
    int asked = start->request->micro_batches, early = -1, stages = -1;
    for (int axis = 0; axis < schedule->count; axis++) {
        int saved = schedule->axes[axis].micro_batches;
        early = asked && saved && saved != asked ? axis : early;
        stages = schedule->axes[axis].goal == OSH_PIPELINE ? axis : stages;
    }
    recut at = {*start, *schedule};
    if (early >= 0 && early < stages) {
        if (!osh_try(start->model->cx->arena, cut_again, &at))
            return at.plan;
        at.plan = *start;
        at.schedule.axes[early].micro_batches = 0;
        at.schedule.axes[stages].micro_batches = asked;
    }
    cut_again(&at);
    return at.plan;
}

static int asked_count(const osh_plan *plan) {
    int count = 0;
    for (int axis = 0; axis < plan->mesh.count; axis++)
        count += plan->axes[axis].micro_batches;
    return count;
}

// An axis that splits the batch gathers it again for the outputs, and the pieces could not pass that. So they are cut
// first, and the axis splits each of them.
void osh_prepare_pipeline(osh_plan *plan, osh_planned_axis *planned) {
    if (planned->micro_batches || asked_count(plan))
        return;
    int count = osh_count_micro_batches(plan, planned->size);
    if (plan->mesh.count && count == 1)
        plan->axes[0].micro_batches = 1;
    else if (!plan->mesh.count || !try_count(plan, osh_schedule_of(plan), 0, count, plan))
        planned->micro_batches = count;
}

typedef struct contest {
    osh_plan best;
    osh_outlook outlook;
    osh_schedule schedule;
} contest;

static bool is_better(osh_outlook one, osh_outlook other, double limit) {
    const double clearly = 0.995;
    if (limit > 0 && fmax(one.memory, other.memory) > limit && one.memory != other.memory)
        return one.memory < other.memory;
    return one.seconds < clearly * other.seconds;
}

static bool improves(contest *at, int first, int count) {
    osh_plan other;
    if (!try_count(&at->best, at->schedule, first, count, &other))
        return false;
    if (other.why_one_piece) { // the same plan as that of one piece, with the reason
        at->best = !first && !at->best.micro_batches ? other : at->best;
        return false;
    }
    osh_outlook outlook = osh_estimate_plan(&other);
    if (!is_better(outlook, at->outlook, other.request->memory_limit))
        return false;
    *at = (contest){other, outlook, at->schedule};
    return true;
}

// Goes on in a direction while that helps. An uneven count may be a dip, so it is stepped over.
static void climb(contest *at, counts list) {
    int from = 0, guess = asked_count(&at->best), samples = (int)count_samples(&at->best, at->best.model->graph);
    while (from + 1 < list.count && list.items[from] != guess)
        from++;
    for (int step = 1; step >= -1 && asked_count(&at->best) == guess; step -= 2)
        for (int i = from + step; i >= 0 && i < list.count && !at->best.why_one_piece; i += step)
            if (!improves(at, 0, list.items[i]) && samples % list.items[i] == 0)
                break;
}

osh_plan osh_tune_micro_batches(const osh_plan *plan, const osh_schedule *schedule) {
    bool is_settled = !plan->stages.size || plan->training || plan->why_one_piece;
    for (int axis = 0; schedule && axis < schedule->count; axis++)
        is_settled |= schedule->axes[axis].micro_batches != 0;
    if (is_settled)
        return *plan;
    counts list = list_counts(plan, plan->stages.size);
    // Outputs that stay split along the batch must be so before it is cut into pieces.
    bool may_cut_late = plan->stages.index && (plan->request->split_io || plan->model->states.count);
    if (list.count == 1 && !(may_cut_late && plan->micro_batches))
        return *plan;
    contest at = {*plan, osh_estimate_plan(plan), schedule ? *schedule : osh_schedule_of(plan)};
    climb(&at, list);
    if (may_cut_late && list.items[0] > 1 && !at.best.why_one_piece)
        improves(&at, plan->stages.index, at.best.micro_batches ? at.best.micro_batches : list.items[0]);
    // In one piece they stay split too, so that may be best however far off the climb ended.
    if (may_cut_late && list.count > 1 && at.best.micro_batches)
        improves(&at, 0, 1);
    return at.best;
}
