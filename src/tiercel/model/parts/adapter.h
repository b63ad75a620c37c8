#pragma once

#include <vector>

#include "tiercel/model/parts/pass.h"

namespace tiercel {

/// The LoRA term scale · x · Aᵀ · Bᵀ of a Linear, with an A and a B for each adapted module that
/// the Linear stacks. A is split like the inputs and B like the outputs. The term is linear in each
/// rank's part, so it joins the sums that the Linear makes anyway and sends no activations itself.
class Adapter {
 public:
  struct Factors {
    Value a;
    Value b;
    float scale;
  };

  Adapter() = default;
  /// Empty if none of the layout's matrices is a target.
  Adapter(ParameterTable& table, const MatrixLayout& layout);

  explicit operator bool() const { return !modules_.empty(); }
  /// Of a Linear with one module.
  Factors factors(const Pass& pass) const {
    return {pass.parameters.weights(a_), pass.parameters.weights(modules_.front().b), scale_};
  }

  /// Adds this rank's part of the term to `y`.
  void forward(const Pass& pass, Value x, Value y) const;
  /// Adds this rank's part of the input's gradient to `dx`, and returns that of x · Aᵀ.
  Value add_input_gradient(const Pass& pass, Value dy, Value dx) const;
  void add_weight_gradients(const Pass& pass, const MicroBatch& batch, Value x, Value dy,
                            Value dreduced) const;

 private:
  struct Module {
    ParameterId b = 0;
    Range reduced;  ///< Its rows of `a_`.
    Range outputs;
  };

  /// scale · x · Aᵀ. It costs so little that the backward pass computes it again.
  Value reduce(const Pass& pass, Value x) const;

  float scale_ = 1;
  ParameterId a_ = 0;  ///< Of all modules, stacked.
  std::vector<Module> modules_;
};

}  // namespace tiercel
