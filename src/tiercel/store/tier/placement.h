#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tiercel/store/path.h"
#include "tiercel/store/tier/lane.h"

namespace tiercel {

/// A path as a part of the tier.
struct Member {
  std::string name;
  std::unique_ptr<Path> path;
  std::shared_ptr<Lane> lane;  ///< Shared by the paths of one device.
  int64_t capacity_bytes = 0;
  int64_t bytes_read = 0;
  int64_t bytes_written = 0;
  std::optional<PathFailure> failure;  ///< Why it is dropped, and gets no writes.
  double credit_bytes = 0;             ///< How far it is behind its share of what was written.
};

/// Closes its paths last to first, so that a folder made for one is empty when that one closes.
struct Members : std::vector<Member> {
  Members() = default;
  Members(Members&&) = default;
  ~Members() {
    for (Member& member : *this) member.lane.reset();  // A lane may call any of its paths.
    while (!empty()) pop_back();
  }
};

/// A part of a chunk that moves in one transfer.
struct Piece {
  Member* member = nullptr;
  Place place;
  int64_t offset = 0;  ///< In the chunk.
  uint64_t checksum = 0;
};

/// Divides `total` in proportion to `weights`, except that no part passes its limit.
std::vector<double> divide(double total, std::span<const double> weights,
                           std::span<const double> limits);

/// Each member's share of new writes. It follows bandwidth, as far as the member has room for that
/// share of `reserved_bytes`.
std::vector<double> write_shares(std::span<const Member> members, int64_t reserved_bytes);

/// Allocates pieces for `bytes` of a chunk from `offset`. Every chunk is spread by the shares, so
/// that all paths work even on a single one. Gives nothing if there is no room.
std::optional<std::vector<Piece>> place_pieces(std::span<Member> members,
                                               std::span<const double> shares, int64_t offset,
                                               int64_t bytes);

}  // namespace tiercel
