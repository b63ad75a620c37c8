#pragma once

#include <array>
#include <filesystem>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tiercel/core/json_object.h"
#include "tiercel/optim/sharded_state.h"

// A state file says itself which parts of which tensors it holds, so a reader needs to know nothing
// of the grid or the tiles that wrote it.

namespace tiercel {

enum class StateArray : uint8_t { weights, remainder, first_moment, second_moment, scales };
inline constexpr std::array kStateArrays{StateArray::weights, StateArray::remainder,
                                         StateArray::first_moment, StateArray::second_moment,
                                         StateArray::scales};

/// Absent if the shard has no such array.
Value array_of(const Shard& shard, StateArray array);

struct StoredArray {
  DType dtype = DType::f32;
  int64_t offset = 0;  ///< In the file.
};

/// A rectangle of a tensor, by the tensor's name in checkpoints.
struct NamedBlock {
  std::string tensor;
  Range rows;
  Range cols;

  int64_t size() const { return rows.size() * cols.size(); }
  friend bool operator==(const NamedBlock&, const NamedBlock&) = default;
};

/// A run of values: those of `blocks` end to end, each row by row, and then any padding.
struct StoredShard {
  int64_t values = 0;
  std::vector<NamedBlock> blocks;
  std::array<std::optional<StoredArray>, kStateArrays.size()> arrays;

  const std::optional<StoredArray>& operator[](StateArray array) const {
    return arrays[static_cast<size_t>(array)];
  }
};

NamedBlock named(const TensorBlock& block);
/// The blocks that make up some of a shard's `values`, which count from its start.
std::vector<NamedBlock> blocks_of(const Parameter& parameter, const Shard& shard, Range values);

/// One line of the index, with its end.
std::string format_stored_shard(const StoredShard& shard);
/// Throws a UserError that names `path` unless the shard lies within the file's `data_bytes`.
StoredShard parse_stored_shard(std::string_view line, int64_t data_bytes,
                               const std::filesystem::path& path);

std::string state_file_name(int rank);
std::string_view dtype_name(DType dtype);
DType read_dtype(const JsonObject& object, std::string_view key,
                 std::initializer_list<DType> allowed);

}  // namespace tiercel
