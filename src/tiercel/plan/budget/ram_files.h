#pragma once

#include <span>
#include <string>

#include "tiercel/job/train_options.h"
#include "tiercel/model/config.h"
#include "tiercel/program/program.h"

namespace tiercel {

/// What one rank's files will take of its host's memory, because they lie on tmpfs or ramfs.
struct RamFiles {
  int64_t bytes = 0;
  int64_t written_bytes = 0;  ///< The part of them that is there already, and so is not free.
  std::string remedy;         ///< A sentence for a refusal, or nothing.
};

/// The model that `output.out` will get. Its weights may still have to be downloaded.
RamFiles model_in_ram(const WeightOptions& start, const OutputOptions& output,
                      const ModelConfig& model);

/// That, on the first rank, and the rank's part of the checkpoints. `steps` may be unknown.
RamFiles outputs_in_ram(const TrainOptions& options, const ModelConfig& model, const Grid& grid,
                        std::span<const Chunk> state, std::optional<int64_t> steps);

/// The first of these values of --offload that is in RAM, or nothing.
std::string scratch_in_ram(std::span<const std::string> paths);

}  // namespace tiercel
