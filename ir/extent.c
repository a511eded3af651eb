#include "ir/extent.h"

#include <math.h>

static const double LARGEST = 1e15;

static osh_symbol *bound_symbol(const osh_value *value, int dim) {
    return value->binds >> dim & 1 ? osh_as_symbol(value->dims[dim]) : NULL;
}

static bool is_open(const osh_value *value, int dim) {
    return bound_symbol(value, dim) && !bound_symbol(value, dim)->abbreviates;
}

static void set_typical(osh_symbol *symbol, double size) {
    symbol->typical = (int64_t)fmin(fmax(size, 0), LARGEST);
}

bool osh_is_unsized(const osh_value *value) {
    bool has_open = value->rank < 0;
    for (int dim = 0; dim < value->rank; dim++)
        has_open |= is_open(value, dim) && !bound_symbol(value, dim)->name;
    return (has_open && !value->is_expected) || (value->type == OSH_STRING && !value->weight);
}

osh_extent osh_shaped(osh_extent extent) {
    extent.members = 1;
    extent.elements = extent.rank < 0 ? extent.elements : 1;
    for (int dim = 0; dim < extent.rank; dim++)
        extent.elements = fmin(extent.elements * extent.dims[dim], LARGEST);
    return extent;
}

osh_extent osh_member_of(osh_extent sequence) {
    if (!sequence.members)
        return sequence;
    sequence.elements /= sequence.members;
    return osh_shaped(sequence);
}

osh_extent osh_repeated(osh_extent member, double count) {
    member.members = fmin(member.members * count, LARGEST);
    member.elements = fmin(member.elements * count, LARGEST);
    return member;
}

osh_extent osh_stacked(osh_extent member, int axis, double count) {
    if (!member.members)
        return member;
    member = osh_repeated(osh_member_of(member), count);
    member.rank = axis < 0 || axis > member.rank || member.rank == OSH_MAX_RANK ? -1 : member.rank + 1;
    for (int dim = member.rank - 1; member.rank > 0 && dim >= axis; dim--)
        member.dims[dim] = dim == axis ? count : member.dims[dim - 1];
    return osh_shaped(member);
}

osh_extent osh_extent_of(osh_sizer *sizer, const osh_value *value) {
    if (!value || value->rank < 0) {
        osh_extent extent = value && value->extent ? *value->extent : (osh_extent){.rank = -1};
        extent.shared = 0;
        return extent;
    }
    osh_extent extent = {.bits = osh_dtype_bits(value->type), .rank = value->rank};
    for (int dim = 0; dim < value->rank; dim++)
        extent.dims[dim] = fmax(osh_evaluate(&sizer->at, value->dims[dim]), 0);
    return osh_shaped(extent);
}

// What the known dimensions leave of the elements goes to the open ones in equal parts.
static double even_size(osh_sizer *sizer, const osh_value *value, double elements) {
    int open = 0;
    for (int dim = 0; dim < value->rank; dim++) {
        open += is_open(value, dim);
        elements /= is_open(value, dim) ? 1 : fmax(osh_evaluate(&sizer->at, value->dims[dim]), 1);
    }
    return ceil(pow(elements, 1.0 / OSH_MAX(open, 1)) - 1e-6);
}

void osh_expect(osh_sizer *sizer, osh_value *value, osh_extent extent) {
    if (!value || (value->type != OSH_UNTYPED && !extent.members))
        return;
    value->is_expected = true;
    extent.bits = value->type == OSH_UNTYPED ? extent.bits : osh_dtype_bits(value->type);
    if (value->rank < 0)
        value->extent = OSH_COPY(sizer->at.cx->arena, osh_extent, &extent, 1);
    double even = extent.rank == value->rank ? 0 : even_size(sizer, value, extent.elements);
    for (int dim = 0; dim < value->rank; dim++)
        if (is_open(value, dim))
            set_typical(bound_symbol(value, dim), extent.rank == value->rank ? extent.dims[dim] : even);
}

// In a loop such a node takes a small step through its input, so the bound says nothing.
void osh_expect_at_most_input(osh_sizer *sizer, const osh_node *node) {
    OSH_EACH (output, node->outputs)
        if (!sizer->loops)
            osh_expect(sizer, *output, osh_extent_of(sizer, osh_input(node, 0)));
}

void osh_expect_rearranged(osh_sizer *sizer, const osh_node *node) {
    osh_extent extent = osh_extent_of(sizer, osh_input(node, 0));
    extent.rank = -1;
    osh_expect(sizer, osh_output(node, 0), extent);
}

// A pointwise result is as large as the largest input. Any other without a rank is taken to be, for want of better.
static void expect_like_inputs(osh_sizer *sizer, const osh_node *node) {
    osh_extent largest = {.rank = -1};
    bool is_pointwise = node->op->flags & (OSH_POINTWISE | OSH_PER_CHANNEL);
    OSH_EACH (input, node->inputs) {
        osh_extent own = osh_extent_of(sizer, *input);
        largest = own.elements > largest.elements || !largest.members ? own : largest;
    }
    OSH_EACH (output, node->outputs) {
        if (*output && (is_pointwise || (*output)->rank < 0)) {
            osh_expect(sizer, *output, largest);
            (*output)->is_expected &= is_pointwise;
        }
    }
}

static void evaluate_abbreviations(osh_sizer *sizer, const osh_values *values) {
    OSH_EACH (value, *values)
        for (int dim = 0; *value && dim < (*value)->rank; dim++)
            if (bound_symbol(*value, dim) && !is_open(*value, dim))
                set_typical(bound_symbol(*value, dim),
                            osh_evaluate(&sizer->at, bound_symbol(*value, dim)->abbreviates));
}

static void expect_node(osh_sizer *sizer, const osh_node *node) {
    bool has_open = false, has_body = false;
    evaluate_abbreviations(sizer, &node->outputs);
    OSH_EACH (output, node->outputs)
        has_open |= *output && ((*output)->rank < 0 || (*output)->binds);
    OSH_EACH (attr, node->attrs) {
        has_body |= attr->kind == OSH_ATTR_GRAPH;
        if (attr->kind == OSH_ATTR_GRAPH && !node->op->expect)
            osh_expect_body(sizer, attr->graph, true);
    }
    if (has_open || has_body)
        (node->op->expect ? node->op->expect : expect_like_inputs)(sizer, node);
}

// A valuation remembers sizes, and those of a body change from one trip to another.
osh_extent *osh_expect_body(osh_sizer *sizer, const osh_graph *body, bool repeats) {
    osh_extent *outputs = OSH_NEW(sizer->at.arena, osh_extent, body->outputs.count);
    osh_sizer inside = {{sizer->at.cx, osh_arena_child(sizer->at.arena)}, sizer->loops + repeats};
    evaluate_abbreviations(&inside, &body->inputs);
    OSH_EACH (node, body->nodes)
        expect_node(&inside, *node);
    for (int i = 0; i < body->outputs.count; i++)
        outputs[i] = osh_extent_of(&inside, body->outputs.items[i]);
    osh_arena_free(inside.at.arena);
    return outputs;
}

void osh_expect_sizes(osh_context *cx, const osh_graph *graph) {
    osh_sizer outside = {{cx, osh_arena_child(cx->arena)}};
    osh_expect_body(&outside, graph, false);
    // Some are read from values that are gone. Each depends on earlier symbols only.
    OSH_EACH (symbol, cx->symbols)
        if ((*symbol)->abbreviates)
            set_typical(*symbol, osh_evaluate(&outside.at, (*symbol)->abbreviates));
    osh_arena_free(outside.at.arena);
}
