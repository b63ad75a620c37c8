#pragma once

#include <cstddef>
#include <span>

#include "tiercel/store/tier/placement.h"

namespace tiercel {

/// Times each device in turn, for about a second in all, and tells its lane. Nothing else may use
/// the members meanwhile. A path that fails is left for the first real write to drop.
void probe_rates(std::span<Member> members, std::span<std::byte> buffer);

}  // namespace tiercel
