// Chooses how to factor each named axis, by cutting along the likely factors and comparing the results.
#include "passes/estimate.h"
#include "passes/targets/targets.h"
#include "passes/train/train.h"

#include <math.h>

// A further axis must earn its place.
static const double CLEARLY = 0.98;

typedef struct contest {
    const osh_plan *before;
    int named_axis, size;
    osh_goal goal;
    osh_plan best, best_start; // and the best before its last cut
    double best_score;
} contest;

static osh_plan cut(const contest *at, const osh_plan *before, int size, osh_goal goal) {
    return osh_cut_axis(before, (osh_planned_axis){at->named_axis, size, goal});
}

static void note_near_miss(const osh_plan *plan, osh_outlook outlook) {
    const double within_reach = 1.25;
    osh_near_miss *known = plan->near_miss;
    double overrun = outlook.memory / plan->request->memory_limit;
    if (known && osh_mesh_ranks(&plan->mesh) == osh_mesh_ranks(&plan->request->mesh) && overrun > 1 &&
        overrun < within_reach && (!known->schedule.count || outlook.seconds < known->seconds))
        *known = (osh_near_miss){osh_schedule_of(plan), outlook.seconds, outlook.memory};
}

// Lower is better. `tensor` is asked for small ranks as much as for fast ones.
static double score(const contest *at, const osh_plan *plan) {
    const double steeply = 1e6;
    osh_plan step = osh_train(plan);
    osh_outlook outlook = osh_estimate_plan(&step);
    note_near_miss(plan, outlook);
    double room = plan->request->memory_limit * osh_mesh_ranks(&plan->request->mesh) / osh_mesh_ranks(&plan->mesh);
    double excess = room > 0 && outlook.memory > room ? steeply * outlook.memory / room : 0;
    return excess > 0 ? 1e30 * excess : outlook.seconds * (at->goal == OSH_TENSOR ? outlook.weights : 1);
}

// Cuts by `first` and then by the rest, and returns the score.
static double try_factors(contest *at, int first, osh_goal first_goal) {
    osh_plan start = cut(at, at->before, first, first_goal);
    osh_plan both = first < at->size ? cut(at, &start, at->size / first, at->goal) : start;
    double achieved = score(at, &both);
    if (achieved < CLEARLY * at->best_score) {
        at->best = both;
        at->best_start = start;
        at->best_score = achieved;
    }
    return achieved;
}

// Starts from the squarest mesh, and goes on in a direction while that helps.
static void climb(contest *at, osh_goal first_goal) {
    OSH_LIST(int) divisors = {0};
    for (int first = 2; first < at->size + (first_goal == OSH_PIPELINE); first++)
        if (at->size % first == 0)
            OSH_PUSH(at->before->model->cx->arena, &divisors, first);
    if (!divisors.count)
        return;
    int middle = divisors.count / 2;
    double at_middle = try_factors(at, divisors.items[middle], first_goal);
    for (int step = -1, moved = 0; step <= 1 && !moved; step += 2) {
        double previous = at_middle;
        for (int i = middle + step; i >= 0 && i < divisors.count; i += step, moved++) {
            double next = try_factors(at, divisors.items[i], first_goal);
            if (next >= CLEARLY * previous)
                break;
            previous = next;
        }
    }
}

// The first factor that leaves the rest of the axis within blocks of `ranks`, such as hosts; 0 if there is none.
static int count_groups(const contest *at, int ranks) {
    int block = osh_mesh_ranks(&at->before->request->mesh) / osh_mesh_ranks(&at->before->mesh), groups = block / ranks;
    return block % ranks == 0 && groups > 1 && groups < at->size && at->size % groups == 0 ? groups : 0;
}

static bool may_factor(const osh_plan *plan, int named_axis) {
    const osh_request *request = plan->request;
    osh_goal goal = request->goals[named_axis];
    if (request->annotations)
        return false;
    OSH_EACH (pin, request->pins)
        for (int dim = 0; dim < pin->rank; dim++)
            if (pin->axes[dim] >> named_axis & 1)
                return false;
    bool has_room = plan->mesh.count + request->mesh.count - named_axis < OSH_MICRO_AXIS;
    return has_room && !osh_traits_of(request->target)->one_group &&
           (goal == OSH_AUTO || goal == OSH_TENSOR || goal == OSH_SPATIAL);
}

// No pipeline is faster than its arithmetic, with the least wait for the first piece.
static double least_pipeline_seconds(const contest *at) {
    const osh_request *request = at->before->request;
    double pieces = osh_most_micro_batches(request, 2), work = osh_estimate_plan(at->before).work;
    return work / at->size / fmax(request->machine.flops, request->machine.half_flops) * (pieces + 1) / pieces;
}

// With the batch in one piece, stages take turns, which helps only to fit.
static bool may_pipeline(const contest *at) {
    const osh_request *request = at->before->request;
    for (int axis = 0; axis < request->mesh.count; axis++)
        if (request->goals[axis] == OSH_PIPELINE)
            return false;
    return at->goal == OSH_AUTO && !at->before->stages.size && !osh_traits_of(request->target)->spell &&
           (request->memory_limit > 0 ||
            (!at->before->training && osh_count_micro_batches(at->before, at->size) > 1)) &&
           least_pipeline_seconds(at) < CLEARLY * at->best_score;
}

// Tries the axis in one piece, which `flat` is, and in two. If two are better, the second may be factored in turn.
static osh_plan factor_axis(const osh_plan *before, const osh_plan *flat, int named_axis, bool is_first_factor) {
    const osh_axis_record *record = &flat->axes[before->mesh.count];
    osh_goal asked = before->request->goals[named_axis];
    contest at = {before, named_axis, flat->mesh.sizes[before->mesh.count],
                  record->goal == OSH_SPATIAL ? OSH_SPATIAL : asked, *flat};
    if (!may_factor(before, named_axis) || (at.goal == OSH_TENSOR && !record->even_sizes.count))
        return *flat;
    at.best_score = score(&at, flat);
    if (at.goal == OSH_TENSOR) {
        OSH_EACH (first, record->even_sizes)
            try_factors(&at, *first, at.goal);
    } else {
        climb(&at, at.goal);
    }
    for (int level = 0; level + 1 < before->request->machine.level_count; level++) {
        int groups = count_groups(&at, before->request->machine.levels[level].ranks);
        if (groups && at.goal != OSH_TENSOR)
            try_factors(&at, groups, at.goal);
    }
    if (is_first_factor && may_pipeline(&at))
        climb(&at, OSH_PIPELINE);
    bool was_factored = at.best.mesh.count > flat->mesh.count;
    return was_factored && at.best.mesh.sizes[flat->mesh.count] >= 4
               ? factor_axis(&at.best_start, &at.best, named_axis, false)
               : at.best;
}

static osh_plan cut_named_axis(const osh_plan *before, int named_axis, osh_goal goal) {
    osh_plan flat = osh_cut_axis(before, (osh_planned_axis){named_axis, before->request->mesh.sizes[named_axis], goal});
    return factor_axis(before, &flat, named_axis, true);
}

// Not just a stem in front of a transformer.
static bool is_convolutional(const osh_plan *plan) {
    int count = 0;
    OSH_EACH (node, plan->graph->nodes)
        count += (*node)->op->work && (*node)->op->flags & OSH_NO_EMPTY_PLANE;
    return count > 2;
}

// The search prices an exchange before every window, and bands then save most of them. So a plan that is spatial
// throughout may beat the one that it finds. So may `tensor`, since its account of reordered images is rough.
static osh_plan cut_as_asked(const osh_plan *before, int named_axis) {
    contest at = {before, named_axis, .goal = before->request->goals[named_axis]};
    osh_plan found = cut_named_axis(before, named_axis, at.goal);
    if (at.goal != OSH_AUTO || before->training || before->request->annotations || !is_convolutional(before))
        return found;
    static const osh_goal rivals[] = {OSH_SPATIAL, OSH_TENSOR};
    double best_score = score(&at, &found);
    for (int i = 0; i < OSH_COUNT(rivals); i++) {
        osh_plan rival = cut_named_axis(before, named_axis, rivals[i]);
        double achieved = score(&at, &rival);
        found = achieved < best_score ? rival : found;
        best_score = fmin(achieved, best_score);
    }
    return found;
}

osh_plan osh_cut_mesh(const osh_plan *start, const osh_schedule *schedule) {
    const osh_request *request = start->request;
    osh_plan plan = schedule ? osh_follow_schedule(start, schedule) : *start;
    for (int axis = 0; !schedule && axis < request->mesh.count; axis++) {
        if (request->mesh.sizes[axis] == 1)
            continue;
        plan = cut_as_asked(&plan, axis);
    }
    return osh_tune_micro_batches(&plan, schedule);
}

osh_schedule osh_schedule_of(const osh_plan *plan) {
    osh_schedule schedule = {plan->mesh.count};
    for (int axis = 0; axis < plan->mesh.count; axis++)
        schedule.axes[axis] =
            (osh_planned_axis){plan->axes[axis].named_axis, plan->mesh.sizes[axis], plan->axes[axis].goal};
    return schedule;
}
