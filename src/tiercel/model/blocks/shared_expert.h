#pragma once

#include <any>
#include <memory>
#include <optional>

#include "tiercel/model/blocks/assembly.h"
#include "tiercel/model/blocks/body.h"
#include "tiercel/model/blocks/experts.h"
#include "tiercel/model/parts/linear.h"

namespace tiercel {

/// The MLP that every token of a mixture passes, times the sigmoid of its gate if it has one. The
/// methods are those of Body.
class SharedExpert {
 public:
  struct Saved {
    std::any mlp;
    // Only with a gate.
    Value gate_logits;
    Value gates;
    Value ungated;
  };

  SharedExpert(Assembly& assembly, const MlpConfig& mlp, int layer);

  void prepare(const Pass& pass, const MicroBatch& batch, Value x, Saved& saved) const;
  Value output(const Pass& pass, const Saved& saved, Value residual) const;
  void forget_cheap(Saved& saved) const { mlp_->forget_cheap(saved.mlp); }
  /// Adds the gradient of `x` to the f32 `dx`.
  void backward(const Pass& pass, const MicroBatch& batch, Value x, const Saved& saved, Value dy,
                Value dx) const;

 private:
  std::unique_ptr<Body> mlp_;
  std::optional<Linear> gate_;
};

}  // namespace tiercel
