#include "tiercel/store/tier/probe.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <latch>

#include "tiercel/core/hash.h"
#include "tiercel/core/pages.h"
#include "tiercel/core/units.h"

namespace tiercel {
namespace {

constexpr double kProbeSeconds = 0.6;
constexpr int64_t kLargestRoundBytes = 32 * kMiB;
constexpr int64_t kFirstRoundBytes = kMiB / 2;

/// Zeros would flatter storage that compresses.
void fill_with_noise(std::span<std::byte> bytes) {
  for (size_t at = 0; at < bytes.size(); at += sizeof(uint64_t)) {
    const uint64_t word = mix_bits(at);
    std::memcpy(&bytes[at], &word, sizeof word);
  }
}

/// Gives the seconds taken, or nothing after a failure.
std::optional<double> time_transfers(std::span<const Piece> pieces, Direction direction,
                                     std::byte* buffer) {
  struct Outcome {
    std::latch pending;
    std::atomic<bool> failed;
  };
  const std::shared_ptr<Outcome> outcome(new Outcome{std::latch(std::ssize(pieces)), false});
  const Stopwatch stopwatch;
  for (const Piece& piece : pieces) {
    const auto start = [piece, direction, bytes = buffer + piece.offset](Completion done) {
      if (direction == Direction::kRead) {
        piece.member->path->read(piece.place, bytes, std::move(done));
      } else {
        piece.member->path->write(piece.place, bytes, std::move(done));
      }
    };
    piece.member->lane->submit(
        {direction, piece.place.bytes, start, [outcome](const std::exception_ptr& error) {
           if (error) outcome->failed = true;
           outcome->pending.count_down();
         }});
  }
  outcome->pending.wait();
  if (outcome->failed) return std::nullopt;
  return stopwatch.seconds();
}

/// Writes `bytes` and reads them back. False if the member cannot.
bool probe_round(Member& member, std::byte* buffer, int64_t bytes) {
  const double whole_share = 1;
  const auto pieces = place_pieces({&member, 1}, {&whole_share, 1}, 0, bytes);
  if (!pieces) return false;
  // The first write also pays for new blocks and connections, which a run does only once.
  bool succeeded = true;
  for (const Direction direction : {Direction::kWrite, Direction::kWrite, Direction::kRead}) {
    const std::optional<double> seconds = time_transfers(*pieces, direction, buffer);
    succeeded = seconds.has_value();
    if (!seconds) break;
    member.lane->assume_rate(direction, static_cast<double>(bytes) / *seconds);
  }
  for (const Piece& piece : *pieces) member.path->release(piece.place);
  return succeeded;
}

/// The bytes that a round can move in `seconds`, by the estimate so far.
int64_t affordable_bytes(const Member& member, double seconds, int64_t most_bytes) {
  const double bytes = std::clamp(member.lane->mixed_bytes_per_second() * seconds / 3, 0.0,
                                  static_cast<double>(std::min(most_bytes, member.capacity_bytes)));
  return static_cast<int64_t>(bytes) / kPageBytes * kPageBytes;
}

/// Rounds grow while time is left, so that a slow or capped path is measured on few bytes.
void probe_member(Member& member, std::span<std::byte> buffer, double seconds) {
  const Stopwatch stopwatch;
  int64_t bytes = affordable_bytes(member, seconds, std::min(kFirstRoundBytes, std::ssize(buffer)));
  while (bytes > 0 && probe_round(member, buffer.data(), bytes)) {
    const int64_t next = affordable_bytes(member, seconds - stopwatch.seconds(),
                                          std::min(8 * bytes, std::ssize(buffer)));
    bytes = next > bytes ? next : 0;
  }
  member.path->trim();
}

}  // namespace

void probe_rates(std::span<Member> members, std::span<std::byte> buffer) {
  buffer = buffer.first(std::min(kLargestRoundBytes, std::ssize(buffer)));
  fill_with_noise(buffer);
  std::vector<Member*> devices;
  for (Member& member : members) {
    const auto same_device = [&](const Member* other) { return other->lane == member.lane; };
    if (!member.failure && std::none_of(devices.begin(), devices.end(), same_device)) {
      devices.push_back(&member);
    }
  }
  for (Member* member : devices) {
    probe_member(*member, buffer, kProbeSeconds / static_cast<double>(devices.size()));
  }
}

}  // namespace tiercel
