#pragma once

#include <map>
#include <span>
#include <vector>

#include "tiercel/checkpoint/row_index.h"
#include "tiercel/checkpoint/state_file.h"
#include "tiercel/checkpoint/state_index.h"

namespace tiercel {

/// A checkpoint as whole tensors of fp32 values, whichever ranks held them and in whatever format.
class StoredState {
 public:
  /// Finds the `wanted` blocks. It looks in `first_file` first, and in no more files than it must.
  /// Throws a UserError if the checkpoint lacks any of their values.
  StoredState(const std::filesystem::path& folder, const Manifest& manifest,
              std::span<const NamedBlock> wanted, int first_file);

  /// The master weights or one of the moments, for `blocks` end to end. Zeros follow them.
  void read(StateArray array, std::span<const NamedBlock> blocks, std::span<float> values);
  /// Copies an array of int8 moments as it is, if some shard has just these blocks and values.
  bool copy_int8(StateArray array, std::span<const NamedBlock> blocks, int64_t values,
                 std::span<std::byte> bytes);

 private:
  struct Source {
    int file = 0;
    StoredShard shard;
  };
  /// One block of a source.
  struct Piece {
    size_t source = 0;
    int64_t first_value = 0;
    Range rows;
    Range cols;
  };
  using BlocksByTensor = std::map<std::string, RowIndex<NamedBlock>>;

  /// Returns how many of the wanted values the file has.
  int64_t index_file(int file, const BlocksByTensor& wanted);
  void read_piece(StateArray array, const Piece& piece, const NamedBlock& block,
                  std::span<float> values);
  void decode(const Source& source, StateArray array, int64_t first, std::span<float> values);
  template <typename Stored>
  std::span<const Stored> fetch(const Source& source, StateArray array, Range values,
                                std::vector<Stored>& buffer);

  StateFileReader files_;
  std::vector<Source> sources_;
  std::map<std::string, RowIndex<Piece>> pieces_;  ///< By tensor.
  std::vector<BFloat16> halves_;
  std::vector<int16_t> remainders_;
  std::vector<uint8_t> codes_;
  std::vector<float> scales_;
};

}  // namespace tiercel
