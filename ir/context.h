// What everything derived from one model shares: memory, interned sizes and cuts, and the opset.
#ifndef OSH_IR_CONTEXT_H
#define OSH_IR_CONTEXT_H

#include "support/arena.h"
#include "support/map.h"
#include "support/provider.h"

enum {
    OSH_MAX_RANK = 32,     // dimensions of a tensor
    OSH_MAX_AXES = 8,      // of a mesh after factoring, and the one below
    OSH_MICRO_AXIS = 7,    // runs through time instead of ranks: its coordinate is the micro-batch
    OSH_MAX_RANKS = 65536, // of a mesh
    OSH_MIN_OPSET = 14,    // the rules and the builder assume at least this one; the loader raises older models
};

typedef struct osh_node osh_node;
typedef const struct osh_polynomial *osh_expr;

typedef struct osh_context {
    osh_arena *arena;        // graphs, nodes and values; may be swapped for a child while a short-lived graph is built
    osh_arena *lasting;      // whatever is interned
    int opset;               // of the default domain
    osh_provider provider;   // that the ranks are planned for
    bool keeps_half_weights; // a partial sum is computed from half-precision weights; see ops/wide_sums.h
    bool half_sums;          // partial sums keep a half-precision type; see ops/wide_sums.h

    // Types the outputs of a node whose operator cannot do it, leaving NULL for each unknown dimension.
    void (*infer_foreign)(osh_node *node, void *loader);
    void *loader;

    osh_map exprs, atoms, cuts, memo, symbols_by_name, ops;
    OSH_LIST(struct osh_symbol *) symbols;
    int expr_count, atom_count;
    osh_expr small_constants[256], zero, one;
} osh_context;

// Lives in `arena`. Call inside osh_try, like everything else that takes a context.
osh_context *osh_context_new(osh_arena *arena);

#endif
