// How large to expect what inference leaves open: sequences, optionals, tensors of unknown rank, and dimensions that
// depend on data. For costs and memory only.
#ifndef OSH_IR_EXTENT_H
#define OSH_IR_EXTENT_H

#include "ir/op.h"

// The typical size of a dimension, and the trips of a loop, when nothing bounds them.
enum { OSH_UNKNOWN_SIZE = 64 };

struct osh_extent {
    double members;  // 1 for a tensor; 0 for an empty sequence, and when nothing is known
    double elements; // of all members
    double shared;   // those of them that are also in input 0 of the producer, or in an output of the enclosing loop
    int bits;        // of an element
    int rank;        // -1 when unknown
    double dims[OSH_MAX_RANK]; // the largest among the members
};

struct osh_sizer {
    osh_valuation at;
    int loops; // around the node
};

// Once the sizes of the inputs are set, gives every other symbol its typical size, and every value without a rank its
// extent.
void osh_expect_sizes(osh_context *cx, const osh_graph *graph);
// Whether its size is a mere stand-in, which may be far too small.
bool osh_is_unsized(const osh_value *value);

// For an operator's `expect` hook. An omitted value is empty, and takes any extent.
osh_extent osh_extent_of(osh_sizer *sizer, const osh_value *value);
void osh_expect(osh_sizer *sizer, osh_value *value, osh_extent extent);
// Goes through a body whose inputs are expected, and returns the extents of its outputs.
osh_extent *osh_expect_body(osh_sizer *sizer, const osh_graph *body, bool repeats);

// A tensor with those dimensions.
osh_extent osh_shaped(osh_extent extent);
// The largest member.
osh_extent osh_member_of(osh_extent sequence);
osh_extent osh_repeated(osh_extent member, double count);
// A tensor of `count` such members, along a new dimension.
osh_extent osh_stacked(osh_extent member, int axis, double count);

// Hooks. The outputs are no larger than input 0 in any dimension; the output has the elements of input 0.
void osh_expect_at_most_input(osh_sizer *sizer, const osh_node *node);
void osh_expect_rearranged(osh_sizer *sizer, const osh_node *node);

#endif
