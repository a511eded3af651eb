// Meets a memory limit. The solver's own account of memory is approximate and sees one axis, so each try is measured
// by liveness on the final graph, and the solver's budget is moved until the measure fits.
#include "passes/estimate.h"
#include "passes/train/train.h"
#include "support/text.h"

#include <math.h>

enum { MOST_TRIES = 5, MOST_RANKS_SUGGESTED = 1024, MOST_SIZES_SCANNED = 24 };
// Another try must promise this much.
static const double CLEARLY = 0.98;

typedef struct attempt {
    osh_plan plan;
    osh_outlook outlook;
} attempt;

static attempt measure(osh_plan plan) {
    osh_plan step = osh_train(&plan);
    return (attempt){plan, osh_estimate_exactly(&step)};
}

static attempt try_budget(const osh_plan *start, const osh_schedule *schedule, double budget, bool is_short) {
    osh_plan plan = *start;
    plan.memory_budget = budget;
    plan.is_short_of_memory = is_short;
    return measure(osh_cut_mesh(&plan, schedule));
}

static attempt try_limit(const osh_plan *start, double limit) {
    osh_request changed = *start->request;
    osh_plan plan = *start;
    changed.memory_limit = limit;
    plan.request = &changed;
    attempt found = try_budget(&plan, changed.saved, limit, limit > 0);
    found.plan.request = start->request;
    return found;
}

// A budget of one byte asks the solver for the least memory that it can find.
static attempt try_smallest(const osh_plan *start) {
    return try_limit(start, 1);
}

// The faster of those that fit, or else the smaller. A tie goes to the first.
static attempt better(attempt a, attempt b, double limit) {
    bool both_fit = a.outlook.memory <= limit && b.outlook.memory <= limit;
    return (both_fit ? b.outlook.seconds < a.outlook.seconds : b.outlook.memory < a.outlook.memory) ? b : a;
}

// Goes on from `last`, which was cut with the limit for its budget, along the axes of `schedule`.
static attempt move_budget(const osh_plan *start, const osh_schedule *schedule, attempt last) {
    const double close = 0.97;
    double limit = start->request->memory_limit, budget = limit, fitted = 0, overran = INFINITY;
    attempt best = last;
    for (int tries = 1; tries < MOST_TRIES; tries++) {
        bool fits = last.outlook.memory <= limit, was_held_back = false;
        for (int axis = 0; axis < last.plan.mesh.count; axis++)
            was_held_back |= last.plan.axes[axis].was_short_of_memory;
        if (fits && (!was_held_back || last.outlook.memory >= close * limit))
            break;
        *(fits ? &fitted : &overran) = budget;
        bool bracketed = fitted > 0 && !isinf(overran);
        budget = bracketed ? (fitted + overran) / 2 : budget * pow(0.995 * limit / last.outlook.memory, tries);
        last = try_budget(start, schedule, budget, !fitted);
        best = better(best, last, limit);
    }
    return best;
}

static bool has_axes(const osh_plan *plan, const osh_schedule *schedule) {
    bool same = plan->mesh.count == schedule->count;
    for (int axis = 0; same && axis < schedule->count; axis++)
        same =
            plan->mesh.sizes[axis] == schedule->axes[axis].size && plan->axes[axis].goal == schedule->axes[axis].goal;
    return same;
}

// The mesh that suits the limit best as the solver counts, and a faster one if it missed the limit narrowly.
static attempt try_within_limit(const osh_plan *start) {
    const osh_schedule *saved = start->request->saved;
    double limit = start->request->memory_limit;
    osh_near_miss miss = {0};
    osh_plan noting = *start;
    noting.near_miss = &miss;
    attempt first = try_budget(&noting, saved, limit, false);
    first.plan.near_miss = NULL;
    attempt cured = first;
    if (miss.schedule.count && !has_axes(&first.plan, &miss.schedule) && miss.seconds < CLEARLY * first.outlook.seconds)
        cured = move_budget(start, &miss.schedule, (attempt){*start, {.seconds = miss.seconds, .memory = miss.memory}});
    if (cured.outlook.memory <= limit && cured.outlook.seconds < CLEARLY * first.outlook.seconds)
        return cured;
    osh_schedule schedule = saved ? *saved : osh_schedule_of(&first.plan);
    for (int axis = 0; !saved && axis < schedule.count; axis++) // tuning it for every budget would take long
        schedule.axes[axis].micro_batches = first.plan.axes[axis].micro_batches;
    attempt found = move_budget(start, &schedule, first);
    if (!saved && found.plan.stages.size && found.plan.memory_budget != limit)
        found = better(found, measure(osh_tune_micro_batches(&found.plan, NULL)), limit);
    return cured.outlook.memory <= limit ? better(found, cured, limit) : found;
}

// Improves on `best`. A result that does not fit is the same under any limit, so its memory is a limit that can be met.
static attempt shrink(const osh_plan *start, attempt best) {
    double limit = start->request->memory_limit;
    attempt found = try_within_limit(start);
    return better(best, found.outlook.memory <= limit ? found : try_smallest(start), limit);
}

// False if there is no `auto` to replace.
static bool ask_for_tensor(osh_request *request) {
    bool replaced = false;
    for (int axis = 0; !request->saved && axis < request->mesh.count; axis++) {
        replaced |= request->goals[axis] == OSH_AUTO;
        request->goals[axis] = request->goals[axis] == OSH_AUTO ? OSH_TENSOR : request->goals[axis];
    }
    return replaced;
}

// The fastest plan that fits or, if none is found, the smallest. `tensor` saves memory with no budget to misjudge.
static attempt fit(const osh_plan *start) {
    double limit = start->request->memory_limit;
    attempt best = try_limit(start, 0);
    if (best.outlook.memory <= limit)
        return best;
    double fastest = best.outlook.seconds;
    best = shrink(start, best);
    if (best.outlook.memory <= limit && CLEARLY * best.outlook.seconds <= fastest)
        return best;
    osh_request request = *start->request;
    osh_plan other = *start;
    other.request = &request;
    if (!ask_for_tensor(&request))
        return best;
    attempt tensor = try_limit(&other, 0);
    if (tensor.outlook.memory > limit && (best.outlook.memory > limit || tensor.outlook.seconds < best.outlook.seconds))
        tensor = shrink(&other, tensor);
    tensor.plan.request = start->request;
    return better(best, tensor, limit);
}

// With `size` ranks on the last axis: at most the limit if a plan fits, and else about the least memory.
static double memory_with(const osh_plan *start, int size) {
    const double within_reach = 1.5; // the plan that is meant to be the smallest is not always
    osh_context *cx = start->model->cx;
    osh_arena *outer = cx->arena;
    osh_request request = *start->request;
    osh_plan plan = *start;
    request.mesh.sizes[request.mesh.count - 1] = size;
    request.saved = NULL;
    request.explain = NULL;
    plan.request = &request;
    cx->arena = osh_arena_child(outer);
    double memory = try_smallest(&plan).outlook.memory;
    if (memory > request.memory_limit && memory < within_reach * request.memory_limit)
        memory = fit(&plan).outlook.memory;
    osh_arena_free(cx->arena);
    cx->arena = outer;
    return memory;
}

// The largest size of the last axis with which even an equal share of the weights does not fit.
static int surely_too_few(const osh_plan *start, int others) {
    osh_plan whole = osh_unsplit_plan(start);
    double shares = osh_estimate_plan(&whole).weights / start->request->memory_limit / others;
    return (int)fmin(ceil(shares) - 1, MOST_RANKS_SUGGESTED);
}

// Doubles the last axis until the model fits, and then looks below. Fit is not monotonic, since some sizes divide the
// model better than others, so a range is scanned unless it is long.
static const char *suggest_ranks(const osh_plan *start, double needed) {
    const osh_mesh *mesh = &start->request->mesh;
    osh_arena *arena = start->model->cx->arena;
    if (start->request->annotations)
        return "its annotations fix the number of ranks, and --annotations none ignores them";
    double limit = start->request->memory_limit;
    int too_few = mesh->sizes[mesh->count - 1], others = osh_mesh_ranks(mesh) / too_few, enough = too_few, stalls = 0;
    while (needed > limit) {
        if (stalls == 2 || others * enough >= MOST_RANKS_SUGGESTED)
            return osh_format(arena, "more ranks will not help: %d still need %s each", others * enough,
                              osh_format_bytes(arena, needed));
        enough = 2 << (31 - __builtin_clz((unsigned)enough));
        double now = memory_with(start, enough);
        stalls = now > 0.99 * needed ? stalls + 1 : 0;
        needed = now;
    }
    too_few = (int)fmax(too_few, surely_too_few(start, others));
    bool scans = enough - too_few <= MOST_SIZES_SCANNED;
    while (too_few + 1 < enough) {
        int size = scans ? too_few + 1 : (too_few + enough) / 2;
        *(memory_with(start, size) <= limit ? &enough : &too_few) = size;
    }
    return osh_format(arena, "the smallest number of ranks %s is %d", scans ? "that fits" : "found to fit",
                      others * enough);
}

osh_plan osh_cut_to_fit(const osh_plan *start) {
    osh_arena *arena = start->model->cx->arena;
    double limit = start->request->memory_limit;
    attempt found = fit(start);
    double needed = found.outlook.memory;
    int ranks = osh_mesh_ranks(&start->request->mesh);
    if (needed > limit)
        osh_fail(arena, "nothing fits in %s: on %d rank%s the model needs %s (%.0f bytes) each; %s",
                 osh_format_bytes(arena, limit), ranks, ranks == 1 ? "" : "s", osh_format_bytes(arena, needed),
                 ceil(needed), suggest_ranks(start, needed));
    return found.plan;
}
