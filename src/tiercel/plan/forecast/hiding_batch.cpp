#include "tiercel/plan/forecast/hiding_batch.h"

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "tiercel/machine/simulator.h"
#include "tiercel/plan/forecast/advice.h"

namespace tiercel {
namespace {

/// Traffic counts as hidden when the processor waits for no more than this part of a step.
constexpr double kMostWaitingShare = 1.0 / 3;
/// The batch doubles until the processor waits for this part.
constexpr double kWantedWaitingShare = 0.2;
/// When twice the batch gains less, the traffic that is left grows with it.
constexpr double kLeastGain = 1.05;
constexpr int kMostBatches = 5;
/// Larger ones would take too long to plan, just for advice.
constexpr std::array<int64_t, 3> kTriedGroups{1, 4, 16};
constexpr double kLargestLeap = 1 << 16;

double waiting_share_of(const StepCost& cost) { return 1 - cost.busy_seconds / cost.seconds; }

/// Costs a job with ever larger batches. It searches for a group only while the choice may change.
class BatchCoster {
 public:
  BatchCoster(const PlannedJob& job, const EstimateOptions& options)
      : job_(job), options_{options.layers, options.start, {}} {}

  StepCost as_planned() const {
    return cost_of(job_.shape.batch_rows, job_.pins.pinned_to(job_.plan.recipe.batching()));
  }

  StepCost with_rows(int64_t rows) {
    if (settled_) return cost_of(rows, *settled_);
    StepCost best;
    for (const Pins& pins : choices_for(rows)) {
      const StepCost cost = cost_of(rows, pins);
      if (cost.weighted_seconds >= best.weighted_seconds) continue;
      best = cost;
      settled_ = pins.group == kWholeStep ? std::nullopt : std::optional(pins);
    }
    return best;
  }

 private:
  std::vector<Pins> choices_for(int64_t rows) const {
    if (job_.pins.group) return {job_.pins};
    const int64_t own_rows = job_.shape.grid.batch_share(rows).size();
    const int64_t at_once = job_.pins.micro_batch_rows.value_or(
        std::max<int64_t>(1, micro_batch_tokens(job_.shape) / job_.shape.row_length));
    std::vector<Pins> choices;
    for (const int64_t group : kTriedGroups) {
      const bool is_whole = group * at_once >= own_rows;
      choices.emplace_back(job_.pins).group = is_whole ? kWholeStep : group;
      if (is_whole) break;
    }
    return choices;
  }

  StepCost cost_of(int64_t rows, const Pins& pins) const {
    JobShape shape = job_.shape;
    shape.batch_rows = rows;
    return estimate(shape, pins, job_.room, job_.machine, options_, *make_single_process()).cost;
  }

  const PlannedJob& job_;
  EstimateOptions options_;
  std::optional<Pins> settled_;  ///< Once several groups have beaten one.
};

}  // namespace

bool HidingBatch::hides() const { return waiting_share <= kMostWaitingShare; }

std::optional<HidingBatch> find_hiding_batch(const PlannedJob& job,
                                             const EstimateOptions& options) {
  const Duration planned = simulate(job.plan.schedules.step, job.machine);
  if (planned.bottleneck() == (job.shape.has_device ? Resource::gpu : Resource::cpu) ||
      planned.busy_seconds >= (1 - kMostWaitingShare) * planned.seconds) {
    return std::nullopt;
  }
  BatchCoster coster(job, options);
  const StepCost base = coster.as_planned();
  if (!base.fits()) return std::nullopt;
  // The update's traffic has only the forward pass to hide under, so no less than this will do.
  const double leap = std::min(2 * planned.seconds / planned.busy_seconds, kLargestLeap);
  auto times = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(leap)));
  HidingBatch best{job.shape.batch_rows, 1, 1 - planned.busy_seconds / planned.seconds};
  for (int tried = 0; tried < kMostBatches && best.waiting_share > kWantedWaitingShare;
       ++tried, times *= 2) {
    const int64_t rows = times * job.shape.batch_rows;
    const StepCost cost = coster.with_rows(rows);
    const double speedup = static_cast<double>(times) * base.seconds / cost.seconds;
    if (!cost.fits() || speedup < kLeastGain * best.speedup) break;
    best = {rows, speedup, waiting_share_of(cost)};
  }
  return best;
}

}  // namespace tiercel
