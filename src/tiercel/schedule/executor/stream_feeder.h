#pragma once

#include <memory>
#include <optional>
#include <thread>

#include "tiercel/core/pages.h"
#include "tiercel/schedule/executor/hardware.h"
#include "tiercel/schedule/executor/run_state.h"

namespace tiercel {

/// A thread that adds a schedule's entries to the streams of a device. Between streams a dependency
/// becomes an event, so the thread runs ahead of the device, and waits only for the host's queues.
class StreamFeeder {
 public:
  /// With `timed`, the host hears of the end of every entry, and not only of those it waits for.
  StreamFeeder(RunState& state, Device& device, const Pages& host_arena, int64_t device_bytes,
               bool timed);
  ~StreamFeeder();
  StreamFeeder(const StreamFeeder&) = delete;
  StreamFeeder& operator=(const StreamFeeder&) = delete;

  /// Stops the run, and returns when the device is idle.
  void stop();

  /// Copies from the device's arena and waits for that. One other thread may call it at a time.
  void fetch(int64_t offset, std::span<std::byte> bytes);

 private:
  struct Fetch {
    int64_t offset = 0;
    std::span<std::byte> bytes;
    Completion done;
  };

  void serve();
  void launch_fetch(std::unique_lock<std::mutex>& lock);
  std::optional<Queue> ready_queue() const;
  bool may_launch(const Entry& entry) const;
  void launch(Queue queue, int32_t index);
  void launch_transfer(Queue queue, const Entry& entry);
  void heard_of(Queue queue, int32_t index, const std::exception_ptr& error);

  RunState& state_;
  Device& device_;
  std::byte* host_arena_;
  std::shared_ptr<void> pinned_;
  std::shared_ptr<std::byte> device_arena_;
  bool timed_;
  std::vector<Tensor> tensors_;
  std::vector<Range> chosen_runs_;
  std::optional<Fetch> fetch_;  ///< Under the mutex of `state_`.
  std::thread thread_;
};

}  // namespace tiercel
