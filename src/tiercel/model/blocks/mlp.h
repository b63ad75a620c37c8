#pragma once

#include "tiercel/model/block_config.h"

namespace tiercel {

/// down(activation(gate(x)) · up(x)), or without a gate down(activation(up(x))). Its width is
/// split on X.
struct MlpConfig final : BodyConfig {
  int64_t width = 0;
  ActivationKind activation = ActivationKind::silu;
  std::optional<Projection> gate;
  Projection up;
  Projection down;

  std::string_view kind() const override { return "mlp"; }
  NormRoles norm_roles() const override;
  void declare(TensorDeclarer& tensors) const override;
  void list(BlockSettings& settings) const override;
  int64_t most_parts() const override { return width; }
  void widen(Workload& workload, int parts) const override;
  std::unique_ptr<Body> build(Assembly& assembly, int layer) const override;
};

}  // namespace tiercel
