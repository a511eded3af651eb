// Which inputs of a model each value is computed from.
#ifndef OSH_IR_OPS_INPUT_DEPENDENCIES_H
#define OSH_IR_OPS_INPUT_DEPENDENCIES_H

#include "ir/graph.h"

// One bit for each input that is not state, and one bit for all state. An overestimate where it is not exact.
typedef uint64_t osh_input_set;
#define OSH_STATE_INPUTS ((osh_input_set)1 << 63)

typedef struct osh_input_dependencies {
    osh_input_set *by_value;    // by id
    osh_input_set float_inputs; // the floating-point inputs that are not state
} osh_input_dependencies;

// Numbers the graph of `model`. A size counts as a dependency on an input that has it, except for the batch size.
osh_input_dependencies osh_find_input_dependencies(osh_arena *arena, const osh_model *model);

#endif
