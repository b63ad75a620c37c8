#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "tiercel/core/machine_cache.h"

namespace tiercel {

/// The strategies chosen on one kind of machine, shared by all its processes.
/// Strategies round differently, so a choice is used only once it is on file.
class TuningFile {
 public:
  /// `machine` is one line that names all that a choice depends on, beside the shape.
  TuningFile(const std::filesystem::path& folder, std::string machine);

  /// The first choice on file for `key`, as an index into `names`. If there is none, calls
  /// `measure` and files its answer while other processes wait. Empty if no choice can be kept.
  std::optional<size_t> choose(const std::string& key, std::span<const std::string_view> names,
                               const std::function<size_t()>& measure) const;

 private:
  std::string machine_;
  MachineCacheFile file_;
};

}  // namespace tiercel
