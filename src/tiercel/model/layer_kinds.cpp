#include "tiercel/model/layer_kinds.h"

#include <algorithm>
#include <map>
#include <string>

#include "tiercel/model/identity.h"

namespace tiercel {

std::vector<std::vector<int>> layers_by_kind(const ModelConfig& model) {
  std::map<std::string, size_t> indices;
  std::vector<std::vector<int>> kinds;
  for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
    const auto [entry, is_new] = indices.emplace(describe_work(model, layer), kinds.size());
    if (is_new) kinds.emplace_back();
    kinds[entry->second].push_back(layer);
  }
  return kinds;
}

std::vector<int> representative_layers(const ModelConfig& model, int64_t count) {
  const std::vector<std::vector<int>> kinds = layers_by_kind(model);
  std::vector<size_t> seats(kinds.size(), 1);
  // Sainte-Laguë's rule. A kind never gets more seats than it has layers while another has fewer.
  const auto claim = [&](size_t kind) {
    return static_cast<double>(kinds[kind].size()) / static_cast<double>(2 * seats[kind] + 1);
  };
  for (int64_t taken = std::ssize(kinds); taken < std::min(count, std::ssize(model.layers));
       ++taken) {
    size_t best = 0;
    for (size_t kind = 1; kind < kinds.size(); ++kind) {
      if (claim(kind) > claim(best)) best = kind;
    }
    ++seats[best];
  }
  std::vector<int> layers;
  for (size_t kind = 0; kind < kinds.size(); ++kind) {
    for (size_t seat = 0; seat < seats[kind]; ++seat) {
      layers.push_back(kinds[kind][seat * kinds[kind].size() / seats[kind]]);
    }
  }
  std::ranges::sort(layers);
  return layers;
}

ModelConfig with_layers(const ModelConfig& model, std::span<const int> layers) {
  ModelConfig smaller = model;
  smaller.layers.clear();
  smaller.lora.targets.clear();
  for (const int layer : layers) {
    for (const auto& [adapted_layer, role] : model.lora.targets) {
      if (adapted_layer != layer) continue;
      smaller.lora.targets.emplace(static_cast<int>(smaller.layers.size()), role);
    }
    smaller.layers.push_back(model.layers[layer]);
  }
  return smaller;
}

}  // namespace tiercel
