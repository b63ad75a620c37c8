#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "tiercel/checkpoint/manifest.h"
#include "tiercel/comm/communicator.h"
#include "tiercel/job/observer.h"
#include "tiercel/job/train_options.h"

namespace tiercel {

/// Values as the command line takes them, by names such as "--lr". A flag is "on" or "off".
using OptionTexts = std::map<std::string, std::string>;

/// The checkpoint, or the finished run, that `--resume` or `--resume-from` continues.
struct StoredRun {
  std::filesystem::path source;       ///< The checkpoint's folder, or the finished run's record.
  std::filesystem::path model_files;  ///< The folder of its configuration and tokenizer.
  Manifest manifest;
  OptionTexts options;  ///< Those that the engine chose itself too. None of them names a place.
};

/// Reads a manifest and no state. Damage is left for the run to report, and gives nothing here.
std::optional<StoredRun> find_stored_run(const TrainOptions& options);

/// Gives each field that is unset, or has its default value, the value in `stored`. Returns the
/// options that this decided. Throws a UserError for a value that it cannot read.
OptionTexts take_options(const OptionTexts& stored, TrainOptions& options);

/// The same for all ranks, with what the first one finds.
TrainOptions with_stored_options(TrainOptions options, Communicator& job, Observer& observer);

}  // namespace tiercel
