#pragma once

#include <filesystem>

#include "tiercel/core/error.h"
#include "tiercel/job/shared_options.h"

// A command calls these before it reads anything of a folder. They tell `note` what they did.

namespace tiercel {

/// Finishes a save that was cut off in `folder`, or throws a UserError.
void finish_save_in(const std::filesystem::path& folder, const Warn& note);

/// The same for the model and the adapter.
void finish_inputs_saves(const ModelPaths& inputs, const Warn& note);

/// The same for those and `out`. If that was a save in place, a command that `overwrites` it anew
/// is refused: it is most likely the same command, and would apply twice.
void finish_saves(const ModelPaths& inputs, const std::filesystem::path& out, bool overwrites,
                  const Warn& note);

/// Removes the scratch that a killed run left in `out`, where no further run will come to do so.
void remove_abandoned_scratch(const std::filesystem::path& out, const Warn& note);

}  // namespace tiercel
