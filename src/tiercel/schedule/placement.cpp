#include "tiercel/schedule/placement.h"

#include <algorithm>
#include <span>
#include <tuple>
#include <utility>

#include "tiercel/core/interruption.h"
#include "tiercel/schedule/addresses.h"

namespace tiercel {
namespace {

/// Lets `next` continue `stay`, with no trip to the tier below in between.
void extend(Stay& stay, const Stay& next) {
  stay.time.end = next.time.end;
  stay.bounds.end = next.bounds.end;
  stay.last_write = std::max(stay.last_write, next.last_write);
  stay.needed_later = next.needed_later;
}

std::vector<Stay> stays_of(const Usage& usage, const Retention& retention) {
  std::vector<Stay> stays;
  for (ChunkId id = 0; id < static_cast<ChunkId>(usage.chunks.size()); ++id) {
    const ChunkUsage& chunk = usage.chunks[id];
    const std::vector<bool>& kept = retention[id];
    // State that this program leaves alone still takes up its home.
    const Range always{0, usage.duration};
    if (chunk.visits.empty() && kept[0])
      stays.push_back({.chunk = id, .time = always, .bounds = always});
    for (size_t i = 0; i < chunk.visits.size(); ++i) {
      const Visit& visit = chunk.visits[i];
      const Range below_before = chunk.below_within(usage.gap_time(chunk, i));
      const Range below_after = chunk.below_within(usage.gap_time(chunk, i + 1));
      Stay stay{
          .chunk = id,
          .time = visit.time,
          .bounds = {below_before.end, below_after.empty() ? usage.duration : below_after.begin},
          .fetched = visit.needs_content && !kept[i],
          .last_write = visit.last_write,
          .needed_later = !below_after.empty() || (chunk.needed_across(i + 1) && !kept[i + 1])};
      if (stay.fetched) stay.bounds.begin = std::max(stay.bounds.begin, chunk.earliest_fetch);
      if (kept[i + 1]) stay.time.end = usage.gap_time(chunk, i + 1).end;
      if (kept[i] && i > 0) {
        extend(stays.back(), stay);
        continue;
      }
      if (kept[i]) stay.time.begin = 0;
      stays.push_back(stay);
    }
  }
  return stays;
}

/// Moves each of `times`, which are sorted, as far towards `limit` as keeps the bytes of those
/// that have moved past any one time within the window.
void slide(const std::vector<std::pair<int64_t*, int64_t>>& times_and_bytes, int64_t window_bytes,
           int64_t limit) {
  std::vector<int64_t> original;
  size_t oldest = 0;
  int64_t bytes_in_window = 0;
  for (const auto& [time, bytes] : times_and_bytes) {
    original.push_back(*time);
    for (bytes_in_window += bytes; bytes_in_window > window_bytes; ++oldest) {
      bytes_in_window -= times_and_bytes[oldest].second;
    }
    *time = oldest == 0 ? limit : original[oldest - 1];
  }
}

/// Starts fetched stays early and ends written ones late, so that transfers run under computation.
void open_windows(const Usage& usage, int64_t window_bytes, std::vector<Stay>& stays) {
  std::vector<std::pair<int64_t*, int64_t>> begins;
  std::vector<std::pair<int64_t*, int64_t>> ends;
  for (Stay& stay : stays) {
    const int64_t bytes = usage.chunks[stay.chunk].bytes;
    if (stay.fetched) begins.emplace_back(&stay.time.begin, bytes);
    if (stay.written_back()) ends.emplace_back(&stay.time.end, bytes);
  }
  std::ranges::stable_sort(begins, {}, [](const auto& entry) { return *entry.first; });
  std::ranges::stable_sort(ends, {}, [](const auto& entry) { return -*entry.first; });
  slide(begins, window_bytes, 0);
  slide(ends, window_bytes, usage.duration);
  for (Stay& stay : stays) stay.time = stay.time.intersect(stay.bounds);
}

/// A chunk that is still in memory when it is wanted again is neither written nor read.
void merge_overlapping(std::vector<Stay>& stays) {
  size_t count = 0;
  for (size_t next = 0; next < stays.size(); ++next) {
    stays[count++] = stays[next];
    for (; count > 1; --count) {
      Stay& before = stays[count - 2];
      const Stay& last = stays[count - 1];
      if (before.chunk != last.chunk || before.time.end < last.time.begin) break;
      const int64_t end = std::max(before.time.end, last.time.end);
      extend(before, last);
      before.time.end = end;
    }
  }
  stays.resize(count);
}

/// Stays that share an address: one alone, or all those of a chunk whose home is the arena.
struct Block {
  std::span<Stay> stays;
  int64_t bytes = 0;
  bool is_home = false;
  std::tuple<int, int64_t, int64_t> rank;  ///< Lower is placed first.
};

std::vector<Block> blocks_of(const Usage& usage, const std::vector<bool>& in_arena,
                             std::span<Stay> stays) {
  std::vector<Block> blocks;
  while (!stays.empty()) {
    const ChunkId id = stays.front().chunk;
    const ChunkUsage& chunk = usage.chunks[id];
    const bool is_home = chunk.is_state() && in_arena[id];
    size_t count = 1;
    while (is_home && count < stays.size() && stays[count].chunk == id) ++count;
    int64_t duration = 0;
    for (const Stay& stay : stays.first(count)) duration += stay.time.size();
    // Homes nest like a stack, which leaves one free stretch beside them for the rest.
    blocks.push_back(
        {stays.first(count), chunk.bytes, is_home,
         is_home ? std::tuple(0, -duration, int64_t{0}) : std::tuple(1, -chunk.bytes, -duration)});
    stays = stays.subspan(count);
  }
  std::ranges::stable_sort(blocks, {}, &Block::rank);
  return blocks;
}

/// The last time at which a stay begins before each one ends, in order. Any two stays that overlap
/// share one of these, and they are far fewer than the operations.
std::vector<int64_t> fullest_times(const Usage& usage, std::span<const Stay> stays) {
  std::vector<bool> begins(usage.duration + 1);
  std::vector<bool> ends(usage.duration + 1);
  for (const Stay& stay : stays) begins[stay.time.begin] = ends[stay.time.end] = true;
  std::vector<int64_t> times;
  int64_t latest = -1;
  for (int64_t time = 0; time <= usage.duration; ++time) {
    if (ends[time] && latest >= 0) times.push_back(std::exchange(latest, -1));
    if (begins[time]) latest = time;
  }
  return times;
}

void assign_addresses(const Usage& usage, const std::vector<bool>& in_arena, const Homes* homes,
                      Placement& placement) {
  const std::vector<int64_t> fullest = fullest_times(usage, placement.stays);
  const auto count_before = [&](int64_t time) -> int64_t {
    return std::ranges::lower_bound(fullest, time) - fullest.begin();
  };
  AddressSpace space(std::ssize(fullest));
  placement.homes.assign(in_arena.size(), kHomeBelow);
  std::vector<Range> times;
  for (const Block& block : blocks_of(usage, in_arena, placement.stays)) {
    check_interruption();
    const ChunkId id = block.stays.front().chunk;
    times.clear();
    for (const Stay& stay : block.stays) {
      times.push_back({count_before(stay.time.begin), count_before(stay.time.end)});
    }
    const int64_t offset =
        block.is_home && homes != nullptr ? (*homes)[id] : space.first_fit(times, block.bytes);
    for (Stay& stay : block.stays) stay.offset = offset;
    for (const Range time : times) space.take(time, {offset, offset + block.bytes});
    if (block.is_home) placement.homes[id] = offset;
    placement.arena_bytes = std::max(placement.arena_bytes, offset + block.bytes);
  }
}

}  // namespace

std::vector<Touch> Placement::transfers(bool groups_skip) const {
  std::vector<Touch> touches;
  for (const Stay& stay : stays) {
    if (stay.fetched)
      touches.push_back({Range{0, 1}.shifted(stay.time.begin), stay.chunk, Access::read});
    if (stay.written_back()) {
      touches.push_back({Range{0, 1}.shifted(stay.last_write), stay.chunk,
                         groups_skip && stay.fetched ? Access::modify : Access::overwrite});
    }
  }
  return touches;
}

Placement place(const Usage& usage, const PlacementPolicy& policy, const Homes* homes) {
  std::vector<bool> in_arena;
  if (homes != nullptr) {
    for (const int64_t home : *homes) in_arena.push_back(home != kHomeBelow);
  }
  const Retention retention = choose_retention(usage, policy.retained_bytes, policy.saving,
                                               homes != nullptr ? &in_arena : nullptr);
  for (size_t id = in_arena.size(); id < usage.chunks.size(); ++id) {
    if (!usage.chunks[id].is_state()) continue;
    in_arena.resize(id);
    in_arena.push_back(retention[id].back());
  }
  Placement placement{.stays = stays_of(usage, retention)};
  open_windows(usage, policy.window_bytes, placement.stays);
  merge_overlapping(placement.stays);
  assign_addresses(usage, in_arena, homes, placement);
  return placement;
}

}  // namespace tiercel
