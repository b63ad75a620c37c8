#include "tiercel/engine/run/router_metrics.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "tiercel/backend/expert_operations.h"

namespace tiercel {

double balance_factor(const RouterCount& routers, int64_t tokens) {
  const auto routed = static_cast<double>(routers.layers * tokens);
  return static_cast<double>(routers.experts) / (routed * routed);
}

RouterMetrics router_metrics(const RouterCount& routers, int64_t tokens,
                             std::span<const float> tallies) {
  const int64_t experts = routers.experts;
  std::vector<double> loads(experts);
  std::vector<double> probabilities(experts);
  RouterMetrics metrics;
  for (int64_t layer = 0; layer < routers.layers; ++layer) {
    const auto of = [&](Tally tally) {
      return tallies.subspan((layer * kTallies + tally) * experts, experts);
    };
    for (int64_t expert = 0; expert < experts; ++expert) {
      loads[expert] += of(kTallyLargest)[expert];
      probabilities[expert] += of(kTallyProbability)[expert];
    }
    const std::span chosen = of(kTallyChosen);
    const double mean = std::accumulate(chosen.begin(), chosen.end(), 0.0) / experts;
    metrics.busiest += std::ranges::max(chosen) / mean;
    metrics.unused += static_cast<double>(std::ranges::count(chosen, 0.0F));
  }
  metrics.loss = balance_factor(routers, tokens) *
                 std::inner_product(loads.begin(), loads.end(), probabilities.begin(), 0.0);
  metrics.busiest /= static_cast<double>(routers.layers);
  metrics.unused /= static_cast<double>(routers.layers * experts);
  return metrics;
}

}  // namespace tiercel
