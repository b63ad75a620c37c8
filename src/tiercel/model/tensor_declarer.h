#pragma once

#include <string>
#include <vector>

#include "tiercel/model/tensors.h"

namespace tiercel {

/// Adds the tensors that the blocks of one layer declare to a list.
class TensorDeclarer {
 public:
  /// `prefix` goes before the name of each module.
  TensorDeclarer(const ModelConfig& model, int layer, std::string prefix,
                 std::vector<TensorSpec>& tensors);

  int64_t hidden() const { return model_.hidden; }
  /// The random values that a matrix starts with.
  InitialValues usual_values() const {
    return {InitialValues::Kind::normal, model_.initializer_range};
  }

  /// A body's tensors, and those of the norms around it.
  void block(const BlockConfig& block);
  /// A matrix that may have an adapter, and its bias if it has one.
  void projection(Role role, const Projection& projection, TensorShape shape,
                  Adaptation adaptation = Adaptation::low_rank);
  /// The same for each of so many experts, of which a token chooses some. `shape` is that of one.
  void experts(Role role, const Projection& projection, TensorShape shape, int64_t count,
               int64_t chosen);
  void norm(Role role, const NormConfig& norm, int64_t width);
  void bias(Role role, std::string_view module, int64_t width, int64_t turns = 1);
  /// Those of a short convolution: channels × taps.
  void filters(Role role, std::string_view module, TensorShape shape);
  /// A vector that goes by `name` itself, and is no module's weight.
  void attribute(Role role, std::string_view name, int64_t width, const InitialValues& initial);
  /// Any other tensor. Its module is given without the prefix, and its id without the layer.
  void add(TensorSpec tensor);

 private:
  const ModelConfig& model_;
  int layer_;
  std::string prefix_;
  std::vector<TensorSpec>& tensors_;
  size_t first_;  ///< Of this layer's tensors.
};

}  // namespace tiercel
