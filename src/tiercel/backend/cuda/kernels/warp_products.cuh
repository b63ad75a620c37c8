#pragma once

#include "tiercel/backend/cuda/kernels/launch.cuh"
#include "tiercel/backend/cuda/kernels/ptx.cuh"

// Matrix products by one warp. bf16 runs on tensor cores. fp32 runs on plain fused multiply-adds,
// so it keeps all its bits, and leaves its sums in the same lanes.

namespace tiercel::cuda {

/// The rows that a warp owns, and the edge of a tensor core's square.
inline constexpr int kSquare = 16;

/// Rows of one head in shared memory, with zeros up to `depth`, a multiple of kSquare.
template <typename Value>
struct Tile {
  Value* values;
  int depth;

  /// 16 bytes of padding put eight rows in different banks.
  static constexpr int stride_for(int depth) { return depth + 16 / sizeof(Value); }
  __device__ __forceinline__ Value* at(int row, int col) const {
    return values + row * stride_for(depth) + col;
  }
  __device__ __forceinline__ Tile from_row(int row) const { return {at(row, 0), depth}; }
};

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % kWarpLanes); }

/// A lane has two rows of a Strip: this one for `half` 0 and 1. Three more lanes share them.
__device__ __forceinline__ int row_of_lane(int half) { return lane() / 4 + 8 * half; }
/// Of each eight columns, a lane has this one and the next.
__device__ __forceinline__ int col_of_lane() { return lane() % 4 * 2; }

/// A kSquare × kCols matrix in the registers of a warp.
template <int kCols>
struct Strip {
  float parts[kCols / 8][4];

  /// Calls `body(value, half, col)` for each of this lane's values.
  template <typename Body>
  __device__ __forceinline__ void for_each(const Body& body) {
    TIERCEL_UNROLL
    for (int part = 0; part < kCols / 8; ++part) {
      TIERCEL_UNROLL
      for (int i = 0; i < 4; ++i) body(parts[part][i], i / 2, 8 * part + col_of_lane() + i % 2);
    }
  }

  /// Calls `body(value, other's value, half, col)`.
  template <typename Other, typename Body>
  __device__ __forceinline__ void for_each_with(Other& other, const Body& body) {
    TIERCEL_UNROLL
    for (int part = 0; part < kCols / 8; ++part) {
      TIERCEL_UNROLL
      for (int i = 0; i < 4; ++i) {
        body(parts[part][i], other.parts[part][i], i / 2, 8 * part + col_of_lane() + i % 2);
      }
    }
  }

  /// Multiplies each value by `factor(other's value, half, col)`.
  template <typename Factor>
  __device__ __forceinline__ void scale_with(const Strip& other, const Factor& factor) {
    for_each_with(other, [&](float& value, float beside, int half, int col) {
      value *= factor(beside, half, col);
    });
  }
};

/// Loads a square's quarters: top left, bottom left, top right, bottom right.
template <bool kTranspose>
__device__ __forceinline__ void load_square(uint32_t (&quarters)[4], Tile<BFloat16> tile, int row,
                                            int col) {
  load_matrices<kTranspose>(quarters, tile.at(row + lane() % 16, col + lane() / 16 * 8));
}

/// Like `load_square`, but the quarters off the diagonal swap places.
template <bool kTranspose>
__device__ __forceinline__ void load_square_by_rows(uint32_t (&quarters)[4], Tile<BFloat16> tile,
                                                    int row, int col) {
  load_matrices<kTranspose>(quarters,
                            tile.at(row + lane() / 16 * 8 + lane() % 8, col + lane() / 8 % 2 * 8));
}

/// The dot products of kSquare rows of `own` with kCols rows of `other`, over some of the depth.
template <int kCols>
__device__ __forceinline__ Strip<kCols> dot_rows(Tile<BFloat16> own, Tile<BFloat16> other,
                                                 int begin, int end) {
  Strip<kCols> dots{};
  for (int inner = begin; inner < end; inner += kSquare) {
    uint32_t left[4];
    load_square<false>(left, own, 0, inner);
    TIERCEL_UNROLL
    for (int square = 0; square < kCols / kSquare; ++square) {
      uint32_t right[4];
      load_square<false>(right, other, square * kSquare, inner);
      multiply_matrices(dots.parts[2 * square], left, right[0], right[2]);
      multiply_matrices(dots.parts[2 * square + 1], left, right[1], right[3]);
    }
  }
  return dots;
}

template <int kCols>
__device__ __forceinline__ Strip<kCols> dot_rows(Tile<float> own, Tile<float> other, int begin,
                                                 int end) {
  using Four = Pack<float, 4>;
  Strip<kCols> dots{};
  for (int inner = begin; inner < end; inner += 4) {
    const auto four_of = [&](Tile<float> tile, int row) {
      return *reinterpret_cast<const Four*>(tile.at(row, inner));
    };
    const Four left[2] = {four_of(own, row_of_lane(0)), four_of(own, row_of_lane(1))};
    dots.for_each([&](float& dot, int half, int col) {
      const Four right = four_of(other, col);
      TIERCEL_UNROLL
      for (int i = 0; i < 4; ++i) dot = fmaf(left[half][i], right[i], dot);
    });
  }
  return dots;
}

template <int kCols, typename Value>
__device__ __forceinline__ Strip<kCols> dot_rows(Tile<Value> own, Tile<Value> other) {
  return dot_rows<kCols>(own, other, 0, own.depth);
}

/// Rounds one square of a strip to bf16, as the left factor of a product.
template <int kCols>
__device__ __forceinline__ void round_square(uint32_t (&quarters)[4], const Strip<kCols>& strip,
                                             int square) {
  TIERCEL_UNROLL
  for (int i = 0; i < 4; ++i) {
    const auto& part = strip.parts[2 * square + i / 2];
    quarters[i] = bf16_pair(part[i % 2 * 2], part[i % 2 * 2 + 1]);
  }
}

/// sums += weights · rows, for the columns of `rows` from `first_col` on.
template <int kWidth, int kRows>
__device__ __forceinline__ void add_weighted_rows(Strip<kWidth>& sums, const Strip<kRows>& weights,
                                                  Tile<BFloat16> rows, int first_col) {
  TIERCEL_UNROLL
  for (int inner = 0; inner < kRows / kSquare; ++inner) {
    uint32_t left[4];
    round_square(left, weights, inner);
    TIERCEL_UNROLL
    for (int square = 0; square < kWidth / kSquare; ++square) {
      const int col = first_col + square * kSquare;
      if (col >= rows.depth) continue;
      uint32_t right[4];
      load_square<true>(right, rows, inner * kSquare, col);
      multiply_matrices(sums.parts[2 * square], left, right[0], right[1]);
      multiply_matrices(sums.parts[2 * square + 1], left, right[2], right[3]);
    }
  }
}

/// Adds one row of a tile to this lane's two rows of `sums`, with a weight for each.
template <int kWidth>
__device__ __forceinline__ void add_row(Strip<kWidth>& sums, float upper, float lower,
                                        const float* row, int cols) {
  TIERCEL_UNROLL
  for (int part = 0; part < kWidth / 8; ++part) {
    if (8 * part >= cols) continue;
    const auto pair = *reinterpret_cast<const Pack<float, 2>*>(row + 8 * part + col_of_lane());
    TIERCEL_UNROLL
    for (int i = 0; i < 4; ++i) {
      sums.parts[part][i] = fmaf(i < 2 ? upper : lower, pair[i % 2], sums.parts[part][i]);
    }
  }
}

/// Calls `body(upper, lower, col)` with this lane's two rows of each column of `strip`.
template <int kCols, typename Body>
__device__ __forceinline__ void for_columns(const Strip<kCols>& strip, const Body& body) {
  TIERCEL_UNROLL
  for (int part = 0; part < kCols / 8; ++part) {
    const auto& own = strip.parts[part];
    TIERCEL_KEEP_ROLLED
    for (int col = 0; col < 8; ++col) {
      const int holder = lane() / 4 * 4 + col / 2;
      const float upper = __shfl_sync(kAllLanes, col % 2 == 0 ? own[0] : own[1], holder);
      const float lower = __shfl_sync(kAllLanes, col % 2 == 0 ? own[2] : own[3], holder);
      body(upper, lower, 8 * part + col);
    }
  }
}

template <int kWidth, int kRows>
__device__ __forceinline__ void add_weighted_rows(Strip<kWidth>& sums, const Strip<kRows>& weights,
                                                  Tile<float> rows, int first_col) {
  for_columns(weights, [&](float upper, float lower, int row) {
    add_row(sums, upper, lower, rows.at(row, first_col), rows.depth - first_col);
  });
}

/// dots += own · otherᵀ
template <int kCols, int kDepth>
__device__ __forceinline__ void add_dots(Strip<kCols>& dots, const Strip<kDepth>& own,
                                         Tile<BFloat16> other) {
  TIERCEL_UNROLL
  for (int inner = 0; inner < kDepth / kSquare; ++inner) {
    uint32_t left[4];
    round_square(left, own, inner);
    TIERCEL_UNROLL
    for (int square = 0; square < kCols / kSquare; ++square) {
      uint32_t right[4];
      load_square<false>(right, other, square * kSquare, inner * kSquare);
      multiply_matrices(dots.parts[2 * square], left, right[0], right[2]);
      multiply_matrices(dots.parts[2 * square + 1], left, right[1], right[3]);
    }
  }
}

/// Like `add_row`, with a column of the tile.
template <int kCols>
__device__ __forceinline__ void add_column(Strip<kCols>& sums, float upper, float lower,
                                           Tile<float> tile, int col) {
  sums.for_each([&](float& sum, int half, int row) {
    sum = fmaf(half == 0 ? upper : lower, *tile.at(row, col), sum);
  });
}

template <int kCols, int kDepth>
__device__ __forceinline__ void add_dots(Strip<kCols>& dots, const Strip<kDepth>& own,
                                         Tile<float> other) {
  for_columns(
      own, [&](float upper, float lower, int col) { add_column(dots, upper, lower, other, col); });
}

}  // namespace tiercel::cuda
