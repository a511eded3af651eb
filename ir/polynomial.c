// Sums, products and exact quotients of sizes.
#include "ir/polynomial.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_MULTIPLIED_TERMS = 128, LONGEST = 1 << 20, LONG_SUM = 512, FEW_TERMS = 32, DEEPEST = 2048 };

static int64_t checked(osh_context *cx, __int128_t value) {
    if (value > INT64_MAX || value < INT64_MIN)
        osh_fail(cx->arena, "a size in the model overflows 64 bits");
    return (int64_t)value;
}

static int64_t saturate(__int128_t value) {
    return value > INT64_MAX ? INT64_MAX : value < INT64_MIN ? INT64_MIN : (int64_t)value;
}

static void multiply_bounds(osh_facts *facts, const osh_facts *by) {
    int64_t corners[] = {saturate((__int128_t)facts->low * by->low), saturate((__int128_t)facts->low * by->high),
                         saturate((__int128_t)facts->high * by->low), saturate((__int128_t)facts->high * by->high)};
    facts->low = facts->high = corners[0];
    for (int i = 0; i < OSH_COUNT(corners); i++) {
        int64_t corner = corners[i] == -INT64_MAX ? INT64_MIN : corners[i];
        facts->low = OSH_MIN(facts->low, corner);
        facts->high = OSH_MAX(facts->high, corner);
    }
}

static int64_t add_bounds(int64_t a, int64_t b, int64_t unbounded) {
    return a == unbounded || b == unbounded ? unbounded : saturate((__int128_t)a + b);
}

static void include_dependencies(osh_facts *facts, const osh_facts *part) {
    facts->axes |= part->axes;
    facts->newest_symbol = OSH_MAX(facts->newest_symbol, part->newest_symbol);
    facts->length = OSH_MIN(facts->length + part->length, LONGEST);
    facts->depth = OSH_MAX(facts->depth, part->depth);
}

static int degree(const osh_term *term) {
    int count = 0;
    while (count < OSH_MAX_DEGREE && term->atoms[count])
        count++;
    return count;
}

static osh_facts facts_of_terms(const osh_term *terms, int count) {
    osh_facts facts = {.newest_symbol = -1, .length = count};
    for (const osh_term *term = terms; term != terms + count; term++) {
        osh_facts bounds = {.low = term->coefficient, .high = term->coefficient};
        for (int i = 0; i < degree(term); i++) {
            multiply_bounds(&bounds, &term->atoms[i]->facts);
            include_dependencies(&facts, &term->atoms[i]->facts);
        }
        facts.low = add_bounds(facts.low, bounds.low, INT64_MIN);
        facts.high = add_bounds(facts.high, bounds.high, INT64_MAX);
    }
    return facts;
}

// The simpler comes first. Were the order that of creation, a rank's graph would depend on the plans tried before it.
static uint64_t order_of(int depth, uint64_t hash) {
    enum { DEPTH_BITS = 12 };
    return (uint64_t)depth << (64 - DEPTH_BITS) | hash >> DEPTH_BITS;
}

static uint64_t order_of_terms(const osh_term *terms, int count, int depth) {
    uint64_t hash = 0;
    for (const osh_term *term = terms; term != terms + count; term++) {
        hash = osh_mix(hash ^ (uint64_t)term->coefficient);
        for (int i = 0; i < degree(term); i++)
            hash = osh_mix(hash + term->atoms[i]->order);
    }
    return order_of(depth, hash);
}

static uint64_t order_of_atom(const osh_atom *atom) {
    if (atom->symbol)
        return (uint64_t)atom->symbol->index;
    const uint64_t parts[] = {atom->kind, (uint64_t)atom->axis.index, (uint64_t)atom->axis.size,
                              atom->left ? atom->left->order : 0, atom->right ? atom->right->order : 0};
    return order_of(atom->facts.depth, osh_hash(parts, sizeof parts));
}

// NULL precedes every atom.
static bool precedes(const osh_atom *a, const osh_atom *b) {
    return b && (!a || (a->order != b->order ? a->order < b->order : a->id < b->id));
}

osh_atom osh_commuting_atom(osh_atom_kind kind, osh_expr a, osh_expr b) {
    bool in_order = a->order != b->order ? a->order < b->order : a->id < b->id;
    return (osh_atom){kind, .left = in_order ? a : b, .right = in_order ? b : a};
}

static osh_expr intern(osh_context *cx, const osh_term *terms, int count) {
    size_t size = (size_t)count * sizeof *terms;
    void **slot = osh_map_slot(cx->lasting, &cx->exprs, terms, size);
    if (!*slot) {
        struct osh_polynomial *added = osh_alloc(cx->lasting, 1, sizeof *added + size);
        osh_facts facts = facts_of_terms(terms, count);
        *added = (struct osh_polynomial){cx->expr_count++, count, order_of_terms(terms, count, facts.depth), facts};
        memcpy(added->terms, terms, size);
        *slot = added;
    }
    return *slot;
}

// A monomial order, largest first: it survives multiplication, which long division needs.
static int compare_terms(const void *left, const void *right) {
    const osh_term *a = left, *b = right;
    for (int i = 0; i < OSH_MAX_DEGREE; i++)
        if (a->atoms[i] != b->atoms[i])
            return precedes(a->atoms[i], b->atoms[i]) ? 1 : -1;
    return 0;
}

osh_expr osh_sum_of_terms(osh_context *cx, osh_term *terms, int count) {
    if (count > 1)
        qsort(terms, (size_t)count, sizeof *terms, compare_terms);
    int kept = 0;
    for (int i = 0; i < count;) {
        osh_term merged = terms[i];
        while (++i < count && !compare_terms(&merged, &terms[i]))
            merged.coefficient = checked(cx, (__int128_t)merged.coefficient + terms[i].coefficient);
        if (merged.coefficient)
            terms[kept++] = merged;
    }
    return intern(cx, terms, kept);
}

osh_expr osh_const(osh_context *cx, int64_t value) {
    osh_expr uncached = NULL;
    osh_expr *cached = value >= 0 && value < OSH_COUNT(cx->small_constants) ? &cx->small_constants[value] : &uncached;
    if (!*cached)
        *cached = intern(cx, &(osh_term){.coefficient = value}, value != 0);
    return *cached;
}

osh_expr osh_atom_expr(osh_context *cx, const osh_atom *atom) {
    return intern(cx, &(osh_term){1, {atom}}, 1);
}

osh_expr osh_intern_atom(osh_context *cx, osh_atom atom, int64_t low, int64_t high) {
    if (low == high)
        return osh_const(cx, low);
    intptr_t key[] = {atom.kind,           atom.axis.index,     atom.axis.size, (intptr_t)atom.symbol,
                      (intptr_t)atom.left, (intptr_t)atom.right};
    void **slot = osh_map_slot(cx->lasting, &cx->atoms, key, sizeof key);
    if (!*slot) {
        atom.id = cx->atom_count++;
        atom.facts = (osh_facts){low, high, atom.axis.size ? 1U << atom.axis.index : 0,
                                 atom.symbol ? atom.symbol->index : -1, 1};
        if (atom.left)
            include_dependencies(&atom.facts, &atom.left->facts);
        if (atom.right)
            include_dependencies(&atom.facts, &atom.right->facts);
        if (++atom.facts.depth > DEEPEST)
            osh_fail(cx->arena, "the expression for a size is nested beyond the limit of %d", DEEPEST);
        atom.order = order_of_atom(&atom);
        *slot = OSH_COPY(cx->lasting, osh_atom, &atom, 1);
    }
    return osh_atom_expr(cx, *slot);
}

bool osh_is(osh_expr a, int64_t value) {
    return osh_is_const(a) && osh_const_value(a) == value;
}

const osh_atom *osh_as_atom(osh_expr a) {
    return a->count == 1 && a->terms[0].coefficient == 1 && !a->terms[0].atoms[1] ? a->terms[0].atoms[0] : NULL;
}

osh_symbol *osh_as_symbol(osh_expr a) {
    const osh_atom *atom = osh_as_atom(a);
    return atom ? atom->symbol : NULL;
}

// a + b * scale
static osh_expr add_scaled(osh_context *cx, osh_expr a, osh_expr b, int64_t scale) {
    if (osh_is_const(a) && osh_is_const(b))
        return osh_const(cx, checked(cx, osh_const_value(a) + (__int128_t)osh_const_value(b) * scale));
    osh_term few[FEW_TERMS];
    int count = a->count + b->count;
    osh_term *terms = count <= OSH_COUNT(few) ? few : OSH_NEW(cx->arena, osh_term, count);
    memcpy(terms, a->terms, (size_t)a->count * sizeof *terms);
    for (int i = 0; i < b->count; i++) {
        terms[a->count + i] = b->terms[i];
        terms[a->count + i].coefficient = checked(cx, (__int128_t)b->terms[i].coefficient * scale);
    }
    return osh_sum_of_terms(cx, terms, count);
}

// Every partial sum is interned, so a sum that is built term by term would take quadratic memory.
static osh_expr close_if_long(osh_context *cx, osh_expr sum) {
    if (sum->count < FEW_TERMS || sum->facts.length < LONG_SUM || sum->facts.axes)
        return sum;
    osh_atom closed = {OSH_ATOM_PRODUCT, .left = sum, .right = cx->one};
    return osh_intern_atom(cx, closed, sum->facts.low, sum->facts.high);
}

osh_expr osh_add(osh_context *cx, osh_expr a, osh_expr b) {
    return !a->count ? b : !b->count ? a : add_scaled(cx, close_if_long(cx, a), b, 1);
}

osh_expr osh_sub(osh_context *cx, osh_expr a, osh_expr b) {
    return a == b ? cx->zero : !b->count ? a : add_scaled(cx, a, b, -1);
}

osh_expr osh_affine(osh_context *cx, osh_expr a, int64_t scale, int64_t offset) {
    return add_scaled(cx, osh_const(cx, offset), a, scale);
}

static osh_term multiply_terms(osh_context *cx, const osh_term *a, const osh_term *b) {
    osh_term product = {checked(cx, (__int128_t)a->coefficient * b->coefficient)};
    int from_a = degree(a), from_b = degree(b);
    while (from_a + from_b) {
        bool take_a = !from_b || (from_a && precedes(a->atoms[from_a - 1], b->atoms[from_b - 1]));
        const osh_atom *oldest = take_a ? a->atoms[--from_a] : b->atoms[--from_b];
        product.atoms[from_a + from_b] = oldest;
    }
    return product;
}

static int highest_degree(osh_expr a) {
    int highest = 0;
    for (int i = 0; i < a->count; i++)
        highest = OSH_MAX(highest, degree(&a->terms[i]));
    return highest;
}

static bool multiplies_out(osh_expr a, osh_expr b) {
    return (int64_t)a->count * b->count <= MOST_MULTIPLIED_TERMS &&
           highest_degree(a) + highest_degree(b) <= OSH_MAX_DEGREE;
}

osh_expr osh_mul(osh_context *cx, osh_expr a, osh_expr b) {
    if (a == cx->one || b == cx->one)
        return a == cx->one ? b : a;
    if (osh_is_const(a) || osh_is_const(b))
        return osh_is_const(a) ? osh_affine(cx, b, osh_const_value(a), 0) : osh_affine(cx, a, osh_const_value(b), 0);
    if (!multiplies_out(a, b)) {
        osh_facts bounds = a->facts;
        multiply_bounds(&bounds, &b->facts);
        return osh_intern_atom(cx, osh_commuting_atom(OSH_ATOM_PRODUCT, a, b), bounds.low, bounds.high);
    }
    osh_term terms[MOST_MULTIPLIED_TERMS];
    for (int i = 0; i < a->count; i++)
        for (int j = 0; j < b->count; j++)
            terms[i * b->count + j] = multiply_terms(cx, &a->terms[i], &b->terms[j]);
    return osh_sum_of_terms(cx, terms, a->count * b->count);
}

osh_expr osh_product(osh_context *cx, const osh_expr *factors, int count) {
    osh_expr product = cx->one;
    for (int i = 0; i < count; i++)
        product = osh_mul(cx, product, factors[i]);
    return product;
}

// Sorts the atoms of `a` into those that `b` has too and the rest.
static void match_atoms(const osh_term *a, const osh_term *b, osh_term *common, osh_term *rest) {
    int in_b = 0, common_count = 0, rest_count = 0, b_degree = degree(b);
    for (int i = 0; i < degree(a); i++) {
        while (in_b < b_degree && precedes(a->atoms[i], b->atoms[in_b]))
            in_b++;
        if (in_b < b_degree && b->atoms[in_b] == a->atoms[i])
            common->atoms[common_count++] = b->atoms[in_b++];
        else
            rest->atoms[rest_count++] = a->atoms[i];
    }
}

static osh_expr divide_leading_terms(osh_context *cx, osh_expr a, osh_expr b) {
    osh_term common = {0}, quotient = {0};
    match_atoms(a->terms, b->terms, &common, &quotient);
    if (degree(&common) != degree(b->terms) || (__int128_t)a->terms->coefficient % b->terms->coefficient)
        return NULL;
    quotient.coefficient = checked(cx, (__int128_t)a->terms->coefficient / b->terms->coefficient);
    return intern(cx, &quotient, 1);
}

osh_expr osh_div_exact(osh_context *cx, osh_expr a, osh_expr b) {
    if (!b->count)
        return NULL;
    if (b == cx->one || a == b)
        return a == b ? cx->one : a;
    if (a->count == 1 && b->count == 1)
        return divide_leading_terms(cx, a, b);
    osh_expr quotient = cx->zero;
    for (int steps = 0; a->count; steps++) {
        osh_expr term = divide_leading_terms(cx, a, b);
        if (!term || !multiplies_out(term, b) || steps == MOST_MULTIPLIED_TERMS)
            return NULL;
        quotient = osh_add(cx, quotient, term);
        a = osh_sub(cx, a, osh_mul(cx, term, b));
    }
    return quotient;
}

int64_t osh_gcd_int(int64_t a, int64_t b) {
    while (b != 0 && b != -1) {
        int64_t remainder = a % b;
        a = b;
        b = remainder;
    }
    return b || a == INT64_MIN ? 1 : llabs(a);
}

osh_expr osh_gcd(osh_context *cx, osh_expr a, osh_expr b) {
    if (osh_div_exact(cx, a, b) || !a->count)
        return b;
    if (osh_div_exact(cx, b, a))
        return a;
    osh_term common = a->terms[0];
    for (int i = 0; i < a->count + b->count; i++) {
        const osh_term *term = i < a->count ? &a->terms[i] : &b->terms[i - a->count];
        osh_term narrowed = {osh_gcd_int(common.coefficient, term->coefficient)}, rest = {0};
        match_atoms(&common, term, &narrowed, &rest);
        common = narrowed;
    }
    return intern(cx, &common, 1);
}
