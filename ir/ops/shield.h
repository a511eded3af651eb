// Keeps ONNX Runtime's optimiser from breaking a rank's graph. Some of its rewrites check too little, and a split can
// set one off that the original escapes: it changes sizes, drops the readers of shapes, and puts nodes between a
// graph's ports and their neighbours. Shielding a graph twice changes nothing.
#ifndef OSH_IR_OPS_SHIELD_H
#define OSH_IR_OPS_SHIELD_H

#include "ir/builder.h"

// Breaks each pattern that would be rewritten wrongly. Sizes must still be expressions.
void osh_shield_patterns(osh_context *cx, osh_graph *graph);
// Hides the scale of each DequantizeLinear that ONNX Runtime would wrongly repeat after a Slice, Reshape or the like.
void osh_shield_dequantizers(osh_context *cx, osh_graph *graph);
// Hides the condition of each If that ONNX Runtime might work out as it loads the graph.
void osh_shield_branches(osh_context *cx, osh_graph *graph);

// The part of osh_shield_patterns that concerns quantised tensors.
void osh_shield_quantizers(osh_context *cx, osh_graph *graph);
// Keeps a node from being fused with quantisers whose scales the fused kernel would misread or refuse.
void osh_shield_group(osh_builder *builder, osh_node *node);
// Whether ONNX Runtime gets it right when it follows a DequantizeLinear with a quantiser of the same operands.
bool osh_can_be_repeated(const osh_node *node);
// Visits each node of a graph and its bodies. What `shield` emits comes just before the node.
void osh_shield_each(osh_context *cx, osh_graph *graph, void (*shield)(osh_builder *, osh_node *, const void *data),
                     const void *data);

// Passes an input through two views, which copy nothing, and which no rewrite looks across.
void osh_fence_input(osh_builder *builder, osh_node *node, int input);
// The same, if the input may come to be made by that operator.
void osh_fence_after(osh_builder *builder, osh_node *node, int input, const char *op_type);
// Makes an input of an ordinary type one that ONNX Runtime cannot work out as it loads the graph.
void osh_hide_input(osh_builder *builder, osh_node *node, int input);

#endif
