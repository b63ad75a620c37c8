#pragma once

#include <map>
#include <string>

#include "tiercel/comm/module_loader.h"

// NVIDIA's libraries that the CUDA module needs. Reasons have no capital and no full stop.

namespace tiercel {

/// Names the library that kept `module` from loading, and the remedy. Empty if the cause was not
/// a missing library.
std::string explain_missing_library(const ModuleEntry& module);

/// Loads the files that cuDNN and NVRTC would open only at first use, if `module` links to them.
/// Returns why one could not be loaded, or nothing.
std::string load_late_libraries(const ModuleEntry& module);

/// The versions of cuBLAS, cuDNN and NCCL by those names, as far as `module` links to them. Call
/// it only after `load_late_libraries` has succeeded.
std::map<std::string, std::string> library_versions(const ModuleEntry& module);

}  // namespace tiercel
