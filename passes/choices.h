// Every choice along an axis, so that a saved plan that was not edited gives the same graphs again. Layouts alone would
// not: they leave open how each node runs, and how the tensors that earlier axes added are held.
#ifndef OSH_PASSES_CHOICES_H
#define OSH_PASSES_CHOICES_H

#include "passes/tables.h"

// Notes what was chosen for each tensor and then for each node.
void osh_record_choices(const osh_cutter *cutter, osh_axis_record *record);
// Takes the saved choices for the solution. False if there are none, or if they do not fit this graph.
bool osh_recall_choices(const osh_tables *tables, osh_solution *solution);

// The same for the position at which each stage of a pipeline starts. `starts` has room for one more than the stages.
void osh_record_starts(const osh_cutter *cutter, const int *starts, osh_axis_record *record);
bool osh_recall_starts(const osh_cutter *cutter, int *starts);

#endif
