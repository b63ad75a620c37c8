#include "tiercel/store/tier/placement.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tiercel/core/pages.h"

namespace tiercel {
namespace {

/// Cuts fall on multiples of this, so that freed room tends to fit later pieces.
constexpr int64_t kGrainBytes = 16 * kPageBytes;

/// The part of a chunk that has no place yet, and the pieces before it.
struct Cutting {
  int64_t offset;
  int64_t bytes;
  std::vector<Piece> pieces;
};

/// Places the next `bytes` on one member. False if it has too little room, or only scraps.
bool cut_run(Cutting& rest, Member& member, int64_t bytes, bool take_scraps) {
  const PathTraits& traits = member.path->traits();
  while (bytes > 0) {
    const int64_t wanted = std::min(bytes, traits.largest_piece_bytes);
    const Place place = member.path->allocate(wanted, member.capacity_bytes);
    if (place.bytes == 0) return false;
    if (!take_scraps && place.bytes < std::min(wanted, traits.smallest_piece_bytes)) {
      member.path->release(place);
      return false;
    }
    rest.pieces.push_back({.member = &member, .place = place, .offset = rest.offset});
    rest.offset += place.bytes;
    rest.bytes -= place.bytes;
    bytes -= place.bytes;
    member.credit_bytes -= static_cast<double>(place.bytes);
  }
  return true;
}

/// What the member is owed, in a size that is worth a transfer and leaves no sliver.
int64_t run_bytes(const Member& member, int64_t bytes_left) {
  const int64_t smallest = member.path->traits().smallest_piece_bytes;
  const int64_t owed = std::llround(member.credit_bytes / kGrainBytes) * kGrainBytes;
  const int64_t bytes = std::max(owed, smallest);
  return bytes_left - bytes <= 2 * kGrainBytes ? bytes_left : bytes;
}

void cut_by_credit(Cutting& rest, std::vector<Member*> open, bool take_scraps) {
  while (rest.bytes > 0 && !open.empty()) {
    const auto next = std::max_element(open.begin(), open.end(), [](auto* left, auto* right) {
      return left->credit_bytes < right->credit_bytes;
    });
    Member& member = **next;
    const int64_t bytes = open.size() == 1 ? rest.bytes : run_bytes(member, rest.bytes);
    if (!cut_run(rest, member, bytes, take_scraps)) {
      member.credit_bytes = 0;
      open.erase(next);
    }
  }
}

}  // namespace

std::vector<double> divide(double total, std::span<const double> weights,
                           std::span<const double> limits) {
  std::vector<size_t> order;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (weights[i] > 0) order.push_back(i);
  }
  std::sort(order.begin(), order.end(), [&](size_t left, size_t right) {
    return limits[left] / weights[left] < limits[right] / weights[right];
  });
  std::vector<double> parts(weights.size());
  double weight_left = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (const size_t i : order) {
    parts[i] = std::min(limits[i], total * weights[i] / std::max(weight_left, weights[i]));
    total -= parts[i];
    weight_left -= weights[i];
  }
  return parts;
}

std::vector<double> write_shares(std::span<const Member> members, int64_t reserved_bytes) {
  std::vector<double> rates;
  std::vector<double> capacities;
  for (const Member& member : members) {
    const auto on_device = std::count_if(members.begin(), members.end(), [&](const Member& other) {
      return other.lane == member.lane && !other.failure;
    });
    rates.push_back(member.failure
                        ? 0
                        : member.lane->mixed_bytes_per_second() / static_cast<double>(on_device));
    capacities.push_back(static_cast<double>(member.capacity_bytes));
  }
  std::vector<double> shares =
      divide(std::max(1.0, static_cast<double>(reserved_bytes)), rates, capacities);
  const double sum = std::accumulate(shares.begin(), shares.end(), 0.0);
  for (double& share : shares) share = sum > 0 ? share / sum : 0;
  return shares;
}

std::optional<std::vector<Piece>> place_pieces(std::span<Member> members,
                                               std::span<const double> shares, int64_t offset,
                                               int64_t bytes) {
  // Credits left unbalanced by a full or dropped path are evened out, by share.
  double credit_bytes = 0;
  for (const Member& member : members) credit_bytes += member.failure ? 0 : member.credit_bytes;
  std::vector<Member*> open;
  for (size_t i = 0; i < members.size(); ++i) {
    members[i].credit_bytes += shares[i] * (static_cast<double>(bytes) - credit_bytes);
    if (!members[i].failure) open.push_back(&members[i]);
  }
  Cutting rest{.offset = offset, .bytes = bytes};
  cut_by_credit(rest, open, /*take_scraps=*/false);
  cut_by_credit(rest, open, /*take_scraps=*/true);
  if (rest.bytes == 0) return std::move(rest.pieces);
  for (const Piece& piece : rest.pieces) piece.member->path->release(piece.place);
  return std::nullopt;
}

}  // namespace tiercel
