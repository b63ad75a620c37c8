#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "tiercel/comm/job.h"
#include "tiercel/comm/lanes.h"
#include "tiercel/comm/watch.h"
#include "tiercel/core/stopwatch.h"

namespace tiercel {

/// The thread that drives a rank's transfers, and stops them when the job fails.
class Progress {
 public:
  Progress(std::unique_ptr<Transport> transport, const JobOptions& options);
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void submit(Task task);
  /// Stops the job if anything is under way, and returns once every task has ended.
  void cancel();
  /// Null until the job has stopped.
  std::exception_ptr stop_error() const;
  void enter_stage(std::string_view stage);
  /// Since any rank was last known to make progress.
  double quiet_seconds() const { return quiet_seconds_; }
  /// As Job::fail. The thread ends here.
  Verdict fail(const Failure& own);

 private:
  void run();
  void end_thread();

  // The rest runs on the thread, or on the caller's once the thread has ended.

  /// One poll and what follows from it. Returns how long to sleep before the next.
  double turn();
  void drive(double passed_seconds);
  void look_for_trouble();
  void stop(const RunError& error);
  void give_up();
  void complete_due();
  /// Returns whether `condition` came true in time.
  bool turn_until(const std::function<bool()>& condition, double limit_seconds);

  std::unique_ptr<Transport> transport_;
  JobOptions options_;
  Lanes lanes_;
  Watch watch_;
  std::vector<Completion> due_;
  Stopwatch since_turn_;
  std::chrono::steady_clock::time_point last_look_;
  std::string stage_;
  std::atomic<double> quiet_seconds_ = 0;
  double still_seconds_ = 0;
  bool poll_did_work_ = false;
  bool stopped_ = false;
  bool gave_up_ = false;
  bool lost_a_rank_ = false;

  mutable std::mutex mutex_;
  std::condition_variable work_arrived_;
  std::condition_variable tasks_ended_;
  std::vector<Task> submitted_;
  std::string entered_stage_ = "starting";
  int64_t running_ = 0;     ///< Tasks that still need their peers.
  int64_t unfinished_ = 0;  ///< Those, and the ones whose completion has not returned.
  bool stop_asked_ = false;
  bool thread_ending_ = false;
  std::exception_ptr stop_error_;

  std::thread thread_;
};

}  // namespace tiercel
