#include "tiercel/checkpoint/stored_state.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "tiercel/checkpoint/int8_moments.h"

namespace tiercel {
namespace {

constexpr int64_t kRunValues = int64_t{1} << 14;

int64_t values_in_common(const NamedBlock& one, const NamedBlock& other) {
  return one.rows.intersect(other.rows).size() * one.cols.intersect(other.cols).size();
}

}  // namespace

StoredState::StoredState(const std::filesystem::path& folder, const Manifest& manifest,
                         std::span<const NamedBlock> wanted, int first_file)
    : files_(folder, manifest.states) {
  BlocksByTensor by_tensor;
  int64_t missing = 0;
  for (const NamedBlock& block : wanted) {
    by_tensor[block.tensor].add(block);
    missing += block.size();
  }
  for (auto& [tensor, blocks] : by_tensor) blocks.sort();
  const auto count = static_cast<int>(manifest.states.size());
  for (int offset = 0; offset < count && missing > 0; ++offset) {
    missing -= index_file((first_file + offset) % count, by_tensor);
  }
  for (auto& [tensor, pieces] : pieces_) pieces.sort();
  if (missing != 0) {
    throw UserError("{} does not hold this model's tensors. Check that it is the right checkpoint.",
                    folder.string());
  }
}

int64_t StoredState::index_file(int file, const BlocksByTensor& wanted) {
  const StateFileInfo& info = files_.files()[file];
  const std::string index =
      files_.read_text(file, info.data_bytes + info.choices_bytes, info.index_bytes);
  int64_t found = 0;
  for (std::string_view rest = index; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(rest.size(), line.size() + 1));
    StoredShard shard = parse_stored_shard(line, info.data_bytes, files_.path(file));
    const int64_t found_before = found;
    int64_t first_value = 0;
    for (const NamedBlock& block : shard.blocks) {
      int64_t common = 0;
      if (const auto others = wanted.find(block.tensor); others != wanted.end()) {
        for (const NamedBlock& other : others->second.near(block.rows)) {
          common += values_in_common(block, other);
        }
      }
      if (common > 0) {
        pieces_[block.tensor].add({sources_.size(), first_value, block.rows, block.cols});
      }
      found += common;
      first_value += block.size();
    }
    if (found > found_before) sources_.push_back({file, std::move(shard)});
  }
  return found;
}

void StoredState::read(StateArray array, std::span<const NamedBlock> blocks,
                       std::span<float> values) {
  struct Overlap {
    const Piece* piece;
    const NamedBlock* block;
    std::span<float> values;
  };
  std::vector<Overlap> overlaps;
  for (const NamedBlock& block : blocks) {
    for (const Piece& piece : pieces_[block.tensor].near(block.rows)) {
      overlaps.push_back({&piece, &block, values.first(block.size())});
    }
    values = values.subspan(block.size());
  }
  std::ranges::fill(values, 0.0F);
  // In the files' order. Experts have many small blocks, each with pieces in several files, and a
  // file is read and checked a MiB at a time.
  std::ranges::sort(overlaps, {}, [](const Overlap& overlap) {
    return std::pair(overlap.piece->source, overlap.piece->first_value);
  });
  for (const Overlap& overlap : overlaps) {
    read_piece(array, *overlap.piece, *overlap.block, overlap.values);
  }
}

void StoredState::read_piece(StateArray array, const Piece& piece, const NamedBlock& block,
                             std::span<float> values) {
  const Range rows = piece.rows.intersect(block.rows);
  const Range cols = piece.cols.intersect(block.cols);
  if (rows.empty() || cols.empty()) return;
  const int64_t rows_at_once = piece.cols == block.cols ? rows.size() : 1;
  for (int64_t row = rows.begin; row < rows.end; row += rows_at_once) {
    const int64_t from = piece.first_value + (row - piece.rows.begin) * piece.cols.size() +
                         (cols.begin - piece.cols.begin);
    const int64_t to =
        (row - block.rows.begin) * block.cols.size() + (cols.begin - block.cols.begin);
    const int64_t count = rows_at_once * cols.size();
    for (int64_t done = 0; done < count; done += kRunValues) {
      decode(sources_[piece.source], array, from + done,
             values.subspan(to + done, std::min(kRunValues, count - done)));
    }
  }
}

template <typename Stored>
std::span<const Stored> StoredState::fetch(const Source& source, StateArray array, Range values,
                                           std::vector<Stored>& buffer) {
  buffer.resize(values.size());
  files_.read(source.file, source.shard[array]->offset + values.begin * int64_t{sizeof(Stored)},
              std::as_writable_bytes(std::span(buffer)));
  return buffer;
}

void StoredState::decode(const Source& source, StateArray array, int64_t first,
                         std::span<float> values) {
  const StoredArray stored = source.shard[array].value();
  const Range range = Range{0, std::ssize(values)}.shifted(first);
  if (stored.dtype == DType::f32) {
    files_.read(source.file, stored.offset + first * size_of(DType::f32),
                std::as_writable_bytes(values));
  } else if (stored.dtype == DType::u8) {
    const Range blocks{first / kMomentBlockValues, ceil_div(range.end, kMomentBlockValues)};
    const auto scales = fetch(source, StateArray::scales, blocks.scaled(2), scales_);
    const auto codes = fetch(source, array, range, codes_);
    const bool second = array == StateArray::second_moment;
    for (int64_t i = 0; i < range.size(); ++i) {
      const int64_t block = (first + i) / kMomentBlockValues - blocks.begin;
      values[i] = decode_moment(second, codes[i], scales[2 * block + (second ? 1 : 0)]);
    }
  } else {
    std::ranges::transform(fetch(source, array, range, halves_), values.begin(), to_float);
    if (array != StateArray::weights) return;
    const auto remainders = fetch(source, StateArray::remainder, range, remainders_);
    for (int64_t i = 0; i < range.size(); ++i) {
      values[i] = std::bit_cast<float>(std::bit_cast<uint32_t>(values[i]) +
                                       static_cast<uint32_t>(remainders[i]));
    }
  }
}

bool StoredState::copy_int8(StateArray array, std::span<const NamedBlock> blocks, int64_t values,
                            std::span<std::byte> bytes) {
  if (blocks.empty()) return false;
  for (const Piece& piece : pieces_[blocks.front().tensor].near(blocks.front().rows)) {
    const auto& [file, shard] = sources_[piece.source];
    if (shard[StateArray::scales] && shard.values == values &&
        std::ranges::equal(shard.blocks, blocks)) {
      files_.read(file, shard[array]->offset, bytes);
      return true;
    }
  }
  return false;
}

}  // namespace tiercel
