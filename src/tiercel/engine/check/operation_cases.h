#pragma once

#include <functional>
#include <string_view>

#include "tiercel/engine/check/findings.h"
#include "tiercel/engine/check/operation_trial.h"

namespace tiercel {

/// The tolerances of `Trial::mismatches` for results that must be the same, and for fp32 arithmetic
/// in another order. The second is too small for TF32.
inline constexpr double kSameBits = 0;
inline constexpr double kReordered = 2e-5;

/// The cases of one precision and one kind of shape. Each operation starts from the CPU's results
/// of those before it, so a mismatch is its own.
struct OperationCases {
  Trial& trial;
  Backend& cpu;
  Device& device;
  Findings& findings;
  DType dtype;
  bool ragged;

  /// Runs `operation` on both back ends. A finding gives the shape of `subject`.
  void compare(std::string_view name, Tensor subject, double tolerance,
               const std::function<void(Backend&, Twins)>& operation) const;

  int64_t tokens() const { return ragged ? 37 : 128; }
  int64_t width() const { return ragged ? 301 : 512; }
};

void check_matmuls(const OperationCases& cases);
void check_attentions(const OperationCases& cases);
void check_convolutions(const OperationCases& cases);
void check_delta_rules(const OperationCases& cases);
void check_experts(const OperationCases& cases);

}  // namespace tiercel
