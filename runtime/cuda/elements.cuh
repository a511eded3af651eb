// The arithmetic of a reduction on one element. It matches osh_view_reduce.
#ifndef OSH_RUNTIME_CUDA_ELEMENTS_CUH
#define OSH_RUNTIME_CUDA_ELEMENTS_CUH

#include "runtime/cuda/kernels.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <type_traits>

// Half precision accumulates in float32.
template <class T>
using osh_accumulator = std::conditional_t<std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>, float, T>;

// Integer sums wrap, and a NaN wins a comparison.
template <class T> __device__ T osh_combine(T x, T y, osh_reduce_op op) {
    bool is_nan = false;
    if constexpr (std::is_integral_v<T>) {
        if (op == OSH_REDUCE_SUM)
            return (T)((std::make_unsigned_t<T>)x + (std::make_unsigned_t<T>)y);
    } else {
        if (op == OSH_REDUCE_SUM)
            return x + y;
        is_nan = isnan(x);
    }
    return is_nan || (op == OSH_REDUCE_MAX ? x >= y : x <= y) ? x : y;
}

template <class T> __device__ void osh_check_finite(T result, const osh_reduction &reduction) {
    if constexpr (!std::is_integral_v<T>) {
        if (reduction.check_finite && !isfinite((osh_accumulator<T>)result) && !reduction.status->is_not_finite) {
            reduction.status->collective_id = reduction.collective_id;
            reduction.status->is_not_finite = 1;
        }
    }
}

// Calls `launch(element, reduction)` with an element of the reduction's type. bool reduces as uint8, by max for a sum.
template <class Launch> cudaError_t osh_dispatch_reduction(osh_reduction reduction, Launch launch) {
    if (reduction.type == OSH_BOOL && reduction.op == OSH_REDUCE_SUM)
        reduction.op = OSH_REDUCE_MAX;
    switch (reduction.type) {
    // clang-format off
    case OSH_FLOAT32: launch(float{}, reduction); break;
    case OSH_FLOAT64: launch(double{}, reduction); break;
    case OSH_FLOAT16: launch(__half{}, reduction); break;
    case OSH_BFLOAT16: launch(__nv_bfloat16{}, reduction); break;
    case OSH_INT8: launch(int8_t{}, reduction); break;
    case OSH_INT16: launch(int16_t{}, reduction); break;
    case OSH_INT32: launch(int32_t{}, reduction); break;
    case OSH_INT64: launch(int64_t{}, reduction); break;
    case OSH_BOOL:
    case OSH_UINT8: launch(uint8_t{}, reduction); break;
    case OSH_UINT16: launch(uint16_t{}, reduction); break;
    case OSH_UINT32: launch(uint32_t{}, reduction); break;
    case OSH_UINT64: launch(uint64_t{}, reduction); break;
    // clang-format on
    default:
        return cudaErrorInvalidValue;
    }
    return cudaGetLastError();
}

#endif
