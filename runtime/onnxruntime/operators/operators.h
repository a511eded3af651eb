// The domain ai.onnxshard as ONNX Runtime custom operators.
#ifndef OSH_RUNTIME_ONNXRUNTIME_OPERATORS_OPERATORS_H
#define OSH_RUNTIME_ONNXRUNTIME_OPERATORS_OPERATORS_H

#include "runtime/device/device.h"

#include <onnxruntime_c_api.h>

#define OSH_CUDA_PROVIDER "CUDAExecutionProvider"

// ONNX Runtime takes element types numbered as in ONNX, but reports the two-bit ones under other numbers.
static inline osh_dtype osh_dtype_from_ort(ONNXTensorElementDataType type) {
    if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT2 || type == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT2)
        return type == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT2 ? OSH_UINT2 : OSH_INT2;
    return (int)type <= OSH_FLOAT4E2M1 ? (osh_dtype)type : OSH_UNTYPED;
}

enum {
    OSH_OPERATOR_API = 17,                  // the oldest version of ONNX Runtime's API that the operators support
    OSH_OPERATOR_MIRROR = OSH_KIND_BARRIER, // the operators before it are the collectives; a barrier is no operator
    OSH_OPERATOR_WIDE_MATMUL,
};

typedef struct osh_operator {
    OrtCustomOp base;
    const struct osh_operators *set;
    int kind; // an osh_collective_opcode, or one of the operators above
    bool is_on_device;
} osh_operator;

// One rank's operators, which must outlive every session that uses them. Start with all zeros but the first two fields.
typedef struct osh_operators {
    osh_backend *host;  // with NULL a model loads but cannot run
    osh_device *device; // if set, each operator also has a CUDA kernel, and all collectives use the device's backend
    const OrtApi *ort;
    OrtCustomOpDomain *domain;
    osh_operator host_operators[OSH_OPERATOR_MIRROR + 1], device_operators[OSH_OPERATOR_WIDE_MATMUL + 1];
} osh_operators;

OrtStatus *osh_operators_register(osh_operators *set, const OrtApi *ort, OrtSessionOptions *options);
void osh_operators_release(osh_operators *set);

#endif
