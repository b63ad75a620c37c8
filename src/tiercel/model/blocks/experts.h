#pragma once

#include <optional>

#include "tiercel/backend/expert_operations.h"
#include "tiercel/model/block_config.h"
#include "tiercel/model/blocks/mlp.h"
#include "tiercel/model/selection_bias.h"

namespace tiercel {

/// What chooses each token's experts, and weighs them.
struct RouterConfig {
  Projection projection;
  RoutingRule rule;
  std::string_view selection_bias;  ///< The name of a vector that is never trained, if any.
  std::string_view expert_scales;   ///< The name of a vector, if any.
  /// An RMS norm of the router's own, whose result is divided by √hidden. Its `module` is the name
  /// of the weight itself.
  std::optional<NormConfig> norm;
};

/// A mixture of experts: for each token, the weighted sum of the few gated MLPs that its router
/// chooses. Like an MLP, each expert has its width split on X, so all ranks do equal work.
struct ExpertsConfig final : BodyConfig {
  int64_t count = 0;
  int64_t chosen = 0;  ///< By each token.
  int64_t width = 0;   ///< Of one expert.
  ActivationKind activation = ActivationKind::silu;
  Clamping clamping;

  RouterConfig router;
  std::optional<NormConfig> norm;  ///< Before the experts, and not before the router.
  /// These three name attributes with the matrices of all experts. The first two share theirs.
  Projection gate;
  Projection up;
  Projection down;

  std::optional<MlpConfig> shared;  ///< An expert that every token passes.
  Projection shared_gate;           ///< If it has a module, its sigmoid weighs the shared expert.

  std::string_view kind() const override { return "experts"; }
  NormRoles norm_roles() const override;
  void declare(TensorDeclarer& tensors) const override;
  void list(BlockSettings& settings) const override;
  int64_t most_parts() const override;
  void widen(Workload& workload, int parts) const override;
  std::unique_ptr<Body> build(Assembly& assembly, int layer) const override;
};

inline constexpr Role kRouter("router");
inline constexpr Role kRouterNorm("router_norm");
inline constexpr Role kExpertScales("expert_scales");
inline constexpr Role kExpertInputNorm("expert_input_norm");
inline constexpr Role kExpertGate("expert_gate");
inline constexpr Role kExpertUp("expert_up");
inline constexpr Role kExpertDown("expert_down");
inline constexpr Role kSharedGate("shared_expert_gate");

}  // namespace tiercel
