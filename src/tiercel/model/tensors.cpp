#include "tiercel/model/tensors.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "tiercel/core/error.h"
#include "tiercel/model/ends.h"
#include "tiercel/model/tensor_declarer.h"

namespace tiercel {
namespace {

void declare_layer(const ModelConfig& config, int layer, std::vector<TensorSpec>& all) {
  TensorDeclarer tensors(config, layer,
                         fmt::format("{}{}.{}.", config.prefix, config.layers_module, layer), all);
  for (const BlockConfig& block : config.layers[layer].blocks) tensors.block(block);
  if (const std::string_view name = config.layers[layer].output_scale; !name.empty()) {
    tensors.attribute(output_scale(layer).role, name, 1, {.size = 1});
  }
}

}  // namespace

std::vector<TensorSpec> tensors_of(const ModelConfig& config) {
  std::vector<TensorSpec> tensors;
  declare_embedding(config, tensors);
  for (int layer = 0; layer < std::ssize(config.layers); ++layer) {
    declare_layer(config, layer, tensors);
  }
  declare_head(config, tensors);
  return tensors;
}

std::vector<TensorSpec> tensors_of_layer(const ModelConfig& config, int layer) {
  std::vector<TensorSpec> tensors;
  declare_layer(config, layer, tensors);
  return tensors;
}

TensorId output_scale(int layer) { return {Role("output_scale"), layer}; }

int64_t value_count(std::span<const TensorSpec> tensors) {
  int64_t count = 0;
  for (const TensorSpec& tensor : tensors) count += tensor.shape.rows * tensor.shape.cols;
  return count;
}

int64_t parameter_count(const ModelConfig& config) { return value_count(tensors_of(config)); }

int64_t active_parameter_count(const ModelConfig& config) {
  int64_t count = 0;
  for (const TensorSpec& tensor : tensors_of(config)) {
    const int64_t values = tensor.shape.rows * tensor.shape.cols;
    count += tensor.experts > 0 ? values / tensor.experts * tensor.chosen_experts : values;
  }
  return count;
}

bool has_experts(const ModelConfig& config) {
  return std::ranges::any_of(tensors_of(config),
                             [](const TensorSpec& tensor) { return tensor.experts > 0; });
}

TensorIndex::TensorIndex(std::vector<TensorSpec> tensors) {
  for (TensorSpec& tensor : tensors) {
    const TensorId id = tensor.id;
    const bool is_first_of_its_id = tensors_.emplace(id, std::move(tensor)).second;
    TIERCEL_ASSERT(is_first_of_its_id);
  }
}

}  // namespace tiercel
