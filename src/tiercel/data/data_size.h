#pragma once

#include <cstdint>
#include <filesystem>

#include "tiercel/data/batches.h"

namespace tiercel {

/// The `Document::file` of a canary. It is no part of the user's data, and is not counted.
inline constexpr int32_t kPlantedFile = -1;

/// How much there is to learn from. Records without a target are left out.
struct DataSize {
  int64_t records = 0;
  /// The records, where a long text counts once for each row, and a chat for each document.
  int64_t examples = 0;
  int64_t tokens = 0;
  int64_t targets = 0;
  int64_t longest = 0;  ///< Document of the whole file, in tokens.
};

/// Counts each record on the options' side once, and reads no tokens.
DataSize measure_data(const std::filesystem::path& token_file, const BatchOptions& options);

}  // namespace tiercel
