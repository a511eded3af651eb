// The operations that a polynomial cannot express, each simplified before it becomes an atom.
#include "ir/polynomial.h"
#include "support/text.h"

#include <assert.h>

osh_expr osh_symbol_expr(osh_context *cx, const char *name) {
    osh_symbol *symbol = name ? osh_name_get(&cx->symbols_by_name, name) : NULL;
    if (symbol)
        return symbol->expr;
    symbol = OSH_NEW(cx->lasting, osh_symbol, 1);
    *symbol = (osh_symbol){name ? osh_format(cx->lasting, "%s", name) : NULL, cx->symbols.count, 1};
    OSH_PUSH(cx->lasting, &cx->symbols, symbol);
    if (name)
        *osh_name_slot(cx->lasting, &cx->symbols_by_name, name) = symbol;
    symbol->expr = osh_intern_atom(cx, (osh_atom){OSH_ATOM_SYMBOL, .symbol = symbol}, 0, INT64_MAX);
    return symbol->expr;
}

osh_expr osh_coord(osh_context *cx, osh_axis axis) {
    return osh_intern_atom(cx, (osh_atom){OSH_ATOM_COORD, .axis = axis}, 0, axis.size - 1);
}

static int64_t floor_of(int64_t a, int64_t b) {
    return a / b - (a % b < 0);
}

static int64_t divide_bound(int64_t bound, int64_t divisor) {
    return bound == INT64_MIN || bound == INT64_MAX ? bound : floor_of(bound, divisor);
}

// floor((q*d + r) / d) is q + floor(r/d): takes out the terms that `divisor` divides.
static osh_expr divide_by_constant(osh_context *cx, osh_expr a, int64_t divisor) {
    if (osh_is_const(a))
        return osh_const(cx, floor_of(osh_const_value(a), divisor));
    osh_expr quotient = cx->zero, rest = cx->zero;
    int64_t offset = 0, common = divisor;
    for (int i = 0; i < a->count; i++) {
        osh_term term = a->terms[i];
        if (!term.atoms[0]) {
            offset = term.coefficient;
        } else if (term.coefficient % divisor) {
            common = osh_gcd_int(common, term.coefficient);
            rest = osh_add(cx, rest, osh_sum_of_terms(cx, &term, 1));
        } else {
            term.coefficient /= divisor;
            quotient = osh_add(cx, quotient, osh_sum_of_terms(cx, &term, 1));
        }
    }
    quotient = osh_affine(cx, quotient, 1, floor_of(offset, divisor));
    offset = (offset % divisor + (offset % divisor < 0 ? divisor : 0)) / common;
    divisor /= common;
    rest = osh_div_exact(cx, rest, osh_const(cx, common));
    if (!rest)
        osh_fail(cx->arena, "a size in the model has too many terms");

    const osh_atom *inner = osh_as_atom(rest);
    if (inner && inner->kind == OSH_ATOM_DIV && osh_is_const(inner->right)) {
        osh_expr shifted = osh_add(cx, inner->left, osh_affine(cx, inner->right, offset, 0));
        return osh_add(cx, quotient, osh_div_floor(cx, shifted, osh_affine(cx, inner->right, divisor, 0)));
    }
    rest = osh_affine(cx, rest, 1, offset);
    osh_atom atom = {OSH_ATOM_DIV, .left = rest, .right = osh_const(cx, divisor)};
    return osh_add(
        cx, quotient,
        osh_intern_atom(cx, atom, divide_bound(rest->facts.low, divisor), divide_bound(rest->facts.high, divisor)));
}

osh_expr osh_div_floor(osh_context *cx, osh_expr a, osh_expr b) {
    if (b->facts.high <= 1)
        return a;
    if (osh_is_const(b))
        return divide_by_constant(cx, a, osh_const_value(b));
    osh_expr exact = b->facts.low >= 1 ? osh_div_exact(cx, a, b) : NULL;
    osh_atom atom = {OSH_ATOM_DIV, .left = a, .right = b};
    return exact ? exact : osh_intern_atom(cx, atom, OSH_MIN(a->facts.low, 0), OSH_MAX(a->facts.high, 0));
}

osh_expr osh_div_ceil(osh_context *cx, osh_expr a, osh_expr b) {
    b = osh_max(cx, b, cx->one);
    return osh_div_floor(cx, osh_add(cx, a, osh_affine(cx, b, 1, -1)), b);
}

static bool is_atom_of(osh_expr a, osh_atom_kind kind, osh_expr operand) {
    const osh_atom *atom = osh_as_atom(a);
    return atom && atom->kind == kind && (atom->left == operand || atom->right == operand);
}

bool osh_proves_le(osh_context *cx, osh_expr a, osh_expr b) {
    if (a == b || (a->facts.high <= b->facts.low && a->facts.high != INT64_MAX && b->facts.low != INT64_MIN))
        return true;
    if (osh_is_const(a) || osh_is_const(b))
        return osh_is(b, INT64_MAX) || osh_is(a, INT64_MIN);
    return is_atom_of(a, OSH_ATOM_MIN, b) || is_atom_of(b, OSH_ATOM_MAX, a) || osh_sub(cx, b, a)->facts.low >= 0;
}

osh_expr osh_min(osh_context *cx, osh_expr a, osh_expr b) {
    if (osh_proves_le(cx, a, b))
        return a;
    if (osh_proves_le(cx, b, a))
        return b;
    return osh_intern_atom(cx, osh_commuting_atom(OSH_ATOM_MIN, a, b), OSH_MIN(a->facts.low, b->facts.low),
                           OSH_MIN(a->facts.high, b->facts.high));
}

osh_expr osh_max(osh_context *cx, osh_expr a, osh_expr b) {
    if (osh_proves_le(cx, a, b))
        return b;
    if (osh_proves_le(cx, b, a))
        return a;
    return osh_intern_atom(cx, osh_commuting_atom(OSH_ATOM_MAX, a, b), OSH_MAX(a->facts.low, b->facts.low),
                           OSH_MAX(a->facts.high, b->facts.high));
}

osh_expr osh_clamp(osh_context *cx, osh_expr a, osh_expr low, osh_expr high) {
    return osh_min(cx, osh_max(cx, a, low), high);
}

static bool is_never_one(osh_expr a) {
    int64_t common = 0;
    for (int i = 0; i < a->count; i++)
        common = osh_gcd_int(common, a->terms[i].coefficient);
    return a->facts.low > 1 || a->facts.high < 1 || common > 1;
}

// min(size, limit) is 1 only when `size` is, so the two broadcast only when they are equal.
static bool is_capped(osh_expr capped, osh_expr size) {
    const osh_atom *atom = osh_as_atom(capped);
    return is_atom_of(capped, OSH_ATOM_MIN, size) && (atom->left == size ? atom->right : atom->left)->facts.low > 1;
}

bool osh_spans(osh_expr size, osh_expr result) {
    return size == result || is_never_one(size) || is_capped(size, result);
}

static const osh_atom *as_broadcast(osh_expr a) {
    const osh_atom *atom = osh_as_atom(a);
    return atom && atom->kind == OSH_ATOM_BROADCAST ? atom : NULL;
}

// Whether every size that was broadcast to make `b` has gone into `a` too. A mask meets the same sizes in each layer.
static bool absorbs(osh_expr a, osh_expr b) {
    const osh_atom *whole = as_broadcast(a), *part = as_broadcast(b);
    if (a == b || !whole)
        return a == b;
    return part ? absorbs(a, part->left) && absorbs(a, part->right)
                : absorbs(whole->left, b) || absorbs(whole->right, b);
}

osh_expr osh_broadcast(osh_context *cx, osh_expr a, osh_expr b) {
    if (b == cx->one || is_capped(b, a) || absorbs(a, b))
        return a;
    if (a == cx->one || osh_is_const(b) || is_capped(a, b) || absorbs(b, a))
        return b;
    if (is_never_one(a) || is_never_one(b))
        return is_never_one(a) ? a : b;
    return osh_intern_atom(cx, osh_commuting_atom(OSH_ATOM_BROADCAST, a, b), OSH_MIN(a->facts.low, b->facts.low),
                           OSH_MAX(a->facts.high, b->facts.high));
}

osh_expr osh_share(osh_context *cx, osh_expr units, osh_axis axis) {
    osh_expr even = osh_div_exact(cx, units, osh_const(cx, axis.size));
    if (even)
        return even;
    int64_t high = units->facts.high == INT64_MAX ? INT64_MAX : floor_of(units->facts.high - 1, axis.size) + 1;
    return osh_intern_atom(cx, (osh_atom){OSH_ATOM_SHARE, .axis = axis, .left = units},
                           OSH_MAX(units->facts.low, 0) / axis.size, high);
}

osh_expr osh_share_begin(osh_context *cx, osh_expr units, osh_axis axis) {
    return osh_div_floor(cx, osh_mul(cx, osh_coord(cx, axis), units), osh_const(cx, axis.size));
}

void osh_assume_at_least(osh_expr a, int64_t low) {
    if (osh_is_const(a))
        return;
    osh_atom *atom = (osh_atom *)osh_as_atom(a);
    ((struct osh_polynomial *)a)->facts.low = OSH_MAX(a->facts.low, low);
    if (atom)
        atom->facts.low = a->facts.low;
}

osh_expr osh_apply(osh_context *cx, osh_atom_kind kind, osh_expr left, osh_expr right) {
    switch (kind) {
    case OSH_ATOM_DIV:
        return osh_div_floor(cx, left, right);
    case OSH_ATOM_MIN:
        return osh_min(cx, left, right);
    case OSH_ATOM_MAX:
        return osh_max(cx, left, right);
    case OSH_ATOM_BROADCAST:
        return osh_broadcast(cx, left, right);
    default:
        assert(kind == OSH_ATOM_PRODUCT);
        return osh_mul(cx, left, right);
    }
}
