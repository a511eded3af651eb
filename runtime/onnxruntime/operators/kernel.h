// What the operators' kernels and shape functions share.
#ifndef OSH_RUNTIME_ONNXRUNTIME_OPERATORS_KERNEL_H
#define OSH_RUNTIME_ONNXRUNTIME_OPERATORS_KERNEL_H

#include "runtime/onnxruntime/operators/operators.h"

#define OSH_RETURN_IF_FAILED(call)                                                                                     \
    do {                                                                                                               \
        OrtStatus *failure = (call);                                                                                   \
        if (failure)                                                                                                   \
            return failure;                                                                                            \
    } while (0)

typedef struct osh_operand {
    osh_dtype type;
    size_t rank, element_count;
    int64_t dims[OSH_MAX_RUNTIME_DIMS];
    void *data;
} osh_operand;

// Sets `type`, `rank` and `dims`.
OrtStatus *osh_read_operand_shape(const OrtApi *ort, const OrtTensorTypeAndShapeInfo *info, osh_operand *operand);
OrtStatus *osh_read_operand(const OrtApi *ort, const OrtValue *value, osh_operand *operand);
OrtStatus *osh_read_kernel_input(const OrtApi *ort, const OrtKernelContext *context, size_t index,
                                 osh_operand *operand);
// Fails unless ONNX Runtime runs a device kernel of `op` on the device's stream.
OrtStatus *osh_check_kernel_stream(const osh_operator *op, const OrtKernelContext *context);

const char *osh_get_operator_name(const OrtCustomOp *op);

// The kernels of the collectives and Mirror, and of WideMatMul. free() destroys either.
OrtStatus *osh_create_collective_kernel(const OrtCustomOp *op, const OrtApi *ort, const OrtKernelInfo *info,
                                        void **kernel);
OrtStatus *osh_compute_collective(void *kernel, OrtKernelContext *context);
OrtStatus *osh_create_wide_matmul_kernel(const OrtCustomOp *op, const OrtApi *ort, const OrtKernelInfo *info,
                                         void **kernel);
OrtStatus *osh_compute_wide_matmul(void *kernel, OrtKernelContext *context);

OrtStatus *osh_infer_operator_shapes(const OrtCustomOp *op, OrtShapeInferContext *context);

#endif
