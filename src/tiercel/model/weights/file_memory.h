#pragma once

#include <cstdint>

#include "tiercel/model/config.h"

namespace tiercel {

/// The most memory that reading and writing a model's files takes beyond kWeightStreamBytes. Only
/// experts need any.
int64_t file_memory_bytes(const ModelConfig& config);

}  // namespace tiercel
