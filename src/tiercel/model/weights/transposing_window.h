#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "tiercel/core/units.h"
#include "tiercel/model/weights/file_matrix.h"

namespace tiercel {

/// Of a window's buffer for the file's rows.
inline constexpr int64_t kWindowRowBytes = kMiB / 4;

/// Reading this much between two rows costs about as much as another system call.
inline constexpr int64_t kMaxSkippedBytes = 4096;

/// Reads and writes a tensor as if the file had it without its Transposition. Neighbouring values
/// lie far apart in the file, so it holds several MiB of them at a time.
class TransposingWindow {
 public:
  /// `offset` is where the bytes would be in such a file.
  void read(const FileMatrix& matrix, int64_t offset, std::span<std::byte> bytes);
  void write(const FileMatrix& matrix, int64_t offset, std::span<const std::byte> bytes);
  /// Until then, the file may lack what was last written.
  void flush();

 private:
  /// The held bytes from `offset` on, after moving there if need be.
  std::span<std::byte> bytes_from(const FileMatrix& matrix, int64_t offset);
  void move_to(const FileMatrix& matrix, int64_t offset);
  void exchange(bool to_file);

  FileMatrix matrix_;  ///< Its offset is that of the lines × length values that the window is in.
  Range lines_;
  Range along_;    ///< The whole length, unless it holds just a part of one line.
  Range offsets_;  ///< Empty if nothing is held.
  bool is_changed_ = false;
  std::vector<std::byte> held_;
  std::vector<std::byte> rows_;
};

}  // namespace tiercel
