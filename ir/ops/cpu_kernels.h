// How ONNX Runtime 1.24 registers its CPU kernels on x86.
#ifndef OSH_IR_OPS_CPU_KERNELS_H
#define OSH_IR_OPS_CPU_KERNELS_H

#include "ir/graph.h"

// Whether the kernel has no float16 form, so that such operands are cast to float32 around it.
bool osh_widens_half(const osh_node *node);
// Whether it writes over input 0 if nothing else will read that.
bool osh_may_run_in_place(const osh_node *node);

#endif
