#pragma once

#include <map>
#include <vector>

#include "tiercel/model/weights/adapter_config.h"
#include "tiercel/model/weights/safetensors.h"

// peft may give the experts another rank or alpha than the rest, and before transformers 5 it gave
// each expert's gate and up projections an A each. The engine has one rank, one scale and one A for
// a module. So it takes the largest rank, of which each stored factor fills a part.

namespace tiercel {

/// A factor in the file, as a part of one of the engine's. All else in that is 0.
struct FactorPart {
  TensorId stored;
  Range ranks;
  float multiplier = 1;
};

struct StoredFactors {
  LoraConfig lora;                  ///< With the targets, and the rank that holds them all.
  std::vector<TensorSpec> tensors;  ///< What the file must have, for a FileLayout one by one.
  std::map<TensorId, std::vector<FactorPart>> parts;  ///< By the engine's factor.
};

/// Takes the targets from the names in `entries`. `model.lora` has the adapter's own settings.
StoredFactors find_factors(const SafetensorsEntries& entries, const ModelConfig& model,
                           const StackSettings& stacks);

}  // namespace tiercel
