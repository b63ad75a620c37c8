#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "tiercel/core/units.h"

namespace tiercel {

/// MPI stages data in a shared segment of each rank on the host, and in buffers for the network.
constexpr int64_t mpi_staging_bytes(int64_t ranks, int64_t host_ranks) {
  return (2 + 2 * std::min<int64_t>(host_ranks, 16) + (host_ranks < ranks ? 8 : 0)) * kMiB;
}

/// Tagged messages between the ranks of a job: all that Tiercel asks of MPI. Messages of one sender
/// and tag meet receives in the order of their start. No call waits for a peer, one thread calls at
/// a time, and a failure is a std::runtime_error.
class Transport {
 public:
  using Request = int;
  static constexpr int kAnyRank = -1;

  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int ranks() const = 0;

  /// Starts a transfer of less than 2 GiB. A receive may be longer than its message.
  virtual Request send(int to_rank, int tag, std::span<const std::byte> bytes) = 0;
  virtual Request receive(int from_rank, int tag, std::span<std::byte> bytes) = 0;
  /// Moves what can be moved now. Buffers are touched only during calls to the transport.
  virtual void poll() = 0;
  /// Whether a poll has seen the request end. Once that is so, the request is forgotten.
  virtual bool collect(Request request) = 0;
  /// Makes a receive end early, unless its message has begun to arrive.
  virtual void withdraw(Request receive) = 0;

  /// Gives up on requests that will never end. No transport of this process may be used again, and
  /// its exit makes the launcher end the other ranks.
  virtual void abandon() = 0;
};

/// What a module built on one MPI library offers. It links to nothing else of Tiercel's.
class MpiModule {
 public:
  /// The name of the module's function `MpiModule* ()`. It changes when this file's classes do.
  static constexpr const char* kEntryPoint = "tiercel_mpi_module_v2";

  virtual ~MpiModule() = default;

  /// Starts MPI in the background, the first time, since that waits for every rank and cannot be
  /// interrupted. Returns whether it has started.
  virtual bool start() = 0;
  /// Ends the process if, as it exits, the other ranks keep it waiting for so long.
  virtual void limit_wait_at_exit(double seconds) = 0;

  /// Begins to open a transport whose messages meet no other's. Every rank calls it.
  /// The transport is ready for use once the request `opened` has ended.
  virtual std::unique_ptr<Transport> open(Transport::Request& opened) = 0;
};

}  // namespace tiercel
