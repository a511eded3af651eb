// WideMatMul: a matrix product of half-precision operands with a float32 result. See docs/format.md.
#ifndef OSH_IR_OPS_WIDE_MATMUL_H
#define OSH_IR_OPS_WIDE_MATMUL_H

#include "ir/site.h"

#define OSH_WIDE_MATMUL "WideMatMul"

// Returns false for NULL.
bool osh_is_wide_matmul(const osh_node *node);

// Whether the node of `site` is a matrix product whose local operands WideMatMul accepts.
bool osh_has_wide_matmul_form(const osh_site *site);
// Emits that node as a WideMatMul, with its scale and bias in float32. Output 0 of `site` must be typed float32.
void osh_localize_as_wide_matmul(osh_site *site);

// Emits `product`, a float32 MatMul or Gemm that is not yet in the graph, and returns its result. It becomes a
// WideMatMul if the plan keeps half-precision weights and both operands are exact upcasts of one half-precision type.
osh_value *osh_finish_product(osh_builder *builder, osh_node *product);

#endif
