#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "tiercel/job/shared_options.h"

// The memory that a job will need, from config.json alone: before any weights are there, any rank
// is started or any device is opened. Where that leaves something open, the answer is a bound.

namespace tiercel {

struct MemoryDemand;

/// What the options do not say.
struct JobOutline {
  int ranks = 1;
  int host_ranks = 1;
  /// Bounds that stand in for the data, while `tokens` is empty.
  int64_t longest_whole = 0;  ///< Tokens of a record that has to fit in one row.
  int64_t examples = 0;       ///< As in DataSize.
};

struct LeastMemory {
  int64_t bytes = 0;          ///< What the host's ranks will add to the memory that they hold.
  std::string remedies;       ///< Sentences that say how to need less.
  int64_t written_bytes = 0;  ///< The part of `bytes` that checkpoints in RAM take already.
};

/// For the first rank's `demand`. `default_scratch` is where it spills without --offload.
LeastMemory least_for(DeviceChoice device, const Resources& resources, const JobOutline& outline,
                      const MemoryDemand& demand, const std::filesystem::path& default_scratch);

/// The longest rows that the outlined data could get, which also hold the records of `more_tokens`.
/// Once there is a token file or a length, it is `rows.seq_len`.
std::optional<int64_t> outlined_row_length(const std::filesystem::path& model,
                                           const RowOptions& rows, const JobOutline& outline,
                                           const std::filesystem::path& more_tokens = {});

}  // namespace tiercel
