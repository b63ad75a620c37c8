#pragma once

#include <array>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <vector>

#include "tiercel/schedule/executor/step_cutter.h"
#include "tiercel/schedule/schedule.h"

namespace tiercel {

using Clock = std::chrono::steady_clock;

/// When an entry ran.
struct Interval {
  Clock::time_point start;
  Clock::time_point end;
};

/// By queue and entry.
using Timeline = std::array<std::vector<Interval>, kQueueCount>;

/// How far a schedule has got: what the executor's threads share, under one mutex.
struct RunState {
  std::mutex mutex;
  std::condition_variable changed;
  const Schedule* schedule = nullptr;
  StepCutter* cutter = nullptr;  ///< If the schedule may be cut short.
  Timeline timeline;
  Frontier started{};
  Frontier finished{};
  bool stopped = false;  ///< Nothing more may start.
  std::exception_ptr error;
  /// Starts the host's transfers that have become ready. It may unlock for a while.
  std::function<void(std::unique_lock<std::mutex>&)> start_ready;

  /// Keeps the first error.
  void fail(const std::exception_ptr& cause) {
    if (!stopped) error = cause;
    stopped = true;
    changed.notify_all();
  }

  /// Whether an operation is left out.
  bool skips(const Operation& operation) const {
    return operation.is_idle() ||
           (cutter != nullptr && cutter->is_cut() && StepCutter::can_spare(operation));
  }

  /// The entry that a queue starts next, or null.
  const Entry* head(size_t queue) const {
    const std::vector<Entry>& entries = schedule->queues[queue];
    return started[queue] < std::ssize(entries) ? &entries[started[queue]] : nullptr;
  }
};

/// The tensors of an entry's operands, in the arena of its tier.
inline void resolve_operands(const Schedule& schedule, const Entry& entry, std::byte* arena,
                             std::vector<Tensor>& tensors) {
  tensors.clear();
  const int64_t* offset = &schedule.offsets[entry.first_offset];
  for (const Operand& operand : entry.operation->operands) {
    tensors.push_back(operand.value ? operand.value.at(arena + *offset) : Tensor{});
    ++offset;
  }
}

inline Collective collective_of(const Operation& operation, const std::vector<Tensor>& tensors) {
  return {operation.collective, axis_of(operation.queue), tensors[0], tensors[1],
          tensors[2],           operation.work.name};
}

}  // namespace tiercel
