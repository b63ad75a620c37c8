#include "tiercel/model/layers/mlp.h"

#include <utility>

namespace tiercel {
namespace {

class MlpActivation final : public Mixer {
 public:
  MlpActivation(const ModelConfig& config, int64_t width)
      : kind_(config.activation), gated_(config.gated_mlp), width_(width) {}

  void forward(const Pass& pass, const MicroBatch& /*batch*/, Activations& saved) const override {
    saved.mixed = pass.program.temporary_like(saved.projected, pass.dtype, width_);
    pass.program.compute(
        {"activation"},
        [kind = kind_](Backend& backend, Tensor x, Tensor multiplier, Tensor y) {
          backend.activate({kind, x, multiplier}, y);
        },
        in(argument(saved)), in(multiplier(saved)), out(saved.mixed));
  }

  Value backward(const Pass& pass, const MicroBatch& /*batch*/, const Activations& saved,
                 Value dmixed) const override {
    pass.program.compute(
        {"activation gradient"},
        [kind = kind_](Backend& backend, Tensor x, Tensor multiplier, Tensor dy) {
          backend.activate_backward({kind, x, multiplier}, dy);
        },
        inout(argument(saved)), inout(multiplier(saved)), in(dmixed));
    return saved.projected;
  }

  bool is_cheap() const override { return true; }

 private:
  Value argument(const Activations& saved) const { return saved.projected.slice_cols({0, width_}); }
  Value multiplier(const Activations& saved) const {
    return gated_ ? saved.projected.slice_cols({width_, 2 * width_}) : Value{};
  }

  ActivationKind kind_;
  bool gated_;
  int64_t width_;
};

}  // namespace

ResidualBlock make_mlp_block(ParameterTable& table, int layer) {
  const ModelConfig& config = table.config();
  const Range hidden = table.grid().share(Axis::y, config.hidden);
  const Range inner = table.grid().share(Axis::x, config.mlp);
  std::vector<TensorRows> parts;
  if (config.gated_mlp) parts.push_back({{Role::gate, layer}, inner});
  parts.push_back({{Role::up, layer}, inner});

  const Normalization norm = Normalization::over_hidden(table, {Role::mlp_norm, layer});
  Linear up(table, {parts, Axis::x, hidden, Axis::y}, config.mlp_bias);
  Linear down(table, {{{{Role::down, layer}, hidden}}, Axis::y, inner, Axis::x}, config.mlp_bias);
  return {norm, std::move(up), std::make_unique<MlpActivation>(config, inner.size()),
          std::move(down)};
}

}  // namespace tiercel
