// Turns a size into a rank's size, a number or text.
#include "ir/polynomial.h"
#include "support/text.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

void osh_visit_symbols(osh_expr a, int first, void (*visit)(const osh_symbol *symbol, void *data), void *data) {
    if (!a || a->facts.newest_symbol < first)
        return;
    for (const osh_term *term = a->terms; term != a->terms + a->count; term++) {
        for (int i = 0; i < OSH_MAX_DEGREE && term->atoms[i]; i++) {
            if (term->atoms[i]->symbol && term->atoms[i]->symbol->index >= first)
                visit(term->atoms[i]->symbol, data);
            osh_visit_symbols(term->atoms[i]->left, first, visit, data);
            osh_visit_symbols(term->atoms[i]->right, first, visit, data);
        }
    }
}

static osh_expr substitute_atom(osh_context *cx, const osh_atom *atom, unsigned axes, const int *coords) {
    if (!(atom->facts.axes & axes))
        return osh_atom_expr(cx, atom);
    if (atom->kind == OSH_ATOM_COORD)
        return osh_const(cx, coords[atom->axis.index]);
    osh_expr left = osh_substitute(cx, atom->left, axes, coords);
    if (atom->kind != OSH_ATOM_SHARE)
        return osh_apply(cx, atom->kind, left, osh_substitute(cx, atom->right, axes, coords));
    if (!(axes >> atom->axis.index & 1))
        return osh_share(cx, left, atom->axis);
    osh_expr ranks = osh_const(cx, atom->axis.size);
    int coord = coords[atom->axis.index];
    osh_expr share = osh_sub(cx, osh_div_floor(cx, osh_affine(cx, left, coord + 1, 0), ranks),
                             osh_div_floor(cx, osh_affine(cx, left, coord, 0), ranks));
    // The last rank holds the most, so it is empty only when every rank is.
    if (left->facts.low >= 0)
        osh_assume_at_least(share, coord + 1 == atom->axis.size && left->facts.low ? OSH_MAX(1, atom->facts.low)
                                                                                   : atom->facts.low);
    return share;
}

osh_expr osh_substitute(osh_context *cx, osh_expr a, unsigned axes, const int *coords) {
    axes &= a->facts.axes;
    if (!axes)
        return a;
    int key[1 + OSH_MAX_AXES] = {a->id};
    for (int axis = 0; axis < OSH_MAX_AXES; axis++)
        key[1 + axis] = axes >> axis & 1 ? coords[axis] : -1;
    osh_expr sum = osh_map_get(&cx->memo, key, sizeof key);
    if (sum)
        return sum;
    sum = cx->zero;
    for (const osh_term *term = a->terms; term != a->terms + a->count; term++) {
        osh_expr product = osh_const(cx, term->coefficient);
        for (int i = 0; i < OSH_MAX_DEGREE && term->atoms[i]; i++)
            product = osh_mul(cx, product, substitute_atom(cx, term->atoms[i], axes, coords));
        sum = osh_add(cx, sum, product);
    }
    *osh_map_slot(cx->lasting, &cx->memo, key, sizeof key) = (void *)sum;
    return sum;
}

static double evaluate_atom(osh_valuation *at, const osh_atom *atom) {
    double left = atom->left ? osh_evaluate(at, atom->left) : 0,
           right = atom->right ? osh_evaluate(at, atom->right) : 0;
    double ranks = atom->axis.size, coord = at->coords ? at->coords[atom->axis.index] : ranks - 1;
    switch (atom->kind) {
    case OSH_ATOM_SYMBOL:
        return (double)atom->symbol->typical;
    case OSH_ATOM_COORD:
        return coord;
    case OSH_ATOM_SHARE:
        return floor((coord + 1) * left / ranks) - floor(coord * left / ranks);
    case OSH_ATOM_DIV:
        return floor(left / fmax(right, 1));
    case OSH_ATOM_MIN:
        return fmin(left, right);
    case OSH_ATOM_MAX:
        return fmax(left, right);
    case OSH_ATOM_BROADCAST:
        return left == 1 ? right : right == 1 ? left : fmax(left, right); // typical sizes need not be consistent
    default:
        return left * right;
    }
}

double osh_evaluate(osh_valuation *at, osh_expr a) {
    if (osh_is_const(a))
        return (double)osh_const_value(a);
    if (a->id < at->capacity && !isnan(at->known[a->id]))
        return at->known[a->id];
    double sum = 0;
    for (const osh_term *term = a->terms; term != a->terms + a->count; term++) {
        double product = (double)term->coefficient;
        for (int i = 0; i < OSH_MAX_DEGREE && term->atoms[i]; i++)
            product *= evaluate_atom(at, term->atoms[i]);
        sum += product;
    }
    while (a->id >= at->capacity) {
        int filled = at->capacity;
        at->known = osh_grow(at->arena, at->known, filled, &at->capacity, sizeof *at->known);
        for (int i = filled; i < at->capacity; i++)
            at->known[i] = NAN;
    }
    return at->known[a->id] = sum;
}

static bool is_identifier(const char *name) {
    bool plain = name && isalpha((unsigned char)*name);
    for (; plain && *name; name++)
        plain = isalnum((unsigned char)*name) || *name == '_';
    return plain;
}

static void append_expr(osh_text *text, osh_expr a);

static void append_atom(osh_text *text, const osh_atom *atom) {
    static const char *const names[] = {[OSH_ATOM_SHARE] = "share",
                                        [OSH_ATOM_DIV] = "div",
                                        [OSH_ATOM_MIN] = "min",
                                        [OSH_ATOM_MAX] = "max",
                                        [OSH_ATOM_BROADCAST] = "broadcast",
                                        [OSH_ATOM_PRODUCT] = "product"};
    if (atom->symbol && is_identifier(atom->symbol->name)) {
        osh_append(text, "%s", atom->symbol->name);
    } else if (atom->symbol) {
        osh_append(text, "$%d", atom->symbol->index);
    } else if (atom->kind == OSH_ATOM_COORD) {
        osh_append(text, "@%d", atom->axis.index);
    } else {
        osh_append(text, "%s(", names[atom->kind]);
        append_expr(text, atom->left);
        osh_append(text, ", ");
        if (atom->right)
            append_expr(text, atom->right);
        else
            osh_append(text, "@%d", atom->axis.index);
        osh_append(text, ")");
    }
}

static void append_expr(osh_text *text, osh_expr a) {
    enum { LONGEST_SPELLED_OUT = 200 };
    if (a->facts.length > LONGEST_SPELLED_OUT) {
        osh_append(text, "#%" PRIx64, a->order);
        return;
    }
    if (!a->count)
        osh_append(text, "0");
    for (const osh_term *term = a->terms; term != a->terms + a->count; term++) {
        bool bare = term->coefficient == 1 && term->atoms[0];
        if (term != a->terms && term->coefficient > 0)
            osh_append(text, "+");
        if (!bare)
            osh_append(text, "%" PRId64, term->coefficient);
        for (int i = 0; i < OSH_MAX_DEGREE && term->atoms[i]; i++) {
            if (i || !bare)
                osh_append(text, "*");
            append_atom(text, term->atoms[i]);
        }
    }
}

const char *osh_expr_text(osh_context *cx, osh_expr a) {
    osh_text text = {.arena = cx->arena};
    append_expr(&text, a);
    return text.bytes;
}
