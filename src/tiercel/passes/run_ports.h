#pragma once

#include <functional>
#include <vector>

#include "tiercel/passes/step_program.h"
#include "tiercel/passes/transfer_programs.h"

namespace tiercel {

/// How the programs of a run reach the world outside. It must outlive their schedules.
struct RunPorts {
  ShardPort read_shard;
  MomentPort read_moments;
  StepPorts step;
  ShardPort write_shard;
  bool takes_checkpoints = true;
  /// Each writes a repeating program, whose schedule has the same place in
  /// RunSchedules::interludes. They are set before the planner is made.
  std::vector<std::function<Program(const TrainingJob&, const Recipe&)>> interludes;
};

}  // namespace tiercel
