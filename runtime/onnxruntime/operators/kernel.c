#include "runtime/onnxruntime/operators/kernel.h"

OrtStatus *osh_read_operand_shape(const OrtApi *ort, const OrtTensorTypeAndShapeInfo *info, osh_operand *operand) {
    ONNXTensorElementDataType type;
    OSH_RETURN_IF_FAILED(ort->GetTensorElementType(info, &type));
    operand->type = osh_dtype_from_ort(type);
    OSH_RETURN_IF_FAILED(ort->GetDimensionsCount(info, &operand->rank));
    if (operand->rank > OSH_MAX_RUNTIME_DIMS)
        return ort->CreateStatus(ORT_INVALID_ARGUMENT, "the tensor has too many dimensions");
    return ort->GetDimensions(info, operand->dims, operand->rank);
}

OrtStatus *osh_read_operand(const OrtApi *ort, const OrtValue *value, osh_operand *operand) {
    OrtTensorTypeAndShapeInfo *info;
    OSH_RETURN_IF_FAILED(ort->GetTensorTypeAndShape(value, &info));
    OrtStatus *status = osh_read_operand_shape(ort, info, operand);
    if (!status)
        status = ort->GetTensorShapeElementCount(info, &operand->element_count);
    ort->ReleaseTensorTypeAndShapeInfo(info);
    return status ? status : ort->GetTensorMutableData((OrtValue *)value, &operand->data);
}

OrtStatus *osh_read_kernel_input(const OrtApi *ort, const OrtKernelContext *context, size_t index,
                                 osh_operand *operand) {
    const OrtValue *value;
    OSH_RETURN_IF_FAILED(ort->KernelContext_GetInput(context, index, &value));
    return osh_read_operand(ort, value, operand);
}

OrtStatus *osh_check_kernel_stream(const osh_operator *op, const OrtKernelContext *context) {
    const OrtApi *ort = op->set->ort;
    void *stream;
    if (!op->is_on_device)
        return NULL;
    OSH_RETURN_IF_FAILED(ort->KernelContext_GetGPUComputeStream(context, &stream));
    return stream == op->set->device->stream
               ? NULL
               : ort->CreateStatus(ORT_FAIL, "the CUDA provider does not run on its user_compute_stream");
}
