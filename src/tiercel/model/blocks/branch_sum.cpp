#include "tiercel/model/blocks/branch_sum.h"

#include <algorithm>
#include <limits>

#include "tiercel/model/block_settings.h"
#include "tiercel/model/blocks/branch.h"
#include "tiercel/model/parts/elementwise.h"
#include "tiercel/model/tensor_declarer.h"

namespace tiercel {
namespace {

class BranchSum final : public Body {
 public:
  BranchSum(Assembly& assembly, const BranchSumConfig& config, int layer) {
    for (const BlockConfig& branch : config.branches)
      branches_.emplace_back(assembly, branch, layer);
  }

  void prepare(const Pass& pass, const MicroBatch& batch, Value x, std::any& kept) const override {
    auto& saved = started<Saved>(kept);
    // Each branch's backward pass computes what that has forgotten.
    if (saved.sum) return;
    saved.branches.resize(branches_.size());
    saved.sum = zeros_like(pass.program, x);
    for (size_t i = 0; i < branches_.size(); ++i) {
      saved.sum = branches_[i].forward(pass, batch, x, saved.sum, saved.branches[i]);
    }
  }

  Value output(const Pass& pass, const std::any& kept, Value residual) const override {
    TIERCEL_ASSERT(!residual);
    return pass.program.converted(std::any_cast<const Saved&>(kept).sum, pass.dtype);
  }

  void forget_cheap(std::any& kept) const override {
    auto& saved = std::any_cast<Saved&>(kept);
    for (size_t i = 0; i < branches_.size(); ++i) branches_[i].forget_cheap(saved.branches[i]);
  }

  Value backward(const Pass& pass, const MicroBatch& batch, Value x, const std::any& kept,
                 Value dy) const override {
    const Value dx = zeros_like(pass.program, x);
    for (size_t i = 0; i < branches_.size(); ++i) {
      Branch::Saved saved = std::any_cast<const Saved&>(kept).branches[i];
      const Value dnormalized = branches_[i].backward_to_norm(pass, batch, x, saved, dy);
      branches_[i].add_input_gradient(pass, batch, x, saved, dnormalized, dx);
    }
    return dx;
  }

 private:
  struct Saved {
    std::vector<Branch::Saved> branches;
    Value sum;
  };

  static Value zeros_like(Program& program, Value x) {
    const Value zeros = program.temporary_like(x, DType::f32, x.cols);
    program.zero(zeros);
    return zeros;
  }

  std::vector<Branch> branches_;
};

}  // namespace

NormRoles BranchSumConfig::norm_roles() const {
  return {Role("sum_norm"), Role("sum_output_norm")};
}

void BranchSumConfig::declare(TensorDeclarer& tensors) const {
  for (const BlockConfig& branch : branches) tensors.block(branch);
}

void BranchSumConfig::list(BlockSettings& settings) const {
  for (const BlockConfig& branch : branches) {
    settings.structure("branch", branch.body->kind());
    if (branch.norm_before) settings.norm(*branch.norm_before);
    branch.body->list(settings);
    if (branch.norm_after) settings.norm(*branch.norm_after);
    settings.scale("branch_scale", branch.scale);
  }
}

int64_t BranchSumConfig::most_parts() const {
  int64_t parts = std::numeric_limits<int64_t>::max();
  for (const BlockConfig& branch : branches) parts = std::min(parts, branch.body->most_parts());
  return parts;
}

void BranchSumConfig::widen(Workload& workload, int parts) const {
  for (const BlockConfig& branch : branches) branch.body->widen(workload, parts);
}

std::unique_ptr<Body> BranchSumConfig::build(Assembly& assembly, int layer) const {
  return std::make_unique<BranchSum>(assembly, *this, layer);
}

}  // namespace tiercel
