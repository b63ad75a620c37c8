#pragma once

#include "tiercel/backend/cpu/blocks.h"
#include "tiercel/core/tensor.h"

namespace tiercel::cpu {

/// The parts that matmul and attention are made of, compiled for the instruction set in use. They
/// run on the thread that calls them.
struct Kernels {
  int64_t vector_bytes;
  int64_t panel_columns;  ///< The width of a product's register tile, or of AMX's square.

  /// target = source + bias + addend, where the last two are optional and `bias` is one row.
  void (*write_sum)(Tensor source, Tensor bias, Tensor addend, Tensor target);

  /// Fills all of `target` from `source` or its transpose, with zeros where the source ends.
  void (*pack)(Tensor source, bool transpose, Packing packing, const Block& target);
  void (*multiply)(const Product&);

  /// Folds a tile into `state`, and leaves its exponentials as the right operand of a product.
  void (*softmax_tile)(const ScoreTile&, const SoftmaxState& state);
  /// Divides `state.weighted` by the sums.
  void (*softmax_finish)(const SoftmaxState& state);
  void (*softmax_tile_backward)(const ScoreTile&, const ScoreGradients&);
  void (*row_dots)(Tensor first, Tensor second, float* dots);
};

const Kernels& kernels();

void install_elements(Kernels& table);
void install_pack(Kernels& table);
void install_product(Kernels& table);
void install_softmax(Kernels& table);

}  // namespace tiercel::cpu
