#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "tiercel/core/stopwatch.h"

namespace tiercel {

/// Gives one user's processes on this host turns at a device, in the order in which they asked.
///
/// It is a ticket lock in shared memory whose turns expire: waiters skip a turn that has lasted
/// `patience_seconds`. So a holder that died, was stopped or hangs delays them once, and briefly.
/// Only speed depends on it. One thread at a time may use an object.
class DeviceLock {
 public:
  /// Null where shared memory is not to be had.
  static std::unique_ptr<DeviceLock> open(const std::string& device, double patience_seconds = 0.5);
  ~DeviceLock();
  DeviceLock(const DeviceLock&) = delete;
  DeviceLock& operator=(const DeviceLock&) = delete;

  void acquire();
  /// Does nothing unless the lock is held.
  void release();
  bool held() const { return held_; }
  /// Whether the holder has had a fair turn and another process waits.
  bool should_yield() const;

 private:
  struct Tickets;

  DeviceLock(std::string name, int descriptor, Tickets* tickets, double patience_seconds);
  void end_turn(uint32_t ticket);

  std::string name_;
  int descriptor_;
  Tickets* tickets_;
  double patience_seconds_;
  bool held_ = false;
  uint32_t ticket_ = 0;
  Stopwatch turn_;
};

}  // namespace tiercel
