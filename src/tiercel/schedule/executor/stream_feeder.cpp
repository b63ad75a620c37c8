#include "tiercel/schedule/executor/stream_feeder.h"

#include <algorithm>
#include <utility>

#include "tiercel/core/await.h"
#include "tiercel/program/selection.h"

namespace tiercel {
namespace {

constexpr size_t kFirstStream = index_of(Queue::device);

}  // namespace

StreamFeeder::StreamFeeder(RunState& state, Device& device, const Pages& host_arena,
                           int64_t device_bytes, bool timed)
    : state_(state),
      device_(device),
      host_arena_(host_arena.data()),
      pinned_(device.pin(host_arena.span())),
      device_arena_(device.allocate(device_bytes)),
      timed_(timed),
      thread_([this] { serve(); }) {}

StreamFeeder::~StreamFeeder() {
  {
    const std::scoped_lock lock(state_.mutex);
    state_.fail(nullptr);
  }
  if (thread_.joinable()) thread_.join();
}

void StreamFeeder::stop() {
  {
    const std::scoped_lock lock(state_.mutex);
    state_.fail(nullptr);
  }
  device_.interrupt();
  thread_.join();
  device_.cancel();
}

void StreamFeeder::fetch(int64_t offset, std::span<std::byte> bytes) {
  await_completion([&](Completion done) {
    const std::scoped_lock lock(state_.mutex);
    if (state_.stopped) throw RunError("the run is ending");
    fetch_ = {offset, bytes, std::move(done)};
    state_.changed.notify_all();
  });
}

void StreamFeeder::launch_fetch(std::unique_lock<std::mutex>& lock) {
  const Fetch fetch = std::exchange(fetch_, {}).value();
  const bool stopped = state_.stopped;
  lock.unlock();
  try {
    if (stopped) throw RunError("the run is ending");
    device_.download(device_arena_.get() + fetch.offset, fetch.bytes);
    device_.notify(Stream::download, fetch.done);
  } catch (...) {
    fetch.done(std::current_exception());
  }
  lock.lock();
}

void StreamFeeder::serve() {
  std::unique_lock lock(state_.mutex);
  while (!state_.stopped || fetch_) {
    if (fetch_) {
      launch_fetch(lock);
      continue;
    }
    const std::optional<Queue> queue = ready_queue();
    if (!queue) {
      state_.changed.wait(lock);
      continue;
    }
    const int32_t index = state_.started[index_of(*queue)]++;
    state_.timeline[index_of(*queue)][index].start = Clock::now();
    lock.unlock();
    try {
      launch(*queue, index);
    } catch (...) {
      heard_of(*queue, index, std::current_exception());
    }
    lock.lock();
  }
}

std::optional<Queue> StreamFeeder::ready_queue() const {
  if (state_.schedule == nullptr) return std::nullopt;
  // Collectives start in the program's order over all axes: NCCL can deadlock on any other.
  const Entry* next_collective = nullptr;
  for (const Axis axis : kAxes) {
    const Entry* head = state_.head(index_of(queue_of(axis)));
    if (head == nullptr) continue;
    if (next_collective == nullptr || head->operation < next_collective->operation) {
      next_collective = head;
    }
  }
  if (next_collective != nullptr && may_launch(*next_collective)) {
    return next_collective->operation->queue;
  }
  for (const Queue queue : {Queue::upload, Queue::download, Queue::device}) {
    const Entry* head = state_.head(index_of(queue));
    if (head != nullptr && may_launch(*head)) return queue;
  }
  return std::nullopt;
}

bool StreamFeeder::may_launch(const Entry& entry) const {
  Frontier reached = state_.started;
  std::copy_n(state_.finished.begin(), kFirstStream, reached.begin());
  return has_reached(reached, entry.after);
}

void StreamFeeder::launch(Queue queue, int32_t index) {
  const Schedule& schedule = *state_.schedule;
  const Entry& entry = schedule.queue(queue)[index];
  const Stream stream = stream_of(queue);
  for (size_t other = kFirstStream; other < kQueueCount; ++other) {
    if (entry.after[other] > 0) {
      device_.wait(stream, schedule.queues[other][entry.after[other] - 1].event);
    }
  }
  if (entry.operation == nullptr) {
    launch_transfer(queue, entry);
  } else if (!state_.skips(*entry.operation)) {
    resolve_operands(schedule, entry, device_arena_.get(), tensors_);
    is_axis(queue) ? device_.collective(collective_of(*entry.operation, tensors_))
                   : entry.operation->task(device_.backend(), tensors_);
  }
  if (entry.event >= 0) device_.record(stream, entry.event);
  if (entry.awaited_by_host || timed_ || index + 1 == std::ssize(schedule.queue(queue))) {
    device_.notify(stream, [this, queue, index](const std::exception_ptr& error) {
      heard_of(queue, index, error);
    });
  }
}

void StreamFeeder::launch_transfer(Queue queue, const Entry& entry) {
  const Schedule& schedule = *state_.schedule;
  const std::span host(host_arena_ + schedule.offsets[entry.first_offset],
                       static_cast<size_t>(schedule.moved_bytes(entry)));
  std::byte* memory = device_arena_.get() + schedule.offsets[entry.first_offset + 1];
  if (const SelectedParts* selected = schedule.selected_parts(entry)) {
    selected->find_chosen(chosen_runs_);
    for (const Range run : chosen_runs_) {
      device_.upload(host.subspan(run.begin, run.size()), memory + run.begin);
    }
  } else {
    queue == Queue::upload ? device_.upload(host, memory) : device_.download(memory, host);
  }
}

void StreamFeeder::heard_of(Queue queue, int32_t index, const std::exception_ptr& error) {
  std::unique_lock lock(state_.mutex);
  if (error) return state_.fail(error);
  std::vector<Interval>& intervals = state_.timeline[index_of(queue)];
  for (int32_t& done = state_.finished[index_of(queue)]; done <= index; ++done) {
    // It was launched long before, but cannot have begun until the one before had ended.
    if (done > 0) intervals[done].start = std::max(intervals[done].start, intervals[done - 1].end);
    intervals[done].end = Clock::now();
  }
  state_.changed.notify_all();
  state_.start_ready(lock);
}

}  // namespace tiercel
