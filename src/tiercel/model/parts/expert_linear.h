#pragma once

#include <optional>
#include <vector>

#include "tiercel/model/parts/pass.h"
#include "tiercel/model/parts/routed_rows.h"

namespace tiercel {

/// A Linear for each expert, on the rows that chose it. `offsets` are those of RoutedRows. It sums
/// over Y itself. Sums over X are the caller's, who can first add up each token's rows.
class ExpertLinear {
 public:
  /// As in Linear. The `parts` are rows of the first expert.
  static ExpertLinear from_hidden(ParameterTable& table, std::vector<TensorRows> parts);
  /// It leaves out the biases, which the caller can add for less to the sum of a token's rows.
  static ExpertLinear to_hidden(ParameterTable& table, TensorId matrices, Range inputs);

  Value forward(const Pass& pass, Value x, const RoutedRows& rows) const;
  /// Adds to the gradients of the parameters, and returns that of `x`.
  Value backward(const Pass& pass, const MicroBatch& batch, Value x, Value offsets, Value dy) const;

 private:
  /// As in Adapter, with an A and a B for each of some experts. The stacked matrices share the A.
  struct Factors {
    Range experts;
    ParameterId a = 0;
    ParameterId b = 0;
  };

  ExpertLinear(ParameterTable& table, const MatrixLayout& layout);

  std::vector<Factors> add_factors(ParameterTable& table, const MatrixLayout& layout) const;
  RowGroups groups(Value offsets, Range experts) const;
  /// scale · x · Aᵀ. Like the next, it gives nothing without an adapter.
  Value reduce(const Pass& pass, Value x, const RoutedRows& rows) const;
  /// Adds the adapter's term to `dx`, and returns the gradient of x · Aᵀ.
  Value add_adapter_gradient(const Pass& pass, Value dy, Value offsets, Value dx) const;
  void add_weight_gradients(const Pass& pass, const MicroBatch& batch, Value x, Value offsets,
                            Value dy, Value dreduced) const;

  bool opens_;     ///< Whether it is its inputs that are split on Y.
  Range experts_;  ///< This rank's, which are those that have offsets.
  std::optional<ParameterId> bias_;
  std::vector<ExpertTile> tiles_;
  int64_t adapter_rank_;
  float adapter_scale_;
  std::vector<Factors> factors_;  ///< Empty without an adapter.
};

}  // namespace tiercel
