// As much of libtiercel_cuda.so and of its NVRTC, cuBLAS and NCCL as probing calls.

#include "tiercel/device/cuda_module.h"

extern "C" {

const tiercel::CudaModule* tiercel_cuda_module_v1() {
  static const tiercel::CudaModule module;
  return &module;
}

int nvrtcVersion(int* major, int* minor) {
  *major = 99;
  *minor = 1;
  return 0;
}

size_t cublasLtGetVersion() { return 130100; }

int ncclGetVersion(int* code) {
  *code = 22809;
  return 0;
}
}
