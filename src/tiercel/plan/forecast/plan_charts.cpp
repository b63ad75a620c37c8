#include "tiercel/plan/forecast/plan_charts.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "tiercel/machine/simulator.h"
#include "tiercel/schedule/names.h"

namespace tiercel {
namespace {

constexpr int kTimelineSlices = 400;

struct ShownGroup {
  const Schedule& schedule;
  Simulation simulation;
  double start_seconds = 0;
};

const char* label_of(const Schedule& schedule, const Entry& entry) {
  if (entry.operation != nullptr)
    return kPhaseNames.at(static_cast<size_t>(entry.operation->phase));
  return kKindNames.at(static_cast<size_t>(schedule.program->chunks()[entry.chunk].kind));
}

/// For each equal slice of the time: what a queue mostly does, and how busy it is.
nlohmann::ordered_json track_json(const std::vector<ShownGroup>& groups, size_t queue,
                                  double seconds) {
  const double slice_seconds = seconds / kTimelineSlices;
  std::vector<std::map<std::string_view, double>> slices(kTimelineSlices);
  for (const auto& [schedule, simulation, start_seconds] : groups) {
    for (size_t i = 0; i < schedule.queues[queue].size(); ++i) {
      const double start = (start_seconds + simulation.spans[queue][i].start) / slice_seconds;
      const double end = (start_seconds + simulation.spans[queue][i].end) / slice_seconds;
      for (auto slice = static_cast<int>(start); slice < end && slice < kTimelineSlices; ++slice) {
        slices[slice][label_of(schedule, schedule.queues[queue][i])] +=
            std::min<double>(end, slice + 1) - std::max<double>(start, slice);
      }
    }
  }
  nlohmann::ordered_json track;
  for (const auto& slice : slices) {
    double busy = 0;
    std::pair<double, std::string_view> most;
    for (const auto& [label, share] : slice) {
      busy += share;
      most = std::max(most, {share, label});
    }
    track.push_back({most.second, std::round(100 * busy) / 100});
  }
  return track;
}

/// Rows of seconds and then bytes by kind.
nlohmann::ordered_json curve_json(const MemoryCurve& curve, const std::vector<ShownGroup>& groups) {
  auto rows = nlohmann::ordered_json::array();
  for (const auto& [schedule, simulation, start_seconds] : groups) {
    const std::vector<Operation>& operations = schedule.program->operations();
    const Queue computing = schedule.program->has_device() ? Queue::device : Queue::host;
    const std::vector<Entry>& entries = schedule.queue(computing);
    for (const auto& [operation, bytes] : curve) {
      const auto next = static_cast<size_t>(
          std::ranges::lower_bound(entries, &operations[operation], {}, &Entry::operation) -
          entries.begin());
      const double seconds = next < entries.size()
                                 ? simulation.spans[index_of(computing)][next].start
                                 : simulation.seconds;
      rows.push_back({start_seconds + seconds, bytes[0], bytes[1], bytes[2], bytes[3]});
    }
  }
  return rows;
}

}  // namespace

nlohmann::ordered_json charts_json(const RunSchedules& schedules, const Machine& machine) {
  std::vector<ShownGroup> groups;
  double seconds = 0;
  for (const auto& [schedule, runs] : schedules.step.parts) {
    groups.push_back({schedule, simulate(schedule, machine), seconds});
    seconds += groups.back().simulation.seconds;
  }
  auto timeline = nlohmann::ordered_json::object();
  for (size_t queue = 0; queue < kQueueCount; ++queue) {
    const auto works = [&](const ShownGroup& group) {
      return !group.schedule.queues[queue].empty();
    };
    if (std::ranges::any_of(groups, works))
      timeline[kQueueNames.at(queue)] = track_json(groups, queue, seconds);
  }
  return {{"seconds", seconds},
          {"timeline", timeline},
          {"memory", curve_json(schedules.host_curve, groups)},
          {"device_memory", curve_json(schedules.device_curve, groups)}};
}

}  // namespace tiercel
