#pragma once

#include "tiercel/backend/cpu/blocks.h"
#include "tiercel/backend/cpu/workers.h"
#include "tiercel/backend/operations.h"

namespace tiercel::cpu {

/// The functions of simd/, compiled for the instruction set in use. Those that take `Workers` are
/// whole operations of the same name in Backend; the others run on the thread that calls them.
struct Kernels {
  int64_t vector_bytes;
  int64_t panel_columns;  ///< The width of a product's register tile, or of AMX's square.

  void (*copy)(Workers&, Tensor source, Tensor target);
  void (*add)(Workers&, Tensor source, Tensor target);
  void (*add_column_sums)(Workers&, Tensor source, Tensor sums);
  void (*add_squares)(Workers&, Tensor source, Tensor total);
  void (*lookup)(Workers&, const Lookup&);
  void (*lookup_backward)(Workers&, const Lookup&);
  void (*rotate)(Workers&, const Rotation&);
  /// target = source + bias + addend, where the last two are optional and `bias` is one row.
  void (*write_sum)(Tensor source, Tensor bias, Tensor addend, Tensor target);

  void (*norm_sums)(Workers&, const Norm&);
  void (*norm)(Workers&, const Norm&, Tensor bias, Tensor y);
  void (*norm_backward_sums)(Workers&, const Norm&, Tensor dy);
  void (*norm_backward)(Workers&, const Norm&, const NormGradients&);

  void (*activate)(Workers&, const Activation&, Tensor y);
  void (*activate_backward)(Workers&, const Activation&, Tensor dy);

  void (*loss_tile)(Workers&, const LossTile&, Tensor logits, Tensor state, bool first);
  void (*loss_merge)(Tensor parts, Tensor state);
  void (*loss_total)(Tensor state, Tensor targets, Tensor total);
  void (*loss_tile_backward)(Workers&, const LossTile&, Tensor state, float scale);

  void (*split_master)(Workers&, Tensor master, Tensor weights, Tensor remainder);
  void (*join_master)(Workers&, Tensor weights, Tensor remainder, Tensor master);
  void (*adamw)(Workers&, const AdamWUpdate&);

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

void install_activation(Kernels& table);
void install_adamw(Kernels& table);
void install_elements(Kernels& table);
void install_loss(Kernels& table);
void install_norm(Kernels& table);
void install_pack(Kernels& table);
void install_product(Kernels& table);
void install_softmax(Kernels& table);

}  // namespace tiercel::cpu
