#pragma once

#include <span>
#include <vector>

#include "tiercel/model/config.h"

// The planner works on a few layers in place of all, and so has to know which are alike.

namespace tiercel {

/// For each distinct kind of layer, the layers of that kind. The first kind is the first layer's.
std::vector<std::vector<int>> layers_by_kind(const ModelConfig& model);

/// `count` layers in their order, with the kinds in about the model's proportions. It has one of
/// every kind, even if that makes them more.
std::vector<int> representative_layers(const ModelConfig& model, int64_t count);

/// The model with just these layers, which keep their adapters.
ModelConfig with_layers(const ModelConfig& model, std::span<const int> layers);

}  // namespace tiercel
