#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "tiercel/backend/backend.h"
#include "tiercel/comm/communicator.h"

namespace tiercel {

/// The work of a stream runs in order. Streams run at once, ordered by events alone.
enum class Stream : uint8_t { compute, upload, download, x, y, z, d };
inline constexpr size_t kStreamCount = 7;

constexpr Stream stream_of(Axis axis) {
  return static_cast<Stream>(static_cast<int>(Stream::x) + static_cast<int>(axis));
}

/// An accelerator with memory of its own, which the host never dereferences.
///
/// One thread calls it at a time, though not always the same one. The calls that name a stream, and
/// those of its Backend, only add work to a stream, though they may have to wait for room in it.
class Device {
 public:
  virtual ~Device() = default;

  /// The model, driver and library versions: whatever could change a result.
  virtual std::string description() const = 0;
  /// Works on the compute stream, on tensors in device memory. Its workspace is device memory.
  virtual Backend& backend() = 0;

  /// Device memory that this process has taken so far, its context included, and that is left.
  virtual int64_t used_bytes() const = 0;
  virtual int64_t free_bytes() const = 0;
  /// What other programs surely hold.
  virtual int64_t foreign_bytes() const { return 0; }
  /// A bound on what the driver and its libraries may still add to the host's resident memory.
  virtual int64_t host_overhead_bytes() const = 0;

  /// Device memory, aligned to at least 256 bytes, that is freed with the last copy of the pointer.
  virtual std::shared_ptr<std::byte> allocate(int64_t bytes) = 0;
  /// Keeps page-aligned host memory pinned for as long as the result lives, as far as the system
  /// allows.
  virtual std::shared_ptr<void> pin(std::span<std::byte> host) = 0;
  /// The part of that memory which the system has refused to pin.
  virtual int64_t unpinned_bytes() const { return 0; }

  /// On the upload and the download stream. `host` must last until the copy has ended. Copies are
  /// slower where it is not pinned.
  virtual void upload(std::span<const std::byte> host, std::byte* device) = 0;
  virtual void download(const std::byte* device, std::span<std::byte> host) = 0;

  /// Connects the devices of a job whose grid is formed. Blocking, on all ranks.
  virtual void form_grid(Communicator& job, const Grid& grid) = 0;
  /// On the stream of its axis. All ranks add their collectives in one order, over all axes.
  virtual void collective(const Collective& collective) = 0;

  /// Events are small numbers that the caller picks. `wait` holds a stream back until the work
  /// before the event's latest `record` has finished.
  virtual void record(Stream stream, int32_t event) = 0;
  virtual void wait(Stream stream, int32_t event) = 0;
  /// Calls `done` from another thread once the stream's work so far has finished, or with an error
  /// once the device or a collective has failed or stalled. `done` does not call the device.
  virtual void notify(Stream stream, Completion done) = 0;
  /// Ends the collectives for good, and so frees a thread whose launch waits behind one that is
  /// stuck. Unlike the rest, it may be called during another thread's call.
  virtual void interrupt() {}
  /// Gives up any collectives, and returns when no work is left and every `done` has been called.
  virtual void cancel() = 0;
};

}  // namespace tiercel
