#include "tiercel/model/bounds.h"

#include <algorithm>
#include <numeric>

#include "tiercel/model/tensors.h"

namespace tiercel {

int64_t most_parts(const ModelConfig& model, Axis axis) {
  if (axis == Axis::y) {
    const auto& inputs = model.embedding.layer_inputs;
    return inputs ? std::min(model.hidden, inputs->width) : model.hidden;
  }
  int64_t parts = std::min(model.vocabulary, model.max_positions);
  for (const LayerConfig& layer : model.layers) {
    for (const BlockConfig& block : layer.blocks) parts = std::min(parts, block.body->most_parts());
  }
  return parts;
}

Workload workload_of(const ModelConfig& model, DType precision, int64_t row_length, int parts) {
  Workload workload{.dtype = precision, .row_length = row_length, .widest_row = model.hidden};
  if (const auto& inputs = model.embedding.layer_inputs) {
    workload.widest_row = std::max(workload.widest_row, inputs->columns(std::ssize(model.layers)));
  }
  for (const LayerConfig& layer : model.layers) {
    for (const BlockConfig& block : layer.blocks) block.body->widen(workload, parts);
  }
  return workload;
}

int64_t experts_in_a_layer(const ModelConfig& config) {
  int64_t experts = 0;
  for (const TensorSpec& tensor : tensors_of(config)) experts = std::gcd(experts, tensor.experts);
  return experts;
}

}  // namespace tiercel
