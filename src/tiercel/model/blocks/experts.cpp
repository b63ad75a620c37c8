#include "tiercel/model/blocks/experts.h"

#include <algorithm>

#include "tiercel/backend/backend.h"
#include "tiercel/model/block_settings.h"
#include "tiercel/model/tensor_declarer.h"

namespace tiercel {

NormRoles ExpertsConfig::norm_roles() const {
  return {Role("experts_norm"), Role("experts_output_norm")};
}

void ExpertsConfig::declare(TensorDeclarer& tensors) const {
  const int64_t hidden = tensors.hidden();
  if (router.norm) tensors.attribute(kRouterNorm, router.norm->module, hidden, {.size = 1});
  tensors.projection(kRouter, {router.projection.module}, {count, hidden},
                     Adaptation::low_rank_if_named);
  if (router.projection.bias) {
    tensors.add({.id = {.role = kRouter, .bias = true},
                 .shape = {count, 1},
                 .is_vector = true,
                 .initial = tensors.usual_values(),  // Unlike other biases, as in gpt-oss.
                 .module = std::string(router.projection.module)});
  }
  if (!router.selection_bias.empty()) {
    tensors.attribute(kSelectionBias, router.selection_bias, count, {});
  }
  if (!router.expert_scales.empty()) {
    tensors.attribute(kExpertScales, router.expert_scales, count, {.size = 1});
  }
  if (shared) shared->declare(tensors);
  if (!shared_gate.module.empty()) tensors.projection(kSharedGate, shared_gate, {1, hidden});
  if (norm) tensors.norm(kExpertInputNorm, *norm, hidden);
  tensors.experts(kExpertGate, gate, {width, hidden}, count, chosen);
  tensors.experts(kExpertUp, up, {width, hidden}, count, chosen);
  tensors.experts(kExpertDown, down, {hidden, width}, count, chosen);
}

void ExpertsConfig::list(BlockSettings& settings) const {
  const RoutingRule& rule = router.rule;
  settings.structure("experts", fmt::format("{}/{}x{}", chosen, count, width));
  settings.structure("activation", static_cast<int>(activation));
  if (clamping)
    settings.structure("clamping", fmt::format("{},{}", clamping.limit, clamping.slope));
  settings.structure(
      "routing",
      fmt::format("{}{},{}/{}", rule.scores == ScoreKind::softmax ? "softmax" : "sigmoid",
                  rule.renormalize ? ",renormalized" : "", rule.chosen_groups, rule.groups));
  settings.constant("routing_scale", rule.scale);
  if (router.norm) settings.norm(*router.norm);
  if (norm) settings.norm(*norm);
  if (shared) shared->list(settings);
}

int64_t ExpertsConfig::most_parts() const {
  return shared ? std::min(width, shared->most_parts()) : width;
}

void ExpertsConfig::widen(Workload& workload, int parts) const {
  workload.widest_row = std::max({workload.widest_row, 2 * width, kTallies * count});
  if (shared) shared->widen(workload, parts);
}

}  // namespace tiercel
