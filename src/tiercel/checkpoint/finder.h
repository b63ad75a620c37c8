#pragma once

#include <optional>

#include "tiercel/checkpoint/manifest.h"
#include "tiercel/comm/communicator.h"
#include "tiercel/job/observer.h"
#include "tiercel/output/checkpoint_folder.h"

// All ranks call these, each checks its share of the files, and all get the same answer or the same
// UserError. Only the first needs to see the manifest.

namespace tiercel {

/// A checkpoint that has been read from end to end, and found whole.
struct Checkpoint {
  std::filesystem::path folder;
  Manifest manifest;
};

Checkpoint open_checkpoint(const std::filesystem::path& folder, Communicator& job,
                           Observer& observer);

/// Warns of each damaged one that it passes over, and throws if all are damaged.
std::optional<Checkpoint> newest_checkpoint(const CheckpointFolder& folder, Communicator& job,
                                            Observer& observer);

/// Nothing if the first rank's file is absent or damaged.
std::optional<Manifest> read_record(const std::filesystem::path& path, Communicator& job);

}  // namespace tiercel
