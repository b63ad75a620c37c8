#pragma once

#include <cmath>
#include <functional>
#include <span>

#include "tiercel/backend/operations.h"

namespace tiercel {

/// What the model made of the targets of a row.
class RowScores {
 public:
  /// `places` has each token's row of `state`, or -1.
  RowScores(int64_t row, std::span<const int32_t> places, Tensor state)
      : row_(row), places_(places), state_(state) {}

  int64_t row() const { return row_; }
  RowScores shifted(int64_t first_row) const { return {row_ + first_row, places_, state_}; }
  int64_t tokens() const { return std::ssize(places_); }

  /// The next two may be asked only where this holds.
  bool has_target(int64_t token) const { return places_[token] >= 0; }
  double log_probability(int64_t token) const {
    const float* state = state_.row<float>(places_[token]);
    return static_cast<double>(state[kLossTargetLogit]) - state[kLossMaximum] -
           std::log(static_cast<double>(state[kLossSum]));
  }
  /// Whether no token has a larger logit than the target.
  bool is_likeliest(int64_t token) const {
    const float* state = state_.row<float>(places_[token]);
    return state[kLossTargetLogit] == state[kLossMaximum];
  }

 private:
  int64_t row_;
  std::span<const int32_t> places_;
  Tensor state_;
};

/// Gets the scores of a row that this rank computed, and only if it is the first on X and Y.
/// Rows count from the first of all.
using ScoreSink = std::function<void(const RowScores&)>;

}  // namespace tiercel
