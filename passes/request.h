// What the user asks of the planner.
#ifndef OSH_PASSES_REQUEST_H
#define OSH_PASSES_REQUEST_H

#include "ir/annotations.h"
#include "ir/graph.h"
#include "support/machine.h"

typedef enum osh_goal {
    OSH_AUTO,
    OSH_DATA,
    OSH_TENSOR,
    OSH_SPATIAL,
    OSH_PIPELINE,
    OSH_PROPAGATE,
    OSH_RANDOM_GOAL,
    OSH_GOAL_COUNT
} osh_goal;

// The name that --strategy takes.
const char *osh_goal_name(osh_goal goal);

// The runtime that the ranks are written for.
typedef enum osh_target { OSH_OWN_OPERATORS, OSH_STAGES, OSH_ORT_NCCL, OSH_TENSORRT, OSH_TARGET_COUNT } osh_target;

typedef struct osh_pin {
    const char *text, *glob; // `text` names it in messages
    int rank;
    unsigned axes[OSH_MAX_RANK]; // of each dimension; bit i is the request's mesh axis i
    const osh_annotation *spec;  // that it comes from, or NULL
} osh_pin;

typedef struct osh_typical_size {
    const char *name;
    int64_t size;
} osh_typical_size;

typedef struct osh_state_names {
    const char *input, *output;
} osh_state_names;

typedef OSH_LIST(const char *) osh_choice_texts;

// One cut of the graph: a named axis, or a factor of one.
typedef struct osh_planned_axis {
    int named_axis, size;
    osh_goal goal;
    osh_map layouts;              // of a saved plan: the text of each tensor's layout, by its name
    OSH_LIST(const char *) names; // the keys of that
    osh_choice_texts choices;     // of a saved plan that was not edited; see choices.h
    // The pieces that the batch is cut into before this axis. -S stands for as many as it allows on S stages. With 0
    // on every axis, the planner chooses.
    int micro_batches;
} osh_planned_axis;

typedef struct osh_schedule {
    int count;
    osh_planned_axis axes[OSH_MAX_AXES];
    const char *annotations; // the configuration that those choices followed, "" for the only one, or NULL
} osh_schedule;

typedef enum osh_optimizer { OSH_NO_OPTIMIZER, OSH_SGD, OSH_ADAMW } osh_optimizer;
typedef OSH_LIST(const char *) osh_globs;

typedef struct osh_training_request {
    bool enabled;
    const char *loss; // NULL for the first output
    osh_globs frozen, unfrozen;
    osh_optimizer optimizer;
    double learning_rate, weight_decay, momentum, betas[2], epsilon;
    int accumulate; // calls for each update
    bool shard_optimizer;
    OSH_LIST(const char *) options; // all this as it was given, names and values in turn
} osh_training_request;

typedef struct osh_request {
    osh_mesh mesh;
    osh_goal goals[OSH_MAX_AXES];
    OSH_LIST(osh_pin) pins;
    const osh_annotations *annotations; // of the model, or NULL; the pins override them
    OSH_LIST(osh_typical_size) sizes;
    OSH_LIST(osh_state_names) states;
    osh_machine machine;
    const osh_schedule *saved; // NULL leaves the factors of the mesh to the search
    double memory_limit;       // bytes per rank; 0 for none
    int64_t align;             // shard sizes that are multiples of this are preferred; 0 for none
    const char *explain;       // the name of a tensor or a node, or NULL
    osh_training_request training;
    osh_target target;
    uint64_t seed;
    int micro_batches; // of a pipeline; 0 leaves it to the planner
    bool whole_io, split_io, half_sums;
    int rank;      // that the passes for one rank make, when they are run by name
    bool check_ir; // verify the graph after each pass
} osh_request;

#endif
