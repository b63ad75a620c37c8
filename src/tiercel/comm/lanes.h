#pragma once

#include <array>
#include <deque>
#include <exception>
#include <optional>
#include <string>
#include <vector>

#include "tiercel/comm/operation.h"
#include "tiercel/core/pages.h"

namespace tiercel {

/// Lanes 0 to 3 are the axes.
inline constexpr int kTransferLane = 4;
inline constexpr int kLanes = 5;
/// An axis's collectives take its tags in turn, so that as many can be under way at once.
inline constexpr int kTagsOfAxis = 8;
inline constexpr int kLaneTags = kTransferLane * kTagsOfAxis + 1;

struct Task {
  int lane = 0;
  MessageSet operation;
  Completion done;
};

/// Queues of operations, none of which waits for another. An axis starts its next collectives while
/// the first still runs, or the link would idle through each handshake. They end in order.
class Lanes {
 public:
  explicit Lanes(Transport& transport) : transport_(transport) {}

  void add(Task task);
  /// Returns whether anything moved, and appends the completions that are now due.
  bool advance(double passed_seconds, std::vector<Completion>& due);
  /// Forgets every operation, whatever MPI still holds of it.
  void drop_all(std::vector<Completion>& due);
  bool empty() const;

  struct Stall {
    double seconds = 0;
    std::string awaited;
  };
  /// The operation that has stood still the longest, if that is `seconds` or more.
  std::optional<Stall> stalled_for(double seconds) const;

  /// Cuts every operation short. MPI cannot take back a send, so from here on this rank receives
  /// and discards whatever comes, and the other ranks do the same for it.
  void start_draining();
  /// Withdraws the receives that discard, after which `discarding` turns false.
  void stop_discarding();
  bool discarding() const;

 private:
  struct Lane {
    std::deque<Task> tasks;
    int64_t ended = 0;
    double still_seconds = 0;
  };

  bool advance_lane(int index, std::vector<Completion>& due);
  bool discard_arrivals(int tag);

  Transport& transport_;
  std::array<Lane, kLanes> lanes_;
  std::array<std::optional<Transport::Request>, kLaneTags> discards_;
  Pages discarded_;
  bool draining_ = false;
};

}  // namespace tiercel
