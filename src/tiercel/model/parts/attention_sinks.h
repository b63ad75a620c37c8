#pragma once

#include "tiercel/model/parts/attention_scores.h"

namespace tiercel {

/// A learned score for each of a rank's heads, which takes a share of the softmax and gives no
/// value. With it a head can attend to nothing.
class AttentionSinks {
 public:
  AttentionSinks(ParameterTable& table, const TensorRows& heads)
      : sinks_(table.add_vector({heads}, {Axis::y})) {}

  Value scores(const Pass& pass) const { return pass.parameters.weights(sinks_); }

  /// Changes `attended` in place. The backward pass of AttentionScores then needs no change.
  void forward(const Pass& pass, const AttentionScores::Result& attended) const;
  /// Adds to the gradient of the sinks.
  void backward(const Pass& pass, const MicroBatch& batch, const AttentionScores::Result& attended,
                Value dmixed) const;

 private:
  ParameterId sinks_;
};

}  // namespace tiercel
