#include <algorithm>
#include <cmath>
#include <future>
#include <limits>

#include "tiercel/comm/agreement.h"
#include "tiercel/core/pages.h"
#include "tiercel/core/stopwatch.h"
#include "tiercel/core/units.h"
#include "tiercel/machine/probes.h"

namespace tiercel {
namespace {

constexpr double kPhaseSeconds = 0.25;
constexpr int64_t kMostBytes = 512 * kMiB;
constexpr int64_t kMostScratchBytes = 32 * kMiB;  // The store's probe left noise in that much.
constexpr int64_t kTransfersAtOnce = 8;

enum class Mix : uint8_t { writes, reads, both };

/// Moves chunks through the slots of the scratch, with a transfer under way in each.
class Traffic {
 public:
  Traffic(ChunkStore& store, Communicator& job, std::span<std::byte> scratch, int64_t bytes)
      : store_(store),
        job_(job),
        scratch_(scratch),
        chunk_bytes_(std::min(std::ssize(scratch), bytes) / kTransfersAtOnce / kPageBytes *
                     kPageBytes),
        chunks_(static_cast<ChunkId>(bytes / chunk_bytes_)) {}

  double bytes() const { return static_cast<double>(chunks_ * chunk_bytes_); }

  /// On the slowest rank, so that ranks which take turns at a disk each get their part. Infinite
  /// if a transfer failed.
  double seconds(Mix mix) {
    job_.exchange({});
    const Stopwatch watch;
    std::array<std::future<bool>, kTransfersAtOnce> slots;
    bool succeeded = true;
    for (ChunkId chunk = 0; chunk < chunks_ + kTransfersAtOnce; ++chunk) {
      std::future<bool>& slot = slots.at(chunk % kTransfersAtOnce);
      if (slot.valid() && !slot.get()) succeeded = false;
      if (chunk < chunks_ && succeeded) {
        slot = start(chunk, mix == Mix::reads || (mix == Mix::both && chunk % 2 == 0));
      }
    }
    const double taken = succeeded ? watch.seconds() : std::numeric_limits<double>::infinity();
    return std::ranges::max(from_all_ranks(job_, taken));
  }

  void discard() {
    for (ChunkId chunk = 0; chunk < chunks_; ++chunk) store_.discard(chunk);
  }

 private:
  std::future<bool> start(ChunkId chunk, bool reads) {
    const auto ended = std::make_shared<std::promise<bool>>();
    std::future<bool> result = ended->get_future();
    const Completion done = [ended](const std::exception_ptr& error) { ended->set_value(!error); };
    const std::span slot = scratch_.subspan(chunk % kTransfersAtOnce * chunk_bytes_, chunk_bytes_);
    reads ? store_.read(chunk, slot, done) : store_.write(chunk, slot, done);
    return result;
  }

  ChunkStore& store_;
  Communicator& job_;
  std::span<std::byte> scratch_;
  int64_t chunk_bytes_;
  ChunkId chunks_;
};

}  // namespace

void time_storage(ChunkStore& store, Communicator& job, std::span<std::byte> scratch,
                  Storage& storage) {
  const auto affordable = std::llround(storage.rates.mixed_bytes_per_second * kPhaseSeconds);
  const int64_t bytes = std::ranges::min(
      from_all_ranks(job, std::min<int64_t>({affordable, kMostBytes, storage.capacity_bytes / 2})));
  if (bytes < kMiB) return;
  Traffic traffic(store, job, scratch.first(std::min(std::ssize(scratch), kMostScratchBytes)),
                  bytes);
  // The first writes also pay for new blocks, which a run does only once.
  double seconds = traffic.seconds(Mix::writes);
  Storage timed = storage;
  const double used_before = process_seconds();
  const auto time = [&](Mix mix, double StorageRates::*rate) {
    if (std::isfinite(seconds)) seconds = traffic.seconds(mix);
    timed.rates.*rate = traffic.bytes() / seconds;
    const std::vector<PathStatus> paths = store.paths();
    for (size_t i = 0; i < paths.size(); ++i) {
      timed.paths[i].*rate = StorageRates::taking_turns(paths[i].read_bytes_per_second,
                                                        paths[i].write_bytes_per_second).*
                             rate;
    }
  };
  time(Mix::writes, &StorageRates::write_bytes_per_second);
  time(Mix::reads, &StorageRates::read_bytes_per_second);
  time(Mix::both, &StorageRates::mixed_bytes_per_second);
  timed.host_seconds_per_byte = (process_seconds() - used_before) / (3 * traffic.bytes());
  traffic.discard();
  if (std::isfinite(seconds)) storage = timed;
}

}  // namespace tiercel
