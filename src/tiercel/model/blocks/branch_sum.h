#pragma once

#include <vector>

#include "tiercel/model/block_config.h"

namespace tiercel {

/// The sum of several bodies, each between its own norms, for a block that normalizes that sum.
/// Gemma 4 has its experts beside an MLP in this way.
struct BranchSumConfig final : BodyConfig {
  std::vector<BlockConfig> branches;

  std::string_view kind() const override { return "sum"; }
  NormRoles norm_roles() const override;
  void declare(TensorDeclarer& tensors) const override;
  void list(BlockSettings& settings) const override;
  int64_t most_parts() const override;
  void widen(Workload& workload, int parts) const override;
  std::unique_ptr<Body> build(Assembly& assembly, int layer) const override;
};

}  // namespace tiercel
