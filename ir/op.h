// What an operator says about itself. The passes know operators through this alone.
#ifndef OSH_IR_OP_H
#define OSH_IR_OP_H

#include "ir/graph.h"

typedef struct osh_builder osh_builder;
typedef struct osh_rule osh_rule;
typedef struct osh_scratch osh_scratch;
typedef struct osh_site osh_site;
typedef struct osh_sizer osh_sizer;

enum {
    OSH_VIEW = 1 << 0,           // moves no data
    OSH_TAKES_EMPTY = 1 << 1,    // ONNX Runtime's kernel is right on empty tensors; others are skipped on empty shards
    OSH_NO_EMPTY_PLANE = 1 << 2, // takes an empty batch, but no empty spatial dimension
    OSH_POINTWISE = 1 << 3,      // each output element depends on the input elements at its position alone
    OSH_RANDOM = 1 << 4,         // two ranks may draw different values
    OSH_READS_SOME = 1 << 5,     // reads only as much of input 0 as it outputs
    OSH_COLLECTIVE = 1 << 6,     // meets the other ranks of its group, and takes a token
    OSH_NOT_FOLDED = 1 << 7,     // ONNX Runtime runs it on every call even when its inputs are constant
    OSH_PER_CHANNEL = 1 << 8,    // pointwise in input 0; the other inputs are vectors over its channels
    OSH_ANY_INPUTS = 1 << 14,    // `simplify` is called even where an input is a sequence, or has no known rank
    OSH_BLOCKED = 1 << 15,       // ONNX Runtime reorders its images, and does pointwise work in the same kernel
    OSH_QUANTISES = 1 << 16,     // rounds input 0 to a few bits
    OSH_DEQUANTISES = 1 << 17,
    OSH_JOINS_DEQUANTISER = 1 << 18, // ONNX Runtime runs it in 8 bits if input 1 is dequantised in blocks
    OSH_CONVERTS = 1 << 19,          // changes the type, and computes nothing
    OSH_DEVICE_SCRATCH = 1 << 20,    // `scratch` applies on every provider; without this, on the CPU only
    OSH_EXPLAINS_ONLY = 1 << 21,     // `rule` only sets `rule->limit`, so it needs no operand's rank
};

// A body's output, or a node's input, that becomes another value: the two must be laid out alike.
typedef struct osh_flow {
    osh_value **from; // the place that names the source
    osh_value *to;
    int shift;       // `to`'s dimension is `from`'s plus this
    osh_value *also; // NULL, or a value that always has the layout of `to`
} osh_flow;
typedef OSH_LIST(osh_flow) osh_flows;

// Given a value at the start of a body, returns it at the end.
typedef osh_value *(*osh_threader)(osh_graph *body, osh_value *start, void *data);

typedef struct osh_op {
    const char *name;
    const char *domain; // NULL for the standard one
    unsigned flags;
    int variant; // the family's own

    // Types the outputs, leaving NULL for a dimension that depends on data, and sets their contents if known.
    // False leaves it all to libonnx. Called only when the inputs' ranks are known, unless the node has bodies.
    bool (*infer)(osh_node *node);
    // Called once, after inference. May put the node in a simpler, equal form, emitting other nodes before it.
    void (*simplify)(osh_builder *builder, osh_node *node);
    // Lists the factors. Called only when the ranks of all operands are known.
    void (*rule)(osh_rule *rule, const osh_node *node);
    // Emits one rank's part of a split node. NULL copies the node, which is enough unless it holds a size or position.
    void (*localize)(osh_site *site);
    // Arithmetic operations. NULL for an operator that is bound by memory traffic.
    double (*work)(osh_valuation *at, const osh_node *node);
    // Bit i: input i is a weight matrix, kernel or table when it is constant.
    unsigned weight_inputs;
    // What it outputs when it reduces nothing, for an operator without OSH_TAKES_EMPTY.
    double of_nothing;
    // For control flow: lists how values enter and leave the bodies.
    void (*flows)(osh_node *node, osh_flows *flows);
    // For control flow: passes `value` through every run of a body, and returns what comes out of the node.
    osh_value *(*carry)(osh_node *node, osh_value *value, osh_threader thread, void *data);
    // For people: what the rule splits by. NULL repeats the text of the family's previous row with the same rule.
    const char *splits;
    // With OSH_NO_EMPTY_PLANE: the length of input 0 that gives one output along `dim`, if the one is empty there
    // exactly when the other is. Else 0.
    int64_t (*least_tile)(const osh_node *node, int dim);
    // For a loop: how often its body runs. Of the bodies of any other operator, one runs once.
    double (*trips)(osh_valuation *at, const osh_node *node);
    // Lists the buffers that its kernel takes while it runs; see scratch.h. Called only when the ranks of all
    // operands are known, unless the node has bodies.
    void (*scratch)(osh_scratch *scratch);
    // Says how large the outputs get where `infer` cannot, and goes through any bodies; see extent.h.
    void (*expect)(osh_sizer *sizer, const osh_node *node);
} osh_op;

// Unknown operators share a row that has nothing.
const osh_op *osh_find_op(const osh_context *cx, const char *domain, const char *name);
// `ops` ends with an empty row. A later row replaces an earlier one of the same name.
void osh_register_ops(osh_context *cx, const osh_op *ops);
void osh_register_builtin_ops(osh_context *cx);

#endif
