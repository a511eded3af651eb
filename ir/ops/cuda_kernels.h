// What ONNX Runtime's CUDA execution provider runs for a node, where that differs from the CPU provider.
#ifndef OSH_IR_OPS_CUDA_KERNELS_H
#define OSH_IR_OPS_CUDA_KERNELS_H

#include "ir/builder.h"

// Returns the number of kernels that `node` launches on each call: 0 for a view.
int osh_count_cuda_launches(const osh_node *node);
// Whether the kernel of `node` reads or writes all of `operand`, and not just the rows of the current tokens.
bool osh_cuda_accesses_operand(const osh_node *node, int operand);
// Returns the fraction of the operator's `work` that its kernel executes. Causal attention skips masked scores.
double osh_get_cuda_work_fraction(osh_valuation *eval_context, const osh_node *node);
// If `node` is `x * Sigmoid(x)`, which ONNX Runtime fuses into QuickGelu, returns the Sigmoid's result. Else NULL.
const osh_value *osh_find_fused_sigmoid(const osh_node *node);
// Whether the CUDA kernel of `node` fails on an empty tensor, although the operator has OSH_TAKES_EMPTY.
bool osh_cuda_rejects_empty(const osh_node *node);
// Keeps ONNX Runtime from fusing `node`, which may get an empty tensor, into a CUDA kernel that fails on one.
void osh_prevent_empty_cuda_fusion(osh_builder *builder, osh_node *node);
// CUDA's reductions reject an empty axis unless they keep it. If `node` drops one of the dimensions in the mask
// `empty_dims`, appends a reduction that keeps them and a Squeeze, and returns true. Defined in reduce.c.
bool osh_keep_empty_reduced_dims(osh_builder *builder, osh_node *node, uint32_t empty_dims);

#endif
