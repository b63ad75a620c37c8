#include "tiercel/store/tier/tier.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "tiercel/core/pages.h"
#include "tiercel/core/units.h"
#include "tiercel/store/checksum.h"
#include "tiercel/store/tier/probe.h"
#include "tiercel/store/tier/waiting_room.h"

namespace tiercel {
namespace {

constexpr int kReadAttempts = 3;

/// Bookkeeping for a piece: its record, its queued job and the gap that it may leave in a file.
constexpr int64_t kBytesPerPiece = 512;
/// Pieces average more than this, apart from the tails of chunks.
constexpr int64_t kTypicalPieceBytes = kMiB / 2;

/// The first trial of a dropped path comes after this part of the time-out: 3.6 s by default.
constexpr double kFirstTrialShare = 1e-3;
/// Each failure doubles the time to the next trial, this often at most.
constexpr int kMostDoublings = 6;
/// A disk that is nearly full may come and go all through a run.
constexpr int kMostToldDrops = 3;

void check_alignment(std::span<const std::byte> bytes) {
  TIERCEL_ASSERT(reinterpret_cast<uintptr_t>(bytes.data()) % kPageBytes == 0);
  TIERCEL_ASSERT(!bytes.empty() && bytes.size() % kPageBytes == 0);
}

/// Where the piece that starts at `offset` has to end. A page that two parts share stands alone.
int64_t next_cut(int64_t offset, int64_t part_bytes) {
  const int64_t part_end = (offset / part_bytes + 1) * part_bytes;
  return std::max(part_end / kPageBytes * kPageBytes, offset + kPageBytes);
}

bool overlaps_any(const Piece& piece, std::span<const Range> runs) {
  const auto run = std::ranges::upper_bound(runs, piece.offset, {}, &Range::end);
  return run != runs.end() && run->begin < piece.offset + piece.place.bytes;
}

/// The read or write of a chunk. The tier's mutex guards what changes.
struct Transfer {
  ChunkId chunk;
  std::byte* data;
  Completion done;
  int pending = 1;  ///< Pieces, and the caller while it starts them.
  std::exception_ptr error;
  bool has_waited = false;

  uint64_t checksum_of(const Piece& piece) const {
    return checksum({data + piece.offset, static_cast<size_t>(piece.place.bytes)});
  }
  void fail(const std::exception_ptr& cause) {
    if (!error) error = cause;
  }
};

struct ChunkRecord {
  std::vector<Piece> pieces;
  int64_t part_bytes = 0;  ///< If it is divided.
};

/// What the tier remembers of a path's failures.
struct Health {
  std::optional<PathFailure> read_failure;  ///< Since the waiting reads last started.
  int doublings = 0;
  double trial_seconds = 0;  ///< When it may next be tried, while it is dropped.
  bool is_on_trial = false;
  int told_drops = 0;
  bool is_told_dropped = false;  ///< Whether that is the last that the user heard of it.
};

std::string with_remedy(const std::string& problem, const std::string& remedy) {
  return remedy.empty() ? as_sentence(problem) : as_sentence(problem) + " " + remedy;
}

class Tier final : public ChunkStore {
 public:
  Tier(Members members, Warn warn, double timeout_seconds)
      : warn_(std::move(warn)),
        timeout_seconds_(timeout_seconds),
        healths_(members.size()),
        members_(std::move(members)),
        waiting_room_(mutex_, Outage(timeout_seconds, warn_), [this] { forget_failures(); }) {}
  ~Tier() override { Tier::cancel(); }

  void probe(std::span<std::byte> buffer) override {
    check_alignment(buffer);
    Lock lock(mutex_);
    idle_.wait(lock, [this] { return transfers_ == 0; });  // A trial may be under way.
    probe_rates(members_, buffer);
  }

  void reserve(int64_t bytes, int64_t chunks) override {
    const Lock lock(mutex_);
    int64_t capacity_bytes = 0;
    for (const Member& member : members_) {
      const bool may_return = member.failure && member.failure->may_pass && timeout_seconds_ > 0;
      if (!member.failure || may_return) capacity_bytes += member.capacity_bytes;
    }
    if (bytes > capacity_bytes) {
      throw UserError(
          "the run needs {} of disk space to offload to, and has {} ({}). Free some space, add a "
          "path with --offload, or raise size= or --memory.",
          format_bytes(bytes), format_bytes(capacity_bytes), describe_paths());
    }
    reserved_bytes_ = bytes;
    chunks_.reserve(chunks);
  }

  void write(ChunkId chunk, std::span<const std::byte> bytes, Completion done) override {
    check_alignment(bytes);
    Lock lock(mutex_);
    release(chunk);
    for (Member& member : members_) try_if_due(member);
    const auto transfer = begin(chunk, const_cast<std::byte*>(bytes.data()), std::move(done));
    const int64_t part_bytes = record_of(chunk).part_bytes;
    for (int64_t offset = 0, end = 0; offset < std::ssize(bytes); offset = end) {
      end = std::ssize(bytes);
      if (part_bytes > 0) end = std::min(end, next_cut(offset, part_bytes));
      write_range(transfer, offset, end - offset);
    }
    settle(*transfer, lock);
  }

  void divide(ChunkId chunk, int64_t part_bytes) override {
    const Lock lock(mutex_);
    record_of(chunk).part_bytes = part_bytes;
  }

  void read(ChunkId chunk, std::span<std::byte> bytes, Completion done) override {
    read_runs(chunk, bytes, std::array{Range{0, std::ssize(bytes)}}, std::move(done));
  }

  void read_runs(ChunkId chunk, std::span<std::byte> bytes, std::span<const Range> wanted,
                 Completion done) override {
    check_alignment(bytes);
    Lock lock(mutex_);
    int64_t stored_bytes = 0;
    for (const Piece& piece : pieces_of(chunk)) stored_bytes += piece.place.bytes;
    const auto transfer = begin(chunk, bytes.data(), std::move(done));
    if (stored_bytes == std::ssize(bytes)) {
      for (const Piece& piece : pieces_of(chunk)) {
        if (overlaps_any(piece, wanted)) read_piece(transfer, piece, 1);
      }
    } else {
      transfer->fail(std::make_exception_ptr(
          RunError("chunk {} holds {} bytes, not {}", chunk, stored_bytes, bytes.size())));
    }
    settle(*transfer, lock);
  }

  void discard(ChunkId chunk) override {
    const Lock lock(mutex_);
    release(chunk);
  }

  void cancel() override {
    Lock lock(mutex_);
    if (cancellers_++ == 0) set_lanes_cancelling(true);
    waiting_room_.retry_now();
    // Repeated, because a lane may have been about to hand its path one more transfer.
    while (transfers_ > 0) {
      lock.unlock();
      for (const Member& member : members_) member.path->cancel();
      lock.lock();
      idle_.wait_for(lock, std::chrono::milliseconds(100), [this] { return transfers_ == 0; });
    }
    if (--cancellers_ == 0) set_lanes_cancelling(false);
  }

  bool is_paused() const override {
    const Lock lock(mutex_);
    return waiting_transfers_ > 0;
  }

  std::vector<PathStatus> paths() const override {
    const Lock lock(mutex_);
    const std::vector<double> shares = write_shares(members_, reserved_bytes_);
    std::vector<PathStatus> statuses;
    for (const Member& member : members_) {
      // Folders on one device divide its rates, so that the rates of all paths add up.
      const auto on_device = static_cast<double>(member.lane.use_count());
      statuses.push_back(
          {.name = member.name,
           .bytes_read = member.bytes_read,
           .bytes_written = member.bytes_written,
           .read_bytes_per_second = member.lane->bytes_per_second(Direction::kRead) / on_device,
           .write_bytes_per_second = member.lane->bytes_per_second(Direction::kWrite) / on_device,
           .share = shares[statuses.size()],
           .capacity_bytes = member.capacity_bytes,
           .dropped = member.failure.has_value()});
    }
    return statuses;
  }

  int64_t overhead_bytes(int64_t stored_bytes) const override {
    int64_t bytes = stored_bytes / kTypicalPieceBytes * kBytesPerPiece;
    for (const Member& member : members_) bytes += member.path->traits().overhead_bytes;
    return bytes;
  }

 private:
  using Lock = std::unique_lock<std::mutex>;
  using TransferPtr = std::shared_ptr<Transfer>;

  // A path that has stopped answering would make each queued piece wait for a time-out, so these
  // two let them fail without an attempt.

  std::exception_ptr known_write_error(const Member& member) const {
    const Lock lock(mutex_);
    return member.failure ? member.failure->as_error() : nullptr;
  }

  std::exception_ptr known_read_error(const Member& member) {
    const Lock lock(mutex_);
    const std::optional<PathFailure>& failure = health_of(member).read_failure;
    return failure && !waiting_room_.is_empty() ? failure->as_error() : nullptr;
  }

  // The rest are called with the mutex held, but for the three that end a piece.

  Health& health_of(const Member& member) { return healths_[&member - members_.data()]; }

  ChunkRecord& record_of(ChunkId chunk) {
    TIERCEL_ASSERT(chunk >= 0);
    if (chunk >= std::ssize(chunks_)) chunks_.resize(static_cast<size_t>(chunk) + 1);
    return chunks_[chunk];
  }
  std::vector<Piece>& pieces_of(ChunkId chunk) { return record_of(chunk).pieces; }

  void release(ChunkId chunk) {
    for (const Piece& piece : pieces_of(chunk)) piece.member->path->release(piece.place);
    pieces_of(chunk).clear();
  }

  TransferPtr begin(ChunkId chunk, std::byte* data, Completion done) {
    ++transfers_;
    return std::make_shared<Transfer>(Transfer{chunk, data, std::move(done)});
  }

  /// Counts one part of the transfer as over, and completes it after the last.
  void settle(Transfer& transfer, Lock& lock) {
    if (--transfer.pending > 0) return;
    if (transfer.has_waited) --waiting_transfers_;
    // An outage that was given up on goes on, so that the next transfer does not wait anew.
    if (waiting_transfers_ == 0 && !transfer.error && (transfer.has_waited || all_paths_work())) {
      waiting_room_.end_outage();
    }
    lock.unlock();
    std::exchange(transfer.done, nullptr)(std::exchange(transfer.error, nullptr));
    lock.lock();
    if (--transfers_ == 0) idle_.notify_all();
  }

  /// Calls `retry` later, or fails the transfer if `failure` cannot be waited out.
  void wait_out(const TransferPtr& transfer, const PathFailure& failure,
                std::function<void()> retry) {
    if (cancellers_ > 0) return transfer->fail(cancellation());
    if (transfer->error) return;
    std::string problem = failure.cause;
    if (failure.may_pass && timeout_seconds_ > 0) {
      if (waiting_room_.admit(with_remedy(problem, failure.remedy),
                              [this, transfer, retry = std::move(retry)](Lock& lock) {
                                retry();
                                settle(*transfer, lock);
                              })) {
        ++transfer->pending;
        if (!std::exchange(transfer->has_waited, true)) ++waiting_transfers_;
        return;
      }
      problem = fmt::format("{} That lasted for all of --storage-timeout ({})",
                            as_sentence(problem), format_seconds(timeout_seconds_));
    }
    transfer->fail(std::make_exception_ptr(RunError("{}", with_remedy(problem, failure.remedy))));
  }

  void forget_failures() {
    for (Member& member : members_) {
      if (member.failure && member.failure->may_pass) member.failure.reset();
      health_of(member).read_failure.reset();
    }
  }

  bool all_paths_work() {
    return std::none_of(members_.begin(), members_.end(), [this](const Member& member) {
      return (member.failure && member.failure->may_pass) || health_of(member).read_failure;
    });
  }

  PathFailure why_nothing_fits() const {
    PathFailure all{
        .cause = fmt::format("no offload path can take more data ({})", describe_paths()),
        .may_pass = false};
    for (const Member& member : members_) {
      if (!member.failure) continue;
      all.may_pass |= member.failure->may_pass;
      if (all.remedy.find(member.failure->remedy) == std::string::npos) {
        all.remedy += (all.remedy.empty() ? "" : " ") + member.failure->remedy;
      }
    }
    if (!all.may_pass && all.remedy.empty())
      all.remedy = "Raise size=, or add a path with --offload.";
    return all;
  }

  void write_range(const TransferPtr& transfer, int64_t offset, int64_t bytes) {
    const auto pieces =
        place_pieces(members_, write_shares(members_, reserved_bytes_), offset, bytes);
    if (!pieces) {
      return wait_out(transfer, why_nothing_fits(),
                      [this, transfer, offset, bytes] { write_range(transfer, offset, bytes); });
    }
    for (const Piece& placed : *pieces) {
      const auto piece = std::make_shared<Piece>(placed);
      const auto start = [this, transfer, piece](Completion done) {
        if (const auto error = known_write_error(*piece->member)) return done(error);
        piece->checksum = transfer->checksum_of(*piece);
        piece->member->path->write(piece->place, transfer->data + piece->offset, std::move(done));
      };
      ++transfer->pending;
      placed.member->lane->submit({Direction::kWrite, placed.place.bytes, start,
                                   [this, transfer, piece](const std::exception_ptr& error) {
                                     end_write(transfer, *piece, error);
                                   }});
    }
  }

  void end_write(const TransferPtr& transfer, const Piece& piece, const std::exception_ptr& error) {
    Lock lock(mutex_);
    if (error) piece.member->path->release(piece.place);
    if (!error) {
      piece.member->bytes_written += piece.place.bytes;
      pieces_of(transfer->chunk).push_back(piece);
      tell_of_return(*piece.member);
    } else if (cancellers_ > 0) {
      transfer->fail(error);
    } else {
      drop(*piece.member, PathFailure::of(error));
      write_range(transfer, piece.offset, piece.place.bytes);
    }
    settle(*transfer, lock);
  }

  void drop(Member& member, const PathFailure& failure) {
    if (member.failure) return;
    member.failure = failure;
    Health& health = health_of(member);
    put_off_trial(health);
    const auto working = [](const Member& other) { return !other.failure; };
    // The loss of the last path is a pause or an error, which says all that a warning would.
    if (waiting_transfers_ > 0 || std::none_of(members_.begin(), members_.end(), working)) return;
    if (health.is_told_dropped) return;
    health.is_told_dropped = true;
    ++health.told_drops;
    warn_(fmt::format("offload path {} is dropped: {}. The other paths take its share{}.",
                      member.name, failure.cause,
                      failure.may_pass ? " whenever it does not work" : ""));
  }

  void tell_of_return(const Member& member) {
    Health& health = health_of(member);
    if (member.failure || !health.is_told_dropped || health.told_drops >= kMostToldDrops) return;
    health.is_told_dropped = false;
    warn_(fmt::format("offload path {} works again, and has its share back.", member.name));
  }

  void put_off_trial(Health& health) {
    const double seconds = timeout_seconds_ > 0
                               ? std::min(timeout_seconds_, kDefaultStorageTimeoutSeconds)
                               : kDefaultStorageTimeoutSeconds;
    health.trial_seconds =
        clock_.seconds() + std::ldexp(seconds * kFirstTrialShare, health.doublings);
    health.doublings = std::min(health.doublings + 1, kMostDoublings);
  }

  /// Tries a dropped path with zeros, which take no memory, so that no chunk has to wait for it.
  void try_if_due(Member& member) {
    if (!member.failure || !member.failure->may_pass) return;
    Health& health = health_of(member);
    if (health.is_on_trial || clock_.seconds() < health.trial_seconds) return;
    const Place place =
        member.path->allocate(member.path->traits().smallest_piece_bytes, member.capacity_bytes);
    if (place.bytes == 0) return;
    health.is_on_trial = true;
    ++transfers_;
    const auto zeros = std::make_shared<Pages>(place.bytes);
    member.lane->submit({Direction::kWrite, place.bytes,
                         [&member, place, zeros](Completion done) {
                           member.path->write(place, zeros->data(), std::move(done));
                         },
                         [this, &member, place, zeros](const std::exception_ptr& error) {
                           end_trial(member, place, error == nullptr);
                         }});
  }

  void end_trial(Member& member, Place place, bool works) {
    const Lock lock(mutex_);
    member.path->release(place);
    health_of(member).is_on_trial = false;
    if (works) {
      member.failure.reset();
    } else {
      put_off_trial(health_of(member));
    }
    if (--transfers_ == 0) idle_.notify_all();
  }

  void read_piece(const TransferPtr& transfer, const Piece& piece, int attempt) {
    const auto start = [this, piece, bytes = transfer->data + piece.offset](Completion done) {
      if (const auto error = known_read_error(*piece.member)) return done(error);
      piece.member->path->read(piece.place, bytes, std::move(done));
    };
    ++transfer->pending;
    piece.member->lane->submit({Direction::kRead, piece.place.bytes, start,
                                [this, transfer, piece, attempt](const std::exception_ptr& error) {
                                  end_read(transfer, piece, attempt, error);
                                }});
  }

  void end_read(const TransferPtr& transfer, const Piece& piece, int attempt,
                const std::exception_ptr& error) {
    const bool intact = !error && transfer->checksum_of(piece) == piece.checksum;
    Lock lock(mutex_);
    if (intact) {
      piece.member->bytes_read += piece.place.bytes;
      health_of(*piece.member).read_failure.reset();
      return settle(*transfer, lock);
    }
    PathFailure failure =
        error ? PathFailure::of(error)
              : PathFailure{.cause = "its checksum is wrong, so the stored data is corrupt",
                            .may_pass = false};
    attempt += failure.attempts;
    if (attempt <= kReadAttempts && cancellers_ == 0 && !transfer->error) {
      read_piece(transfer, piece, attempt);
    } else {
      if (failure.may_pass && cancellers_ == 0) health_of(*piece.member).read_failure = failure;
      failure.cause = fmt::format("cannot read a chunk back from offload path {}: {}",
                                  piece.member->name, failure.cause);
      wait_out(transfer, failure, [this, transfer, piece] { read_piece(transfer, piece, 1); });
    }
    settle(*transfer, lock);
  }

  void set_lanes_cancelling(bool cancelling) {
    for (const Member& member : members_) member.lane->set_cancelling(cancelling);
  }

  std::string describe_paths() const {
    std::string text;
    for (const Member& member : members_) {
      text +=
          fmt::format("{}{}: {}", text.empty() ? "" : "; ", member.name,
                      member.failure ? member.failure->cause : format_bytes(member.capacity_bytes));
    }
    return text;
  }

  const Warn warn_;
  const double timeout_seconds_;
  const Stopwatch clock_;
  mutable std::mutex mutex_;
  std::condition_variable idle_;
  std::vector<ChunkRecord> chunks_;
  int64_t reserved_bytes_ = 0;
  int transfers_ = 0;
  int cancellers_ = 0;
  int waiting_transfers_ = 0;  ///< Those that have waited, and have not ended.
  std::vector<Health> healths_;
  // Last, so that their threads end before the rest goes.
  Members members_;
  WaitingRoom waiting_room_;
};

}  // namespace

std::unique_ptr<ChunkStore> make_tier(Members members, Warn warn, double timeout_seconds) {
  return std::make_unique<Tier>(std::move(members), std::move(warn), timeout_seconds);
}

}  // namespace tiercel
