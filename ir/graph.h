// The graph: values, nodes and nested bodies. It knows no file format.
#ifndef OSH_IR_GRAPH_H
#define OSH_IR_GRAPH_H

#include "ir/layout.h"
#include "ir/weight.h"

#define OSH_DOMAIN "ai.onnxshard"
// Operators that live between passes and are never written.
#define OSH_INTERNAL_DOMAIN "ai.onnxshard.internal"
#define OSH_MICROSOFT "com.microsoft"
// An input named with this prefix and a symbol's index is an int64[1] that holds the symbol's value.
#define OSH_SIZE_INPUT_PREFIX "onnxshard.size."
// The attribute of a collective whose sum must be finite.
#define OSH_CHECK_FINITE "check_finite"
#define OSH_TOKEN_NAME "onnxshard.token"

enum { OSH_MAX_CONTENTS = 2 * OSH_MAX_RANK };

// What training does to a weight. One that it changes is stored once on each rank, in one layout.
typedef enum osh_role {
    OSH_FIXED,
    OSH_TRAINED,
    OSH_TRACKED, // a running statistic
} osh_role;

typedef struct osh_extent osh_extent;

// A value is made by a node, is an input of a graph, or is a constant: a weight, or a tensor with known contents.
// Constants belong to no graph, and any node may read them.
typedef struct osh_value {
    const char *name; // a wish, or NULL; the writer makes names unique
    osh_dtype type;
    int rank; // -1 when unknown, and for sequences, maps and optionals
    osh_expr *dims;
    osh_expr *contents; // row-major, for a small int64, int32 or bool tensor
    const osh_weight *weight;
    osh_node *producer;
    uint32_t binds; // bit i: dimension i is a symbol that is read from this value at run time
    osh_role role;
    const osh_weight *initial; // of an input: its value unless the caller gives another
    unsigned varies;           // see variance.h
    const osh_extent *extent;  // without a rank: NULL, or how large it typically is; see extent.h
    bool is_expected;          // that, or the typical sizes of the symbols that it binds, follow from its inputs

    const struct osh_value *original; // the tensor of the model that this is a part of, or NULL for a helper
    const osh_step *steps;            // which part
    bool is_moved;                    // a further copy of `original`, in another layout than the one it is held in
    const struct osh_pin *pin;        // the layout that the user wants it held in
    const void *loaded;               // the loader's record: declared type, documentation, metadata
    int id;                           // set by osh_number
} osh_value;

typedef OSH_LIST(osh_value *) osh_values;

// Nodes are in topological order. A body reads the values of enclosing graphs directly.
typedef struct osh_graph {
    const char *name;
    osh_values inputs, outputs;
    OSH_LIST(osh_node *) nodes;
    const void *loaded;
} osh_graph;

typedef enum osh_attr_kind {
    OSH_ATTR_INT,
    OSH_ATTR_SIZE, // an integer that differs between ranks; specializing turns it into OSH_ATTR_INT
    OSH_ATTR_FLOAT,
    OSH_ATTR_STRING,
    OSH_ATTR_INTS,
    OSH_ATTR_FLOATS,
    OSH_ATTR_TENSOR,
    OSH_ATTR_GRAPH,
    OSH_ATTR_OPAQUE, // anything else, as the loader's record
} osh_attr_kind;

typedef struct osh_attr {
    const char *name;
    osh_attr_kind kind;
    int count; // of ints, floats or the string's bytes
    union {
        int64_t integer;
        osh_expr size;
        float real;
        const char *string; // also ends in a NUL
        const int64_t *ints;
        const float *floats;
        const osh_weight *tensor;
        osh_graph *graph;
        const void *opaque;
    };
} osh_attr;

struct osh_node {
    osh_context *cx;
    const char *name, *op_type;
    const char *domain;         // "" for the standard one
    const struct osh_op *op;    // never NULL: unknown operators share a row that has no rule
    osh_values inputs, outputs; // NULL for an omitted one
    OSH_LIST(osh_attr) attrs;
    unsigned mesh_axes;  // of a collective or a Mirror: the axes that its group spans
    const char *cause;   // of a collective: the name of the tensor that it serves,
    const char *purpose; // and what it does for it
    const void *loaded;
    int id;            // set by osh_number
    bool is_unchecked; // inference gave up, so an output has the rank that the model declares, which may be wrong
};

// An input and the output that replaces it on the next call, by position.
typedef struct osh_state {
    int input, output;
} osh_state;

// Of a model that is another's training step, and starts with that one's inputs and outputs.
typedef struct osh_training_note {
    int inputs, outputs; // the other's counts
    int loss;            // among the outputs
    int option_count;
    const char *const *options; // as they were given, names and values in turn
} osh_training_note;

typedef struct osh_model {
    osh_context *cx;
    osh_graph *graph;
    // The outputs as the model declares them, in order: name, `loaded`, and type and shape as far as given.
    osh_values declared_outputs;
    OSH_LIST(osh_state) states;
    osh_values initializers;           // the weights that the top graph lists, as opposed to Constant nodes
    const osh_training_note *training; // or NULL
    const char *unsplittable;          // why nothing can be split, or NULL
    const void *loaded;
} osh_model;

// Untyped and of unknown rank.
osh_value *osh_value_new(osh_context *cx, const char *name);
// Copies `dims`; NULL leaves each unknown.
void osh_set_type(osh_context *cx, osh_value *value, osh_dtype type, int rank, const osh_expr *dims);
// A copy with dimensions of its own and no producer.
osh_value *osh_value_copy(osh_context *cx, const osh_value *value);
// A new helper of the same type and shape.
osh_value *osh_value_like(osh_context *cx, const osh_value *value);
// Also gives a small integer weight its contents.
osh_value *osh_weight_value(osh_context *cx, const char *name, const osh_weight *weight);
bool osh_is_constant(const osh_value *value);
osh_expr osh_elements(osh_context *cx, const osh_value *value);
// The number of elements, of a value with known contents.
int osh_contents_count(const osh_value *value);
// Visits the symbols of its dimensions and contents, as osh_visit_symbols does.
void osh_visit_sizes(const osh_value *value, int first, void (*visit)(const osh_symbol *symbol, void *data),
                     void *data);
// Fills `out` and returns the count if the contents are known and constant, else -1. A NULL value has 0.
int osh_const_ints(const osh_value *value, int64_t out[OSH_MAX_CONTENTS]);
// At the typical sizes; an unknown rank counts as its extent, or else as one element.
double osh_typical_elements(osh_valuation *at, const osh_value *value);
double osh_typical_bytes(osh_valuation *at, const osh_value *value);

osh_graph *osh_graph_new(osh_context *cx, const char *name);
osh_node *osh_node_new(osh_context *cx, const char *domain, const char *op_type);
// The same operator, names, inputs and attributes, and no outputs.
osh_node *osh_node_copy(const osh_node *node);
void osh_add_input(osh_node *node, osh_value *value);
void osh_add_output(osh_node *node, osh_value *value);
// Pads with omitted inputs as needed.
void osh_set_input(osh_node *node, int index, osh_value *value);
// NULL when omitted or past the end.
static inline osh_value *osh_input(const osh_node *node, int index) {
    return index < node->inputs.count ? node->inputs.items[index] : NULL;
}

static inline osh_value *osh_output(const osh_node *node, int index) {
    return index < node->outputs.count ? node->outputs.items[index] : NULL;
}

// "MatMul 'layer0/proj'", for messages.
const char *osh_node_label(const osh_node *node);

// NULL when absent or of another kind.
const osh_attr *osh_find_attr(const osh_node *node, const char *name, osh_attr_kind kind);
int64_t osh_get_int(const osh_node *node, const char *name, int64_t otherwise);
// An integer that may differ between ranks.
osh_expr osh_get_size(const osh_node *node, const char *name, int64_t otherwise);
float osh_get_float(const osh_node *node, const char *name, float otherwise);
const char *osh_get_string(const osh_node *node, const char *name, const char *otherwise);
// Element `index` of a list of integers.
int64_t osh_get_int_at(const osh_node *node, const char *name, int index, int64_t otherwise);
// Each replaces an attribute of the same name. Names and strings are not copied.
void osh_set_attr(osh_node *node, osh_attr attr);
void osh_set_int(osh_node *node, const char *name, int64_t value);
void osh_set_size(osh_node *node, const char *name, osh_expr value);
void osh_set_float(osh_node *node, const char *name, float value);
void osh_set_string(osh_node *node, const char *name, const char *value);
void osh_set_ints(osh_node *node, const char *name, const int64_t *values, int count);
void osh_remove_attr(osh_node *node, const char *name);

// Every node and value of a graph and its bodies, constants included, each at the index of its `id`.
// A node comes before the nodes of its bodies. Ids hold until a graph that shares these values is numbered.
typedef struct osh_numbering {
    OSH_LIST(osh_node *) nodes;
    osh_values values;
    int first_bound; // the least index of a symbol that one of the values binds
} osh_numbering;

osh_numbering osh_number(osh_arena *arena, const osh_graph *graph);

#endif
