#pragma once

#include "tiercel/model/role.h"

namespace tiercel {

/// What a router adds to its scores to choose experts. It is never trained, and its values differ
/// by less than a step of bf16, so it is never saved narrower than it was read.
inline constexpr Role kSelectionBias("selection_bias");

}  // namespace tiercel
