#include "passes/search/solver.h"
#include "support/map.h"

#include "tests/unit/fixture.h"

#include <math.h>

enum { EFFORT = 20000000, TIMES = 6 };

static osh_problem problem;

static void start_problem(int seed) {
    problem = (osh_problem){0};
    draws = (uint64_t)seed << 32;
}

// Whole numbers, so that sums are exact. The first entry is always allowed.
static double *random_costs(int count, int forbidden_percent) {
    double *costs = OSH_NEW(arena, double, count);
    for (int i = 0; i < count; i++)
        costs[i] = i && draw(100) < forbidden_percent ? INFINITY : draw(30) ? (double)draw(100) : 1e12;
    return costs;
}

static void add_variable(int choices, int forbidden_percent) {
    OSH_PUSH(arena, &problem.variables, (osh_variable){choices, random_costs(choices, forbidden_percent)});
}

static double *add_edge(int from, int to, int forbidden_percent) {
    const osh_variable *variables = problem.variables.items;
    double *costs = random_costs(variables[from].choices * variables[to].choices, forbidden_percent);
    OSH_PUSH(arena, &problem.edges, (osh_edge){from, to, costs});
    return costs;
}

// With loops, parallel edges, single choices and separate parts.
static void small_problem(int seed) {
    start_problem(seed);
    int count = 1 + draw(8), forbidden_percent = 15 * draw(3);
    for (int v = 0; v < count; v++)
        add_variable(1 + draw(4), forbidden_percent / 2);
    for (int edges = draw(5L * count); edges > 0; edges--) {
        int from = draw(count);
        double *costs = add_edge(from, draw(count), forbidden_percent);
        if (!draw(40))
            costs[0] = INFINITY;
    }
}

static double cost_of(const int *choices) {
    double cost = 0;
    for (int v = 0; v < problem.variables.count; v++)
        cost += problem.variables.items[v].costs[choices[v]];
    OSH_EACH (edge, problem.edges)
        cost += edge->costs[choices[edge->from] * problem.variables.items[edge->to].choices + choices[edge->to]];
    return cost;
}

static bool next_assignment(int *choices) {
    for (int v = 0; v < problem.variables.count; v++) {
        if (++choices[v] < problem.variables.items[v].choices)
            return true;
        choices[v] = 0;
    }
    return false;
}

static void add_usages(void) {
    OSH_EACH (variable, problem.variables) {
        double *usages = OSH_NEW(arena, double, variable->choices);
        for (int i = 0; i < variable->choices; i++)
            usages[i] = draw(20);
        variable->usages = draw(8) ? usages : NULL;
        variable->begin = draw(TIMES / 2);
        variable->end = draw(TIMES + 1);
    }
}

static double peak_of(const int *choices) {
    double peak = 0;
    for (int time = 0; time < TIMES; time++) {
        double usage = 0;
        for (int v = 0; v < problem.variables.count; v++) {
            const osh_variable *variable = &problem.variables.items[v];
            if (variable->usages && variable->begin <= time && time < variable->end)
                usage += variable->usages[choices[v]];
        }
        peak = fmax(peak, usage);
    }
    return peak;
}

static double brute_force(void) {
    int *choices = OSH_NEW(arena, int, problem.variables.count);
    double best = INFINITY;
    do
        if (!problem.usage_limit || peak_of(choices) <= problem.usage_limit)
            best = fmin(best, cost_of(choices));
    while (next_assignment(choices));
    return best;
}

// Makes the two ends take equal choices, or else pay `penalty`.
static void tie(int from, int to, double penalty) {
    double *costs = add_edge(from, to, 0);
    int columns = problem.variables.items[to].choices;
    for (int i = 0; i < problem.variables.items[from].choices * columns; i++)
        costs[i] = i / columns == i % columns ? costs[i] : penalty;
}

START_TEST(small_problems_match_brute_force) {
    for (int seed = 0; seed < 1500; seed++) {
        small_problem(seed);
        osh_solution solution = osh_solve(arena, &problem, EFFORT);
        ck_assert_msg(solution.cost == brute_force(), "seed %d", seed);
        ck_assert(solution.cost == cost_of(solution.choices) && solution.optimal && solution.fits);
    }
}
END_TEST

// Under a limit the search is a heuristic: it must find a solution if there is one, and the best 99 times in 100.
START_TEST(small_problems_with_a_limit_match_brute_force) {
    int binding = 0, impossible = 0, missed = 0;
    for (int seed = 0; seed < 500; seed++) {
        small_problem(seed);
        add_usages();
        for (int ties = draw(3); ties > 0; ties--) {
            int from = draw(problem.variables.count);
            tie(from, draw(problem.variables.count), seed % 2 ? INFINITY : 0x1p60);
        }
        osh_solution unlimited = osh_solve(arena, &problem, EFFORT);
        problem.usage_limit = 1 + floor(unlimited.peak_usage * (70 + draw(31)) / 100);
        osh_solution solution = osh_solve(arena, &problem, EFFORT / 5);
        double best = brute_force();
        ck_assert(solution.cost == cost_of(solution.choices) && solution.peak_usage == peak_of(solution.choices));
        ck_assert(solution.fits == (solution.peak_usage <= problem.usage_limit));
        bool worse = solution.cost > best * (1 + 1e-14); // beside 2^60, small costs are lost to rounding
        ck_assert_msg((best < INFINITY) == (solution.fits && solution.cost < INFINITY), "seed %d", seed);
        ck_assert_msg(!(worse && solution.optimal), "seed %d", seed);
        missed += worse;
        binding += best < INFINITY && best > unlimited.cost;
        impossible += !solution.fits;
    }
    ck_assert(binding > 50 && impossible > 50);
    ck_assert_int_le(missed, 5);
}
END_TEST

// The least cost of a chain of variables that all use memory throughout, by dynamic programming over the usage.
static double best_of_chain(int choices) {
    int room = (int)problem.usage_limit + 1;
    double *least = OSH_NEW(arena, double, choices *room); // [the next variable's choice][usage from there on]
    for (int v = problem.variables.count - 1; v >= 0; v--) {
        const osh_variable *variable = &problem.variables.items[v];
        double *own = OSH_NEW(arena, double, choices *room);
        for (int at = 0; at < choices * room; at++) {
            int choice = at / room, left = at % room - (int)variable->usages[choice];
            own[at] = INFINITY;
            for (int next = 0; left >= 0 && next < choices; next++) {
                double edge = v < problem.edges.count ? problem.edges.items[v].costs[choice * choices + next] : 0;
                own[at] = fmin(own[at], variable->costs[choice] + edge + least[next * room + left]);
            }
        }
        least = own;
    }
    double best = INFINITY;
    for (int choice = 0; choice < choices; choice++)
        best = fmin(best, least[choice * room + room - 1]);
    return best;
}

// Changing layout along the chain is dear, and a few variables are large, so prices alone leave much room unused.
START_TEST(lumpy_chains_come_within_a_hundredth_of_the_best) {
    enum { LENGTH = 60, CHOICES = 3 };
    for (int seed = 0; seed < 40; seed++) {
        start_problem(seed);
        for (int v = 0; v < LENGTH; v++) {
            double *costs = OSH_NEW(arena, double, CHOICES), *usages = OSH_NEW(arena, double, CHOICES);
            double *moves = OSH_NEW(arena, double, CHOICES *CHOICES);
            int size = draw(8) ? 3 : 150;
            for (int i = 0; i < CHOICES; i++)
                usages[i] = draw(size), costs[i] = draw(10) + (size > 3) * (size - usages[i]);
            for (int i = 0; i < CHOICES * CHOICES; i++)
                moves[i] = i / CHOICES == i % CHOICES ? 0 : 60 + draw(90);
            OSH_PUSH(arena, &problem.variables, (osh_variable){CHOICES, costs, usages, 0, 1});
            if (v)
                OSH_PUSH(arena, &problem.edges, (osh_edge){v - 1, v, moves});
        }
        problem.usage_limit = floor(0.8 * osh_solve(arena, &problem, EFFORT).peak_usage);
        problem.penalty = 1e9;
        osh_solution solution = osh_solve(arena, &problem, EFFORT);
        double best = best_of_chain(CHOICES);
        ck_assert_msg(solution.fits ? solution.cost >= best && solution.cost <= 1.01 * best : isinf(best), "seed %d",
                      seed);
    }
}
END_TEST

// Items worth 1 to 200, each taking the same room, of which the 50 best fit. Each is a chain of 3 tied variables.
START_TEST(knapsack_of_tied_variables_is_filled) {
    static const double usages[] = {0, 1}, nothing[] = {0, 0};
    start_problem(0);
    for (int item = 0; item < 200; item++) {
        double *forgone = OSH_COPY(arena, double, nothing, 2);
        forgone[0] = 1 + item * 77 % 200;
        for (int link = 0; link < 3; link++) {
            OSH_PUSH(arena, &problem.variables, (osh_variable){2, link ? nothing : forgone, usages, link, 3});
            static const double equal[] = {0, 1e18, 1e18, 0};
            if (link)
                OSH_PUSH(arena, &problem.edges, (osh_edge){3 * item + link - 1, 3 * item + link, equal});
        }
    }
    problem.usage_limit = 151;
    osh_solution solution = osh_solve(arena, &problem, EFFORT);
    ck_assert(solution.fits && solution.peak_usage == 150 && solution.cost == 150 * 151 / 2.0);
}
END_TEST

static void check_improvement(void *data, const osh_solution *solution) {
    double *last = data;
    ck_assert(solution->cost < *last && solution->cost == cost_of(solution->choices));
    ck_assert(peak_of(solution->choices) <= problem.usage_limit);
    *last = solution->cost;
}

START_TEST(each_reported_solution_fits_and_is_better) {
    start_problem(1);
    for (int v = 0; v < 300; v++)
        add_variable(6, 0);
    for (int v = 0; v < 900; v++)
        add_edge(v % 300, draw(300), 0);
    add_usages();
    problem.usage_limit = 0.5 * peak_of(OSH_NEW(arena, int, 300));
    double last = INFINITY;
    osh_solution solution = osh_solve_with(arena, &problem, &(osh_search_options){EFFORT, 0, check_improvement, &last});
    ck_assert(solution.fits && solution.cost == last);
    ck_assert_mem_eq(solution.choices, osh_solve(arena, &problem, EFFORT).choices, 300 * sizeof(int));
}
END_TEST

START_TEST(ties_go_to_the_earlier_choice_and_penalties_cost_no_precision) {
    static const double penalties[] = {1e13, 1e13, 1e13}, apart[] = {0, 1, 1, 1, 0, 1, 1, 1, 0};
    static const double slight[] = {2e-3, 1e-3, 1e-3};
    start_problem(0);
    ck_assert(osh_solve(arena, &problem, 0).optimal);
    for (int v = 0; v < 1000; v++) {
        OSH_PUSH(arena, &problem.variables, (osh_variable){3, v == 500 ? slight : penalties});
        if (v)
            OSH_PUSH(arena, &problem.edges, (osh_edge){v - 1, v, apart});
    }
    osh_solution solution = osh_solve(arena, &problem, 0);
    for (int v = 0; v < 1000; v++)
        ck_assert_int_eq(solution.choices[v], 1);
}
END_TEST

START_TEST(dense_problem_is_repeatable_and_beats_first_choices) {
    start_problem(_i);
    for (int v = 0; v < 60; v++)
        add_variable(8, 10);
    for (int v = 0; v < 600; v++)
        add_edge(v % 60, draw(60), 10 * _i);
    osh_solution solution = osh_solve(arena, &problem, EFFORT / 10), again = osh_solve(arena, &problem, EFFORT / 10);
    ck_assert(solution.cost < cost_of(OSH_NEW(arena, int, 60)) && !solution.optimal);
    ck_assert_mem_eq(solution.choices, again.choices, 60 * sizeof(int));
}
END_TEST

START_TEST(long_ladder_with_a_hub_is_exact) {
    start_problem(0);
    for (int v = 0; v < 20000; v++) {
        add_variable(3, 0);
        for (int back = 1; back <= 2 && back < v; back++)
            add_edge(v - back, v, 10);
        add_edge(0, v, 10);
    }
    osh_solution solution = osh_solve(arena, &problem, 10 * (int64_t)EFFORT);
    ck_assert(solution.optimal && solution.cost < INFINITY);
}
END_TEST

int main(void) {
    TCase *cases = cases_with_arena();
    tcase_add_loop_test(cases, dense_problem_is_repeatable_and_beats_first_choices, 0, 2);
    return RUN_TESTS(cases, 60, small_problems_match_brute_force, small_problems_with_a_limit_match_brute_force,
                     lumpy_chains_come_within_a_hundredth_of_the_best, knapsack_of_tied_variables_is_filled,
                     each_reported_solution_fits_and_is_better,
                     ties_go_to_the_earlier_choice_and_penalties_cost_no_precision, long_ladder_with_a_hub_is_exact);
}
