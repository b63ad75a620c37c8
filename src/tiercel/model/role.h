#pragma once

#include <compare>
#include <cstdint>
#include <string_view>

#include "tiercel/core/hash.h"

namespace tiercel {

/// What a tensor is to its block, whatever a family's files call it. Each block names its own.
///
/// Checkpoints store the name. The number seeds the tensor's random values, and stands for it in a
/// checkpoint's list of LoRA targets. So neither may change once it is released.
struct Role {
  uint64_t number = 0;
  std::string_view name;

  constexpr Role() = default;
  constexpr explicit Role(std::string_view name) : name(name) {
    for (const char letter : name) number = mix_bits(number, static_cast<uint64_t>(letter));
  }
  /// For the roles that checkpoint format 1 gave a number.
  constexpr Role(std::string_view name, uint64_t number) : number(number), name(name) {}

  friend auto operator<=>(const Role&, const Role&) = default;
};

}  // namespace tiercel
