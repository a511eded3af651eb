// How a tensor lies along one mesh axis.
#ifndef OSH_IR_LAYOUT_H
#define OSH_IR_LAYOUT_H

#include "ir/expr.h"

// A stretch of a dimension seen as [outer, units, grain]. A whole one is `grain` long and held by every rank.
typedef struct osh_segment {
    osh_expr outer, grain;
    bool whole;
} osh_segment;

enum { OSH_MAX_SEGMENTS = 16 };

// A dimension as a run of segments. Rank i of p holds units floor(i*units/p) up to floor((i+1)*units/p) of each.
// Interned in a canonical form for its axis.
typedef struct osh_cut {
    osh_axis axis;
    osh_expr units;
    osh_expr local_size; // of the dimension on this rank
    int count;
    osh_segment segments[];
} osh_cut;

// NULL when nothing is split or too many segments remain.
const osh_cut *osh_cut_new(osh_context *cx, osh_axis axis, osh_expr units, const osh_segment *segments, int count);
// [1, size, 1]
const osh_cut *osh_cut_plain(osh_context *cx, osh_axis axis, osh_expr size);
// Whether each rank holds one unbroken range.
bool osh_cut_is_contiguous(const osh_cut *cut);
// Of the dimension before the cut.
osh_expr osh_cut_size(osh_context *cx, const osh_cut *cut);
bool osh_cut_has_whole_segment(const osh_cut *cut);

typedef struct osh_range {
    osh_expr begin, end;
} osh_range;

// What this rank holds of a contiguous cut.
osh_range osh_cut_range(osh_context *cx, const osh_cut *cut);

typedef enum osh_reduction { OSH_SUM, OSH_MAXIMUM, OSH_MINIMUM } osh_reduction;
typedef enum osh_layout_kind { OSH_WHOLE, OSH_SPLIT, OSH_PARTIAL, OSH_ON } osh_layout_kind;

// All zeros is whole.
typedef struct osh_layout {
    osh_layout_kind kind;
    union {
        int dim;                 // OSH_SPLIT
        osh_reduction reduction; // OSH_PARTIAL: what combines the ranks' tensors into the true one
        int coord;               // OSH_ON: the one rank that holds it
    };
    const osh_cut *cut; // OSH_SPLIT
} osh_layout;

static inline osh_layout osh_whole(void) {
    return (osh_layout){.kind = OSH_WHOLE};
}

static inline osh_layout osh_split(int dim, const osh_cut *cut) {
    return (osh_layout){.kind = OSH_SPLIT, .dim = dim, .cut = cut};
}

static inline osh_layout osh_partial(osh_reduction reduction) {
    return (osh_layout){.kind = OSH_PARTIAL, .reduction = reduction};
}

static inline bool osh_same_layout(osh_layout a, osh_layout b) {
    return a.kind == b.kind && a.dim == b.dim && a.cut == b.cut;
}

// "sum", "max" or "min"
const char *osh_reduction_name(osh_reduction reduction);
// "whole", "partial sum", "split 2 [3, 12, 64]"
const char *osh_layout_text(osh_context *cx, osh_layout layout);

// Whether a person could mean this layout by the text: spaces do not count, and "split 2" is any cut of dimension 2.
bool osh_layout_matches(osh_context *cx, osh_layout layout, const char *text);
// Reads "on 2".
bool osh_parse_stage(const char *text, int *stage);
// Reads the split of a tensor with these dimensions. False unless its segments are numbers that add up, or left out.
bool osh_parse_split(osh_context *cx, const char *text, osh_axis axis, const osh_expr *dims, int rank,
                     osh_layout *layout);

// One of the layouts, other than whole, that lead from a tensor of the model to a rank's part of it.
// Each acts on what the previous one leaves.
typedef struct osh_step {
    const struct osh_step *previous;
    osh_axis axis;
    osh_layout layout;
} osh_step;

typedef struct osh_run {
    int64_t begin, length;
} osh_run;
typedef OSH_LIST(osh_run) osh_runs;

// The indices, ascending, that the rank at `coords` holds of dimension `dim`, whose full size is the constant `size`.
osh_runs osh_held_runs(osh_arena *arena, const osh_step *last, int dim, int64_t size, const int *coords);

// Ranks are numbered row-major. Neighbouring axes with one name are the factors of the axis that the user named.
typedef struct osh_mesh {
    int count;
    int sizes[OSH_MAX_AXES];
    const char *names[OSH_MAX_AXES];
} osh_mesh;

int osh_mesh_ranks(const osh_mesh *mesh);
void osh_mesh_coords(const osh_mesh *mesh, int rank, int coords[OSH_MAX_AXES]);

#endif
