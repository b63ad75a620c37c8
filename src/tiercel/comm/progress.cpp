#include "tiercel/comm/progress.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "tiercel/comm/pacing.h"
#include "tiercel/core/activity.h"

namespace tiercel {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr int kWatchTag = kLaneTags;

constexpr double kIdlePauseSeconds = 0.1;
/// A poll that takes this long has moved data, and more is likely to be waiting.
constexpr double kWorkingPollSeconds = 20e-6;

/// Short, because mpirun kills the survivors of a dead rank about a second after telling them,
/// and they cannot clean up while their buffers are in use.
constexpr double kDrainSeconds = 0.6;
/// How long the rank that reports a failure lets the others clean up; its exit ends them.
constexpr double kCleanUpSeconds = 15;
constexpr double kCleanUpAfterLossSeconds = 3;
/// The others outwait it, so that the launcher does not end it before it has spoken.
constexpr double kBystanderSeconds = 22;
constexpr double kFarewellSeconds = 2;

}  // namespace

Progress::Progress(std::unique_ptr<Transport> transport, const JobOptions& options)
    : transport_(std::move(transport)),
      options_(options),
      lanes_(*transport_),
      watch_(*transport_, kWatchTag, options.collective_timeout_seconds),
      thread_([this] { run(); }) {}

Progress::~Progress() {
  cancel();
  end_thread();
  if (gave_up_) return;
  try {
    if (!stopped_) {
      watch_.leave();
      turn_until([this] { return watch_.watched_left() || stopped_; }, kFarewellSeconds);
    }
    watch_.close();
    lanes_.stop_discarding();
    const auto closed = [this] { return gave_up_ || (watch_.idle() && !lanes_.discarding()); };
    if (!turn_until(closed, kFarewellSeconds)) transport_->abandon();
  } catch (const std::exception&) {
    transport_->abandon();
  }
}

void Progress::submit(Task task) {
  std::unique_lock lock(mutex_);
  if (const std::exception_ptr error = stop_error_) {
    lock.unlock();
    task.done(error);
    return;
  }
  submitted_.push_back(std::move(task));
  ++running_;
  ++unfinished_;
  lock.unlock();
  work_arrived_.notify_one();
}

void Progress::cancel() {
  std::unique_lock lock(mutex_);
  while (unfinished_ > 0) {
    if (running_ > 0) stop_asked_ = true;
    work_arrived_.notify_one();
    tasks_ended_.wait(lock);
  }
}

std::exception_ptr Progress::stop_error() const {
  const std::scoped_lock lock(mutex_);
  return stop_error_;
}

void Progress::enter_stage(std::string_view stage) {
  const std::scoped_lock lock(mutex_);
  entered_stage_ = stage;
}

Verdict Progress::fail(const Failure& own) {
  const Stopwatch waited;
  cancel();
  end_thread();
  stop_asked_ = true;
  turn();
  if (!gave_up_) watch_.testify(own);

  const auto is_first = [&] { return watch_.first_to_stop().value_or(own.rank) == own.rank; };
  const auto out_of_time = [&] {
    if (!is_first()) return false;
    return waited.seconds() > (lost_a_rank_ ? kCleanUpAfterLossSeconds : kCleanUpSeconds);
  };
  turn_until([&] { return watch_.all_testified() || out_of_time(); }, kBystanderSeconds);

  const Failure cause = watch_.cause().value_or(own);
  if (watch_.all_testified()) return {cause, own.rank == 0};
  give_up();
  return {cause, is_first()};
}

void Progress::run() {
  make_thread_prompt();
  while (true) {
    const double pause = turn();
    std::unique_lock lock(mutex_);
    if (thread_ending_) return;
    if (pause == 0) continue;
    work_arrived_.wait_for(lock, Seconds(pause), [this] {
      return !submitted_.empty() || thread_ending_ || (stop_asked_ && !stopped_);
    });
  }
}

void Progress::end_thread() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    thread_ending_ = true;
  }
  work_arrived_.notify_one();
  thread_.join();
}

bool Progress::turn_until(const std::function<bool()>& condition, double limit_seconds) {
  for (const Stopwatch waited; waited.seconds() < limit_seconds;) {
    turn();
    if (condition()) return true;
    std::this_thread::sleep_for(Seconds(pause_seconds(waited.seconds())));
  }
  return false;
}

double Progress::turn() {
  const double passed_seconds = std::min(since_turn_.seconds(), kLongestGapSeconds);
  since_turn_ = {};
  bool stop_asked = false;
  {
    const std::scoped_lock lock(mutex_);
    for (Task& task : submitted_) lanes_.add(std::move(task));
    submitted_.clear();
    stop_asked = stop_asked_;
    stage_ = entered_stage_;
  }
  if (!gave_up_) {
    try {
      drive(passed_seconds);
      if (stop_asked) stop(RunError("the transfers between ranks were cancelled"));
      look_for_trouble();
    } catch (const std::exception& error) {
      give_up();
      stop(RunError("the link to another rank broke: {}", error.what()));
    }
  }
  if (gave_up_) lanes_.drop_all(due_);
  complete_due();

  if (poll_did_work_ && !gave_up_) return 0;
  // MPI may still hold a message of the last operation, so idle polls thin out by degrees.
  if (lanes_.empty()) return std::clamp(still_seconds_, 1e-3, kIdlePauseSeconds);
  return pause_seconds(still_seconds_);
}

void Progress::drive(double passed_seconds) {
  const Stopwatch polling;
  transport_->poll();
  poll_did_work_ = polling.seconds() > kWorkingPollSeconds && !lanes_.empty();
  const bool moved = lanes_.advance(passed_seconds, due_);
  const bool worked = was_active_since(std::exchange(last_look_, std::chrono::steady_clock::now()));
  watch_.advance(passed_seconds, {moved || worked, !lanes_.empty(), stage_});
  quiet_seconds_ = watch_.quiet_seconds();
  if (moved) {
    still_seconds_ = 0;
    since_turn_ = {};
  } else {
    still_seconds_ += passed_seconds;
  }
}

void Progress::look_for_trouble() {
  if (stopped_) {
    if (!lanes_.empty() && still_seconds_ > kDrainSeconds) give_up();
  } else if (const auto rank = watch_.first_to_stop()) {
    stop(RunError("rank {} has failed", *rank));
  } else if (watch_.silent_seconds() > options_.peer_timeout_seconds) {
    lost_a_rank_ = true;
    const auto stall = lanes_.stalled_for(0);
    stop(
        RunError("rank {} has given no sign of life for {:g} s while {}{}. It was killed or "
                 "suspended, or its host or link is down. TIERCEL_PEER_TIMEOUT sets how many "
                 "seconds to wait",
                 watch_.watched_rank(), options_.peer_timeout_seconds, stage_,
                 stall ? ", and this rank waited for " + stall->awaited : ""));
  } else if (quiet_seconds_ >= options_.collective_timeout_seconds) {
    const auto stall = lanes_.stalled_for(options_.collective_timeout_seconds);
    if (!stall) return;
    const std::optional<Watch::Holdup>& holdup = watch_.holdup();
    stop(RunError(
        "timed out after {:g} s of waiting for {}. {} while {}. If a rank can stand still for so "
        "long, behind a slow disk for example, set TIERCEL_COLLECTIVE_TIMEOUT to more seconds",
        options_.collective_timeout_seconds, stall->awaited,
        holdup ? fmt::format("Rank {} has made no progress", holdup->rank)
               : "All ranks wait for each other",
        holdup ? holdup->stage : stage_));
  }
}

void Progress::stop(const RunError& error) {
  if (std::exchange(stopped_, true)) return;
  {
    const std::scoped_lock lock(mutex_);
    stop_error_ = std::make_exception_ptr(error);
  }
  still_seconds_ = 0;
  if (gave_up_) return;
  watch_.raise_alarm();
  lanes_.start_draining();
}

void Progress::give_up() {
  // MPI touches buffers only while it is called, so never calling it again sets them free.
  gave_up_ = true;
  lost_a_rank_ = true;
  transport_->abandon();
}

void Progress::complete_due() {
  if (due_.empty()) return;
  std::unique_lock lock(mutex_);
  const std::exception_ptr error = stop_error_;
  running_ -= std::ssize(due_);
  lock.unlock();
  for (const Completion& done : due_) done(error);

  const int64_t count = std::ssize(due_);
  due_.clear();
  lock.lock();
  unfinished_ -= count;
  tasks_ended_.notify_all();
}

}  // namespace tiercel
