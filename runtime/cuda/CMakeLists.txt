# libonnxshard_cuda.so. It shares the CUDA runtime and cuBLAS with ONNX Runtime's provider, and loads NCCL on demand.
find_package(CUDAToolkit 12 REQUIRED)
find_path(NCCL_INCLUDE nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})

add_library(onnxshard_cuda MODULE capture.c cuda_device.c memory_ops.c peer_backend.c wide_matmul.c flag_kernels.cu
                                  view_kernels.cu)
if(NCCL_INCLUDE)
    target_sources(onnxshard_cuda PRIVATE nccl_backend.c watchdog.c)
    target_include_directories(onnxshard_cuda SYSTEM PRIVATE ${NCCL_INCLUDE})
    target_compile_definitions(onnxshard_cuda PRIVATE OSH_HAS_NCCL)
else()
    message(WARNING "nccl.h was not found, so CUDA ranks can only be threads")
endif()
target_link_libraries(onnxshard_cuda PRIVATE osh_collectives CUDA::cudart CUDA::cublas)
set_target_properties(onnxshard_cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Shared
                                                CUDA_VISIBILITY_PRESET hidden)

# For clang-tidy on the kernels. clang 21 includes a header that CUDA 13 no longer has.
set(lint ${PROJECT_BINARY_DIR}/cuda-lint)
file(WRITE ${lint}/texture_fetch_functions.h "")
file(WRITE ${lint}/flags "-x cuda -std=c++17 --cuda-host-only -nocudalib -Wno-unknown-cuda-version -fno-caret-diagnostics
    -I. --cuda-path=\"${CUDAToolkit_BIN_DIR}/..\" -idirafter \"${lint}\"")

install(TARGETS onnxshard_cuda LIBRARY DESTINATION lib)
