#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "tiercel/core/tensor.h"

namespace tiercel {

/// The rows that attention is timed on, in tokens.
struct RowPattern {
  int64_t length = 0;
  int64_t document_length = 0;
};

/// Values for `target`, one of the i32 operands among the `tensors` of the operation with this
/// name, with which it does the work of a usual step. Experts are used evenly.
std::vector<int32_t> typical_indices(std::string_view name, std::span<const Tensor> tensors,
                                     Tensor target, RowPattern rows);

}  // namespace tiercel
