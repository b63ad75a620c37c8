#pragma once

#include <optional>

#include "tiercel/model/blocks/assembly.h"
#include "tiercel/model/blocks/experts.h"
#include "tiercel/model/parts/linear.h"
#include "tiercel/model/parts/normalization.h"
#include "tiercel/model/parts/routed_rows.h"

namespace tiercel {

/// Chooses each token's experts. Its logits have the same bits on all ranks of X and Y, which
/// therefore choose alike.
class Router {
 public:
  struct Routed {
    Normalized input;
    Value logits;
    Value choices;
    RoutedRows rows;
    Value row_weights;  ///< A column.
    Value all_weights;  ///< As in RoutingResults, if the experts' outputs have biases.
  };

  Router(Assembly& assembly, const ExpertsConfig& config, int layer);

  Routed forward(const Pass& pass, const MicroBatch& batch, Value x) const;
  /// Adds to its parameters' gradients, and returns that of `x` in f32. The other two are the
  /// gradients of the weights, by choice and optionally by expert.
  Value backward(const Pass& pass, const MicroBatch& batch, Value x, const Routed& routed,
                 Value dweights, Value dall_weights) const;

 private:
  Value logit_gradient(const Pass& pass, const MicroBatch& batch, const Routed& routed,
                       Value dweights, Value dall_weights) const;

  RoutingRule rule_;
  int64_t chosen_;
  bool gives_all_weights_;
  float input_scale_;
  Range own_experts_;
  int64_t index_;  ///< Among the model's routers.
  std::optional<Normalization> norm_;
  Linear projection_;
  std::optional<ParameterId> selection_bias_;
  std::optional<ParameterId> expert_scales_;
};

}  // namespace tiercel
