// Cutting a graph along one mesh axis: what the passes share, and their entry points in order.
#ifndef OSH_PASSES_CUT_H
#define OSH_PASSES_CUT_H

#include "ir/site.h"
#include "passes/kernels.h"
#include "passes/passes.h"

// A node's operand that is the tensor.
typedef struct osh_contact {
    osh_node *node;
    int operand;
} osh_contact;

// A value flows into another through a body's edge or, for state, into the next call.
typedef struct osh_value_link {
    osh_value *from, *to;
    int shift;
} osh_value_link;

typedef struct osh_tensor_choice {
    OSH_LIST(osh_layout) layouts; // to hold it in
    osh_layout held;
    OSH_LIST(osh_contact) contacts;
    OSH_LIST(const osh_value_link *) links;
    const osh_value *leader, *follower; // a value that always has its leader's layout
    bool per_use;                       // a small constant: each use takes its own part
    bool born_held;                     // arrives in the held layout, as weights and state do
    bool at_boundary;
    const char *saved; // the layout that a saved plan gives it, or NULL
    bool sealed;       // read inside a body that cannot communicate
    bool input_part;   // an input of the model, or what earlier axes cut from one
    bool folded;       // computed from constants alone
    bool cheap;        // computed from whole integer inputs alone, as masks are
    bool matrix;       // a weight matrix, kernel or table, or on the way from one to its operator
    bool active;       // in training, it has a gradient
    int variable;
} osh_tensor_choice;

typedef struct osh_node_choice {
    const osh_rule *rule;
    OSH_LIST(osh_strategy) strategies; // whole comes first
    osh_strategy chosen;
    bool cheap, folded;
    bool from_weights; // alone, even if it is worked out on every call
    bool sealed;       // inside a body that cannot communicate
    bool active;       // in training, a gradient passes through it
} osh_node_choice;

typedef struct osh_cutter {
    osh_context *cx;
    osh_arena *scratch;   // freed when the axis is done
    const osh_plan *plan; // before this axis
    osh_axis axis;
    int named_axis;
    unsigned siblings; // the earlier factors of the same named axis
    osh_goal goal;
    bool inputs_stay, outputs_stay, state_stays; // in any layout at the boundary, instead of whole
    osh_map saved_layouts;
    osh_choice_texts saved_choices;
    double usage_limit; // bytes that this axis may leave for later ones to divide; 0 for no limit
    osh_valuation typical;
    osh_numbering all;
    osh_kernels kernels;
    osh_tensor_choice *tensors; // by id
    osh_node_choice *nodes;     // by id
    OSH_LIST(const osh_value_link *) links;
    osh_map links_by_use; // keyed by the address of the place that names the source
} osh_cutter;

// What osh_cut_axis does before the passes below, and with the graph that they make.
osh_cutter osh_begin_axis(osh_plan *plan, osh_planned_axis planned);
void osh_end_axis(osh_plan *plan, osh_cutter *cutter, osh_graph *graph);

// Records where each value is used, and what kind of tensor it is.
void osh_survey(osh_cutter *cutter);
// Lists the layouts of each tensor and the strategies of each node.
void osh_generate_strategies(osh_cutter *cutter);
// Sets `held` and `chosen`.
void osh_search_strategies(osh_cutter *cutter, osh_axis_record *record);
// Builds the graph that each rank of the axis runs.
osh_graph *osh_localize(osh_cutter *cutter);

// For a pipeline, in place of the last three: places consecutive nodes on consecutive stages.
osh_graph *osh_cut_stages(osh_cutter *cutter, osh_axis_record *record);
// Takes a graph that was cut along OSH_MICRO_AXIS into the plan, or says why its micro-batches cannot run apart.
void osh_adopt_micro_batches(osh_plan *plan, osh_graph *graph, osh_axis axis);

// Whether the strategy reads an input in another layout than the node's own annotation gives it.
bool osh_defies_annotations(const osh_cutter *cutter, const osh_node *node, const osh_strategy *strategy);

// NULL unless the use at this place is the source of a link.
const osh_value_link *osh_link_at(const osh_cutter *cutter, osh_value *const *use);
// The layout that the source must have for the target to have `layout`, or the reverse. False if there is none.
bool osh_layout_across(const osh_value_link *link, bool towards_source, osh_layout layout, osh_layout *other);

// How a layout changes into another in one step.
typedef enum osh_move {
    OSH_MOVE_NOTHING,
    OSH_MOVE_SLICE,
    OSH_MOVE_KEEP_ON_LAST,
    OSH_MOVE_ALL_REDUCE,
    OSH_MOVE_REDUCE_SCATTER,
    OSH_MOVE_ALL_GATHER,
    OSH_MOVE_ALL_TO_ALL,
    OSH_MOVE_REBALANCE,
    OSH_MOVE_THROUGH_WHOLE, // two steps
} osh_move;

osh_move osh_choose_move(osh_layout from, osh_layout to);
// `value`'s part under a layout, with no producer.
osh_value *osh_local_part(osh_context *cx, const osh_value *value, osh_axis axis, osh_layout layout);
// Emits the move, which is a single step, of `local`, which is `value` laid out as `from`.
osh_value *osh_insert_collective(osh_builder *builder, osh_axis axis, const osh_value *value, osh_value *local,
                                 osh_layout from, osh_layout to);

osh_value *osh_emit_between_zeros(osh_builder *builder, osh_value *x, int dim, osh_expr before, osh_expr after);
// Whether a tile can be made straight from this layout.
bool osh_can_tile(osh_layout layout, int dim);
// Emits this rank's tile of `local`, which is `value` laid out as `from`.
osh_value *osh_exchange_halo(osh_builder *builder, const osh_value *value, osh_value *local, osh_layout from, int dim,
                             osh_tile tile);

#endif
