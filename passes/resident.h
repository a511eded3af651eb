// The memory that a rank takes under ONNX Runtime's CPU provider.
#ifndef OSH_PASSES_RESIDENT_H
#define OSH_PASSES_RESIDENT_H

#include "passes/memory.h"

// The most that glibc may hold while the model loads.
double osh_count_loading(const osh_census *census);
// The peak of `run` over loading and repeated calls. `at` has the rank's coordinates. Numbers the graph anew.
double osh_count_resident(const osh_plan *plan, osh_valuation *at, const osh_graph *graph);

#endif
