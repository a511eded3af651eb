// Sequences and optionals. They stay whole, so their rows only say how large they get.
#include "ir/extent.h"
#include "ir/ops/common.h"

#include <math.h>

static osh_extent joined(osh_extent first, osh_extent second) {
    if (!first.members || !second.members)
        return first.members ? first : second;
    first.members += second.members;
    first.elements += second.elements;
    first.rank = first.rank == second.rank ? first.rank : -1;
    for (int dim = 0; dim < first.rank; dim++)
        first.dims[dim] = fmax(first.dims[dim], second.dims[dim]);
    return first;
}

static void expect_constructed(osh_sizer *sizer, const osh_node *node) {
    osh_extent all = {.rank = -1};
    OSH_EACH (input, node->inputs)
        all = joined(all, osh_extent_of(sizer, *input));
    osh_expect(sizer, osh_output(node, 0), all);
}

// ONNX Runtime copies the new member and shares the others.
static void expect_inserted(osh_sizer *sizer, const osh_node *node) {
    osh_extent before = osh_extent_of(sizer, osh_input(node, 0));
    osh_extent after = joined(before, osh_extent_of(sizer, osh_input(node, 1)));
    after.shared = before.elements;
    osh_expect(sizer, osh_output(node, 0), after);
}

static void expect_erased(osh_sizer *sizer, const osh_node *node) {
    osh_extent all = osh_extent_of(sizer, osh_input(node, 0));
    all = osh_repeated(all, all.members > 1 ? 1 - 1 / all.members : 0);
    all.shared = all.elements;
    osh_expect(sizer, osh_output(node, 0), all);
}

static void expect_member(osh_sizer *sizer, const osh_node *node) {
    osh_expect(sizer, osh_output(node, 0), osh_member_of(osh_extent_of(sizer, osh_input(node, 0))));
}

static void expect_same(osh_sizer *sizer, const osh_node *node) {
    osh_extent same = osh_extent_of(sizer, osh_input(node, 0));
    same.shared = same.elements;
    osh_expect(sizer, osh_output(node, 0), same);
}

// -1 if it is out of range.
static int axis_among(const osh_node *node, int rank) {
    int64_t axis = osh_get_int(node, "axis", 0);
    return axis < -rank || axis >= rank ? -1 : (int)(axis < 0 ? axis + rank : axis);
}

// Input 1 is absent for pieces of 1, a scalar for pieces of that length, or a list of lengths.
static void expect_split(osh_sizer *sizer, const osh_node *node) {
    osh_extent all = osh_extent_of(sizer, osh_input(node, 0));
    const osh_value *lengths = osh_input(node, 1);
    int axis = axis_among(node, all.rank);
    if (axis >= 0) {
        double whole = all.dims[axis], longest = !lengths ? 1 : lengths->contents ? 0 : whole;
        for (int i = 0; lengths && lengths->contents && i < osh_contents_count(lengths); i++)
            longest = fmax(longest, fmin(osh_evaluate(&sizer->at, lengths->contents[i]), whole));
        all.members =
            lengths && lengths->rank > 0 ? osh_extent_of(sizer, lengths).elements : ceil(whole / fmax(longest, 1));
        all.dims[axis] = longest;
    }
    if (axis >= 0 && !lengths && !osh_get_int(node, "keepdims", 1))
        for (all.rank--; axis < all.rank; axis++)
            all.dims[axis] = all.dims[axis + 1];
    osh_expect(sizer, osh_output(node, 0), all);
}

static void expect_concatenated(osh_sizer *sizer, const osh_node *node) {
    osh_extent all = osh_extent_of(sizer, osh_input(node, 0));
    bool stacks = osh_get_int(node, "new_axis", 0);
    int axis = all.rank < 0 ? -1 : axis_among(node, all.rank + stacks);
    if (!all.members)
        return;
    if (axis < 0)
        all.rank = -1;
    else if (stacks)
        all = osh_stacked(all, axis, all.members);
    else
        all.dims[axis] *= all.elements / fmax(osh_shaped(all).elements, 1);
    osh_expect(sizer, osh_output(node, 0), osh_shaped(all));
}

const osh_op osh_sequence_ops[] = {
    {"SequenceEmpty", .expect = expect_constructed, .splits = "nothing"},
    {"SequenceConstruct", .expect = expect_constructed},
    {"SequenceInsert", .expect = expect_inserted},
    {"SequenceErase", .expect = expect_erased},
    {"SequenceAt", .expect = expect_member},
    {"SplitToSequence", .expect = expect_split},
    {"ConcatFromSequence", .expect = expect_concatenated},
    {"Optional", .expect = expect_same},
    {"OptionalGetElement", .expect = expect_same},
    {0},
};
