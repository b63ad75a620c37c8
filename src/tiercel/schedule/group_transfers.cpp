#include "tiercel/schedule/group_transfers.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <set>
#include <utility>

#include "tiercel/program/selection.h"

namespace tiercel {
namespace {

/// Each lies below the next.
enum Level : uint8_t { kOnStorage, kOnHost, kOnDevice };
using ByLevel = std::array<bool, 3>;

/// What happens around one operation, in the order of a schedule.
enum class Moment : uint8_t { host_arrival, device_arrival, operation, download, write };

struct Happening {
  int64_t time = 0;
  Moment moment = Moment::operation;
  Level level = kOnHost;
  Stay* stay = nullptr;  ///< Null for an operation.

  bool is_arrival() const { return moment < Moment::operation; }
};

std::vector<Happening> happenings_of(const Program& program, const std::vector<bool>& runs,
                                     Placement& host, Placement& device) {
  std::vector<Happening> all;
  const auto add_stays = [&](Placement& placement, Level level, Moment arrival, Moment write_back) {
    for (Stay& stay : placement.stays) {
      all.push_back({stay.time.begin, arrival, level, &stay});
      if (stay.written_back()) all.push_back({stay.last_write, write_back, level, &stay});
    }
  };
  add_stays(host, kOnHost, Moment::host_arrival, Moment::write);
  add_stays(device, kOnDevice, Moment::device_arrival, Moment::download);
  for (int64_t time = 0; const Operation& operation : program.operations()) {
    const Level level = program.is_stream(operation.queue) ? kOnDevice : kOnHost;
    if (runs[time]) all.push_back({time, Moment::operation, level});
    ++time;
  }
  std::ranges::sort(all, {}, [](const Happening& one) { return std::pair(one.time, one.moment); });
  return all;
}

/// Forwards: a copy that nothing has changed need not be written back.
void drop_unchanged(const Program& program, const std::vector<Happening>& happenings) {
  std::vector<ByLevel> changed(program.chunks().size());
  for (const Happening& now : happenings) {
    if (now.stay == nullptr) {
      for (const auto& [value, access] : program.operations()[now.time].operands) {
        if (value && access != Access::read) changed[value.chunk][now.level] = true;
      }
      continue;
    }
    ByLevel& copies = changed[now.stay->chunk];
    if (now.is_arrival()) {
      copies[now.level] = false;
    } else if (copies[now.level]) {
      copies[now.level - 1] = true;
    } else {
      now.stay->last_write = -1;
    }
  }
}

/// The copies that later groups or steps depend on.
std::vector<ByLevel> needed_at_end(const Program& program, GroupRole role, const Placement& host,
                                   const Placement& device) {
  std::vector<ByLevel> needed(program.chunks().size());
  for (ChunkId id = 0; id < std::ssize(needed); ++id) {
    const Chunk& chunk = program.chunks()[id];
    if (chunk.kind == ChunkKind::activations || (chunk.carried && role.last)) continue;
    const Level below_device = host.is_home_of(id) ? kOnHost : kOnStorage;
    needed[id][device.is_home_of(id) ? kOnDevice : below_device] = true;
  }
  return needed;
}

void note_needs(const Operation& operation, Level level, std::vector<ByLevel>& needed) {
  for (const auto& [value, access] : operation.operands) {
    if (value && access == Access::overwrite) needed[value.chunk][level] = false;
  }
  for (const auto& [value, access] : operation.operands) {
    if (value && access != Access::overwrite) needed[value.chunk][level] = true;
  }
}

/// Backwards: a copy that nothing will read need not be made.
void drop_unread(const Program& program, const std::vector<Happening>& happenings,
                 std::vector<ByLevel> needed) {
  for (const Happening& now : std::views::reverse(happenings)) {
    if (now.stay == nullptr) {
      note_needs(program.operations()[now.time], now.level, needed);
      continue;
    }
    Stay& stay = *now.stay;
    bool& here = needed[stay.chunk][now.level];
    bool& below = needed[stay.chunk][now.level - 1];
    if (now.is_arrival()) {
      if (!stay.written_back()) stay.needed_later &= below;
      stay.fetched &= std::exchange(here, false);
      below |= stay.fetched;
    } else if (stay.written_back()) {
      stay.needed_later = std::exchange(below, false);
      here |= stay.needed_later;
    }
  }
}

}  // namespace

std::vector<bool> running_operations(const Program& program, GroupRole role, const Placement& host,
                                     const Placement& device) {
  std::vector<bool> runs;
  runs.reserve(program.operations().size());
  for (const Operation& operation : program.operations()) {
    runs.push_back(role.runs(operation.turn, operation.phase));
  }
  if (program.selections().empty()) return runs;
  std::set<const Selection*> fetched;
  for (const Placement* placement : {&host, &device}) {
    for (const Stay& stay : placement->stays) {
      const SelectedParts* selected = program.chunks()[stay.chunk].selected;
      if (stay.fetched && selected != nullptr) fetched.insert(&selected->selection);
    }
  }
  for (const auto& selection : program.selections()) {
    if (fetched.contains(selection.get())) continue;
    std::fill_n(runs.begin() + selection->deciding.begin, selection->deciding.size(), false);
  }
  return runs;
}

void drop_idle_transfers(const Program& program, GroupRole role, const std::vector<bool>& runs,
                         Placement& host, Placement& device) {
  const std::vector<Happening> happenings = happenings_of(program, runs, host, device);
  drop_unchanged(program, happenings);
  drop_unread(program, happenings, needed_at_end(program, role, host, device));
}

}  // namespace tiercel
