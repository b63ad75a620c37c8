#pragma once

#include "tiercel/model/weights/stored_adapter.h"

namespace tiercel {

/// The weights of `base` with the adapter added to them as they are read.
std::unique_ptr<WeightSource> merged_weights(std::unique_ptr<WeightSource> base,
                                             std::unique_ptr<StoredAdapter> adapter);

/// The model's tensors from `base`, and those of `config.lora` from `adapter`, which may have
/// fewer trained tokens.
std::unique_ptr<WeightSource> with_stored_factors(const ModelConfig& config,
                                                  std::unique_ptr<WeightSource> base,
                                                  std::unique_ptr<StoredAdapter> adapter);

/// The model's tensors from `base`, and those of `config.lora` as peft initializes them.
std::unique_ptr<WeightSource> with_new_factors(const ModelConfig& config,
                                               std::unique_ptr<WeightSource> base, uint64_t seed);

}  // namespace tiercel
