// ONNX Runtime's CPU matrix-vector kernel applies only to a product whose alpha is 1. With any other scale, a decode
// step of GroupQueryAttention transposes and packs all cached keys once for each query head.
#ifndef OSH_IR_OPS_ATTENTION_SCALE_H
#define OSH_IR_OPS_ATTENTION_SCALE_H

#include "ir/graph.h"

// Moves the scale of each float32 GroupQueryAttention with a growing cache into a Mul of its query. `graph` is a
// rank's.
void osh_prescale_attention_queries(osh_context *cx, osh_graph *graph);

#endif
