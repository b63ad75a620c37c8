#pragma once

#include <string>

#include "tiercel/model/config.h"

// What makes two models, adapters or layers the same. Ranks and checkpoints compare these texts,
// and the planner files its decisions under them.

namespace tiercel {

/// Differs between models that compute differently. Their weights and adapters do not count.
std::string describe(const ModelConfig& model);

/// Equal for an equal rank, scale and targets, and for no others.
std::string describe(const LoraConfig& lora);

/// Equal for two layers of a model that take the same time and memory, adapters included.
std::string describe_work(const ModelConfig& model, int layer);

}  // namespace tiercel
