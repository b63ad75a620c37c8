#pragma once

#include <string>
#include <string_view>

#include "tiercel/model/config.h"

namespace tiercel {

/// All before the last dot.
std::string_view parent_of(std::string_view module);
/// The last `count` parts of a name that has dots between them.
std::string_view last_parts(std::string_view module, int count = 1);
/// Whether `name` is the whole of a module's name, or its last parts.
bool names_module(std::string_view name, std::string_view module);

/// What the family's releases call the tensor that has this name in PyTorch.
std::string released_name(std::string_view name, const ModelConfig& config);

}  // namespace tiercel
