#include "tiercel/schedule/usage.h"

#include <algorithm>

#include "tiercel/core/pages.h"
#include "tiercel/program/selection.h"

namespace tiercel {
namespace {

/// The time until which each operation holds its chunks. A collective runs in the background, so
/// it holds them until computation first needs its result.
std::vector<int64_t> release_times(const Program& program) {
  const std::vector<Operation>& operations = program.operations();
  const auto duration = static_cast<int64_t>(operations.size());
  std::vector<int64_t> releases(operations.size());
  std::vector<int64_t> awaited_at(program.chunks().size(), duration);
  for (int64_t time = duration; time-- > 0;) {
    const Operation& operation = operations[time];
    const bool at_once = computes(operation.queue);
    const int64_t awaited = at_once ? time : awaited_at[operation.operands[1].value.chunk];
    releases[time] = at_once ? time + 1 : awaited;
    for (const Operand& operand : operation.operands) {
      if (operand.value) awaited_at[operand.value.chunk] = awaited;
    }
  }
  return releases;
}

/// Adds the touches of the operations that run on the device, or of the others.
void add_touches(const Program& program, bool on_device, std::vector<Touch>& touches) {
  const std::vector<int64_t> releases = release_times(program);
  for (int64_t time = 0; time < std::ssize(releases); ++time) {
    const Operation& operation = program.operations()[time];
    if (program.is_stream(operation.queue) != on_device) continue;
    for (const Operand& operand : operation.operands) {
      if (!operand.value) continue;
      const ChunkId chunk = operand.value.chunk;
      // In the groups after the first, what it has written is there from the start.
      const bool lasts = operation.turn == Turn::first && operand.access == Access::overwrite &&
                         program.chunks()[chunk].kind != ChunkKind::activations;
      touches.push_back({{time, releases[time]}, chunk, lasts ? Access::modify : operand.access});
    }
  }
}

void add_to_visits(std::vector<Visit>& visits, const Touch& touch, int32_t stage) {
  const int64_t time = touch.time.begin;
  if (visits.empty() || visits.back().time.end < time) {
    visits.push_back({.time = touch.time, .first_stage = stage});
  }
  Visit& visit = visits.back();
  visit.time.end = std::max(visit.time.end, touch.time.end);
  visit.last_stage = stage;
  if (visit.time.begin == time && touch.access != Access::overwrite) visit.needs_content = true;
  if (touch.access != Access::read) visit.last_write = time;
}

void add_shares(const Program& program, Usage& usage) {
  for (const Operation& operation : program.operations()) {
    const double share =
        static_cast<double>(program.runs_of(operation)) / static_cast<double>(program.groups());
    for (const Operand& operand : operation.operands) {
      if (!operand.value) continue;
      ChunkUsage& chunk = usage.chunks[operand.value.chunk];
      chunk.used_share = std::max(chunk.used_share, share);
      if (operand.access != Access::read)
        chunk.changed_share = std::max(chunk.changed_share, share);
    }
  }
}

void add_selections(const Program& program, Usage& usage) {
  for (size_t id = 0; id < usage.chunks.size(); ++id) {
    const SelectedParts* selected = program.chunks()[id].selected;
    if (selected == nullptr) continue;
    ChunkUsage& chunk = usage.chunks[id];
    chunk.used_share *= selected->selection.share;
    chunk.earliest_fetch = selected->selection.deciding.end;
    TIERCEL_ASSERT(chunk.visits.empty() || chunk.visits.front().time.begin >= chunk.earliest_fetch);
  }
}

/// Both lists are in the order of time.
Usage usage_of(const Program& program, const std::vector<Touch>& touches,
               const std::vector<Touch>& below) {
  Usage usage{.duration = std::ssize(program.operations()), .has_groups = program.groups() > 1};
  usage.chunks.reserve(program.chunks().size());
  for (const Chunk& chunk : program.chunks()) {
    usage.chunks.push_back({.kind = chunk.kind, .bytes = round_up(chunk.bytes, kPageBytes)});
  }
  if (usage.duration > 0) usage.last_stage = program.operations().back().stage;
  add_shares(program, usage);
  for (const Touch& touch : below) usage.chunks[touch.chunk].used_below.push_back(touch.time.begin);
  for (const Touch& touch : touches) {
    add_to_visits(usage.chunks[touch.chunk].visits, touch,
                  program.operations()[touch.time.begin].stage);
  }
  add_selections(program, usage);
  for (ChunkUsage& chunk : usage.chunks) {
    chunk.needed_at_end = chunk.is_state() && program.lifetime() != Lifetime::closing;
    if (chunk.visits.empty()) continue;
    if (!chunk.is_state() && chunk.below_within(usage.gap_time(chunk, 0)).empty()) {
      chunk.visits.front().needs_content = false;
    }
    for (const Visit& visit : chunk.visits) TIERCEL_ASSERT(chunk.below_within(visit.time).empty());
  }
  return usage;
}

}  // namespace

Range ChunkUsage::below_within(Range time) const {
  const auto first = std::ranges::lower_bound(used_below, time.begin);
  const auto last = std::ranges::lower_bound(used_below, time.end);
  return first == last ? Range{} : Range{*first, *(last - 1) + 1};
}

Usage Usage::on_device(const Program& program) {
  std::vector<Touch> touches;
  std::vector<Touch> below;
  add_touches(program, true, touches);
  add_touches(program, false, below);
  return usage_of(program, touches, below);
}

Usage Usage::on_host(const Program& program, const std::vector<Touch>& copies) {
  std::vector<Touch> touches = copies;
  add_touches(program, false, touches);
  std::ranges::stable_sort(touches, {}, [](const Touch& touch) { return touch.time.begin; });
  Usage usage = usage_of(program, touches, {});
  // A sum on storage is written by every group, and wears it. The weights are only read.
  if (usage.has_groups) usage.write_cost = 2;
  return usage;
}

}  // namespace tiercel
