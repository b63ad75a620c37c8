// The CPU back end's matmuls for ctypes, so that they can take turns with PyTorch in one process.

#include "tiercel/backend/cpu/cpu_backend.h"

namespace {

/// As in benchmarks/peers/matmuls.py.
struct Matrix {
  void* data;
  int64_t is_bf16;
  int64_t rows;
  int64_t cols;
  int64_t stride;

  tiercel::Tensor tensor() const {
    return {data, is_bf16 != 0 ? tiercel::DType::bf16 : tiercel::DType::f32, rows, cols, stride};
  }
};

/// The first call fixes the threads.
tiercel::Backend& backend_with(int threads) {
  static const auto backend = tiercel::make_cpu_backend({.threads = threads});
  return *backend;
}

}  // namespace

/// The matrices are a, b, c, the bias and the addend.
extern "C" void replay_matmul(const Matrix* matrices, bool transpose_a, bool transpose_b,
                              int threads) {
  backend_with(threads).matmul({matrices[0].tensor(), matrices[1].tensor(), matrices[2].tensor(),
                                transpose_a, transpose_b, matrices[3].tensor(),
                                matrices[4].tensor()});
}

/// The matrices are a, b and c.
extern "C" void replay_grouped_matmul(const Matrix* matrices, bool transpose_a, bool transpose_b,
                                      int32_t* offsets, int groups, int threads) {
  backend_with(threads).grouped_matmul(
      {{matrices[0].tensor(), matrices[1].tensor(), matrices[2].tensor(), transpose_a, transpose_b},
       tiercel::Tensor::dense(offsets, tiercel::DType::i32, 1, groups + 1)});
}
