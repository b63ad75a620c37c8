#pragma once

#include <array>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tiercel/machine/measuring.h"
#include "tiercel/machine/profile_file.h"
#include "tiercel/passes/paper_job.h"
#include "tiercel/schedule/schedule.h"

namespace tiercel {

struct ProfileOptions {
  std::filesystem::path folder;  ///< Of the cache.
  int threads = 1;
  std::vector<std::string> paths;  ///< As in StoreOptions.
  /// For a tiny job: takes a glance at the machine, and neither reads nor writes the cache.
  bool brief = false;
};

/// Memory that probes may overwrite, and how much of a device's they may take for the time.
struct ProbeRoom {
  std::span<std::byte> scratch;
  int64_t device_bytes = 0;
};

/// What the steps of a real run took, on average.
struct ObservedStep {
  std::vector<double> host_seconds;  ///< By entry of the host's queue.
  double storage_seconds = 0;        ///< In which a read or a write was under way.
};

/// One rank's rates: from the cache where it has them, and else measured and kept there. All ranks
/// make the same calls, so whatever they share is measured while all use it.
class Profile {
 public:
  Profile(const Hardware& hardware, const ProfileOptions& options);

  const Machine& machine() const { return machine_; }
  bool is_brief() const { return options_.brief; }

  /// Each of these two measures once, however often it is called. The second forms grids.
  void measure_processors(DType precision, const ProbeRoom& room);
  void measure_groups(const ProbeRoom& room);
  /// The network is never cached: it is quick to measure, and differs between allocations.
  void measure_axes(const Grid& grid, const ProbeRoom& room);
  /// Times each kind of operation in the job's step, at its real shapes.
  void time_step(const JobShape& shape, const Batching& batching, const ProbeRoom& room);
  void measure_storage(const ProbeRoom& room);

  using Decision = std::array<int64_t, 5>;
  /// For a choice that changes rounding and follows from timings: the first decision ever made on
  /// this machine for `key`, calling `decide` if there is none. Empty if it could not be kept, as
  /// the next run might then decide otherwise. All ranks get the first rank's answer.
  std::optional<Decision> settle(const std::string& key, const std::function<Decision()>& decide);

  /// Replaces the probes' figures in the cache by those that a run has sustained. Ranks need not
  /// call it together, and `machine` stays as it is.
  void learn(const Schedule& step, const ObservedStep& observed);

 private:
  /// Only the first rank writes, so that thousands do not queue for one file.
  void keep(const ProfileFile::Entries& entries);
  /// The part of the computation's speed that goes with each core that something else takes.
  double share_of_a_core() const;

  Hardware hardware_;
  ProfileOptions options_;
  ProfileFile file_;
  std::string storage_key_;
  Machine machine_;
  bool knows_processors_ = false;
  bool knows_groups_ = false;
};

}  // namespace tiercel
