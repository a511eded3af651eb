// Half-precision products with a float32 result, on tensor cores.
#include "runtime/cuda/cuda_device.h"

#include <cublas_v2.h>

enum { WORKSPACE_SIZE = 32 << 20 }; // what cuBLAS's documentation recommends from Hopper on

static const char *check_cublas(osh_cuda_device *device, cublasStatus_t status) {
    if (status == CUBLAS_STATUS_SUCCESS)
        return NULL;
    return osh_cuda_set_error(device, "cuBLAS failed on CUDA device %d: %s", device->base.index,
                              status == CUBLAS_STATUS_ALLOC_FAILED ? "out of device memory"
                                                                   : cublasGetStatusString(status));
}

void osh_cuda_close_cublas(osh_cuda_device *device) {
    if (device->cublas)
        cublasDestroy(device->cublas);
    if (device->cublas_workspace)
        cudaFree(device->cublas_workspace);
    device->cublas = device->cublas_workspace = NULL;
}

// With a workspace of its own, cuBLAS allocates nothing during a capture.
static const char *open_cublas(osh_cuda_device *device) {
    const char *error = device->base.allocate(&device->base, WORKSPACE_SIZE, &device->cublas_workspace);
    if (error || (error = check_cublas(device, cublasCreate(&device->cublas))) ||
        (error = check_cublas(device, cublasSetStream(device->cublas, device->stream))) ||
        (error = check_cublas(device, cublasSetWorkspace(device->cublas, device->cublas_workspace, WORKSPACE_SIZE))))
        osh_cuda_close_cublas(device);
    return error;
}

const char *osh_cuda_multiply(osh_device *device, const osh_wide_matmul *product) {
    osh_cuda_device *self = (osh_cuda_device *)device;
    int64_t m = product->m, n = product->n, k = product->k;
    size_t result_size = (size_t)(product->batch_count * m * n) * sizeof(float);
    if (!result_size || !k)
        return device->clear(device, osh_view_bytes(product->y, result_size));
    const char *error = self->cublas ? NULL : open_cublas(self);
    if (error)
        return error;
    // cuBLAS is column-major, so it computes the transpose: y' = b' * a'.
    const float one = 1, zero = 0;
    cudaDataType type = product->type == OSH_FLOAT16 ? CUDA_R_16F : CUDA_R_16BF;
    cublasOperation_t b_op = product->transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N;
    int64_t b_stride = product->transpose_b ? k : n;
    if (product->batch_count == 1)
        return check_cublas(self, cublasGemmEx_64(self->cublas, b_op, CUBLAS_OP_N, n, m, k, &one, product->b, type,
                                                  b_stride, product->a, type, k, &zero, product->y, CUDA_R_32F, n,
                                                  CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
    return check_cublas(self, cublasGemmStridedBatchedEx_64(self->cublas, b_op, CUBLAS_OP_N, n, m, k, &one, product->b,
                                                            type, b_stride, k * n, product->a, type, k, m * k, &zero,
                                                            product->y, CUDA_R_32F, n, m * n, product->batch_count,
                                                            CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
}
