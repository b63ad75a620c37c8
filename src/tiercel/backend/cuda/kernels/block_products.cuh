#pragma once

#include "tiercel/backend/cuda/kernels/panels.cuh"
#include "tiercel/backend/cuda/kernels/tile_loads.cuh"
#include "tiercel/backend/operations.h"

// A block computes a patch of up to 128 × 128 values of a matmul. The factors pass through shared
// memory in stages, of which one is multiplied while the others load.
//
// Each of the four warps has every second square, both down and across. So they have equal work in
// a patch that is short or narrow too, where the squares beyond its edges are left out.

namespace tiercel::cuda {

inline constexpr int kPatch = 128;
inline constexpr int kPatchThreads = 4 * kWarpLanes;
inline constexpr int kResidentPatches = 2;
inline constexpr int kWarpSquares = kPatch / kSquare / 2;
inline constexpr int kStages = 4;

template <typename Value>
inline constexpr int kStageDepth = 64 / sizeof(Value);
/// Room for one factor of a stage, whichever way it lies.
inline constexpr int kFactorBytes =
    kPatch * Tile<float>::stride_for(kStageDepth<float>) * sizeof(float);
inline constexpr int kPatchSharedBytes = kStages * 2 * kFactorBytes;
static_assert(kPatch * Tile<float>::stride_for(kPatch) * sizeof(float) <= kPatchSharedBytes);

/// A lane's values of a square: for each half of its columns, as in a Strip.
using SquareSums = float[2][4];
using PatchSums = SquareSums[kWarpSquares][kWarpSquares];

__device__ __forceinline__ int first_row_of_square(int down) {
  return (2 * down + static_cast<int>(threadIdx.x) / kWarpLanes % 2) * kSquare;
}

__device__ __forceinline__ int first_col_of_square(int across) {
  return (2 * across + static_cast<int>(threadIdx.x) / kWarpLanes / 2) * kSquare;
}

/// Up to `rows` × `cols` values of a tensor, from a place on.
template <typename Value>
__device__ __forceinline__ Tensor window_of(const Tensor& tensor, int64_t row, int64_t col,
                                            int64_t rows, int64_t cols) {
  return {address_in<Value>(tensor, row, col), tensor.dtype, std::min(rows, tensor.rows - row),
          std::min(cols, tensor.cols - col), tensor.stride};
}

template <typename Value>
__device__ __forceinline__ bool has_aligned_rows(const Tensor& tensor) {
  return tensor.stride * sizeof(Value) % 16 == 0 && is_aligned_for<Pack<Value>>(tensor.data);
}

/// Loads the rows of a left factor, or the columns of a right one, that make a patch. A thread
/// has pieces of 16 bytes, one under the other.
template <typename Value, bool kDepthAcross>
class FactorLoader {
 public:
  /// `side` is 0 on the left, and 1 on the right.
  __device__ __forceinline__ FactorLoader(const Tensor& factor, int64_t first, int side)
      : stride_(factor.stride), side_(side), is_aligned_(has_aligned_rows<Value>(factor)) {
    const Tensor own = kDepthAcross ? window_of<Value>(factor, first, 0, kPatch, factor.cols)
                                    : window_of<Value>(factor, 0, first, factor.rows, kPatch);
    next_ = address_in<Value>(own, row(), col());
    rows_left_ = static_cast<int>(own.rows) - row();
    cols_left_ = static_cast<int>(own.cols) - col();
  }

  __device__ __forceinline__ Tile<Value> tile_of(unsigned stage) const {
    auto* room = static_cast<char*>(shared_memory()) + (stage % kStages * 2 + side_) * kFactorBytes;
    return {reinterpret_cast<Value*>(room), kCols};
  }

  /// Starts to fill the next stage, with zeros past the factor's edges.
  template <bool kSurelyAligned>
  __device__ __forceinline__ void start_next(int stage) {
    const Tile<Value> tile = tile_of(stage).from_row(row());
    const int count = max(0, min(cols_left_, kPieceValues));
    if (kSurelyAligned || is_aligned_) {
      TIERCEL_UNROLL
      for (int down = 0; down < kRows; down += kRowStep) {
        start_short_copy(tile.at(down, col()), next_ + down * stride_,
                         down < rows_left_ ? count * static_cast<int>(sizeof(Value)) : 0);
      }
    } else {
      TIERCEL_KEEP_ROLLED
      for (int down = 0; down < kRows; down += kRowStep) {
        *reinterpret_cast<Pack<Value, kPieceValues>*>(tile.at(down, col())) =
            load_pack<kPieceValues>(next_ + down * stride_, down < rows_left_ ? count : 0);
      }
    }
    next_ += kDepthAcross ? kCols : kRows * stride_;
    (kDepthAcross ? cols_left_ : rows_left_) -= kStageDepth<Value>;
  }

 private:
  static constexpr int kRows = kDepthAcross ? kPatch : kStageDepth<Value>;
  static constexpr int kCols = kDepthAcross ? kStageDepth<Value> : kPatch;
  static constexpr int kPieceValues = 16 / sizeof(Value);
  static constexpr int kAcross = kCols / kPieceValues;
  static constexpr int kRowStep = kPatchThreads / kAcross;

  static __device__ __forceinline__ int row() { return static_cast<int>(threadIdx.x / kAcross); }
  static __device__ __forceinline__ int col() {
    return static_cast<int>(threadIdx.x % kAcross * kPieceValues);
  }

  const Value* next_;
  int64_t stride_;
  int rows_left_;
  int cols_left_;
  int side_;
  bool is_aligned_;
};

/// What a lane holds of the factors of one square, and how they are multiplied.
template <typename Value, Factors kFactors>
struct SquareFactors;

template <Factors kFactors>
struct SquareFactors<BFloat16, kFactors> {
  static constexpr int kDepth = kSquare;
  using Left = uint32_t[4];
  using Right = uint32_t[4];

  static __device__ __forceinline__ void load_left(Left& left, Tile<BFloat16> tile, int row,
                                                   int inner) {
    if constexpr (kFactors == Factors::tn) {
      load_square_by_rows<true>(left, tile, inner, row);
    } else {
      load_square<false>(left, tile, row, inner);
    }
  }

  static __device__ __forceinline__ void load_right(Right& right, Tile<BFloat16> tile, int col,
                                                    int inner) {
    // A tensor core takes two neighbouring registers. In another order they would be moved first.
    if constexpr (kFactors == Factors::nt) {
      load_square_by_rows<false>(right, tile, col, inner);
    } else {
      load_square<true>(right, tile, inner, col);
    }
  }

  static __device__ __forceinline__ void add(SquareSums& sums, const Left& left,
                                             const Right& right) {
    multiply_matrices(sums[0], left, right[0], right[1]);
    multiply_matrices(sums[1], left, right[2], right[3]);
  }
};

template <Factors kFactors>
struct SquareFactors<float, kFactors> {
  static constexpr int kDepth = 1;
  using Left = float[2];
  using Right = float[4];

  static __device__ __forceinline__ void load_left(Left& left, Tile<float> tile, int row,
                                                   int inner) {
    TIERCEL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int own = row + row_of_lane(half);
      left[half] = *(kFactors == Factors::tn ? tile.at(inner, own) : tile.at(own, inner));
    }
  }

  static __device__ __forceinline__ void load_right(Right& right, Tile<float> tile, int col,
                                                    int inner) {
    TIERCEL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int own = col + i / 2 * 8 + col_of_lane() + i % 2;
      right[i] = *(kFactors == Factors::nt ? tile.at(own, inner) : tile.at(inner, own));
    }
  }

  static __device__ __forceinline__ void add(SquareSums& sums, const Left& left,
                                             const Right& right) {
    TIERCEL_UNROLL
    for (int i = 0; i < 8; ++i) {
      float& sum = sums[i / 4][i % 4];
      sum = fmaf(left[i / 2 % 2], right[i / 4 * 2 + i % 2], sum);
    }
  }
};

/// Adds one square's depth of a stage to this warp's squares among the first `rows` × `cols`.
/// With `kWhole` they all are, and the code has no branches.
template <Factors kFactors, bool kWhole, typename Value>
__device__ __forceinline__ void add_squares_at(PatchSums& sums, Tile<Value> left, Tile<Value> right,
                                               int inner, int rows, int cols) {
  using Square = SquareFactors<Value, kFactors>;
  typename Square::Right rights[kWarpSquares] = {};
  TIERCEL_UNROLL
  for (int across = 0; across < kWarpSquares; ++across) {
    const int col = first_col_of_square(across);
    if (kWhole || col < cols) Square::load_right(rights[across], right, col, inner);
  }
  TIERCEL_UNROLL
  for (int down = 0; down < kWarpSquares; ++down) {
    if (!kWhole && first_row_of_square(down) >= rows) break;
    typename Square::Left own;
    Square::load_left(own, left, first_row_of_square(down), inner);
    TIERCEL_UNROLL
    for (int across = 0; across < kWarpSquares; ++across) {
      if (!kWhole && first_col_of_square(across) >= cols) break;
      Square::add(sums[down][across], own, rights[across]);
    }
  }
}

/// Adds a stage, which has only zeros from `depth` on.
template <Factors kFactors, bool kWhole, typename Value>
__device__ __forceinline__ void add_stage(PatchSums& sums, Tile<Value> left, Tile<Value> right,
                                          int rows, int cols, int depth) {
  constexpr int kStep = SquareFactors<Value, kFactors>::kDepth;
  if constexpr (kWhole && std::is_same_v<Value, BFloat16>) {
    TIERCEL_UNROLL
    for (int inner = 0; inner < kStageDepth<Value>; inner += kStep) {
      add_squares_at<kFactors, kWhole>(sums, left, right, inner, rows, cols);
    }
  } else if (kWhole || (first_row_of_square(0) < rows && first_col_of_square(0) < cols)) {
    TIERCEL_KEEP_ROLLED
    for (int inner = 0; inner < min(depth, kStageDepth<Value>); inner += kStep) {
      add_squares_at<kFactors, kWhole>(sums, left, right, inner, rows, cols);
    }
  }
}

/// Sums the patch that starts at a place of `product.c`. Both values of `kWhole` give the same
/// sums, but only aligned factors can have true.
template <typename Value, Factors kFactors, bool kWhole>
__device__ __forceinline__ void sum_patch(PatchSums& sums, const Matmul& product, int64_t first_row,
                                          int64_t first_col) {
  constexpr int kAhead = kStages - 1;
  FactorLoader<Value, kFactors != Factors::tn> left(product.a, first_row, 0);
  FactorLoader<Value, kFactors == Factors::nt> right(product.b, first_col, 1);
  const auto rows = static_cast<int>(product.c.rows - first_row);
  const auto cols = static_cast<int>(product.c.cols - first_col);
  const auto depth = static_cast<int>(kFactors == Factors::tn ? product.a.rows : product.a.cols);
  const auto stages = static_cast<int>(ceil_div(depth, kStageDepth<Value>));
  const auto start_stage = [&](int stage) {
    if (stage < stages) {
      left.template start_next<kWhole>(stage);
      right.template start_next<kWhole>(stage);
    }
    close_batch();
  };

  TIERCEL_KEEP_ROLLED
  for (int stage = 0; stage < kAhead; ++stage) start_stage(stage);
  TIERCEL_KEEP_ROLLED
  for (int stage = 0; stage < stages; ++stage) {
    finish_batches_but<kAhead - 1>();
    // This stage is there, and all are done with the one before, whose room is filled next.
    __syncthreads();
    start_stage(stage + kAhead);
    add_stage<kFactors, kWhole>(sums, left.tile_of(stage), right.tile_of(stage), rows, cols,
                                depth - stage * kStageDepth<Value>);
  }
  finish_loading();
}

/// Finishes the sums of the patch that starts at a place of `product.c`, and writes them. The
/// addend and the result pass through shared memory, so that they move in whole rows.
template <typename Result>
__device__ __forceinline__ void write_patch(const PatchSums& sums, const Matmul& product,
                                            int64_t first_row, int64_t first_col) {
  using Pair = Pack<Result, 2>;
  const Tensor target = window_of<Result>(product.c, first_row, first_col, kPatch, kPatch);
  const auto rows = static_cast<int>(target.rows);
  const auto cols = static_cast<int>(target.cols);
  const Tile<Result> tile{static_cast<Result*>(shared_memory()), kPatch};
  if (is_present(product.addend)) {
    const Tensor addend = window_of<Result>(product.addend, first_row, first_col, rows, cols);
    start_loading(tile, rows, addend, 0, 0, cols);
    finish_loading();
  }
  // Each of this lane's pairs of columns.
  TIERCEL_UNROLL
  for (int part = 0; part < 2 * kWarpSquares; ++part) {
    const int col = first_col_of_square(part / 2) + part % 2 * 8 + col_of_lane();
    if (col >= cols) break;
    const auto bias = pack_of<float, 2>([&](int i) {
      const bool has_bias = is_present(product.bias) && col + i < cols;
      return has_bias ? *address_in<float>(product.bias, 0, first_col + col + i) : 0;
    });
    TIERCEL_UNROLL
    for (int half = 0; half < 2 * kWarpSquares; ++half) {
      const int row = first_row_of_square(half / 2) + row_of_lane(half % 2);
      Pair& pair = *reinterpret_cast<Pair*>(tile.at(row, col));
      const Pair addend = is_present(product.addend) ? pair : Pair{};
      const auto finished = [&](int i) {
        const float sum = sums[half / 2][part / 2][part % 2][half % 2 * 2 + i];
        return fmaf(product.scale, sum, bias[i]) + widened(addend[i]);
      };
      pair = narrowed_pair<Result>(finished(0), finished(1));
    }
  }
  __syncthreads();

  constexpr int kValues = 16 / sizeof(Result);
  constexpr int kAcross = kPatch / kValues;
  const int col = static_cast<int>(threadIdx.x) % kAcross * kValues;
  TIERCEL_KEEP_ROLLED
  for (int row = threadIdx.x / kAcross; row < rows && col < cols; row += kPatchThreads / kAcross) {
    const auto piece = *reinterpret_cast<const Pack<Result, kValues>*>(tile.at(row, col));
    store_pack(piece, address_in<Result>(target, row, col), cols - col);
  }
  __syncthreads();
}

/// Computes the patch that starts at a place of `product.c`. The whole block calls it.
template <typename Value, Factors kFactors>
__device__ __forceinline__ void multiply_patch(const Matmul& product, int64_t first_row,
                                               int64_t first_col) {
  // With more rows and columns than this, some warp has all its squares anyway.
  constexpr int kNearlyWhole = kPatch - 2 * kSquare;
  PatchSums sums = {};
  if (product.c.rows - first_row > kNearlyWhole && product.c.cols - first_col > kNearlyWhole &&
      has_aligned_rows<Value>(product.a) && has_aligned_rows<Value>(product.b)) {
    sum_patch<Value, kFactors, true>(sums, product, first_row, first_col);
  } else {
    sum_patch<Value, kFactors, false>(sums, product, first_row, first_col);
  }
  if (std::is_same_v<Value, float> || product.c.dtype == DType::f32) {
    write_patch<float>(sums, product, first_row, first_col);
  } else {
    write_patch<BFloat16>(sums, product, first_row, first_col);
  }
}

}  // namespace tiercel::cuda
