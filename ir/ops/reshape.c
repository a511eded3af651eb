// Operators that keep the elements and change the dimensions.
#include "ir/extent.h"
#include "ir/ops/common.h"

static bool reshaped(osh_node *node, int rank, const osh_expr *dims) {
    const osh_value *x = osh_input(node, 0);
    osh_value *result = osh_result(node, x->type, rank, dims);
    int count = x->contents ? osh_allot_contents(node->cx, result) : -1;
    if (count >= 0)
        result->contents = count == osh_contents_count(x) ? x->contents : NULL;
    return true;
}

static bool has_known_target(const osh_node *node) {
    const osh_value *target = osh_required(node, 1);
    if (!target->contents || osh_contents_count(target) > OSH_MAX_RANK)
        return false;
    for (int i = 0; i < osh_contents_count(target); i++)
        if (target->contents[i]->facts.low < 0 && !osh_is(target->contents[i], -1) && !target->contents[i]->facts.axes)
            return false;
    return true;
}

// Whether `size` comes from broadcasting `part` with other sizes. It is then `part` itself, unless that is 1.
// The search ends with its `steps`, since each node of a long chain would otherwise go through all before it.
static bool stretches(osh_expr size, osh_expr part, int *steps) {
    const osh_atom *atom = --*steps < 0 ? NULL : osh_as_atom(size);
    if (size == part || !atom)
        return size == part;
    if (atom->kind == OSH_ATOM_SYMBOL)
        return atom->symbol->abbreviates && stretches(atom->symbol->abbreviates, part, steps);
    return atom->kind == OSH_ATOM_BROADCAST &&
           (stretches(atom->left, part, steps) || stretches(atom->right, part, steps));
}

// The input's elements, with each dimension that is a multiple of one in the target written as that. In
// [batch, broadcast(seq, n)] -> [-1, seq], the batch is then a factor of both.
static osh_expr elements_in_terms_of(osh_context *cx, const osh_value *x, const osh_expr *target, int rank) {
    enum { MOST_STEPS = 1024 };
    osh_expr total = cx->one;
    for (int dim = 0; dim < x->rank; dim++) {
        osh_expr size = x->dims[dim];
        for (int i = 0; i < rank && size == x->dims[dim]; i++)
            if (!osh_is_const(target[i]) && stretches(size, target[i], &(int){MOST_STEPS}))
                size = osh_mul(cx, target[i], osh_div_floor(cx, size, target[i]));
        total = osh_mul(cx, total, size);
    }
    return total;
}

static bool infer_reshape(osh_node *node) {
    osh_context *cx = node->cx;
    const osh_value *x = osh_required(node, 0), *target = osh_required(node, 1);
    if (!has_known_target(node)) {
        bool has_rank =
            target->rank == 1 && osh_is_const(target->dims[0]) && target->dims[0]->facts.high <= OSH_MAX_RANK;
        osh_result(node, x->type, has_rank ? (int)osh_const_value(target->dims[0]) : -1, NULL);
        return true;
    }
    osh_expr dims[OSH_MAX_RANK], given = cx->one, total = osh_elements(cx, x);
    int rank = osh_contents_count(target), open = -1;
    for (int dim = 0; dim < rank; dim++) {
        dims[dim] = target->contents[dim];
        if (dims[dim] == cx->zero && !osh_get_int(node, "allowzero", 0))
            dims[dim] = x->dims[osh_checked_axis(node, dim, x->rank)];
        if (osh_is(dims[dim], -1) && open >= 0)
            osh_reject(node, "its target shape has more than one -1");
        if (osh_is(dims[dim], -1))
            open = dim;
        else
            given = osh_mul(cx, given, dims[dim]);
    }
    if (open >= 0) {
        osh_expr exact = osh_div_exact(cx, total, given);
        exact = exact ? exact : osh_div_exact(cx, elements_in_terms_of(cx, x, dims, rank), given);
        dims[open] = exact ? exact : given == cx->zero ? NULL : osh_div_floor(cx, total, given);
    }
    return reshaped(node, rank, dims);
}

// A computed size that turns out to be 0 would copy the input's. Where the input may have elements all the same, the
// node is made to fail instead, since every size that follows was derived from the 0. A written 0 beside a computed
// size is spelt out too: ONNX Runtime may turn that size into -1, which is ambiguous once the copied one is 0.
static void forbid_computed_copies(osh_builder *builder, osh_node *node) {
    const osh_value *x = osh_input(node, 0), *y = osh_output(node, 0);
    bool may_copy = false, copies = false, computes = false,
         is_known = has_known_target(node) && !osh_get_int(node, "allowzero", 0);
    for (int dim = 0; is_known && dim < y->rank; dim++) {
        osh_expr size = osh_input(node, 1)->contents[dim];
        is_known = y->dims[dim];
        copies |= size == builder->cx->zero && is_known && y->dims[dim]->facts.low < 1;
        computes |= !osh_is_const(size);
        may_copy |= dim < x->rank && !osh_is_const(size) && size->facts.low < 1 &&
                    !osh_div_exact(builder->cx, osh_elements(builder->cx, x), size);
    }
    if (is_known && (may_copy || (copies && computes))) {
        osh_set_input(node, 1, osh_sizes(builder->cx, y->dims, y->rank));
        osh_set_int(node, "allowzero", 1);
    }
}

// The products of the first (or last) 0, 1, ... dimensions.
static void running_products(osh_context *cx, const osh_value *value, bool from_end, osh_expr *products) {
    products[0] = cx->one;
    for (int i = 0; i < value->rank; i++)
        products[i + 1] = osh_mul(cx, products[i], value->dims[from_end ? value->rank - 1 - i : i]);
}

// Counted from one end, a dimension spans the running products from just before it to just after it. Where the spans
// of an input and an output dimension overlap, the overlap is a factor of both: [6, 4] -> [4, 6] has a 2 at each end.
static bool add_overlap(osh_rule *rule, const osh_expr *const spans[2], const int dims[2], bool from_end) {
    osh_context *cx = rule->cx;
    for (int side = 0; side < 2; side++)
        if (spans[side][0] == spans[side][1] || spans[side][1] == cx->zero || spans[side][1] == spans[!side][0])
            return false;
    osh_expr far = osh_gcd(cx, spans[0][1], spans[1][1]);
    osh_expr inside[] = {osh_div_exact(cx, far, spans[0][0]), osh_div_exact(cx, far, spans[1][0])};
    osh_expr size = inside[0] && inside[1] ? osh_gcd(cx, inside[0], inside[1]) : cx->one;
    if (size == cx->one)
        return false;
    osh_factor *factor = osh_add_factor(rule, "dimension", OSH_PARALLEL, size);
    for (int side = 0; side < 2; side++) {
        osh_expr before = osh_div_exact(cx, inside[side], size), after = osh_div_exact(cx, spans[side][1], far);
        if (before && after)
            osh_place_within(factor, side ? OSH_OUT(0) : 0, dims[side], from_end ? after : before,
                             from_end ? before : after);
        else
            factor->fixed = "its sizes are too complex to follow";
    }
    return true;
}

static void add_overlaps(osh_rule *rule, bool from_end, uint32_t *matched) {
    const osh_value *x = osh_input(rule->node, 0), *y = osh_output(rule->node, 0);
    osh_expr in[OSH_MAX_RANK + 1], out[OSH_MAX_RANK + 1];
    running_products(rule->cx, x, from_end, in);
    running_products(rule->cx, y, from_end, out);
    for (int in_dim = 0; in_dim < x->rank; in_dim++) {
        for (int out_dim = 0; out_dim < y->rank; out_dim++) {
            const osh_expr *spans[] = {&in[from_end ? x->rank - 1 - in_dim : in_dim],
                                       &out[from_end ? y->rank - 1 - out_dim : out_dim]};
            if (!(matched[in_dim] >> out_dim & 1) && add_overlap(rule, spans, (int[]){in_dim, out_dim}, from_end))
                matched[in_dim] |= 1U << out_dim;
        }
    }
}

static void flatten_rule(osh_rule *rule, const osh_node *node) {
    uint32_t matched[OSH_MAX_RANK] = {0};
    add_overlaps(rule, true, matched);
    if (osh_elements(rule->cx, osh_input(node, 0)) != osh_elements(rule->cx, osh_output(node, 0)))
        add_overlaps(rule, false, matched);
    osh_add_movement(rule, 1);
}

static void reshape_rule(osh_rule *rule, const osh_node *node) {
    if (has_known_target(node))
        flatten_rule(rule, node);
    else
        rule->limit = "its shape is known only at run time";
}

// A shard may be empty, where 0 must mean 0 and -1 is ambiguous.
static void localize_reshape(osh_site *site) {
    site->inputs[1] = osh_sizes(site->cx, site->outputs[0]->dims, site->outputs[0]->rank);
    osh_set_int(osh_site_copy(site), "allowzero", 1);
}

static bool infer_flatten(osh_node *node) {
    const osh_value *x = osh_required(node, 0);
    int axis = osh_get_int(node, "axis", 1) == x->rank ? x->rank : osh_axis_attr(node, 1);
    osh_expr dims[] = {osh_product(node->cx, x->dims, axis), osh_product(node->cx, x->dims + axis, x->rank - axis)};
    return reshaped(node, 2, dims);
}

// The dimensions that Squeeze removes. False if that depends on a dynamic size.
static bool squeezed_dims(const osh_node *node, uint32_t *dims) {
    const osh_value *x = osh_required(node, 0);
    if (!osh_axes_mask(node, 1, x->rank, dims))
        return false;
    for (int dim = 0, listed = *dims != 0; !listed && dim < x->rank; dim++) {
        if (osh_is(x->dims[dim], 1))
            *dims |= 1U << dim;
        else if (!osh_spans(x->dims[dim], NULL))
            return false;
    }
    return true;
}

static bool infer_squeeze(osh_node *node) {
    const osh_value *x = osh_required(node, 0);
    uint32_t removed;
    osh_expr dims[OSH_MAX_RANK];
    int rank = 0;
    if (!squeezed_dims(node, &removed))
        return reshaped(node, -1, NULL);
    for (int dim = 0; dim < x->rank; dim++)
        if (!(removed >> dim & 1))
            dims[rank++] = x->dims[dim];
    return reshaped(node, rank, dims);
}

// Pairs the dimensions of the shorter operand with those of the longer one outside the mask.
static void pair_dims(osh_rule *rule, int longer, int shorter, uint32_t extra) {
    for (int dim = 0, paired = 0; dim < osh_operand(rule->node, longer)->rank; dim++)
        if (!(extra >> dim & 1))
            osh_place_at(osh_dim_factor(rule, "dimension", OSH_PARALLEL, longer, dim), shorter, paired++);
    osh_add_movement(rule, 1);
}

static void squeeze_rule(osh_rule *rule, const osh_node *node) {
    uint32_t removed;
    if (squeezed_dims(node, &removed))
        pair_dims(rule, 0, OSH_OUT(0), removed);
}

// With no axes listed, Squeeze would also remove a dimension whose share is 1.
static void localize_squeeze(osh_site *site) {
    uint32_t listed;
    if (osh_axes_mask(site->node, 1, site->inputs[0]->rank, &listed) && listed)
        osh_site_copy(site);
    else
        osh_site_yield(
            site, 0, osh_emit_reshape(site->builder, site->inputs[0], site->outputs[0]->rank, site->outputs[0]->dims));
}

static bool infer_unsqueeze(osh_node *node) {
    const osh_value *x = osh_required(node, 0), *axes = osh_required(node, 1);
    int rank = axes->contents ? x->rank + osh_contents_count(axes) : -1;
    uint32_t added;
    osh_expr dims[OSH_MAX_RANK];
    if (rank < 0 || rank > OSH_MAX_RANK || !osh_axes_mask(node, 1, rank, &added))
        return false;
    if (__builtin_popcount(added) != rank - x->rank)
        osh_reject(node, "it lists an axis twice");
    for (int dim = 0, taken = 0; dim < rank; dim++)
        dims[dim] = added >> dim & 1 ? node->cx->one : x->dims[taken++];
    return reshaped(node, rank, dims);
}

static void unsqueeze_rule(osh_rule *rule, const osh_node *node) {
    uint32_t added;
    if (osh_axes_mask(node, 1, osh_output(node, 0)->rank, &added))
        pair_dims(rule, OSH_OUT(0), 0, added);
}

static int permuted(const osh_node *node, int dim) {
    int rank = osh_input(node, 0)->rank;
    return osh_checked_axis(node, osh_get_int_at(node, "perm", dim, rank - 1 - dim), rank);
}

static bool infer_transpose(osh_node *node) {
    const osh_value *x = osh_required(node, 0);
    osh_expr dims[OSH_MAX_RANK];
    int64_t own[OSH_MAX_RANK] = {0}, strides[OSH_MAX_RANK];
    uint32_t seen = 0;
    if (x->contents)
        osh_contents_strides(x, own);
    for (int dim = 0; dim < x->rank; dim++) {
        int from = permuted(node, dim);
        dims[dim] = x->dims[from];
        strides[dim] = own[from];
        seen |= 1U << from;
    }
    if (seen != osh_dims_between(0, x->rank))
        osh_reject(node, "'perm' is not a permutation of %d dimensions", x->rank);
    osh_view_contents(node->cx, osh_result(node, x->type, x->rank, dims), x, 0, strides);
    return true;
}

// ONNX Runtime fuses any Transpose into a Gemm beside it as if it swapped the dimensions.
static void drop_idle_transpose(osh_builder *builder, osh_node *node) {
    int rank = osh_input(node, 0)->rank;
    // Identity has no kernel for elements of less than a byte.
    if (rank > 2 || (rank == 2 && permuted(node, 0) != 0) ||
        (osh_input(node, 0)->type != OSH_STRING && osh_dtype_bits(osh_input(node, 0)->type) < 8))
        return;
    osh_remove_attr(node, "perm");
    node->op_type = "Identity";
    node->op = osh_find_op(builder->cx, "", node->op_type);
}

static void transpose_rule(osh_rule *rule, const osh_node *node) {
    for (int dim = 0; dim < osh_output(node, 0)->rank; dim++)
        osh_place_at(osh_dim_factor(rule, "dimension", OSH_PARALLEL, OSH_OUT(0), dim), 0, permuted(node, dim));
    osh_add_movement(rule, 1);
}

const osh_op osh_reshape_ops[] = {
    {"Reshape", NULL, OSH_VIEW | OSH_TAKES_EMPTY, 0, infer_reshape, forbid_computed_copies, reshape_rule,
     localize_reshape, .splits = "any factor that an input and an output dimension share",
     .expect = osh_expect_rearranged},
    {"Flatten", NULL, OSH_VIEW | OSH_TAKES_EMPTY, 0, infer_flatten, NULL, flatten_rule, .splits = "any dimension",
     .expect = osh_expect_rearranged},
    {"Squeeze", NULL, OSH_VIEW | OSH_TAKES_EMPTY, 0, infer_squeeze, NULL, squeeze_rule, localize_squeeze,
     .splits = "any dimension", .expect = osh_expect_rearranged},
    {"Unsqueeze", NULL, OSH_VIEW | OSH_TAKES_EMPTY, 0, infer_unsqueeze, NULL, unsqueeze_rule, .splits = "any dimension",
     .expect = osh_expect_rearranged},
    {"Transpose", NULL, OSH_TAKES_EMPTY, 0, infer_transpose, drop_idle_transpose, transpose_rule,
     .splits = "any dimension"},
    {0},
};
