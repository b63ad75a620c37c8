#pragma once

#include <cstdint>
#include <filesystem>

#include "tiercel/job/observer.h"
#include "tiercel/job/shared_options.h"

namespace tiercel {

struct ExportOptions {
  std::filesystem::path checkpoint;  ///< Its folder, or a run's `out` for the newest whole one.
  OutputOptions output;
};

/// Writes the checkpoint as a Hugging Face or peft folder, a few rows at a time. Returns its step.
int64_t export_checkpoint(const ExportOptions& options, Observer& observer);

}  // namespace tiercel
