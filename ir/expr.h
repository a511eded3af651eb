// Symbolic sizes: polynomials over atoms, interned in one canonical form, so equal pointers mean equal sizes.
// Different pointers prove nothing.
#ifndef OSH_IR_EXPR_H
#define OSH_IR_EXPR_H

#include "ir/context.h"

#include <assert.h>
#include <stdint.h>

typedef struct osh_symbol {
    const char *name; // NULL when the model gives none
    int index;
    int64_t typical; // for costs only
    osh_expr expr;
    bool is_input;        // a dimension of one of the model's inputs
    osh_expr abbreviates; // a size that it equals, which was too long to keep, or NULL
} osh_symbol;

typedef enum osh_atom_kind {
    OSH_ATOM_SYMBOL,
    OSH_ATOM_COORD, // this rank's coordinate on `axis`
    OSH_ATOM_SHARE, // how many of `left` units this rank holds on `axis`
    OSH_ATOM_DIV,   // floor(left / max(right, 1))
    OSH_ATOM_MIN,
    OSH_ATOM_MAX,
    OSH_ATOM_BROADCAST, // left == 1 ? right : left
    OSH_ATOM_PRODUCT,   // left * right, too large to multiply out; with right = 1, a very long sum
} osh_atom_kind;

// A mesh axis, outermost first.
typedef struct osh_axis {
    int index, size;
} osh_axis;

// What is known of an atom or an expression for every valid input.
typedef struct osh_facts {
    int64_t low, high; // INT64_MIN and INT64_MAX stand for no bound
    unsigned axes;     // bit i: depends on the coordinate on mesh axis i
    int newest_symbol; // the largest symbol index in it, or -1
    int length;        // of its text, in atoms and terms; saturates
    int depth;         // of atoms within atoms
} osh_facts;

typedef struct osh_atom {
    osh_atom_kind kind;
    int id;
    uint64_t order; // among atoms; it follows from what the atom is, and not from when it was made
    osh_axis axis;
    osh_symbol *symbol;
    osh_expr left, right;
    osh_facts facts;
} osh_atom;

enum { OSH_MAX_DEGREE = 7 };

typedef struct osh_term {
    int64_t coefficient;
    const osh_atom *atoms[OSH_MAX_DEGREE]; // last in order first, then NULL
} osh_term;

struct osh_polynomial {
    int id, count;
    uint64_t order; // as an atom's
    osh_facts facts;
    osh_term terms[]; // none for 0; the constant term comes last
};

osh_expr osh_const(osh_context *cx, int64_t value);
// The same name gives the same symbol, and NULL a new one each time. Symbols are never negative.
osh_expr osh_symbol_expr(osh_context *cx, const char *name);
osh_expr osh_coord(osh_context *cx, osh_axis axis);

// These fail when a coefficient overflows, or atoms nest too deeply.
osh_expr osh_add(osh_context *cx, osh_expr a, osh_expr b);
osh_expr osh_sub(osh_context *cx, osh_expr a, osh_expr b);
osh_expr osh_mul(osh_context *cx, osh_expr a, osh_expr b);
// a * scale + offset
osh_expr osh_affine(osh_context *cx, osh_expr a, int64_t scale, int64_t offset);
osh_expr osh_product(osh_context *cx, const osh_expr *factors, int count);
// NULL unless b divides a for every value of the symbols.
osh_expr osh_div_exact(osh_context *cx, osh_expr a, osh_expr b);
// A divisor below 1 counts as 1.
osh_expr osh_div_floor(osh_context *cx, osh_expr a, osh_expr b);
osh_expr osh_div_ceil(osh_context *cx, osh_expr a, osh_expr b);
// A common divisor: one of the two if it divides the other, else the greatest common term.
osh_expr osh_gcd(osh_context *cx, osh_expr a, osh_expr b);
int64_t osh_gcd_int(int64_t a, int64_t b);
osh_expr osh_min(osh_context *cx, osh_expr a, osh_expr b);
osh_expr osh_max(osh_context *cx, osh_expr a, osh_expr b);
osh_expr osh_clamp(osh_context *cx, osh_expr a, osh_expr low, osh_expr high);
osh_expr osh_broadcast(osh_context *cx, osh_expr a, osh_expr b);
// Whether a dimension that broadcasts to `result` surely has its size, and is not a 1 that gets stretched.
bool osh_spans(osh_expr size, osh_expr result);

// How many of `units` this rank holds, and how many the ranks before it hold.
osh_expr osh_share(osh_context *cx, osh_expr units, osh_axis axis);
osh_expr osh_share_begin(osh_context *cx, osh_expr units, osh_axis axis);

static inline bool osh_is_const(osh_expr a) {
    return !a->count || !a->terms[0].atoms[0];
}

static inline int64_t osh_const_value(osh_expr a) {
    assert(osh_is_const(a));
    return a->count ? a->terms[0].coefficient : 0;
}

bool osh_is(osh_expr a, int64_t value);
// NULL unless `a` is a single atom, or a single symbol.
const osh_atom *osh_as_atom(osh_expr a);
osh_symbol *osh_as_symbol(osh_expr a);
osh_expr osh_atom_expr(osh_context *cx, const osh_atom *atom);
// Whether a <= b for every valid input.
bool osh_proves_le(osh_context *cx, osh_expr a, osh_expr b);
// Records a fact that holds whenever the model runs without error.
void osh_assume_at_least(osh_expr a, int64_t low);

// Calls `visit` for each occurrence of a symbol whose index is at least `first`.
void osh_visit_symbols(osh_expr a, int first, void (*visit)(const osh_symbol *symbol, void *data), void *data);
// Replaces the coordinates on the axes in the mask with `coords[axis]`.
osh_expr osh_substitute(osh_context *cx, osh_expr a, unsigned axes, const int *coords);
// Unambiguous: different expressions give different text.
const char *osh_expr_text(osh_context *cx, osh_expr a);

// The values of expressions at the typical sizes, on one rank.
typedef struct osh_valuation {
    osh_context *cx;
    osh_arena *arena;
    const int *coords; // NULL for the last rank on every axis, whose share is the largest
    double *known;
    int capacity;
} osh_valuation;

double osh_evaluate(osh_valuation *at, osh_expr a);

#endif
