#pragma once

#include <cstring>
#include <type_traits>

#include "tiercel/backend/cuda/kernels/warp_products.cuh"

// Matrices of any size as panels of 64 × 64, so that shared memory and registers do not grow with
// a head. Four warps hold a panel, and each has a Strip of it.

namespace tiercel::cuda {

inline constexpr int kPanel = 64;
inline constexpr int kPanelThreads = kPanel / kSquare * kWarpLanes;

using PanelStrip = Strip<kPanel>;

constexpr int panels_for(int size) { return (size + kPanel - 1) / kPanel; }

template <typename Value>
inline constexpr int kPanelBytes = kPanel* Tile<Value>::stride_for(kPanel) * sizeof(Value);

/// One of the panels with which shared memory starts.
template <typename Value>
__device__ __forceinline__ Tile<Value> shared_panel(int index) {
  return Tile<Value>{static_cast<Value*>(shared_memory()), kPanel}.from_row(index * kPanel);
}

__device__ __forceinline__ int first_row_of_warp() {
  return static_cast<int>(threadIdx.x) / kWarpLanes * kSquare;
}

/// Like `row_of_lane`, among the rows of the whole block.
__device__ __forceinline__ int row_in_panel(int half) {
  return first_row_of_warp() + row_of_lane(half);
}

template <typename Value>
__device__ __forceinline__ float widened(Value value) {
  if constexpr (std::is_same_v<Value, float>) {
    return value;
  } else {
    return to_float(value);
  }
}

template <typename Value>
__device__ __forceinline__ Pack<Value, 2> narrowed_pair(float first, float second) {
  if constexpr (std::is_same_v<Value, float>) {
    return {{first, second}};
  } else {
    const uint32_t word = bf16_pair(first, second);
    Pack<Value, 2> pair;
    memcpy(static_cast<void*>(&pair), &word, sizeof(word));
    return pair;
  }
}

template <typename Value>
__device__ __forceinline__ Value narrowed(float value) {
  return narrowed_pair<Value>(value, 0)[0];
}

/// Calls `body(first, second, row in the panel, col)` for each pair of this lane's values.
template <typename Body>
__device__ __forceinline__ void for_pairs(PanelStrip& strip, const Body& body) {
  TIERCEL_UNROLL
  for (int half = 0; half < 2; ++half) {
    TIERCEL_UNROLL
    for (int part = 0; part < kPanel / 8; ++part) {
      body(strip.parts[part][2 * half], strip.parts[part][2 * half + 1], row_in_panel(half),
           8 * part + col_of_lane());
    }
  }
}

template <typename Value>
__device__ __forceinline__ void put_strip(PanelStrip& strip, Tile<Value> panel) {
  for_pairs(strip, [&](float first, float second, int row, int col) {
    *reinterpret_cast<Pack<Value, 2>*>(panel.at(row, col)) = narrowed_pair<Value>(first, second);
  });
}

/// Calls `body(value, its place)` for this lane's values of the panel at the top left of `tensor`,
/// or of its transpose, as far as that reaches.
template <typename Value, bool kTranspose, typename Body>
__device__ __forceinline__ void for_places(PanelStrip& strip, const Tensor& tensor,
                                           const Body& body) {
  const int64_t row_step = kTranspose ? 1 : tensor.stride;
  const int64_t col_step = kTranspose ? tensor.stride : 1;
  const auto rows = static_cast<int>(kTranspose ? tensor.cols : tensor.rows);
  const auto cols = static_cast<int>(kTranspose ? tensor.rows : tensor.cols);
  strip.for_each([&](float& value, int half, int col) {
    if (row_in_panel(half) >= rows || col >= cols) return;
    body(value, static_cast<Value*>(tensor.data)[row_in_panel(half) * row_step + col * col_step]);
  });
}

/// Whether this warp's share of a panel can move in pairs, with no look at the edges.
template <typename Value>
__device__ __forceinline__ bool has_whole_strip(const Tensor& tensor) {
  return tensor.rows >= first_row_of_warp() + kSquare && tensor.cols >= kPanel &&
         tensor.stride % 2 == 0 && is_aligned_for<Pack<Value, 2>>(tensor.data);
}

/// Writes this warp's share of the panel at the top left of `target`, as far as that reaches.
template <typename Value>
__device__ __forceinline__ void store_strip(PanelStrip& strip, const Tensor& target) {
  if (!has_whole_strip<Value>(target)) {
    return for_places<Value, false>(
        strip, target, [](float value, Value& place) { place = narrowed<Value>(value); });
  }
  for_pairs(strip, [&](float first, float second, int row, int col) {
    *reinterpret_cast<Pack<Value, 2>*>(address_in<Value>(target, row, col)) =
        narrowed_pair<Value>(first, second);
  });
}

/// Adds what `store_strip` wrote.
template <typename Value>
__device__ __forceinline__ void add_stored_strip(PanelStrip& strip, const Tensor& source) {
  if (!has_whole_strip<Value>(source)) {
    return for_places<Value, false>(strip, source,
                                    [](float& value, Value place) { value += widened(place); });
  }
  for_pairs(strip, [&](float& first, float& second, int row, int col) {
    const auto pair = *reinterpret_cast<const Pack<Value, 2>*>(address_in<Value>(source, row, col));
    first += widened(pair[0]);
    second += widened(pair[1]);
  });
}

/// Which factors of a product are transposed, as in BLAS: `nt` is left · rightᵀ.
enum class Factors : uint8_t { nn, nt, tn };

/// Adds this warp's rows of a product of two panels, which have only zeros from `depth` on.
template <Factors kFactors>
__device__ __forceinline__ void add_product(PanelStrip& sums, Tile<BFloat16> left,
                                            Tile<BFloat16> right, int depth) {
  TIERCEL_KEEP_ROLLED
  for (int inner = 0; inner < depth; inner += kSquare) {
    uint32_t own[4];
    if constexpr (kFactors == Factors::tn) {
      load_square_by_rows<true>(own, left, inner, first_row_of_warp());
    } else {
      load_square<false>(own, left, first_row_of_warp(), inner);
    }
    TIERCEL_UNROLL
    for (int square = 0; square < kPanel / kSquare; ++square) {
      constexpr bool kDots = kFactors == Factors::nt;
      const int col = square * kSquare;
      uint32_t other[4];
      load_square<!kDots>(other, right, kDots ? col : inner, kDots ? inner : col);
      multiply_matrices(sums.parts[2 * square], own, other[0], other[kDots ? 2 : 1]);
      multiply_matrices(sums.parts[2 * square + 1], own, other[kDots ? 1 : 2], other[3]);
    }
  }
}

template <Factors kFactors>
__device__ __forceinline__ void add_product(PanelStrip& sums, Tile<float> left, Tile<float> right,
                                            int depth) {
  TIERCEL_KEEP_ROLLED
  for (int inner = 0; inner < depth; ++inner) {
    const auto own = pack_of<float, 2>([&](int half) {
      const int row = row_in_panel(half);
      return *(kFactors == Factors::tn ? left.at(inner, row) : left.at(row, inner));
    });
    if constexpr (kFactors == Factors::nt) {
      add_column(sums, own[0], own[1], right, inner);
    } else {
      add_row(sums, own[0], own[1], right.at(inner, 0), kPanel);
    }
  }
}

template <Factors kFactors, typename Value>
__device__ __forceinline__ PanelStrip product_of(Tile<Value> left, Tile<Value> right, int depth) {
  PanelStrip sums{};
  add_product<kFactors>(sums, left, right, depth);
  return sums;
}

}  // namespace tiercel::cuda
