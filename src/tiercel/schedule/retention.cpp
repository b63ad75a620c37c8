#include "tiercel/schedule/retention.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <tuple>

#include "tiercel/core/interruption.h"
#include "tiercel/schedule/memory_profile.h"

namespace tiercel {
namespace {

/// Below this, a transfer costs more in latency than in bytes.
constexpr int64_t kSmallChunkBytes = int64_t{64} * 1024;
/// A transfer that nothing hides counts as so many more.
constexpr double kExposedTransfers = 2;

/// Some gaps of one chunk that are kept all together or not at all.
struct Candidate {
  ChunkId chunk = 0;
  Range gaps;
  std::tuple<int, double, double> rank;  ///< Lower goes first.
};

/// Whether a gap lies within one stage's work, or between neighbours.
bool is_near(const ChunkUsage& chunk, size_t gap) {
  return chunk.visits[gap].first_stage - chunk.visits[gap - 1].last_stage <= 1;
}

/// An order in which any prefix is spread evenly over the chunks, and so over the layers.
double spread(ChunkId chunk) { return std::fmod(chunk * std::numbers::phi, 1.0); }

class Chooser {
 public:
  Chooser(const Usage& usage, Saving saving)
      : usage_(usage), saving_(saving), profile_(usage.duration) {
    for (const ChunkUsage& chunk : usage.chunks) {
      retention_.emplace_back(chunk.gap_count(), false);
      for (const Visit& visit : chunk.visits) profile_.add(visit.time, chunk.bytes);
    }
  }

  Retention choose(int64_t capacity_bytes, const std::vector<bool>* homes) && {
    std::vector<Candidate> candidates;
    for (ChunkId id = 0; id < static_cast<ChunkId>(usage_.chunks.size()); ++id) {
      const ChunkUsage& chunk = usage_.chunks[id];
      for (size_t gap = 1; gap < chunk.visits.size(); ++gap) {
        const bool undisturbed = chunk.below_within(usage_.gap_time(chunk, gap)).empty();
        if (chunk.needed_across(gap) && undisturbed) candidates.push_back(between_visits(id, gap));
      }
      if (!chunk.is_state() || !chunk.used_below.empty()) continue;
      if (homes == nullptr) {
        if (!chunk.visits.empty()) candidates.push_back(home(id));
      } else if ((*homes)[id]) {
        keep(home(id));
      }
    }
    std::ranges::stable_sort(candidates, {}, &Candidate::rank);
    for (const Candidate& candidate : candidates) {
      check_interruption();
      if (may_keep(candidate) && fits(candidate, capacity_bytes)) keep(candidate);
    }
    return std::move(retention_);
  }

 private:
  bool may_keep(const Candidate& candidate) const {
    return saving_ != Saving::activation_traffic || !usage_.chunks[candidate.chunk].is_state() ||
           std::get<0>(candidate.rank) < 2;
  }

  /// Keeping a running sum across this gap saves nothing. The first group needs only what it held
  /// before, and the others skip the update.
  bool follows_update(const ChunkUsage& chunk, size_t gap) const {
    return usage_.has_groups && chunk.kind == ChunkKind::gradients && gap == 1 &&
           !is_near(chunk, gap);
  }

  /// One group ends before the next begins, so nothing hides the transfers of the embedding.
  bool opens_or_closes_groups(const ChunkUsage& chunk) const {
    return usage_.has_groups && chunk.used_share == 1 && !chunk.visits.empty() &&
           (chunk.kind == ChunkKind::weights ? chunk.visits.front().first_stage <= 1
                                             : chunk.visits.back().last_stage == usage_.last_stage);
  }

  Candidate between_visits(ChunkId id, size_t gap) const {
    const ChunkUsage& chunk = usage_.chunks[id];
    const Range gaps = Range{0, 1}.shifted(static_cast<int64_t>(gap));
    if (is_near(chunk, gap)) {
      const double transfers = chunk.visits[gap - 1].last_write >= 0 ? 2 : 1;
      const auto duration = static_cast<double>(usage_.gap_time(chunk, gap).size());
      return {id, gaps, {0, duration / transfers, 0}};
    }
    // State on storage is written once a step anyway; an activation is written for this gap alone.
    const double share = follows_update(chunk, gap) ? 0 : chunk.used_share;
    return chunk.is_state() ? ranked(id, gaps, share, 0) : ranked(id, gaps, 2 * share, share);
  }

  Candidate home(ChunkId id) const {
    const ChunkUsage& chunk = usage_.chunks[id];
    const bool changes =
        std::ranges::any_of(chunk.visits, [](const Visit& visit) { return visit.last_write >= 0; });
    const double writes = changes ? usage_.write_cost * chunk.changed_share : 0;
    double transfers = chunk.used_share + writes;
    for (size_t gap = 1; gap < chunk.visits.size(); ++gap) {
      if (chunk.needed_across(gap) && !follows_update(chunk, gap) && !is_near(chunk, gap))
        transfers += chunk.used_share;
    }
    if (opens_or_closes_groups(chunk)) transfers += kExposedTransfers;
    const double forward_transfers =
        chunk.used_share + (chunk.kind == ChunkKind::gradients ? 0 : writes);
    return ranked(id, {0, static_cast<int64_t>(chunk.gap_count())}, transfers, forward_transfers);
  }

  /// Long gaps nearly all span the peak of memory, so what counts is the saving for each byte, in
  /// the average group.
  Candidate ranked(ChunkId id, Range gaps, double transfers, double forward_transfers) const {
    Candidate candidate{id, gaps, {}};
    int64_t duration = 0;
    for_each_open_gap(candidate, [&](size_t /*gap*/, Range time) { duration += time.size(); });
    const int tier = usage_.chunks[id].bytes <= kSmallChunkBytes ? 1 : 2;
    if (saving_ == Saving::forward_traffic) {
      candidate.rank = {tier, -(4 * forward_transfers + transfers), spread(id)};
    } else {
      // Of equal savings, those that hold memory for less of the step go first.
      const int64_t eighths = 8 * duration / (usage_.duration + 1);
      candidate.rank = {tier, -transfers, static_cast<double>(eighths) + spread(id)};
    }
    return candidate;
  }

  template <typename Visitor>
  void for_each_open_gap(const Candidate& candidate, Visitor visitor) const {
    const ChunkUsage& chunk = usage_.chunks[candidate.chunk];
    for (auto gap = candidate.gaps.begin; gap < candidate.gaps.end; ++gap) {
      if (chunk.needed_across(gap) && !retention_[candidate.chunk][gap]) {
        visitor(gap, usage_.gap_time(chunk, gap));
      }
    }
  }

  bool fits(const Candidate& candidate, int64_t capacity_bytes) const {
    int64_t peak = 0;
    for_each_open_gap(candidate, [&](size_t /*gap*/, Range time) {
      peak = std::max(peak, profile_.peak(time) + usage_.chunks[candidate.chunk].bytes);
    });
    return peak <= capacity_bytes;
  }

  void keep(const Candidate& candidate) {
    for_each_open_gap(candidate, [&](size_t gap, Range time) {
      profile_.add(time, usage_.chunks[candidate.chunk].bytes);
      retention_[candidate.chunk][gap] = true;
    });
  }

  const Usage& usage_;
  Saving saving_;
  MemoryProfile profile_;
  Retention retention_;
};

}  // namespace

int64_t working_set_bytes(const Usage& usage) {
  std::vector<int64_t> bytes(usage.duration + 1);
  for (const ChunkUsage& chunk : usage.chunks) {
    for (size_t i = 0; i < chunk.visits.size(); ++i) {
      const bool stays = i > 0 && chunk.needed_across(i) && is_near(chunk, i);
      bytes[stays ? chunk.visits[i - 1].time.end : chunk.visits[i].time.begin] += chunk.bytes;
      bytes[chunk.visits[i].time.end] -= chunk.bytes;
    }
  }
  std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
  return std::ranges::max(bytes);
}

Retention choose_retention(const Usage& usage, int64_t capacity_bytes, Saving saving,
                           const std::vector<bool>* homes) {
  return Chooser(usage, saving).choose(capacity_bytes, homes);
}

}  // namespace tiercel
