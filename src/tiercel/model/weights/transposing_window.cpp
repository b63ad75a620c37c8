#include "tiercel/model/weights/transposing_window.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace tiercel {
namespace {

template <typename Bits, int64_t kRows>
void transpose_band(const std::byte* source, int64_t source_stride, int64_t cols, std::byte* target,
                    int64_t target_stride) {
  constexpr int64_t kBytes = sizeof(Bits);
  for (int64_t col = 0; col < cols; ++col) {
    std::array<Bits, kRows> column;
#pragma GCC unroll 8
    for (int64_t row = 0; row < kRows; ++row) {
      std::memcpy(&column[row], source + (row * source_stride + col) * kBytes, kBytes);
    }
    std::memcpy(target + col * target_stride * kBytes, column.data(), sizeof column);
  }
}

/// Square by square, so that both sides use whole cache lines while they have them.
template <typename Bits>
void transpose_bits(const std::byte* source, int64_t source_stride, int64_t rows, int64_t cols,
                    std::byte* target, int64_t target_stride) {
  constexpr int64_t kBandRows = 8;
  constexpr int64_t kSide = 64;
  constexpr int64_t kBytes = sizeof(Bits);
  for (int64_t top = 0; top < rows; top += kSide) {
    const int64_t bottom = std::min(rows, top + kSide);
    for (int64_t col = 0; col < cols; col += kSide) {
      for (int64_t row = top; row < bottom;) {
        const bool is_full = row + kBandRows <= bottom;
        (is_full ? transpose_band<Bits, kBandRows>
                 : transpose_band<Bits, 1>)(source + (row * source_stride + col) * kBytes,
                                            source_stride, std::min(kSide, cols - col),
                                            target + (col * target_stride + row) * kBytes,
                                            target_stride);
        row += is_full ? kBandRows : 1;
      }
    }
  }
}

/// Cuts `size` into runs of at most `most`, as even as can be, and returns the one with `index`.
Range run_around(int64_t index, int64_t size, int64_t most) {
  const int64_t step = ceil_div(size, ceil_div(size, most));
  return Range{0, step}.shifted(index / step * step).intersect({0, size});
}

}  // namespace

void TransposingWindow::read(const FileMatrix& matrix, int64_t offset, std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    const std::span held = bytes_from(matrix, offset);
    const int64_t count = std::min(std::ssize(held), std::ssize(bytes));
    std::memcpy(bytes.data(), held.data(), count);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void TransposingWindow::write(const FileMatrix& matrix, int64_t offset,
                              std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const std::span held = bytes_from(matrix, offset);
    const int64_t count = std::min(std::ssize(held), std::ssize(bytes));
    std::memcpy(held.data(), bytes.data(), count);
    is_changed_ = true;
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void TransposingWindow::flush() {
  if (is_changed_) exchange(true);
  is_changed_ = false;
}

std::span<std::byte> TransposingWindow::bytes_from(const FileMatrix& matrix, int64_t offset) {
  if (matrix.file != matrix_.file || !offsets_.contains(offset)) move_to(matrix, offset);
  return std::span(held_).subspan(offset - offsets_.begin);
}

void TransposingWindow::move_to(const FileMatrix& matrix, int64_t offset) {
  flush();
  offsets_ = {};
  const auto [lines, length, window_bytes] = matrix.transposition;
  const int64_t value_bytes = size_of(matrix.dtype);
  const int64_t value = (offset - matrix.offset) / value_bytes % (lines * length);
  const int64_t most_values = window_bytes / value_bytes;
  matrix_ = matrix;
  matrix_.offset = offset - value * value_bytes;
  lines_ = run_around(value / length, lines,
                      std::clamp<int64_t>(most_values / length, 1, kWindowRowBytes / value_bytes));
  along_ = run_around(value % length, length, most_values);
  // Growing would hold two buffers at once. Pages that are never used cost nothing.
  held_.reserve(window_bytes);
  held_.resize(lines_.size() * along_.size() * value_bytes);
  exchange(false);
  offsets_ = Range{0, std::ssize(held_)}.shifted(
      matrix_.offset + (lines_.begin * length + along_.begin) * value_bytes);
}

void TransposingWindow::exchange(bool to_file) {
  const int64_t value_bytes = size_of(matrix_.dtype);
  const int64_t row_bytes = matrix_.transposition.lines * value_bytes;
  const int64_t own_bytes = lines_.size() * value_bytes;
  const bool whole_rows = row_bytes - own_bytes <= kMaxSkippedBytes && row_bytes <= kWindowRowBytes;
  const int64_t pitch = whole_rows ? row_bytes : own_bytes;
  const auto transpose = value_bytes == 2 ? transpose_bits<uint16_t> : transpose_bits<uint32_t>;
  rows_.resize(kWindowRowBytes);
  for (int64_t row = along_.begin; row < along_.end; row += kWindowRowBytes / pitch) {
    const int64_t count = std::min(kWindowRowBytes / pitch, along_.end - row);
    const int64_t first = matrix_.offset + row * row_bytes + lines_.begin * value_bytes;
    const auto for_each_run = [&](auto transfer) {
      const int64_t together = whole_rows ? count : 1;
      for (int64_t done = 0; done < count; done += together) {
        (*matrix_.file.*transfer)(
            first + done * row_bytes,
            std::span(rows_).subspan(done * pitch, (together - 1) * pitch + own_bytes));
      }
    };
    // What lies between the window's values is written back as it was.
    if (!to_file || pitch > own_bytes) for_each_run(&File::read_at);
    std::byte* const held = &held_[(row - along_.begin) * value_bytes];
    if (to_file) {
      transpose(held, along_.size(), lines_.size(), count, rows_.data(), pitch / value_bytes);
      for_each_run(&File::write_at);
    } else {
      transpose(rows_.data(), pitch / value_bytes, count, lines_.size(), held, along_.size());
    }
  }
}

}  // namespace tiercel
