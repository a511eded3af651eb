#include "passes/stages/balance_stages.h"

#include <math.h>

enum { HALVINGS = 24 };

typedef struct balancer {
    const osh_stage_problem *problem;
    const osh_stage_window *windows;
    double *seconds, *kept; // before each step
    double *alive;          // a tree of maxima: entry i covers 2i and 2i+1, and the steps are its second half
    double most_load, most_memory;
    int *earliest; // see pack_from_end
} balancer;

static double *running_sums(osh_arena *arena, const double *values, int count) {
    double *sums = OSH_NEW(arena, double, count + 1);
    for (int i = 0; i < count; i++)
        sums[i + 1] = sums[i] + values[i];
    return sums;
}

static balancer start(osh_arena *arena, const osh_stage_problem *problem, const osh_stage_window *windows) {
    int steps = problem->steps;
    double *alive = OSH_NEW(arena, double, 2 * steps + 1);
    for (int i = 2 * steps - 1, left; i > 0; i--) {
        left = 2 * i;
        alive[i] = i >= steps ? problem->alive[i - steps] : fmax(alive[left], alive[left + 1]);
    }
    return (balancer){problem,
                      windows,
                      running_sums(arena, problem->seconds, steps),
                      running_sums(arena, problem->kept, steps),
                      alive,
                      INFINITY,
                      INFINITY,
                      OSH_NEW(arena, int, problem->stages + 1)};
}

static double kept(const balancer *at, int begin, int end) {
    double bytes = at->kept[end] - at->kept[begin];
    OSH_EACH (shared, at->problem->shared)
        bytes += shared->earlier < begin && begin <= shared->later && shared->later < end ? shared->bytes : 0;
    return bytes;
}

static double memory(const balancer *at, int begin, int end) {
    double peak = 0;
    for (int low = begin + at->problem->steps, high = end + at->problem->steps; low < high; low /= 2, high /= 2) {
        peak = low % 2 ? fmax(peak, at->alive[low++]) : peak;
        peak = high % 2 ? fmax(peak, at->alive[--high]) : peak;
    }
    return kept(at, begin, end) + peak;
}

static double memory_share(const balancer *at, int begin, int end) {
    return kept(at, begin, end) / fmax(at->kept[at->problem->steps], 1);
}

// A share of the time. With the batch in one piece every cut computes for as long, so memory counts as much.
static double load(const balancer *at, int begin, int end) {
    double time = (at->seconds[end] - at->seconds[begin]) / fmax(at->seconds[at->problem->steps], 1e-30);
    return at->problem->pieces > 1 ? time : fmax(time, memory_share(at, begin, end));
}

static bool fits(const balancer *at, int begin, int end) {
    return load(at, begin, end) <= at->most_load &&
           (isinf(at->most_memory) || memory(at, begin, end) <= at->most_memory);
}

// The earliest start of each stage from which the rest fit. False if they cannot all fit.
static bool pack_from_end(const balancer *at) {
    int end = at->earliest[at->problem->stages] = at->problem->steps;
    for (int stage = at->problem->stages - 1; stage >= 0; stage--) {
        int low = at->windows[stage].first, high = end;
        while (low < high) {
            int middle = (low + high) / 2;
            if (fits(at, middle, end))
                high = middle;
            else
                low = middle + 1;
        }
        while (isinf(at->problem->crossing[low]))
            low++;
        if (low > at->windows[stage].last)
            return false;
        end = at->earliest[stage] = low;
    }
    return true;
}

// Lowers one of the two bounds from a value under which the stages fit, for as long as they do.
static void tighten(balancer *at, double *bound, double enough) {
    double too_low = 0;
    for (int i = 0; i < HALVINGS; i++) {
        *bound = (too_low + enough) / 2;
        *(pack_from_end(at) ? &enough : &too_low) = *bound;
    }
    *bound = enough;
}

static bool is_idle(const balancer *at, int begin, int end) {
    return at->seconds[end] == at->seconds[begin];
}

// Ends each stage where the least crosses, among the places that let every stage fit.
static void place_cuts(const balancer *at, int *starts) {
    const osh_stage_problem *problem = at->problem;
    pack_from_end(at);
    starts[problem->stages] = problem->steps;
    for (int stage = 1; stage < problem->stages; stage++) {
        int begin = starts[stage - 1], left = problem->stages - stage;
        double least = INFINITY;
        starts[stage] = OSH_MAX(at->earliest[stage], begin);
        for (int step = starts[stage]; step <= at->windows[stage].last && fits(at, begin, step); step++) {
            double unevenness = fabs(load(at, begin, step) - load(at, step, problem->steps) / left);
            int idle = is_idle(at, begin, step) + is_idle(at, step, problem->steps) + (problem->steps - step < left);
            double price = problem->crossing[step] * (1 + 1e-3 * unevenness) + 1e-12 * unevenness + 1e3 * idle;
            if (price < least) {
                least = price;
                starts[stage] = step;
            }
        }
    }
}

// What some stages add up to. The sender and the receiver both spend time on what crosses.
typedef struct verdict {
    double crossing, heaviest, largest_share;
    int idle;
} verdict;

static verdict add_stage(const balancer *at, verdict sum, int begin, int end) {
    const osh_stage_problem *problem = at->problem;
    double crossing = problem->crossing[begin] + problem->crossing[end];
    double own = load(at, begin, end) * at->seconds[problem->steps] + (problem->pieces > 1 ? crossing : 0);
    return (verdict){sum.crossing + crossing, fmax(sum.heaviest, own),
                     fmax(sum.largest_share, memory_share(at, begin, end)), sum.idle + is_idle(at, begin, end)};
}

// Of all the stages, but for the two that meet at `open`, if that is not 0.
static verdict add_stages(const balancer *at, const int *starts, int open) {
    verdict sum = {0};
    for (int stage = 0; stage < at->problem->stages; stage++)
        if (!open || (stage != open - 1 && stage != open))
            sum = add_stage(at, sum, starts[stage], starts[stage + 1]);
    return sum;
}

// Lower is better: the part of a call's time that the cuts decide, with memory to break ties. Stages that take turns
// are there to be small, so a share of the heaviest one is then worth the same share of the call's time.
static double price_of(const balancer *at, verdict sum) {
    const double tie = 0.01, idleness = 1e3;
    int pieces = at->problem->pieces;
    double price = pieces > 1 ? sum.crossing + (pieces - 1) * sum.heaviest
                              : (at->seconds[at->problem->steps] + sum.crossing) * sum.heaviest;
    return price * (1 + tie * sum.largest_share) * (1 + idleness * sum.idle);
}

// Moves one cut to the best place between its neighbours. Two stages that the others outweigh are evened out.
static void move_cut(const balancer *at, int *starts, int stage) {
    const double evenness = 1e-3;
    verdict others = add_stages(at, starts, stage);
    int begin = starts[stage - 1], end = starts[stage + 1], last = OSH_MIN(end, at->windows[stage].last);
    double least = INFINITY;
    for (int step = OSH_MAX(begin, at->windows[stage].first); step <= last; step++) {
        if (isinf(at->problem->crossing[step]) || !fits(at, begin, step) || !fits(at, step, end))
            continue;
        double price = price_of(at, add_stage(at, add_stage(at, others, begin, step), step, end)) *
                       (1 + evenness * fmax(load(at, begin, step), load(at, step, end)));
        if (price < least) {
            least = price;
            starts[stage] = step;
        }
    }
}

static int *balance(osh_arena *arena, balancer *at) {
    enum { SWEEPS = 3 };
    static const double slacks[] = {1, 1.02, 1.05, 1.1, 1.2, 1.5};
    int stages = at->problem->stages, *best = NULL;
    tighten(at, &at->most_load, 1);
    double least_load = at->most_load;
    for (int i = 0; i < OSH_COUNT(slacks); i++) {
        int *starts = OSH_NEW(arena, int, stages + 1);
        at->most_load = least_load * slacks[i];
        place_cuts(at, starts);
        if (!best || price_of(at, add_stages(at, starts, 0)) < price_of(at, add_stages(at, best, 0)))
            best = starts;
    }
    for (int sweep = 0; sweep < SWEEPS; sweep++)
        for (int stage = 1; stage < stages; stage++)
            move_cut(at, best, stage);
    return best;
}

static osh_stages measure(const balancer *at, int *starts) {
    const osh_stage_problem *problem = at->problem;
    osh_stages found = {0};
    double slowest = 0;
    for (int stage = 0; stage < problem->stages; stage++) {
        int begin = starts[stage], end = starts[stage + 1];
        double own = at->seconds[end] - at->seconds[begin] + problem->crossing[begin] + problem->crossing[end];
        found.seconds += own;
        found.memory = fmax(found.memory, memory(at, begin, end));
        slowest = fmax(slowest, own);
    }
    found.starts = starts;
    found.seconds += (problem->pieces - 1) * slowest;
    found.slowest = problem->pieces * slowest;
    return found;
}

osh_stages osh_measure_stages(osh_arena *arena, const osh_stage_problem *problem, int *starts) {
    balancer at = start(arena, problem, NULL);
    return measure(&at, starts);
}

osh_stages osh_balance_stages(osh_arena *arena, const osh_stage_problem *problem, const osh_stage_window *windows) {
    balancer at = start(arena, problem, windows);
    osh_stages found = measure(&at, balance(arena, &at));
    if (!problem->memory_limit || found.memory <= problem->memory_limit)
        return found;
    at.most_load = INFINITY;
    tighten(&at, &at.most_memory, found.memory);
    at.most_memory = fmax(at.most_memory, problem->memory_limit);
    found = measure(&at, balance(arena, &at));
    found.was_short_of_memory = true;
    return found;
}
