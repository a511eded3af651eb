// A kernel adds half-precision terms in float32 and rounds once. One rank's part of a sum may overflow, or lose the
// digits that are left when the parts cancel, so it stays in float32 until the ranks have added theirs.
#ifndef OSH_IR_OPS_WIDE_SUMS_H
#define OSH_IR_OPS_WIDE_SUMS_H

#include "ir/site.h"

// The type in which a rank computes its part of a sum of this type.
osh_dtype osh_partial_sum_type(const osh_context *cx, osh_dtype type);
// Casts to that type. NULL stays NULL.
osh_value *osh_widen(osh_builder *builder, osh_value *x);

// Whether the value takes twice the bytes while it is a partial sum.
bool osh_has_wide_parts(const osh_context *cx, const osh_value *value);

// How a node produces float32 partial sums in place of half-precision ones.
typedef enum osh_upcast_method {
    OSH_UPCAST_NOTHING, // it produces no such sums
    OSH_UPCAST_INPUTS,  // it runs in float32. Weights are cast in the graph, so they are stored as they were
    OSH_UPCAST_PRODUCT, // it becomes a WideMatMul, which the caller emits with osh_localize_as_wide_matmul
    OSH_UPCAST_OUTPUTS, // it runs in half precision and may overflow, so its sum needs `check_finite`
} osh_upcast_method;

// `has_weights` says whether the node of `site` multiplies by a weight matrix or kernel.
osh_upcast_method osh_choose_upcast_method(const osh_site *site, const osh_strategy *strategy, bool has_weights);
// Call these before and after the emission of the node of `site`.
void osh_begin_upcast(osh_site *site, osh_upcast_method method);
void osh_end_upcast(osh_site *site, const osh_strategy *strategy, osh_upcast_method method);

// Whether `node` is a Cast that OSH_UPCAST_OUTPUTS emitted.
bool osh_is_partial_sum_upcast(const osh_node *node);

#endif
