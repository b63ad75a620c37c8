#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "tiercel/core/pages.h"
#include "tiercel/schedule/executor/hardware.h"
#include "tiercel/schedule/executor/state_sink.h"
#include "tiercel/schedule/executor/stream_feeder.h"
#include "tiercel/schedule/schedule.h"

namespace tiercel {

/// Runs schedules in the arenas that it owns. The calling thread does the host's computing. A
/// transfer or a collective is started by whichever thread finishes the last thing it waits for, so
/// none waits for computation to pause.
class Executor {
 public:
  /// Takes the part of the computation that is done. It may throw to stop the run.
  using Poll = std::function<void(double fraction)>;

  /// `timed` makes the timeline exact for a device too, at a small cost.
  Executor(const Hardware& hardware, const Arenas& arenas, bool timed);

  /// Returns when every entry has finished, and calls `poll` about ten times a second until then.
  /// If it throws, nothing is in flight any more, and the state is lost. `sink` serves the
  /// checkpoint queue, if the schedule has one. With a `cutter`, the failure of anything that
  /// it can spare cuts the schedule short, and is not thrown.
  void run(const Schedule& schedule, const Poll& poll, StateSink* sink = nullptr,
           StepCutter* cutter = nullptr);

  /// Of the last run.
  const Timeline& timeline() const { return state_.timeline; }

 private:
  /// Returns the frontier at which all of it has run.
  Frontier begin(const Schedule& schedule);
  void compute_all(const Poll& poll);
  /// Waits on the calling thread, and throws any error that another queue has met.
  void await(const Frontier& needed, const Poll& poll);
  double fraction_done() const;
  /// For a transfer to or from storage.
  bool can_spare(Queue queue, const Entry& entry) const;
  void start_ready(std::unique_lock<std::mutex>& lock);
  void start(Queue queue, int32_t index);
  StateSink::ChunkReader reader_of(const Entry& entry);
  void finish(Queue queue, int32_t index, const std::exception_ptr& error);
  void abandon();

  Hardware hardware_;
  Pages arena_;
  std::vector<Tensor> task_tensors_;
  std::vector<Tensor> collective_tensors_;
  std::vector<Range> chosen_runs_;  ///< Of the read that is being started.
  Clock::time_point next_poll_;
  StateSink* sink_ = nullptr;

  RunState state_;  ///< Its mutex guards the next two as well.
  int64_t in_flight_ = 0;
  bool starting_ = false;  ///< One thread starts entries at a time, which keeps them in order.
  std::optional<StreamFeeder> feeder_;
};

}  // namespace tiercel
