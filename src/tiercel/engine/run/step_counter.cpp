#include "tiercel/engine/run/step_counter.h"

#include <cmath>

#include "tiercel/comm/agreement.h"

namespace tiercel {

StepCounter::StepCounter(Communicator& job, const Grid& grid, const ChunkStore& store)
    : job_(job),
      grid_(grid),
      store_(store),
      paths_before_(store.paths()),
      sent_before_(job.bytes_sent()) {}

StepMetrics StepCounter::count(const StepPorts& ports, int64_t targets) {
  const std::vector<PathStatus> paths = store_.paths();
  const std::array<int64_t, 4> sent = job_.bytes_sent();
  // The ranks along X and Y have computed the same loss.
  const bool counts_loss = grid_.rank % grid_.stride(Axis::z) == 0;
  std::vector<double> own{counts_loss ? ports.loss_sum : 0, ports.gradient_squares};
  for (size_t axis = 0; axis < sent.size(); ++axis) {
    own.push_back(static_cast<double>(sent[axis] - sent_before_[axis]));
  }
  for (size_t i = 0; i < paths.size(); ++i) {
    own.push_back(static_cast<double>(paths[i].bytes_read - paths_before_[i].bytes_read));
    own.push_back(static_cast<double>(paths[i].bytes_written - paths_before_[i].bytes_written));
  }
  paths_before_ = paths;
  sent_before_ = sent;

  const std::vector<double> totals = sum_over_ranks(job_, own);
  auto total = totals.begin();
  StepMetrics metrics;
  metrics.loss = *total++ / static_cast<double>(targets);
  metrics.grad_norm = std::sqrt(*total++);
  for (int64_t& bytes : metrics.bytes_sent) bytes = std::llround(*total++);
  for (const PathStatus& path : paths) {
    PathTraffic& traffic = metrics.paths.emplace_back(PathTraffic{path.name});
    metrics.bytes_read += traffic.bytes_read = std::llround(*total++);
    metrics.bytes_written += traffic.bytes_written = std::llround(*total++);
  }
  return metrics;
}

}  // namespace tiercel
