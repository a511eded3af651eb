// Usage gets a price at each watched moment, which leaves a problem with no limit. Prices rise and fall until its
// solutions straddle the limit, and those are blended. The same is then done again and again in regions of the best
// assignment, often with some choices forced, because no price need lead to the best assignment that fits.
#include "passes/search/fit.h"

#include "passes/search/blend.h"
#include "passes/search/minimize.h"
#include "passes/search/region.h"

enum {
    SURVEY_ROUNDS = 30,
    ROUNDS_PER_REPAIR = 4,
    REPAIR_ROUNDS = 30,
    REGION_ROUNDS = 6,
    DIVE_ROUNDS = 40,
    REGIONS_PER_DIVE = 8,
    REGIONS_PER_SURVEY = 200,
    MOST_SEEDS = 6,
    LEAST_REGION = 8,
    PATIENCE = 2000, // in regions
    PATIENCE_ABOVE_CEILING = 50,
};

static const osh_diligence FRESH = {.attempts = 1, .sweeps = 4, .patience = 1, .least_gain = 0.01};
static const osh_diligence WARM = {.sweeps = 2, .patience = 1, .least_gain = 0.01};
static const double CLOSE = 1.1; // a peak this near the limit is worth repairing
static const double REAL_GAIN = 0.99999, CLOSE_ENOUGH = 0.002;

// An assignment of the merged problem.
typedef struct point {
    int *choices;
    double room[OSH_MOST_WATCHED];
    double cost; // INFINITY unless it is known to fit
} point;

typedef struct fitter {
    osh_arena *arena;
    osh_budget *budget;
    osh_record *record;
    osh_network network;
    osh_gauge gauge;
    int count;
    point best, local, latest, trial;
    int *rivals; // by variable: a choice that prices have favoured over the best one's
    double first_price;
    double bound;    // nothing that fits costs less
    bool came_close; // prices have been high enough to bring a peak near the limit
} fitter;

void osh_submit(osh_record *record, const osh_problem *problem, const int *choices, double peak_usage) {
    osh_solution *solution = &record->solution;
    double cost = osh_total_cost(problem, choices);
    if (solution->fits && cost >= solution->cost)
        return;
    memcpy(solution->choices, choices, problem->variables.count * sizeof *choices);
    *solution = (osh_solution){solution->choices, cost, peak_usage, .fits = true};
    if (record->options->improved)
        record->options->improved(record->options->data, solution);
}

static void copy_point(const fitter *f, point *to, const point *from) {
    int *choices = memcpy(to->choices, from->choices, f->count * sizeof *choices);
    *to = *from;
    to->choices = choices;
}

static bool has_room(const fitter *f, const point *p) {
    for (int w = 0; w < f->gauge.count; w++)
        if (p->room[w] < 0)
            return false;
    return true;
}

// Measures at every moment, which may change those that are watched.
static bool fits(fitter *f, point *p) {
    if (osh_gauge_fits(&f->gauge, p->choices, f->budget))
        return true;
    point *points[] = {&f->best, &f->local, &f->latest, &f->trial};
    for (int i = 0; i < OSH_COUNT(points); i++)
        osh_gauge_room(&f->gauge, points[i]->choices, points[i]->room, f->budget);
    return false;
}

static void consider(fitter *f, point *p) {
    if (!has_room(f, p))
        return;
    double cost = osh_total_cost(f->network.problem, p->choices);
    f->budget->steps -= 4 * (int64_t)(f->count + f->network.problem->edges.count);
    if (cost >= f->best.cost || !fits(f, p))
        return;
    copy_point(f, &f->best, p);
    f->best.cost = cost;
    osh_submit(f->record, f->gauge.merged->original, f->gauge.choices, f->gauge.peak);
}

static bool blend(fitter *f, point *into, const point *donor) {
    return osh_blend(f->arena, &f->network, &f->gauge, into->choices, into->room, donor->choices, f->budget);
}

static void offer(fitter *f, const point *donor) {
    copy_point(f, &f->trial, &f->best);
    if (blend(f, &f->trial, donor))
        consider(f, &f->trial);
}

// Solves the region at the present prices, into `f->latest`.
static bool solve_priced(fitter *f, osh_region *region, osh_diligence diligence) {
    osh_price_region(region, &f->gauge, f->budget);
    osh_adopt_if_cheaper(region, f->best.choices);
    bool proven = osh_minimize(f->arena, &region->problem, region->choices, diligence, f->budget);
    for (int at = 0; at < region->count; at++) {
        int v = region->variables[at], before = f->latest.choices[v], after = region->choices[at];
        for (int w = 0; before != after && w < f->gauge.count; w++)
            f->latest.room[w] -=
                osh_watched_usages(&f->gauge, w, v)[after] - osh_watched_usages(&f->gauge, w, v)[before];
        f->latest.choices[v] = after;
        if (after != f->best.choices[v])
            f->rivals[v] = after;
    }
    return proven;
}

// `f->local` gathers the best of this region's own solutions, which may overtake the best point only together.
static void blend_latest(fitter *f, bool first) {
    if (first || (!blend(f, &f->local, &f->latest) && !has_room(f, &f->local)))
        copy_point(f, &f->local, &f->latest);
    offer(f, &f->latest);
    if (!first) {
        consider(f, &f->local);
        offer(f, &f->local);
    }
}

static void save_prices(const fitter *f, double *prices) {
    for (int w = 0; w < OSH_MOST_WATCHED; w++)
        prices[w] = f->gauge.watches[w].price;
}

static void restore_prices(fitter *f, const double *prices) {
    for (int w = 0; w < OSH_MOST_WATCHED; w++)
        f->gauge.watches[w].price = prices[w];
}

// Makes the latest solution fit by raising prices for a while, and only where it overflows.
static void repair(fitter *f, osh_region *region) {
    double prices[OSH_MOST_WATCHED], raise = 0.1;
    save_prices(f, prices);
    osh_arena *scratch = osh_arena_child(f->arena);
    point start = {OSH_NEW(scratch, int, f->count)};
    copy_point(f, &start, &f->latest);
    for (int round = 0; round < REPAIR_ROUNDS && f->budget->steps > 0; round++) {
        osh_price_overflow(&f->gauge, f->latest.room, raise * osh_total_price(&f->gauge));
        raise = OSH_MIN(1.5 * raise, 0.5);
        solve_priced(f, region, round >= 6 && round % 2 == 0 ? FRESH : WARM);
        if (fits(f, &f->latest))
            break;
    }
    restore_prices(f, prices);
    consider(f, &f->latest);
    copy_point(f, &f->local, &f->latest);
    blend(f, &f->local, &start);
    consider(f, &f->local);
    offer(f, &f->local);
    for (int at = 0; at < region->count; at++)
        region->choices[at] = start.choices[region->variables[at]];
    osh_arena_free(scratch);
}

// If the latest solution is the cheapest at the present prices, nothing that it was chosen from fits for less.
static double bound_of_latest(const fitter *f) {
    double bound = osh_total_cost(f->network.problem, f->latest.choices);
    for (int w = 0; w < f->gauge.count; w++)
        bound -= f->gauge.watches[w].price * f->latest.room[w];
    return bound;
}

// Finds prices for the whole problem. True if its cheapest assignment is proven and fits.
static bool survey(fitter *f, int rounds) {
    osh_arena *scratch = osh_arena_child(f->arena);
    osh_region all = osh_region_around(scratch, &f->network, f->best.choices, NULL, 0, f->count, f->budget);
    copy_point(f, &f->latest, &f->best);
    bool proven = false;
    for (int round = 0, next_repair = 0; round < rounds && (!round || f->budget->steps > 0); round++) {
        if (!osh_rule_out_oversized(&all, &f->gauge, f->best.choices, f->best.room, f->budget))
            break;
        bool priced = osh_total_price(&f->gauge) > 0;
        osh_diligence diligence = FRESH;
        diligence.seeks_proof = !round && !priced;
        bool exact = solve_priced(f, &all, diligence);
        f->bound = exact ? fmax(f->bound, bound_of_latest(f)) : f->bound;
        bool fitting = fits(f, &f->latest);
        double peak = f->gauge.peak, cost = osh_total_cost(f->network.problem, f->latest.choices);
        consider(f, &f->latest);
        proven = exact && fitting && !priced;
        if (proven)
            break;
        if (!f->first_price)
            f->first_price = (1 + osh_total_cost(f->network.problem, f->latest.choices)) / f->gauge.limit;
        blend_latest(f, !round);
        osh_adjust_prices(&f->gauge, f->latest.room, f->first_price);
        f->came_close |= peak < CLOSE * f->gauge.limit;
        if (!f->came_close && priced)
            osh_scale_prices(&f->gauge, 2);
        if (!fitting && f->came_close && round >= next_repair && cost < f->best.cost) {
            repair(f, &all);
            next_repair = round + ROUNDS_PER_REPAIR;
        }
    }
    osh_arena_free(scratch);
    return proven;
}

// Mostly one that has a rival choice.
static int draw_variable(fitter *f) {
    int variable = osh_draw_below(f->budget, f->count);
    for (int tries = osh_draw(f->budget) < 0.7 ? 64 : 0; tries && f->rivals[variable] == f->best.choices[variable];
         tries--)
        variable = osh_draw_below(f->budget, f->count);
    return variable;
}

// Makes a variable of the region leave its choice, for its rival or for any other.
static void force_change(fitter *f, osh_region *region, int at) {
    int v = region->variables[at], count = region->problem.variables.items[at].choices, rival = f->rivals[v];
    bool to_rival = rival != f->best.choices[v] && osh_draw(f->budget) < 0.5;
    for (int i = 0; i < count && count > 1; i++)
        if (to_rival ? i != rival : i == f->best.choices[v])
            region->costs[at][i] = INFINITY;
}

static void revisit_region(fitter *f) {
    int seeds[MOST_SEEDS], seed_count = 1 + osh_draw_below(f->budget, MOST_SEEDS), size = LEAST_REGION;
    for (int i = 0; i < seed_count; i++)
        seeds[i] = draw_variable(f);
    while (size < f->count && osh_draw(f->budget) < 0.7)
        size *= 2;
    osh_arena *scratch = osh_arena_child(f->arena);
    osh_region region = osh_region_around(scratch, &f->network, f->best.choices, seeds, seed_count, size, f->budget);
    for (int at = 0; at < OSH_MIN(seed_count, region.count) && osh_draw(f->budget) < 0.5; at++)
        force_change(f, &region, at);
    double prices[OSH_MOST_WATCHED];
    save_prices(f, prices);
    for (int w = 0; w < f->gauge.count; w++) {
        osh_watch *watch = &f->gauge.watches[w];
        watch->price *= 0.5 + osh_draw(f->budget);
        watch->step = osh_draw(f->budget) < 0.5 ? 1 : -1;
    }
    copy_point(f, &f->latest, &f->best);
    int rounds =
        osh_rule_out_oversized(&region, &f->gauge, f->best.choices, f->best.room, f->budget) ? REGION_ROUNDS : 0;
    for (int round = 0; round < rounds && f->budget->steps > 0; round++) {
        solve_priced(f, &region, round % 3 ? WARM : FRESH);
        blend_latest(f, !round);
        if (has_room(f, &f->latest) && !osh_total_price(&f->gauge))
            break;
        osh_adjust_prices(&f->gauge, f->latest.room, f->first_price);
    }
    restore_prices(f, prices);
    osh_arena_free(scratch);
}

static double priced_usage(const fitter *f, int variable, int choice) {
    double sum = 0;
    for (int w = 0; w < f->gauge.count; w++)
        sum += f->gauge.watches[w].price * osh_watched_usages(&f->gauge, w, variable)[choice];
    return sum;
}

// Of the variables that take more in `over` than in `under`, one in proportion to how much; -1 if there is none.
static int draw_culprit(fitter *f, const int *over, const int *under) {
    int drawn = -1;
    double total = 0;
    for (int v = 0; v < f->count; v++) {
        double more = over[v] == under[v] ? 0 : priced_usage(f, v, over[v]) - priced_usage(f, v, under[v]);
        if (more > 0 && osh_draw(f->budget) * (total += more) < more)
            drawn = v;
    }
    return drawn;
}

// The next adjustment of each price is a large one.
static void unsettle_prices(fitter *f, bool rising) {
    for (int w = 0; w < f->gauge.count; w++)
        f->gauge.watches[w].step = rising ? 1 : -1;
}

// Prices jump from a solution that overflows to one that wastes room. At each such jump a variable that makes the
// difference is held to its side, or barred from it, so that prices must find the room elsewhere.
static void dive(fitter *f) {
    osh_arena *scratch = osh_arena_child(f->arena);
    osh_region all = osh_region_around(scratch, &f->network, f->best.choices, NULL, 0, f->count, f->budget);
    int *over = OSH_NEW(scratch, int, f->count), *under = OSH_NEW(scratch, int, f->count);
    double prices[OSH_MOST_WATCHED];
    save_prices(f, prices);
    unsettle_prices(f, osh_draw(f->budget) < 0.5);
    copy_point(f, &f->latest, &f->best);
    bool was_fitting = false;
    for (int round = 0; round < DIVE_ROUNDS && f->budget->steps > 0; round++) {
        solve_priced(f, &all, round % 3 ? WARM : FRESH);
        bool fitting = fits(f, &f->latest);
        consider(f, &f->latest);
        blend_latest(f, !round);
        if (bound_of_latest(f) >= f->best.cost)
            break;
        memcpy(fitting ? under : over, f->latest.choices, f->count * sizeof *over);
        int culprit = round && fitting != was_fitting ? draw_culprit(f, over, under) : -1;
        was_fitting = fitting;
        if (culprit >= 0) {
            bool holds = osh_draw(f->budget) < 0.6;
            for (int i = 0; i < all.problem.variables.items[culprit].choices; i++)
                all.costs[culprit][i] = (i == over[culprit]) == holds ? all.costs[culprit][i] : INFINITY;
            if (!osh_rule_out_oversized(&all, &f->gauge, f->latest.choices, f->latest.room, f->budget))
                break;
            unsettle_prices(f, holds);
        }
        osh_adjust_prices(&f->gauge, f->latest.room, f->first_price);
    }
    restore_prices(f, prices);
    osh_arena_free(scratch);
}

static bool is_close_enough(const fitter *f) {
    double penalty = f->gauge.merged->original->penalty;
    return penalty > 0 && f->best.cost - f->bound <= CLOSE_ENOUGH * fmod(f->best.cost, penalty);
}

bool osh_fit(osh_arena *arena, const osh_merged *merged, int moments, double ceiling, osh_record *record,
             osh_budget *budget) {
    int count = merged->problem.variables.count;
    fitter f = {.arena = arena,
                .budget = budget,
                .record = record,
                .network = osh_network_of(arena, &merged->problem),
                .gauge = osh_gauge_new(arena, merged, moments),
                .count = count,
                .best = {OSH_NEW(arena, int, count), .cost = INFINITY},
                .local = {OSH_NEW(arena, int, count)},
                .latest = {OSH_NEW(arena, int, count)},
                .trial = {OSH_NEW(arena, int, count)},
                .rivals = OSH_NEW(arena, int, count)};
    osh_merge_choices(merged, record->solution.choices, f.best.choices);
    copy_point(&f, &f.trial, &f.best);
    consider(&f, &f.trial);
    osh_leanest_groups(arena, merged, f.trial.choices);
    osh_gauge_room(&f.gauge, f.trial.choices, f.trial.room, budget);
    consider(&f, &f.trial);
    if (survey(&f, SURVEY_ROUNDS))
        return true;
    for (int64_t round = 1, last_gain = 0; budget->steps > 0 && !is_close_enough(&f); round++) {
        double before = f.best.cost;
        if (round - last_gain > (before < ceiling ? PATIENCE + last_gain : PATIENCE_ABOVE_CEILING))
            break;
        if (round % REGIONS_PER_DIVE == 1)
            dive(&f);
        else if (round % REGIONS_PER_SURVEY)
            revisit_region(&f);
        else if (survey(&f, SURVEY_ROUNDS / 2))
            return true;
        last_gain = f.best.cost < before * REAL_GAIN ? round : last_gain;
    }
    return false;
}
