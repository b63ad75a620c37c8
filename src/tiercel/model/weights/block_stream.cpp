#include "tiercel/model/weights/block_stream.h"

#include <algorithm>
#include <functional>

#include "tiercel/core/error.h"
#include "tiercel/model/weights/conversion.h"
#include "tiercel/model/weights/weights.h"

namespace tiercel {
namespace {

constexpr int64_t kTileValues = int64_t{96} * 1024;
static_assert(2 * kTileValues * sizeof(float) <= kWeightStreamBytes / 2);

/// Leaves a tile enough rows to fill cache lines when it is transposed.
constexpr int64_t kMaxTileCols = kTileValues / 16;

/// A part of a block that fits the buffers.
struct Tile {
  int64_t rows;
  int64_t cols;
  int64_t file_offset;
  int64_t first_value;  ///< In the caller's memory.
  /// Values from row to row in the encoded buffer. If it is the file's, one transfer moves all.
  int64_t pitch;
};

template <typename Visit>
void for_each_tile(const FileMatrix& matrix, const StoredBlock& block, int64_t max_skipped_bytes,
                   Visit visit) {
  const int64_t value_bytes = size_of(matrix.dtype);
  const int64_t max_cols = block.transposed ? kMaxTileCols : kTileValues;
  for (int64_t col = 0; col < block.cols.size(); col += max_cols) {
    const int64_t cols = std::min(max_cols, block.cols.size() - col);
    const bool whole_rows =
        matrix.cols <= kTileValues && (matrix.cols - cols) * value_bytes <= max_skipped_bytes;
    const int64_t pitch = whole_rows ? matrix.cols : cols;
    for (int64_t row = 0; row < block.rows.size(); row += kTileValues / pitch) {
      const int64_t first = (block.rows.begin + row) * matrix.cols + block.cols.begin + col;
      visit(Tile{.rows = std::min(kTileValues / pitch, block.rows.size() - row),
                 .cols = cols,
                 .file_offset = matrix.offset + first * value_bytes,
                 .first_value = block.transposed ? col * block.rows.size() + row
                                                 : row * block.cols.size() + col,
                 .pitch = pitch});
    }
  }
}

/// Calls `transfer(file offset, bytes)` for each run of the tile that is contiguous in the file.
template <typename Transfer>
void for_each_run(const FileMatrix& matrix, const Tile& tile, std::span<std::byte> encoded,
                  Transfer transfer) {
  const int64_t value_bytes = size_of(matrix.dtype);
  if (tile.pitch == matrix.cols) {
    const int64_t values = (tile.rows - 1) * tile.pitch + tile.cols;
    transfer(tile.file_offset, encoded.first(values * value_bytes));
    return;
  }
  for (int64_t row = 0; row < tile.rows; ++row) {
    transfer(tile.file_offset + row * matrix.cols * value_bytes,
             encoded.subspan(row * tile.pitch * value_bytes, tile.cols * value_bytes));
  }
}

/// Calls `transfer(part, its values)`, and returns whether that always returned true.
template <typename Value, typename Transfer>
bool for_each_part(std::span<const StoredBlock> parts, std::span<Value> values, Transfer transfer) {
  bool finite = true;
  for (const StoredBlock& part : parts) {
    const int64_t count = part.rows.size() * part.cols.size();
    TIERCEL_ASSERT(count <= std::ssize(values));
    finite &= transfer(part, values.first(count));
    values = values.subspan(count);
  }
  TIERCEL_ASSERT(values.empty());
  return finite;
}

void transpose(const float* source, int64_t source_stride, int64_t rows, int64_t cols,
               float* target, int64_t target_stride) {
  constexpr int64_t kBandRows = 8;  // Stays within the cache's ways whatever the stride.
  for (int64_t band = 0; band < rows; band += kBandRows) {
    const int64_t band_end = std::min(rows, band + kBandRows);
    for (int64_t col = 0; col < cols; ++col) {
      for (int64_t row = band; row < band_end; ++row) {
        target[col * target_stride + row] = source[row * source_stride + col];
      }
    }
  }
}

}  // namespace

void BlockStream::allocate() {
  encoded_.resize(kTileValues * sizeof(float));
  untransposed_.resize(kTileValues);
}

bool BlockStream::read(const FileMatrix& matrix, std::span<const StoredBlock> parts,
                       std::span<float> values) {
  allocate();
  return for_each_part(parts, values, std::bind_front(&BlockStream::read_part, this, matrix));
}

bool BlockStream::write(const FileMatrix& matrix, std::span<const StoredBlock> parts,
                        std::span<const float> values) {
  allocate();
  return for_each_part(parts, values, std::bind_front(&BlockStream::write_part, this, matrix));
}

bool BlockStream::read_part(const FileMatrix& matrix, const StoredBlock& block,
                            std::span<float> values) {
  bool finite = true;
  for_each_tile(matrix, block, kMaxSkippedBytes, [&](const Tile& tile) {
    for_each_run(matrix, tile, encoded_, [&](int64_t offset, std::span<std::byte> bytes) {
      if (matrix.transposition.lines > 0) return window_.read(matrix, offset, bytes);
      matrix.file->read_at(offset, bytes);
    });
    float* const first = &values[tile.first_value];
    for (int64_t row = 0; row < tile.rows; ++row) {
      float* const target =
          block.transposed ? &untransposed_[row * tile.cols] : first + row * block.cols.size();
      finite &= decode_values(matrix.dtype, &encoded_[row * tile.pitch * size_of(matrix.dtype)],
                              {target, target + tile.cols});
    }
    if (block.transposed) {
      transpose(untransposed_.data(), tile.cols, tile.rows, tile.cols, first, block.rows.size());
    }
  });
  return finite;
}

bool BlockStream::write_part(const FileMatrix& matrix, const StoredBlock& block,
                             std::span<const float> values) {
  bool finite = true;
  for_each_tile(matrix, block, 0, [&](const Tile& tile) {
    const float* const first = &values[tile.first_value];
    if (block.transposed) {
      transpose(first, block.rows.size(), tile.cols, tile.rows, untransposed_.data(), tile.cols);
    }
    for (int64_t row = 0; row < tile.rows; ++row) {
      const float* const source =
          block.transposed ? &untransposed_[row * tile.cols] : first + row * block.cols.size();
      finite &= encode_values(matrix.dtype, {source, source + tile.cols},
                              &encoded_[row * tile.pitch * size_of(matrix.dtype)]);
    }
    for_each_run(matrix, tile, encoded_, [&](int64_t offset, std::span<std::byte> bytes) {
      if (matrix.transposition.lines > 0) return window_.write(matrix, offset, bytes);
      matrix.file->write_at(offset, bytes);
    });
  });
  return finite;
}

}  // namespace tiercel
