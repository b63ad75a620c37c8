#pragma once

#include <vector>

#include "tiercel/comm/communicator.h"

namespace tiercel {

/// The hardware threads of one physical core.
using Core = std::vector<int>;

/// The cores for rank `index` of `ranks` that may all run on `cores`. If there are too few for
/// `threads` each, every rank gets them all and the kernel balances the load.
std::vector<Core> share_of_cores(const std::vector<Core>& cores, int ranks, int index, int threads);

/// Keeps this process on cores that no other rank uses, for as long as it lives.
///
/// Ranks that may run on the same cores divide them. A binding that the user or the scheduler chose
/// is never widened, but Open MPI's default is, since it leaves each of two ranks a single core.
class OwnCores {
 public:
  /// Every rank of `job` makes one. `threads` is what the user asked for, or 0.
  OwnCores(Communicator& job, int threads);
  ~OwnCores();
  OwnCores(const OwnCores&) = delete;
  OwnCores& operator=(const OwnCores&) = delete;

  /// The number of threads to compute with. Unless the user chose, it is the same on all ranks.
  int threads() const { return threads_; }

 private:
  void take_share(Communicator& job);

  int threads_;
};

}  // namespace tiercel
