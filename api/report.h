// A plan as figures, and those as text.
#ifndef OSH_API_REPORT_H
#define OSH_API_REPORT_H

#include "passes/estimate.h"

typedef struct osh_rank_figures {
    osh_estimate estimate; // without the transfers
    double received;
} osh_rank_figures;

typedef struct osh_figures {
    const osh_plan *plan;
    osh_context *cx;
    osh_estimate unsplit;
    int rank_count;
    osh_rank_figures *ranks;
    OSH_LIST(osh_transfer) transfers; // each at its largest over the ranks
    double seconds;                   // on the slowest rank
    double boundary_seconds;          // of all ranks together
} osh_figures;

osh_figures osh_measure_plan(const osh_plan *plan);
double osh_speedup(const osh_figures *figures);
// "tp" or "dp+tp", for a mask of the plan's axes.
const char *osh_axes_name(const osh_plan *plan, unsigned axes);
// Each of the model's tensors in the layout in which it is made or stored, or pinned, unless that is whole.
osh_values osh_placed_tensors(const osh_plan *plan);

const char *osh_plan_outline(const osh_figures *figures);
const char *osh_plan_summary(const osh_figures *figures);
const char *osh_plan_explanation(const osh_figures *figures);
const char *osh_plan_json(const osh_figures *figures);
const char *osh_plan_page(const osh_figures *figures, const char *title);

#endif
