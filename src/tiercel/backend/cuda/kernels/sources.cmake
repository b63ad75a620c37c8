# Our own kernels. nvcc builds them for the CUDA module, and the tests build them for the CPU.
file(GLOB TIERCEL_KERNEL_SOURCES CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cu
     ${CMAKE_CURRENT_LIST_DIR}/*.cpp)
list(PREPEND TIERCEL_KERNEL_SOURCES ${CMAKE_CURRENT_LIST_DIR}/../fused_attention.cpp)

# AdamW needs IEEE arithmetic, so --use_fast_math and -ftz must never join these.
set(TIERCEL_KERNEL_NVCC_FLAGS --expt-relaxed-constexpr --extended-lambda)
# A spill only costs speed, and another nvcc or GPU may cause one, so it must not fail an install.
if(TIERCEL_WERROR)
  list(APPEND TIERCEL_KERNEL_NVCC_FLAGS -Xptxas=--warn-on-spills,--warning-as-error)
else()
  list(APPEND TIERCEL_KERNEL_NVCC_FLAGS -Xptxas=--warn-on-spills)
endif()
