#pragma once

#include <gtest/gtest.h>

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <ostream>
#include <random>
#include <string>
#include <vector>

#include "tiercel/backend/backend.h"

namespace tiercel::testing {

/// A back end that the suite runs on. conformance.cpp lists them.
struct BackendCase {
  std::string name;
  std::function<std::unique_ptr<Backend>()> make;

  friend void PrintTo(const BackendCase& tested, std::ostream* out) { *out << tested.name; }
};

/// A matrix of doubles, for references.
struct Values {
  Values(int64_t height, int64_t width) : rows(height), cols(width), all(height * width) {}
  /// What a tensor holds now.
  explicit Values(Tensor tensor);

  double& operator()(int64_t row, int64_t col) { return all[row * cols + col]; }
  double operator()(int64_t row, int64_t col) const { return all[row * cols + col]; }

  int64_t rows;
  int64_t cols;
  std::vector<double> all;
};

double get(Tensor tensor, int64_t row, int64_t col);
void set(Tensor tensor, int64_t row, int64_t col, double value);

/// Each value must lie within `tolerance`, plus one rounding to the dtype of `actual`.
::testing::AssertionResult is_near(Tensor actual, const Values& expected, double tolerance);

Values reference_product(const Matmul& operands);
/// Runs a matmul of values near 1, and compares it with a reference.
::testing::AssertionResult multiplies_correctly(Backend& backend, const Matmul& operands);

/// Each group of a grouped matmul as a matmul of its own, on views of the same tensors.
std::vector<Matmul> matmuls_of(const GroupedMatmul& operands);

/// In delta_rule_cases.h.
struct DeltaShape;
struct DeltaCase;
/// In routing_test.cpp.
struct RoutingCase;

inline constexpr DType kRealTypes[] = {DType::f32, DType::bf16};

/// Makes misaligned tensors with poison between and around their rows, and checks after each test
/// that the poison is still there.
class Conformance : public ::testing::TestWithParam<BackendCase> {
 protected:
  void TearDown() override;

  /// A strided view, or a contiguous one if it has one row. Every real value is a NaN.
  Tensor poisoned(DType dtype, int64_t rows, int64_t cols);
  Tensor zeros(DType dtype, int64_t rows, int64_t cols);
  Tensor normal(DType dtype, int64_t rows, int64_t cols, double deviation = 1, double mean = 0);
  Tensor integers(const std::vector<int32_t>& values);
  /// The positions in rows that end at these tokens, for documents of random lengths.
  Tensor packed_positions(const std::vector<int64_t>& row_ends, int64_t longest_document);
  DeltaCase random_delta_rule(DType dtype, const DeltaShape& shape);
  /// `layout` is 0 to 3 for nn, nt, tn and tt. The output's dtype, bias and addend vary.
  Matmul random_matmul(DType dtype, int layout, int64_t rows, int64_t cols, int64_t depth);
  /// The same for groups that start at these offsets, among `rows`. `layout` is at most 2.
  GroupedMatmul random_grouped_matmul(DType dtype, int layout, const std::vector<int32_t>& offsets,
                                      int64_t rows, int64_t inputs, int64_t outputs);
  /// With a dtype for the real results, it has all optional operands, and otherwise none.
  RoutingCase random_routing(const RoutingRule& rule, int64_t tokens, int64_t experts,
                             int64_t chosen, std::optional<DType> all_options);
  /// Weights and moments of zero, and no gradient yet.
  AdamWUpdate fresh_update(MomentFormat format, int64_t size);
  int64_t between(int64_t least, int64_t most);
  bool coin() { return between(0, 1) == 1; }

  std::unique_ptr<Backend> backend_ = GetParam().make();

 private:
  struct Allocation {
    std::vector<std::byte> bytes;
    Tensor view;
  };

  std::deque<Allocation> allocations_;
  std::mt19937_64 random_{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp): tests must repeat.
};

}  // namespace tiercel::testing
