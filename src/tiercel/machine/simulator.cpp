#include "tiercel/machine/simulator.h"

#include <algorithm>
#include <limits>

#include "tiercel/core/activity.h"
#include "tiercel/core/interruption.h"

namespace tiercel {
namespace {

/// What a transfer costs beside its bytes, with many under way.
constexpr double kStorageLatencySeconds = 2e-5;
constexpr double kCopyLatencySeconds = 5e-6;
/// The scheduler leaves computation at least its turn on a core.
constexpr double kLeastHostSpeed = 0.25;

constexpr size_t kHost = index_of(Queue::host);
constexpr size_t kRead = index_of(Queue::read);
constexpr size_t kWrite = index_of(Queue::write);

using ByQueue = std::array<double, kQueueCount>;

Resource resource_of(Queue queue) {
  if (is_axis(queue)) return Resource::network;
  if (computes(queue)) return queue == Queue::host ? Resource::cpu : Resource::gpu;
  return queue > Queue::device ? Resource::gpu_link : Resource::storage;
}

double operation_seconds(const Operation& operation, const Grid& grid, const Machine& machine) {
  if (is_axis(operation.queue)) return machine.network.seconds(operation, grid);
  return (operation.queue == Queue::host ? machine.host : machine.device).seconds(operation);
}

class Player {
 public:
  Player(const Schedule& schedule, const Machine& machine)
      : schedule_(schedule), machine_(machine), grid_(schedule.program->grid()) {
    check_interruption();
    note_progress();
    for (const Axis axis : kAxes) {
      const RankGroup group = RankGroup::on(grid_, axis);
      host_load_[index_of(queue_of(axis))] = machine.network.link(group).host_load;
      crosses_hosts_[index_of(queue_of(axis))] = machine.network.crosses_hosts(group);
    }
    for (size_t queue = 0; queue < kQueueCount; ++queue) {
      result_.spans[queue].reserve(schedule.queues[queue].size());
    }
  }

  Simulation play() && {
    for (start_ready(); std::ranges::count(running_, true) > 0; start_ready()) finish_next();
    return std::move(result_);
  }

 private:
  /// How long an entry takes with its resource to itself.
  double seconds_alone(Queue queue, const Entry& entry) const {
    if (entry.operation != nullptr) return operation_seconds(*entry.operation, grid_, machine_);
    if (entry.bytes == 0) return 0;
    const auto bytes = static_cast<double>(entry.bytes);
    if (resource_of(queue) == Resource::gpu_link) {
      return kCopyLatencySeconds + bytes / machine_.copied_bytes_per_second;
    }
    const StorageRates& rates = machine_.storage.rates;
    return kStorageLatencySeconds + bytes / (queue == Queue::read ? rates.read_bytes_per_second
                                                                  : rates.write_bytes_per_second);
  }

  void start_ready() {
    for (size_t queue = 0; queue < kQueueCount; ++queue) {
      const std::vector<Entry>& entries = schedule_.queues[queue];
      const auto next = static_cast<size_t>(finished_[queue]);
      if (running_[queue] || next == entries.size()) continue;
      if (!has_reached(finished_, entries[next].after)) continue;
      running_[queue] = true;
      seconds_left_[queue] = seconds_alone(static_cast<Queue>(queue), entries[next]);
      if (queue == processor_) result_.busy_seconds += seconds_left_[queue];
      result_.spans[queue].push_back({.start = result_.seconds});
      // It has waited for the entry that has just finished.
      chains_[queue] = result_.critical_seconds;
    }
  }

  /// Of each running entry, as a part of its speed alone.
  ByQueue speeds() const {
    ByQueue speed{};
    speed.fill(1);
    const StorageRates& rates = machine_.storage.rates;
    double stored = running_[kRead] ? rates.read_bytes_per_second : 0;
    if (running_[kWrite]) stored += rates.write_bytes_per_second;
    if (running_[kRead] && running_[kWrite]) {
      const StorageRates in_turns =
          StorageRates::taking_turns(rates.read_bytes_per_second, rates.write_bytes_per_second);
      speed[kRead] = speed[kWrite] =
          std::min(1.0, rates.mixed_bytes_per_second / in_turns.mixed_bytes_per_second / 2);
      stored *= speed[kRead];
    }
    double load = stored * machine_.storage.host_seconds_per_byte;
    int remote = 0;
    for (size_t queue = index_of(Queue::x); queue < kQueueCount; ++queue) {
      if (!running_[queue]) continue;
      load += host_load_[queue];
      remote += crosses_hosts_[queue] ? 1 : 0;
    }
    for (size_t queue = index_of(Queue::x); queue < kQueueCount && remote > 1; ++queue) {
      if (crosses_hosts_[queue]) speed[queue] /= remote;
    }
    speed[kHost] = std::max(kLeastHostSpeed, 1 - load);
    return speed;
  }

  void finish_next() {
    const ByQueue speed = speeds();
    size_t first = 0;
    double elapsed = std::numeric_limits<double>::max();
    for (size_t queue = 0; queue < kQueueCount; ++queue) {
      if (!running_[queue] || seconds_left_[queue] / speed[queue] > elapsed) continue;
      first = queue;
      elapsed = std::max(0.0, seconds_left_[queue] / speed[queue]);
    }
    TIERCEL_ASSERT(running_[first]);
    for (size_t queue = 0; queue < kQueueCount; ++queue) {
      seconds_left_[queue] -= elapsed * speed[queue];
    }
    Span& span = result_.spans[first].back();
    span.end = result_.seconds += elapsed;
    result_.critical_seconds = chains_[first];
    result_.critical_seconds[static_cast<size_t>(resource_of(static_cast<Queue>(first)))] +=
        span.end - span.start;
    running_[first] = false;
    ++finished_[first];
  }

  const Schedule& schedule_;
  const Machine& machine_;
  Grid grid_;
  size_t processor_ = index_of(schedule_.program->has_device() ? Queue::device : Queue::host);
  ByQueue host_load_{};
  std::array<bool, kQueueCount> crosses_hosts_{};

  Frontier finished_{};
  std::array<bool, kQueueCount> running_{};
  ByQueue seconds_left_{};  ///< Of the entry that each queue is running, were it alone.
  std::array<SecondsByResource, kQueueCount> chains_{};  ///< Up to the start of that entry.
  Simulation result_;
};

}  // namespace

Resource Duration::bottleneck() const {
  return static_cast<Resource>(std::ranges::max_element(critical_seconds) -
                               critical_seconds.begin());
}

double Simulation::storage_seconds() const {
  std::vector<Span> transfers = spans[kRead];
  transfers.insert(transfers.end(), spans[kWrite].begin(), spans[kWrite].end());
  return covered_seconds(std::move(transfers));
}

Simulation simulate(const Schedule& schedule, const Machine& machine) {
  return Player(schedule, machine).play();
}

Duration simulate(const StepSchedules& step, const Machine& machine) {
  Duration total;
  const auto add = [&](const StepSchedules::Part& part) {
    const Simulation once = Player(part.schedule, machine).play();
    const auto runs = static_cast<double>(part.runs);
    total.seconds += runs * once.seconds;
    total.busy_seconds += runs * once.busy_seconds;
    for (size_t resource = 0; resource < kResourceNames.size(); ++resource) {
      total.critical_seconds[resource] += runs * once.critical_seconds[resource];
    }
  };
  for (const StepSchedules::Part& part : step.preludes) add(part);
  for (const StepSchedules::Part& part : step.parts) add(part);
  return total;
}

double least_seconds(const Program& program, const Machine& machine) {
  ByQueue work{};
  for (const Operation& operation : program.operations()) {
    work[index_of(operation.queue)] += static_cast<double>(program.runs_of(operation)) *
                                       operation_seconds(operation, program.grid(), machine);
  }
  return std::ranges::max(work);
}

double covered_seconds(std::vector<Span> spans) {
  std::ranges::sort(spans, {}, &Span::start);
  double covered = 0;
  double reached = std::numeric_limits<double>::lowest();
  for (const Span& span : spans) {
    covered += std::max(0.0, span.end - std::max(span.start, reached));
    reached = std::max(reached, span.end);
  }
  return covered;
}

}  // namespace tiercel
