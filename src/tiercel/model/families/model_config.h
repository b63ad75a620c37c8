#pragma once

#include <filesystem>

#include "tiercel/model/config.h"

namespace tiercel {

/// Reads `folder`/config.json. Throws a UserError that names any setting which would change the
/// arithmetic and is not implemented.
ModelConfig read_model_config(const std::filesystem::path& folder);

}  // namespace tiercel
