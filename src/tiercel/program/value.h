#pragma once

#include <cstddef>
#include <cstdint>

#include "tiercel/core/error.h"
#include "tiercel/core/tensor.h"
#include "tiercel/store/chunk_store.h"

namespace tiercel {

/// A size that follows the data, such as the tokens of a micro-batch. Shapes give only its bound.
struct Extent {
  int64_t expected = 0;  ///< On average. Plans are costed with it.
  int64_t count = 0;     ///< In the run of the program that is under way.
  int64_t idle = 0;      ///< Beyond `expected`: what kernels pass over, but transfers have to move.
};

/// A tensor that has no address yet: a view into a chunk, wherever that will live. The default
/// value is absent.
struct Value {
  ChunkId chunk = -1;
  DType dtype = DType::f32;
  int64_t offset_bytes = 0;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;
  /// Where one is set, operations get only so many of the rows or columns.
  const Extent* used_rows = nullptr;
  const Extent* used_cols = nullptr;

  explicit operator bool() const { return chunk >= 0; }
  int64_t size() const { return rows * cols; }
  int64_t bytes() const { return size() * size_of(dtype); }

  int64_t expected_rows() const { return used_rows != nullptr ? used_rows->expected : rows; }
  int64_t expected_cols() const { return used_cols != nullptr ? used_cols->expected : cols; }
  int64_t expected_bytes() const { return expected_rows() * expected_cols() * size_of(dtype); }

  /// Slices of an absent value are absent.
  Value slice_rows(Range range) const {
    TIERCEL_ASSERT(used_rows == nullptr);
    const int64_t start = offset_bytes + range.begin * stride * size_of(dtype);
    return {chunk, dtype, start, range.size(), cols, stride, nullptr, used_cols};
  }
  Value slice_cols(Range range) const {
    TIERCEL_ASSERT(used_cols == nullptr);
    const int64_t start = offset_bytes + range.begin * size_of(dtype);
    return {chunk, dtype, start, rows, range.size(), stride, used_rows};
  }
  /// The first values of a contiguous view, in another shape.
  Value reshaped(int64_t new_rows, int64_t new_cols) const {
    return {chunk, dtype, offset_bytes, new_rows, new_cols, new_cols};
  }
  /// With other extents. Without any, it includes what lies past the used part.
  Value within(const Extent* row_extent, const Extent* col_extent = nullptr) const {
    return {chunk, dtype, offset_bytes, rows, cols, stride, row_extent, col_extent};
  }
  Value whole() const { return within(nullptr); }

  /// The tensor that this is while its chunk lies at `chunk_start`.
  Tensor at(std::byte* chunk_start) const {
    return {chunk_start + offset_bytes, dtype, used_rows != nullptr ? used_rows->count : rows,
            used_cols != nullptr ? used_cols->count : cols, stride};
  }
};

enum class Access : uint8_t { read, modify, overwrite };

/// A value, and what an operation does to it. All of placement and ordering follows from these.
struct Operand {
  Value value;
  Access access = Access::read;
};

inline Operand in(Value value) { return {value, Access::read}; }
inline Operand inout(Value value) { return {value, Access::modify}; }
inline Operand out(Value value) { return {value, Access::overwrite}; }

}  // namespace tiercel
