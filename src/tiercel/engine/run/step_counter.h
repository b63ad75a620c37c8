#pragma once

#include <array>
#include <vector>

#include "tiercel/comm/communicator.h"
#include "tiercel/job/observer.h"
#include "tiercel/passes/step_program.h"

namespace tiercel {

/// Sums what the ranks have computed and moved in each step. Every rank calls it.
class StepCounter {
 public:
  /// Counts traffic from now on.
  StepCounter(Communicator& job, const Grid& grid, const ChunkStore& store);

  /// The loss, the gradient norm and the traffic since the last call: the same on all ranks.
  StepMetrics count(const StepPorts& ports, int64_t targets);

 private:
  Communicator& job_;
  Grid grid_;
  const ChunkStore& store_;
  std::vector<PathStatus> paths_before_;
  std::array<int64_t, 4> sent_before_;
};

}  // namespace tiercel
