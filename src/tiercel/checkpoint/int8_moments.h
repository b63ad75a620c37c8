#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>

#include "tiercel/backend/adamw_step.h"

// AdamW's int8 moments, one value at a time, for state that moves to other blocks.

namespace tiercel {

inline float decode_moment(bool second, uint8_t code, float scale) {
  const float value = second ? static_cast<float>(code) : static_cast<int8_t>(code);
  const float square = value * std::abs(value);
  return scale * (second ? square * square : square);
}

inline float moment_scale(bool second, std::span<const float> block) {
  float largest = 0;
  for (const float value : block) largest = std::max(largest, std::abs(value));
  const auto top = static_cast<uint8_t>(second ? kTopSecondCode : kTopFirstCode);
  return std::max(largest / decode_moment(second, top, 1), kSmallestScale);
}

/// Rounds to the nearest code, except that a second moment above zero stays so.
inline uint8_t encode_moment(bool second, float value, float scale) {
  const float root = std::sqrt(std::abs(value) / scale);
  if (!second) {
    return static_cast<uint8_t>(std::lround(std::copysign(std::min(root, kTopFirstCode), value)));
  }
  const float least = value > 0 ? 1 : 0;
  return static_cast<uint8_t>(std::lround(std::clamp(std::sqrt(root), least, kTopSecondCode)));
}

}  // namespace tiercel
