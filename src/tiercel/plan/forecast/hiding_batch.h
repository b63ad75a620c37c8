#pragma once

#include <optional>

#include "tiercel/plan/search/estimate.h"

namespace tiercel {

struct PlannedJob;

/// A batch with which computation hides a step's traffic, or else the fastest found.
struct HidingBatch {
  int64_t rows = 0;
  double speedup = 1;        ///< In tokens a second.
  double waiting_share = 0;  ///< The part of its step in which the processor is idle.

  bool hides() const;
};

/// Plans ever larger batches in miniature. Nothing if traffic does not bound the job's step.
std::optional<HidingBatch> find_hiding_batch(const PlannedJob& job, const EstimateOptions& options);

}  // namespace tiercel
