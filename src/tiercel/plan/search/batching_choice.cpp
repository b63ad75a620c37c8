#include "tiercel/plan/search/batching_choice.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "tiercel/comm/agreement.h"
#include "tiercel/passes/census_program.h"
#include "tiercel/plan/search/estimate.h"

namespace tiercel {
namespace {

/// A group hides the transfers if no larger one is faster by this factor.
constexpr double kNearlyAsFast = 1.02;
/// Batching changes rounding, so what sizes suggest stays unless another is clearly faster.
constexpr double kClearBatchingWin = 1.04;
/// Groups stop doubling when so many in a row have gained nothing.
constexpr int kPatience = 2;
/// A miniature that is slower by this factor is not worth placing in full.
constexpr double kHopeless = 1.1;
constexpr Effort kEffortForAnotherGroup{.descending = 20'000};

/// Whether a step has so few rows that one group is the usual thing.
bool has_few_rows(const TrainingJob& job) { return job.largest_layout({}).rows <= kUsualGroupRows; }

/// One group needs no census, and no room for sums, which ranks hold whole and not in shares.
bool gains_from_one_group(const TrainingJob& job) {
  return job.decoder.grid().ranks() > 1 || has_router_loss(job);
}

class BatchingChooser {
 public:
  BatchingChooser(const Planner& planner, const Arenas& arenas, const Machine& machine)
      : planner_(planner), arenas_(arenas), machine_(machine) {}

  Batching choose(const Batching& usual) && {
    const bool group_is_open = !planner_.pins().group;
    // All miniatures are alike, so that their errors are too.
    layers_ = planner_.layers_in_miniature(
        {usual.micro_batch_rows, group_is_open ? kLargestPlannedGroup : usual.group});
    Costed best = costed(usual, std::nullopt, EstimateOptions().effort);
    if (group_is_open) best = with_best_group(best);
    // A group that writes to storage may have a smaller one that does not.
    if ((best.batching.group == 1 || (best.stores && group_is_open)) &&
        best.batching.micro_batch_rows > planner_.micro_batch_rows().begin &&
        planner_.pins().group.value_or(1) == 1) {
      const Batching smaller = with_smaller_group(best).batching;
      if (smaller != best.batching) return smaller;
    }
    return with_best_micro_batch(best).batching;
  }

 private:
  struct Costed {
    Batching batching;
    Setting setting{};
    double seconds = std::numeric_limits<double>::infinity();
    bool stores = false;
  };

  Costed costed(const Batching& batching, const std::optional<Setting>& start,
                const Effort& effort) const {
    if (!planner_.fits(batching, arenas_)) return {batching};
    return estimated(batching, {layers_, start, effort});
  }

  /// A miniature misjudges whether activations fit, and one micro-batch is quick to place in full.
  Costed in_full(const Costed& miniature) const {
    if (!std::isfinite(miniature.seconds) || miniature.batching.group > 1) return miniature;
    return estimated(miniature.batching,
                     {JobShape::of(planner_.job()).layers(), miniature.setting, {}});
  }

  Costed estimated(const Batching& batching, const EstimateOptions& options) const {
    const Found found =
        estimate(JobShape::of(planner_.job()), planner_.pins().pinned_to(batching),
                 planner_.room_for(batching, arenas_), machine_, options, planner_.ranks());
    return {batching, found.setting, found.cost.weighted_seconds,
            on_any_rank(planner_.ranks(), found.cost.written_bytes > 0)};
  }

  /// Groups of 1, 2, 4 and so on, for as long as that pays.
  std::vector<Costed> doubled_groups(const Costed& usual) const {
    const int64_t rows = usual.batching.micro_batch_rows;
    const Batching whole = planner_.effective({rows});
    std::vector<Costed> tried;
    Costed best{.setting = usual.setting};
    const auto gains = [&](const Batching& batching) {
      if (std::ranges::count(tried, batching, &Costed::batching) > 0) return false;
      tried.push_back(batching == usual.batching
                          ? usual
                          : costed(batching, best.setting, kEffortForAnotherGroup));
      const bool gained = kNearlyAsFast * tried.back().seconds < best.seconds;
      if (tried.back().seconds < best.seconds) best = tried.back();
      return gained;
    };
    int idle = 0;
    for (int64_t group = 1; group <= kLargestPlannedGroup && idle < kPatience; group *= 2) {
      idle = gains(planner_.effective({rows, group})) ? 0 : idle + 1;
    }
    gains(usual.batching);
    const int64_t most =
        gains_from_one_group(planner_.job()) ? kLargestPlannedGroup : kUsualGroupRows;
    if (whole.group <= most) gains(whole);
    return tried;
  }

  Costed with_best_group(const Costed& usual) const {
    std::vector<Costed> tried = doubled_groups(usual);
    const double least = std::ranges::min(tried, {}, &Costed::seconds).seconds;
    if (!std::isfinite(least)) return usual;
    if (has_few_rows(planner_.job()) && usual.seconds <= kClearBatchingWin * least) return usual;
    std::erase_if(tried, [&](const Costed& one) { return one.seconds > kNearlyAsFast * least; });
    return std::ranges::min(tried, {}, [](const Costed& one) { return one.batching.group; });
  }

  /// Below one micro-batch, a group can shrink only with it. That may spare recomputation.
  Costed with_smaller_group(const Costed& miniature) const {
    std::optional<Costed> best;
    double least = 0;
    double to_beat = 0;
    for (int64_t rows = miniature.batching.micro_batch_rows / 2;
         rows >= planner_.micro_batch_rows().begin; rows /= 2) {
      const Costed rough = costed({rows, 1}, std::nullopt, kEffortForAnotherGroup);
      if (rough.seconds > kHopeless * miniature.seconds) break;
      if (!best) {
        best = in_full(miniature);
        least = best->seconds;
        to_beat = least / kClearBatchingWin;
      }
      const Costed smaller = in_full(rough);
      if (smaller.seconds >= least) break;
      least = smaller.seconds;
      if (least >= to_beat) continue;
      best = smaller;
      to_beat = least / kNearlyAsFast;
    }
    return best.value_or(miniature);
  }

  /// Tries twice and half the rows at once, in groups of as many rows as before.
  Costed with_best_micro_batch(const Costed& first) const {
    const int64_t rows = first.batching.micro_batch_rows;
    const int64_t group_rows = planner_.job().largest_layout(first.batching).rows;
    Costed best = first;
    double to_beat = first.seconds / kClearBatchingWin;
    for (const int64_t other :
         {std::min(2 * rows, planner_.micro_batch_rows().end - 1), rows / 2}) {
      if (other == rows || other < planner_.micro_batch_rows().begin) continue;
      const Batching batching = planner_.pins().batching(other, group_rows);
      const Costed tried = costed(planner_.effective(batching), first.setting, {});
      if (tried.seconds >= to_beat) continue;
      best = tried;
      to_beat = tried.seconds;
    }
    return best;
  }

  const Planner& planner_;
  const Arenas& arenas_;
  const Machine& machine_;
  int64_t layers_ = 0;
};

}  // namespace

std::optional<Batching> resident_batching(const Planner& planner, const Batching& usual,
                                          const Arenas& arenas) {
  const TrainingJob& job = planner.job();
  Batching batching = usual;
  if (!planner.pins().group && !has_few_rows(job)) {
    batching = planner.effective({usual.micro_batch_rows, 1});
    // Ranks also have collectives to hide, in the first group and the last.
    if (job.largest_layout(batching).groups > 1 && gains_from_one_group(job)) return std::nullopt;
  }
  return planner.spills(batching, arenas) ? std::nullopt : std::optional(batching);
}

Batching fastest_batching(const Planner& planner, const Batching& usual, const Arenas& arenas,
                          const Machine& machine) {
  const bool is_only_choice =
      planner.micro_batch_rows().size() == 1 &&
      (planner.pins().group || planner.effective({usual.micro_batch_rows}).group == 1);
  return is_only_choice ? usual : BatchingChooser(planner, arenas, machine).choose(usual);
}

}  // namespace tiercel
