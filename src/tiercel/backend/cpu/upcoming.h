#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "tiercel/core/tensor.h"

namespace tiercel::cpu {

inline constexpr int64_t kLineBytes = 64;

/// The cache lines of a tensor.
struct Lines {
  const char* first = nullptr;
  int64_t rows = 0;
  int64_t in_row = 0;
  int64_t stride_bytes = 0;
};

/// Cache lines that will be needed soon. A product fetches them a few at a time as it works, when
/// the memory bus would be idle, so that packing and writing back never wait.
class Upcoming {
 public:
  /// Passes over a tensor that is absent or empty.
  void add(Tensor tensor) {
    if (!tensor || tensor.size() == 0) return;
    const int64_t stride_bytes = tensor.stride * size_of(tensor.dtype);
    const auto offset = static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.data) % kLineBytes);
    const int64_t most_offset = stride_bytes % kLineBytes == 0 ? offset : kLineBytes - 1;
    const int64_t in_row = ceil_div(most_offset + tensor.cols * size_of(tensor.dtype), kLineBytes);
    tensors_.at(count_++) = {static_cast<const char*>(tensor.data), tensor.rows, in_row,
                             stride_bytes};
  }

  std::span<const Lines> lines() const { return {tensors_.data(), count_}; }

 private:
  std::array<Lines, 6> tensors_;
  size_t count_ = 0;
};

/// Brings lines to the second-level cache, spread evenly over a number of turns. A burst would
/// stall the core, which can wait for only a few lines at once.
class Fetcher {
 public:
  Fetcher(std::span<const Lines> upcoming, int64_t turns) : next_tensor_(upcoming.data()) {
    for (const Lines& lines : upcoming) left_ += lines.rows * lines.in_row;
    if (left_ > 0) each_turn_ = ceil_div(left_, turns);
  }

  [[gnu::always_inline]] void take_turn() {
    int64_t count = std::min(each_turn_, left_);
    left_ -= count;
    for (; count > 0; --count) {
      if (line_ == tensor_.in_row) start_row();
      __builtin_prefetch(tensor_.first + kLineBytes * line_++, 0, 2);
    }
  }

 private:
  [[gnu::always_inline]] void start_row() {
    line_ = 0;
    if (--tensor_.rows > 0) {
      tensor_.first += tensor_.stride_bytes;
    } else {
      tensor_ = *next_tensor_++;
    }
  }

  const Lines* next_tensor_;
  Lines tensor_;  ///< What remains of one, from the current row.
  int64_t line_ = 0;
  int64_t left_ = 0;
  int64_t each_turn_ = 0;
};

}  // namespace tiercel::cpu
