#pragma once

#include <any>
#include <memory>
#include <optional>

#include "tiercel/model/blocks/assembly.h"
#include "tiercel/model/blocks/body.h"
#include "tiercel/model/parts/normalization.h"

namespace tiercel {

/// What a block's forward pass leaves for its backward pass, for one micro-batch.
struct Activations {
  Value input;
  Normalized normalized;
  std::any body;
  // Only with a norm after the body.
  Value output;
  Value output_stats;
};

/// How much of that is kept. The backward pass computes the rest again, to the same bits.
enum class Keep : uint8_t { everything, projections, input };

/// One rank's part of what a BlockConfig describes.
class ResidualBlock {
 public:
  ResidualBlock(Assembly& assembly, const BlockConfig& config, int layer);

  Value forward(const Pass& pass, const MicroBatch& batch, Value x, Keep keep,
                Activations& saved) const;
  /// Turns `dhidden` from the gradient of the output into that of the input.
  void backward(const Pass& pass, const MicroBatch& batch, Activations saved, Value dhidden) const;

 private:
  /// Computes whatever `saved` lacks of all that comes before the body's output.
  void prepare(const Pass& pass, const MicroBatch& batch, Activations& saved) const;
  Value normalized_output(const Pass& pass, Activations& saved) const;
  Value sum_with_input(const Pass& pass, Activations& saved) const;

  std::optional<Normalization> norm_before_;
  std::unique_ptr<Body> body_;
  std::optional<Normalization> norm_after_;
  float scale_;
};

}  // namespace tiercel
