#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "tiercel/model/weights/transposing_window.h"

namespace tiercel {

/// Moves rectangles between files and fp32 memory, tile by tile through two small buffers.
class BlockStream {
 public:
  /// Both return whether every value, as the file holds it, is finite. The values of the parts
  /// follow each other.
  [[nodiscard]] bool read(const FileMatrix& matrix, std::span<const StoredBlock> parts,
                          std::span<float> values);
  [[nodiscard]] bool write(const FileMatrix& matrix, std::span<const StoredBlock> parts,
                           std::span<const float> values);
  /// Ends the writing: until then, a transposed stack may lack its last values.
  void flush() { window_.flush(); }

 private:
  void allocate();
  bool read_part(const FileMatrix& matrix, const StoredBlock& block, std::span<float> values);
  bool write_part(const FileMatrix& matrix, const StoredBlock& block,
                  std::span<const float> values);

  std::vector<std::byte> encoded_;
  std::vector<float> untransposed_;
  TransposingWindow window_;
};

}  // namespace tiercel
