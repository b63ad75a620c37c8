#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tiercel/comm/grid.h"
#include "tiercel/core/dtype.h"
#include "tiercel/core/error.h"
#include "tiercel/job/progress.h"

// docs/checkpoints.md gives the format.

namespace tiercel {

inline constexpr int kCheckpointVersion = 1;

/// A whole checkpoint of a format that this release does not know. It is no sign of damage.
class UnknownCheckpointVersion : public UserError {
 public:
  using UserError::UserError;
};

/// One rank's file: three sections end to end, and then the checksums of their blocks.
struct StateFileInfo {
  int64_t data_bytes = 0;
  int64_t choices_bytes = 0;
  int64_t index_bytes = 0;
  uint64_t checksum = 0;
  int64_t threads = 1;

  int64_t content_bytes() const { return data_bytes + choices_bytes + index_bytes; }
};

/// The metrics, the configuration or a file of the tokenizer.
struct CompanionFile {
  std::string name;
  int64_t bytes = 0;
  uint64_t checksum = 0;
};

struct Manifest {
  TrainingProgress progress;
  int64_t steps = 0;                         ///< Of the whole run.
  std::map<std::string, std::string> facts;  ///< What decides the result, by its name for users.
  std::map<std::string, std::string> caller_options;  ///< As in CheckpointOptions.
  DType save_dtype = DType::f32;
  bool save_dtype_is_inherited = false;  ///< From the input, since the user chose none.
  bool out_had_no_model = false;         ///< So the run has no leave to replace one.
  int64_t batch_size = 1;
  GridShape grid{1, 1, 1, 1};
  std::optional<bool> experts_in_place;  ///< Unset if there are no experts, or Z is 1.
  int64_t micro_batch = 1;
  int64_t group = 1;
  int64_t tile_values = 0;  ///< As in ModelConfig.
  std::string device;
  std::vector<StateFileInfo> states;  ///< By rank. The record of a finished run has none.
  std::vector<CompanionFile> companions;
};

std::string format_manifest(const Manifest& manifest);
/// Makes a manifest of the text that follows its first line, which is the checksum of that text.
std::string seal_manifest(std::string_view body);

/// Throws a UserError that names `path` if the bytes are damaged or claim absurd sizes. What it
/// allocates depends on their length alone.
Manifest parse_manifest(std::string_view bytes, const std::filesystem::path& path);
Manifest read_manifest(const std::filesystem::path& path);
/// Syncs the file too.
void write_manifest(const std::filesystem::path& path, const Manifest& manifest);

}  // namespace tiercel
