#include "tiercel/schedule/executor/executor.h"

#include <cstring>

#include "tiercel/core/activity.h"
#include "tiercel/core/interruption.h"
#include "tiercel/program/selection.h"

namespace tiercel {
namespace {

constexpr size_t kHost = index_of(Queue::host);

}  // namespace

Executor::Executor(const Hardware& hardware, const Arenas& arenas, bool timed)
    : hardware_(hardware), arena_(arenas.host_bytes) {
  state_.start_ready = [this](std::unique_lock<std::mutex>& lock) { start_ready(lock); };
  if (hardware.device != nullptr) {
    feeder_.emplace(state_, *hardware.device, arena_, arenas.device_bytes, timed);
  }
}

void Executor::run(const Schedule& schedule, const Poll& poll, StateSink* sink,
                   StepCutter* cutter) {
  TIERCEL_ASSERT(schedule.queue(Queue::checkpoint).empty() || sink != nullptr);
  sink_ = sink;
  state_.cutter = cutter;
  try {
    const auto count = [&] { schedule.program->count_extents(); };
    cutter != nullptr ? cutter->attempt(count) : count();
    const Frontier everything = begin(schedule);
    compute_all(poll);
    await(everything, poll);
  } catch (...) {
    abandon();
    throw;
  }
  std::unique_lock lock(state_.mutex);
  state_.changed.wait(lock, [&] { return !starting_; });
  state_.schedule = nullptr;
}

Frontier Executor::begin(const Schedule& schedule) {
  Frontier everything{};
  std::unique_lock lock(state_.mutex);
  TIERCEL_ASSERT(!state_.stopped && schedule.program->has_device() == feeder_.has_value());
  state_.schedule = &schedule;
  state_.started = state_.finished = {};
  for (size_t queue = 0; queue < kQueueCount; ++queue) {
    state_.timeline[queue].assign(schedule.queues[queue].size(), {});
    everything[queue] = static_cast<int32_t>(schedule.queues[queue].size());
  }
  start_ready(lock);
  return everything;
}

void Executor::compute_all(const Poll& poll) {
  const Schedule& schedule = *state_.schedule;
  for (const Entry& entry : schedule.queue(Queue::host)) {
    await(entry.after, poll);
    resolve_operands(schedule, entry, arena_.data(), task_tensors_);
    const Clock::time_point start = Clock::now();
    if (!state_.skips(*entry.operation)) {
      const auto compute = [&] { entry.operation->task(hardware_.cpu, task_tensors_); };
      const bool may_fail = state_.cutter != nullptr && StepCutter::can_spare(*entry.operation);
      may_fail ? state_.cutter->attempt(compute) : compute();
    }

    std::unique_lock lock(state_.mutex);
    state_.timeline[kHost][state_.finished[kHost]++] = {start, Clock::now()};
    start_ready(lock);
  }
}

void Executor::await(const Frontier& needed, const Poll& poll) {
  std::unique_lock lock(state_.mutex);
  for (;;) {
    if (state_.error) std::rethrow_exception(state_.error);
    if (Clock::now() >= next_poll_) {
      const double fraction = fraction_done();
      lock.unlock();
      poll(fraction);
      lock.lock();
      next_poll_ = Clock::now() + kTimeBetweenPolls;
    } else if (has_reached(state_.finished, needed)) {
      return;
    } else {
      state_.changed.wait_until(lock, next_poll_);
    }
  }
}

double Executor::fraction_done() const {
  const size_t queue = index_of(feeder_ ? Queue::device : Queue::host);
  const int32_t done = feeder_ ? state_.started[queue] : state_.finished[queue];
  return done / static_cast<double>(state_.timeline[queue].size());
}

bool Executor::can_spare(Queue queue, const Entry& entry) const {
  return (queue == Queue::read || queue == Queue::write) && state_.cutter != nullptr &&
         state_.cutter->can_spare(entry.chunk);
}

void Executor::start_ready(std::unique_lock<std::mutex>& lock) {
  note_progress();
  if (starting_) return;  // That thread looks again before it stops.
  starting_ = true;
  const size_t end = feeder_ ? index_of(Queue::device) : kQueueCount;
  for (bool started_any = true; started_any;) {
    started_any = false;
    for (size_t queue = kHost + 1; queue < end && !state_.stopped; ++queue) {
      const Entry* entry = state_.head(queue);
      if (entry == nullptr || !has_reached(state_.finished, entry->after)) continue;
      const int32_t index = state_.started[queue]++;
      ++in_flight_;
      state_.timeline[queue][index].start = Clock::now();
      lock.unlock();
      try {
        start(static_cast<Queue>(queue), index);
      } catch (...) {
        finish(static_cast<Queue>(queue), index, std::current_exception());
      }
      lock.lock();
      started_any = true;
    }
  }
  starting_ = false;
  state_.changed.notify_all();
}

void Executor::start(Queue queue, int32_t index) {
  const Schedule& schedule = *state_.schedule;
  const Entry& entry = schedule.queue(queue)[index];
  // Two words, which a Completion holds without allocating.
  Completion done = [this, queue, index](const std::exception_ptr& error) {
    finish(queue, index, error);
  };
  if (is_axis(queue)) {
    // Tokens differ only between the ranks of Z and D, whose collectives never depend on them.
    if (entry.operation->is_idle()) return done(nullptr);
    resolve_operands(schedule, entry, arena_.data(), collective_tensors_);
    hardware_.job.start(collective_of(*entry.operation, collective_tensors_), std::move(done));
    return;
  }
  if (queue == Queue::checkpoint)
    return sink_->take(entry.chunk, reader_of(entry), std::move(done));
  if (can_spare(queue, entry) && state_.cutter->is_cut()) return done(nullptr);
  const std::span bytes =
      arena_.span().subspan(schedule.offsets[entry.first_offset], schedule.moved_bytes(entry));
  if (const SelectedParts* selected = schedule.selected_parts(entry)) {
    selected->find_chosen(chosen_runs_);
    if (chosen_runs_.empty()) return done(nullptr);
    hardware_.store.read_runs(entry.chunk, bytes, chosen_runs_, std::move(done));
  } else if (queue == Queue::read) {
    hardware_.store.read(entry.chunk, bytes, std::move(done));
  } else {
    hardware_.store.write(entry.chunk, bytes, std::move(done));
  }
}

StateSink::ChunkReader Executor::reader_of(const Entry& entry) {
  const int64_t start = state_.schedule->offsets[entry.first_offset];
  return [this, start, on_device = entry.on_device](int64_t offset, std::span<std::byte> bytes) {
    if (on_device) return feeder_->fetch(start + offset, bytes);
    std::memcpy(bytes.data(), arena_.data() + start + offset, bytes.size());
  };
}

void Executor::finish(Queue queue, int32_t index, const std::exception_ptr& error) {
  const Entry& entry = state_.schedule->queue(queue)[index];
  if (entry.last_read && !error) hardware_.store.discard(entry.chunk);

  std::unique_lock lock(state_.mutex);
  if (error) can_spare(queue, entry) ? state_.cutter->cut(error) : state_.fail(error);
  // Transfers may end in any order, and count as finished once all before them have.
  std::vector<Interval>& intervals = state_.timeline[index_of(queue)];
  intervals[index].end = Clock::now();
  int32_t& finished = state_.finished[index_of(queue)];
  while (finished < std::ssize(intervals) && intervals[finished].end != Clock::time_point()) {
    ++finished;
  }
  --in_flight_;
  state_.changed.notify_all();
  start_ready(lock);
}

void Executor::abandon() {
  std::unique_lock lock(state_.mutex);
  state_.fail(nullptr);
  state_.changed.wait(lock, [&] { return !starting_; });
  lock.unlock();
  if (sink_ != nullptr) sink_->cancel();
  hardware_.store.cancel();
  hardware_.job.cancel();
  if (feeder_) feeder_->stop();
  lock.lock();
  state_.changed.wait(lock, [&] { return in_flight_ == 0 && !starting_; });
}

}  // namespace tiercel
