#pragma once

#include <any>

#include "tiercel/model/parts/pass.h"

namespace tiercel {

/// One rank's part of what a BodyConfig describes. Its input and output have the hidden axis split
/// on Y. `saved` starts empty, and holds what the body wants to keep of one micro-batch.
class Body {
 public:
  virtual ~Body() = default;

  /// Computes whatever `saved` lacks of all that comes before the output.
  virtual void prepare(const Pass& pass, const MicroBatch& batch, Value x,
                       std::any& saved) const = 0;
  /// In the pass's dtype, or in f32 with a `residual` added to it.
  virtual Value output(const Pass& pass, const std::any& saved, Value residual) const = 0;
  /// Drops what costs so little to compute again that it is not worth memory.
  virtual void forget_cheap(std::any& /*saved*/) const {}
  /// Adds to its parameters' gradients, and returns that of `x`. May overwrite what was saved.
  virtual Value backward(const Pass& pass, const MicroBatch& batch, Value x, const std::any& saved,
                         Value dy) const = 0;
};

/// What a body keeps in `saved`, which starts as an empty `Saved`.
template <typename Saved>
Saved& started(std::any& saved) {
  return saved.has_value() ? std::any_cast<Saved&>(saved) : saved.emplace<Saved>();
}

}  // namespace tiercel
