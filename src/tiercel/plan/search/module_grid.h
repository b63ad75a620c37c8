#pragma once

#include <functional>
#include <vector>

#include "tiercel/plan/search/layout_search.h"

// The choice of a grid for a PyTorch module, of which only linear layers and experts are known.

namespace tiercel {

/// A block's first layers leave their outputs split on X, and its last takes its inputs so. All
/// other activations are whole on every rank. A layer that is `whole` is not split at all.
enum class LinearRole : uint8_t { alone, opening, closing, whole };

/// Linear layers that read the same input.
struct LinearShapes {
  LinearRole role = LinearRole::alone;
  int64_t inputs = 0;
  std::vector<int64_t> outputs;
  int64_t heads = 0;  ///< Of the attention whose output they read, if any.
  bool trained = true;
  int64_t experts = 1;  ///< Each has a matrix of this shape.
  int64_t chosen = 1;   ///< Of those, by each token.
};

struct ModuleJob {
  std::vector<LinearShapes> layers;  ///< In the order of the forward pass.
  DType precision = DType::f32;
  int64_t batch_rows = 0;
  int64_t row_length = 0;
  bool has_device = false;
  int64_t memory_bytes = 0;  ///< Of each rank.
};

/// The seconds of a gather or a reduction of so many values a rank, among each `size` neighbours.
using GroupTimer = std::function<double(bool gathers, int size, int64_t values)>;

Network measure_module_network(int ranks, int ranks_per_host, bool has_device,
                               const GroupTimer& seconds);

/// The products and collectives of a step, in the order that `tiercel.torch` gives them.
Program module_step(const ModuleJob& job, const Grid& grid);

/// The fastest of the grids whose weights, gradients and moments leave half of the memory free, or
/// else of those that hold the least.
GridShape choose_module_grid(const ModuleJob& job, int ranks, const Machine& machine);

}  // namespace tiercel
