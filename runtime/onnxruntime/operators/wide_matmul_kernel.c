// WideMatMul on a device. Elsewhere it has no kernel, and ONNX Runtime inlines the function in the rank file.
#include "runtime/onnxruntime/operators/kernel.h"

#include <stdlib.h>
#include <string.h>

typedef struct wide_matmul_kernel {
    const osh_operator *op;
    bool transpose_b;
} wide_matmul_kernel;

OrtStatus *osh_create_wide_matmul_kernel(const OrtCustomOp *op, const OrtApi *ort, const OrtKernelInfo *info,
                                         void **kernel) {
    int64_t transpose_b;
    OSH_RETURN_IF_FAILED(ort->KernelInfoGetAttribute_int64(info, "transpose_b", &transpose_b));
    wide_matmul_kernel *self = malloc(sizeof *self);
    if (!self)
        return ort->CreateStatus(ORT_FAIL, "out of memory");
    *self = (wide_matmul_kernel){.op = (const osh_operator *)op, .transpose_b = transpose_b};
    *kernel = self;
    return NULL;
}

// Sets all of `product` but `y`. False if the operands do not fit together.
static bool describe_product(const osh_operand *a, const osh_operand *b, bool transpose_b, osh_wide_matmul *product) {
    if (a->type != b->type || (a->type != OSH_FLOAT16 && a->type != OSH_BFLOAT16) || a->rank < 2 || b->rank < 2)
        return false;
    size_t batch_rank = b->rank - 2;
    if (batch_rank && (a->rank != b->rank || memcmp(a->dims, b->dims, batch_rank * sizeof *a->dims) != 0))
        return false;
    *product = (osh_wide_matmul){.type = a->type,
                                 .batch_count = 1,
                                 .m = 1,
                                 .n = b->dims[batch_rank + !transpose_b],
                                 .k = a->dims[a->rank - 1],
                                 .transpose_b = transpose_b,
                                 .a = a->data,
                                 .b = b->data};
    for (size_t dim = 0; dim + 1 < a->rank; dim++)
        *(dim < batch_rank ? &product->batch_count : &product->m) *= a->dims[dim];
    return product->k == b->dims[batch_rank + transpose_b];
}

OrtStatus *osh_compute_wide_matmul(void *kernel, OrtKernelContext *context) {
    const wide_matmul_kernel *self = kernel;
    const OrtApi *ort = self->op->set->ort;
    osh_device *device = self->op->set->device;
    osh_operand a, b;
    osh_wide_matmul product;
    OSH_RETURN_IF_FAILED(osh_check_kernel_stream(self->op, context));
    OSH_RETURN_IF_FAILED(osh_read_kernel_input(ort, context, 0, &a));
    OSH_RETURN_IF_FAILED(osh_read_kernel_input(ort, context, 1, &b));
    if (!describe_product(&a, &b, self->transpose_b, &product))
        return ort->CreateStatus(ORT_INVALID_ARGUMENT,
                                 "a and b must be matrices of one 16-bit type, with equal inner and batch sizes");
    a.dims[a.rank - 1] = product.n;
    OrtValue *y;
    OSH_RETURN_IF_FAILED(ort->KernelContext_GetOutput(context, 0, a.dims, a.rank, &y));
    OSH_RETURN_IF_FAILED(ort->GetTensorMutableData(y, (void **)&product.y));
    const char *error = device->multiply(device, &product);
    return error ? ort->CreateStatus(ORT_FAIL, error) : NULL;
}
