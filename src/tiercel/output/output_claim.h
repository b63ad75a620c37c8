#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "tiercel/comm/communicator.h"
#include "tiercel/output/lock_pulse.h"

namespace tiercel {

/// Keeps other runs out of `out` for as long as it lives, or its process does.
///
/// The ranks of a job may see one folder under that name, or one on each host. The first rank that
/// sees a folder is its keeper: it holds the lock, and renames and removes checkpoints there.
class OutputClaim {
 public:
  /// All ranks make one, and all throw a UserError if a folder is taken or cannot be written.
  /// Without `all_ranks_write`, only the first rank's folder is claimed.
  OutputClaim(std::filesystem::path out, Communicator& job, bool all_ranks_write);
  ~OutputClaim() { release(); }
  OutputClaim(const OutputClaim&) = delete;
  OutputClaim& operator=(const OutputClaim&) = delete;

  /// Locks the folder again if it has lost its lock file. Throws a UserError if it is taken.
  void renew();

  bool is_keeper() const { return !ranks_.empty(); }
  /// On a keeper: the ranks that write to its folder.
  const std::vector<int>& ranks() const { return ranks_; }

 private:
  void find_keepers(Communicator& job);
  void lock();
  void release();

  std::filesystem::path out_;
  std::vector<int> ranks_;
  int lock_ = -1;
  std::unique_ptr<LeaseRenewal> pulse_;
  bool made_out_ = false;
};

/// Throws the UserError that a claim would if another run holds `out`. It writes nothing.
void require_unclaimed(const std::filesystem::path& out);

}  // namespace tiercel
