// Minimises a sum of cost vectors and pairwise cost matrices. Knows nothing of graphs or layouts.
#ifndef OSH_PASSES_SEARCH_SOLVER_H
#define OSH_PASSES_SEARCH_SOLVER_H

#include "support/arena.h"

#include <stdint.h>

// Under a usage limit, a cost this high is paid only when no solution was found without one.
#define OSH_LAST_RESORT 1e17

// Costs are not negative, and INFINITY forbids a choice. The solver only reads tables, so they may be shared.
typedef struct osh_variable {
    int choices;
    const double *costs;
    // The memory that each choice takes during [begin, end), or NULL for none.
    const double *usages;
    int64_t begin, end;
} osh_variable;

// Several may join one pair, and `from` may equal `to`.
typedef struct osh_edge {
    int from, to;
    const double *costs; // row-major: [from's choice][to's choice]
} osh_edge;

typedef struct osh_problem {
    OSH_LIST(osh_variable) variables;
    OSH_LIST(osh_edge) edges;
    double usage_limit; // at any one time; 0 for no limit
    // If set, multiples of it are penalties, and a search under a limit ends when the rest of the cost is within 0.2%
    // of a proven bound.
    double penalty;
} osh_problem;

typedef struct osh_solution {
    int *choices;
    double cost; // INFINITY if no allowed assignment was found
    double peak_usage;
    bool fits, optimal; // within the limit; proven to be the best
} osh_solution;

// The same problem and effort always give the same solution. `effort` bounds the steps taken after the exact
// reductions; a step is about one table entry read. Of equally cheap choices, the earlier is preferred.
// Without a limit, the solution is never worse than choice 0 everywhere. If nothing fits, it has the least peak usage.
osh_solution osh_solve(osh_arena *arena, const osh_problem *problem, int64_t effort);

typedef struct osh_search_options {
    int64_t effort;
    uint64_t seed;
    // If set, hears of each better solution, which lasts only for the call.
    void (*improved)(void *data, const osh_solution *solution);
    void *data;
} osh_search_options;

osh_solution osh_solve_with(osh_arena *arena, const osh_problem *problem, const osh_search_options *options);

#endif
