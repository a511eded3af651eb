// What the quantised operators share.
#ifndef OSH_IR_OPS_QUANTIZE_H
#define OSH_IR_OPS_QUANTIZE_H

#include "ir/site.h"

typedef struct osh_quantized {
    osh_value *values, *scale, *zero_point;
} osh_quantized;

// DynamicQuantizeLinear of this rank's part `x`, by the range of the whole tensor. Takes one exchange of two numbers.
osh_quantized osh_emit_dynamic_quantize(osh_site *site, osh_value *x);
// Marks a factor as one whose hook calls that.
void osh_couple_by_range(osh_factor *factor, void (*localize)(osh_site *));
// Makes a quantiser's or dequantiser's single scale one that ONNX Runtime does not take for a constant.
void osh_hide_scale(osh_builder *builder, osh_node *node);
// Whether a scale or zero point is omitted, or surely one for the whole tensor.
bool osh_is_per_tensor(const osh_node *node, int input);
// Keeps adjacent pairs of a reduction together if `right_operand`, the B of ONNX Runtime's matrix product, is int8. On
// x86 without VNNI it saturates the sum of each pair to 16 bits, so other pairs would give other integers. Call it
// after the factor has been mapped to all operands.
void osh_preserve_int8_pairs(osh_factor *reduction, const osh_value *right_operand);

#endif
