#pragma once

#include <span>
#include <string>
#include <vector>

#include "tiercel/model/config.h"

namespace tiercel {

/// The matrices that peft's `target_modules` or `target_parameters` would pick: "all-linear", or
/// the last parts of modules' names. Stacks of experts also answer to the names of one expert's
/// matrices. Throws a UserError for a name that picks none, or a part of a module.
LoraTargets choose_targets(const ModelConfig& config, std::span<const std::string> names);

/// peft reaches routers and stacks of experts as parameters, and all else as modules.
struct PeftTargets {
  std::vector<std::string> modules;
  std::vector<std::string> parameters;
};

/// Short names that pick the configuration's targets, here and in peft.
PeftTargets peft_targets(const ModelConfig& config);
/// Both kinds in one list.
std::vector<std::string> target_names(const ModelConfig& config);

}  // namespace tiercel
