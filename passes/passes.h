// The passes that take a whole graph, and the pipeline that runs them. Those of one axis are in cut.h.
#ifndef OSH_PASSES_PASSES_H
#define OSH_PASSES_PASSES_H

#include "ir/builder.h"

#include "passes/request.h"

// A node that an axis left whole, although it has work to do.
typedef struct osh_whole_node {
    const osh_node *node;
    const char *reason;
    double seconds;
} osh_whole_node;

typedef struct osh_split_node {
    const osh_node *node;
    const char *factor;
} osh_split_node;

typedef struct osh_held_tensor {
    const char *name;
    osh_layout layout;
} osh_held_tensor;

// One way to run a node or to hold a tensor, and how much worse the best plan with it is than the chosen one.
typedef struct osh_alternative {
    const char *text;
    bool chosen, ruled_out; // by the named strategy, a pin or the memory limit
    double seconds;
} osh_alternative;

typedef struct osh_explanation {
    const char *subject, *limit;
    OSH_LIST(osh_alternative) alternatives; // best first
} osh_explanation;

// How a tensor is held or a node runs. For a split node, `layout` has the factor's index and its cut.
typedef struct osh_choice {
    const char *factor; // or NULL
    osh_layout layout;
} osh_choice;

const char *osh_choice_text(osh_context *cx, osh_choice choice);

typedef struct osh_axis_record {
    int named_axis; // in the request's mesh
    osh_goal goal;
    bool was_short_of_memory; // the budget may have cost time
    int most_strategies;      // that any node could choose from
    int micro_batches;        // that the batch was to be cut into just before this axis; 0 on all axes but one
    OSH_LIST(osh_split_node) split;
    OSH_LIST(osh_whole_node) whole;
    OSH_LIST(osh_held_tensor) held;
    OSH_LIST(osh_choice) choices; // see choices.h
    OSH_LIST(osh_explanation) explanations;
    OSH_LIST(int) even_sizes; // divisors of the axis's size on which an uneven split would be even
} osh_axis_record;

// Sorts its alternatives.
void osh_add_explanation(osh_context *cx, osh_axis_record *record, osh_explanation explanation);

// The fastest mesh that a search rejected for overrunning the memory limit a little. A lower budget may cure that.
typedef struct osh_near_miss {
    osh_schedule schedule; // of no axes if there is none
    double seconds, memory;
} osh_near_miss;

// A model cut along some axes.
typedef struct osh_plan {
    const osh_request *request;
    const osh_model *model;
    osh_mesh mesh; // with the request's axes factored, and those of size 1 left out
    osh_axis_record axes[OSH_MAX_AXES];
    osh_graph *graph;                    // what every rank runs, for one micro-batch
    double memory_budget;                // what the search may use of each rank; 0 for no limit
    bool is_short_of_memory;             // an earlier try did not fit
    osh_near_miss *near_miss;            // NULL, or where to note it
    osh_axis stages;                     // the pipeline's axis; of size 0 if there is none
    int micro_batches;                   // 0 if the batch runs in one piece
    const char *why_one_piece;           // NULL unless more were tried, and the model does not allow them
    osh_expr micro_units;                // what the micro-batches share out
    const int *micro_dims;               // of each output: where they are joined
    const struct osh_training *training; // NULL without --train
} osh_plan;

// The same model and request, cut along no axis.
osh_plan osh_unsplit_plan(const osh_plan *plan);

typedef struct osh_pass {
    const char *name, *summary;
    void (*run)(osh_plan *plan);
} osh_pass;

// Everything up to specializing, in order, and an empty row. It starts from the model's own graph, and types it in
// place.
extern const osh_pass osh_pipeline[];
void osh_run_pass(const osh_pass *pass, osh_plan *plan);

// The plan after one more cut.
osh_plan osh_cut_axis(const osh_plan *before, osh_planned_axis planned);
// Cuts along every axis, as the schedule says or, given NULL, by the best factors that it finds.
osh_plan osh_cut_mesh(const osh_plan *start, const osh_schedule *schedule);
osh_schedule osh_schedule_of(const osh_plan *plan);
// The same, within the request's memory limit. If nothing fits, the failure says what would.
osh_plan osh_cut_to_fit(const osh_plan *start);

// Finds the state, gives each symbol its typical size and each pinned tensor its pin.
void osh_apply_request(osh_model *model, const osh_request *request);
// "; did you mean NAME?", or "".
const char *osh_suggest_tensor(osh_arena *arena, const char *typed, const osh_values *values);
void osh_pin_value(osh_context *cx, osh_value *value, const osh_pin *pin);
void osh_pin_annotations(const osh_model *model, const osh_annotations *annotations);
// Keeps the nodes that the outputs need, and each Send and Recv.
void osh_remove_dead(osh_context *cx, osh_graph *graph);
// The same, but keeps every collective, for a graph that has no tokens to do that.
void osh_remove_dead_work(osh_context *cx, osh_graph *graph);
// Joins two collectives in a row along neighbouring axes into one along both.
void osh_merge_collectives(osh_context *cx, osh_graph *graph);
// Numbers the collectives and names their groups.
void osh_number_collectives(osh_context *cx, osh_graph *graph, const osh_mesh *mesh);
// Sets `check_finite` on the collectives that sum parts which may have overflowed in half precision.
void osh_add_finite_checks(osh_context *cx, osh_graph *graph);
osh_value *osh_first_token(osh_context *cx);
// A tensor as a vector, and a token that exists only once the tensor does.
osh_value *osh_emit_flat(osh_builder *builder, osh_value *x);
osh_value *osh_emit_token_after(osh_builder *builder, osh_value *x);
// Chains the collectives by tokens. The last token becomes an output.
void osh_order_collectives(osh_context *cx, osh_graph *graph);

// A copy of the plan's graph with only what one stage runs, and NULL for the inputs and outputs of other stages.
osh_graph *osh_extract_stage(const osh_plan *plan, int stage);
// A guess at how many micro-batches suit the typical sizes, and how many would suit a large batch.
int osh_count_micro_batches(const osh_plan *plan, int stages);
int osh_most_micro_batches(const osh_request *request, int stages);
// The number for an axis whose `micro_batches` is `planned`.
int osh_settle_micro_batches(const osh_plan *plan, int planned);
// Cuts along each of its axes.
osh_plan osh_follow_schedule(const osh_plan *start, const osh_schedule *schedule);
// Before a pipeline's axis: has the batch cut into pieces, unless that is settled. Earlier axes may be cut again.
void osh_prepare_pipeline(osh_plan *plan, osh_planned_axis *planned);
// After the last axis: the plan with the best number of pieces, unless `schedule`, which it followed, has one.
osh_plan osh_tune_micro_batches(const osh_plan *plan, const osh_schedule *schedule);
// Puts one rank's graph inside a loop over the micro-batches, and returns their coordinate.
osh_value *osh_loop_over_micro_batches(const osh_plan *plan, osh_graph *graph);

// One rank's graph, ready to write.
osh_graph *osh_specialize(const osh_plan *plan, int rank);
// The three steps of that.
osh_graph *osh_order_rank(const osh_plan *plan, int rank);
osh_graph *osh_substitute_rank(const osh_plan *plan, int rank, const osh_graph *ordered);
void osh_finish_rank(const osh_plan *plan, osh_graph *graph);
// Appends `local`, which is `generic` on one rank, in a form that survives empty shards.
void osh_guard_empty(osh_builder *builder, const osh_node *generic, osh_node *local);
// Makes the nodes that compute each operand with symbolic contents. `micro_batch` is the coordinate on
// OSH_MICRO_AXIS as an int64[1], or NULL.
void osh_assemble_shapes(osh_context *cx, osh_graph *graph, osh_value *micro_batch);

#endif
