#pragma once

#include <memory>

#include "tiercel/passes/paper_job.h"
#include "tiercel/plan/search/planner.h"

namespace tiercel {

double seconds_in_endless_memory(const std::shared_ptr<const Program>& step,
                                 const Machine& machine);

/// What a rank would hold and wait for besides the work of its programs.
struct Surcharge {
  double held_bytes = 0;
  double optimizer_bytes = 0;  ///< Of those.
  double summed_bytes = 0;     ///< Held too, if a step has several groups.
  /// Of each pass through the layers, forward or backward. Nothing hides them.
  double pass_seconds = 0;
  /// Of a transfer under the first group's forward pass, and of one under the last's backward pass.
  double sharing_seconds = 0;
};

/// About what a step takes on `shape`'s grid. It simulates the real programs of one and two layers
/// of each kind without placing them, and extends their time and memory to all layers. Of the pins,
/// it heeds the micro-batch and the group.
double sketch_seconds(const JobShape& shape, const Arenas& arenas, const Machine& machine,
                      const Pins& pins = {}, const Surcharge& surcharge = {});

}  // namespace tiercel
