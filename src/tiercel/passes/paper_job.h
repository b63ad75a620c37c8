#pragma once

#include <span>
#include <string>

#include "tiercel/passes/run_ports.h"

namespace tiercel {

/// All that decides what a step costs.
struct JobShape {
  ModelConfig model;
  Grid grid;
  DType precision = DType::bf16;
  MomentFormat moments = MomentFormat::fp32;
  int64_t batch_rows = 0;
  int64_t row_length = 0;
  bool has_device = false;
  RowFill fill;

  static JobShape of(const TrainingJob& job);

  int64_t layers() const { return std::ssize(model.layers); }
  /// The same with just these layers, in tiles of the same size.
  JobShape with_layers(std::span<const int> chosen) const;
  /// With about `count` layers that stand for all, and at least one of each kind.
  JobShape with_fewer_layers(int64_t count) const;
  /// Whether a step takes less time than measuring the machine would.
  bool is_tiny() const;
  /// Differs between shapes that cost differently.
  std::string key() const;
};

/// A job that is only planned: its programs reach no data and no weights.
class PaperJob {
 public:
  explicit PaperJob(const JobShape& shape);
  PaperJob(const PaperJob&) = delete;
  PaperJob& operator=(const PaperJob&) = delete;

  const TrainingJob& job() const { return job_; }
  RunPorts& ports() { return ports_; }
  /// Its tasks may be called on any operands, while this object lives.
  Program step(const Recipe& recipe) {
    return make_step_program(job_.with_state_for(recipe.batching()), recipe, ports_.step);
  }

 private:
  Decoder decoder_;
  ShardedState state_;
  TrainingJob job_;
  RunPorts ports_;
};

}  // namespace tiercel
