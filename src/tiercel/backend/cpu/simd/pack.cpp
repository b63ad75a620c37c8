#include "tiercel/backend/cpu/simd/targets.h"

#include <algorithm>

#include "tiercel/backend/cpu/pack_pairs.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tiercel/backend/cpu/simd/pack.cpp"
#include <hwy/foreach_target.h>

#include "tiercel/backend/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tiercel::cpu::HWY_NAMESPACE {
namespace {

/// A tensor of float, or of bf16 as uint16_t, seen as a matrix of fp32 that is zero outside it.
template <typename Value>
class Source {
 public:
  explicit Source(Tensor tensor) : tensor_(tensor) {}

  /// How many columns of these rows can be read in whole vectors.
  HWY_INLINE int64_t covered_cols(int64_t row, int64_t rows) const {
    return row + rows <= tensor_.rows ? tensor_.cols / kLanes * kLanes : 0;
  }

  template <bool kCovered>
  HWY_INLINE Floats read(int64_t row, int64_t col) const {
    if constexpr (!kCovered) return read_edge(row, col);
    return load(row, col, kLanes);
  }

  /// Rows are too short and too far apart for the CPU to fetch the next ones by itself.
  HWY_INLINE void prefetch(int64_t row, int64_t col) const {
    __builtin_prefetch(tensor_.row<Value>(row) + col, 0, 2);
  }

 private:
  HWY_INLINE Floats load(int64_t row, int64_t col, int64_t count) const {
    const Value* values = tensor_.row<Value>(row) + col;
    if constexpr (std::is_same_v<Value, float>) {
      return load_lanes(values, count);
    } else {
      return from_bits(hn::ShiftLeft<16>(load_narrow(values, count)));
    }
  }

  HWY_NOINLINE Floats read_edge(int64_t row, int64_t col) const {
    if (row >= tensor_.rows || col >= tensor_.cols) return splat(0);
    return load(row, col, std::min(tensor_.cols - col, kLanes));
  }

  Tensor tensor_;
};

template <typename Reader>
void pack_straight(const Reader source, const Block target) {
  constexpr int64_t kRowsAhead = 8;
  for (int64_t row = 0; row < target.rows; ++row) {
    const int64_t covered = source.covered_cols(row, 1);
    const int64_t ahead = source.covered_cols(row, kRowsAhead + 1) > 0 ? row + kRowsAhead : row;
    int64_t col = 0;
    for (; col + 2 * kLanes <= covered; col += 2 * kLanes) {
      float* words = target.at(row, col);
      source.prefetch(ahead, col);
      if (kLanes > 8) source.prefetch(ahead, col + kLanes);
      hn::StoreU(source.template read<true>(row, col), kF32, words);
      hn::StoreU(source.template read<true>(row, col + kLanes), kF32, words + kLanes);
    }
    for (; col < target.cols; col += kLanes) {
      const Floats words = col < covered ? source.template read<true>(row, col)
                                         : source.template read<false>(row, col);
      hn::StoreU(words, kF32, target.at(row, col));
    }
  }
}

#if HWY_TARGET != HWY_SCALAR
/// Stores each run of four lanes `stride` words after the one before.
template <typename Tag>
HWY_INLINE void store_quads(Tag tag, hn::Vec<Tag> words, float* target, int64_t stride) {
  constexpr auto kQuads = static_cast<int64_t>(hn::MaxLanes(Tag())) / 4;
  if constexpr (kQuads == 1) {
    hn::StoreU(words, tag, target);
  } else {
    const hn::Half<Tag> half;
    store_quads(half, hn::LowerHalf(half, words), target, stride);
    store_quads(half, hn::UpperHalf(half, words), target + kQuads / 2 * stride, stride);
  }
}
#endif

/// Turns four rows of one vector into four columns.
template <bool kCovered, typename Reader>
HWY_INLINE void transpose_rows(const Reader& source, int64_t row, int64_t col, float* target,
                               int64_t stride) {
  Floats rows[4];
#pragma GCC unroll 4
  for (int64_t line = 0; line < 4; ++line) {
    rows[line] = source.template read<kCovered>(row + line, col);
  }
#if HWY_TARGET == HWY_SCALAR
  static_cast<void>(stride);
  for (int64_t line = 0; line < 4; ++line) hn::StoreU(rows[line], kF32, target + line);
#else
  const Floats even_low = hn::InterleaveLower(kF32, rows[0], rows[2]);
  const Floats odd_low = hn::InterleaveLower(kF32, rows[1], rows[3]);
  const Floats even_high = hn::InterleaveUpper(kF32, rows[0], rows[2]);
  const Floats odd_high = hn::InterleaveUpper(kF32, rows[1], rows[3]);
  const int64_t apart = 4 * stride;
  store_quads(kF32, hn::InterleaveLower(kF32, even_low, odd_low), target, apart);
  store_quads(kF32, hn::InterleaveUpper(kF32, even_low, odd_low), target + stride, apart);
  store_quads(kF32, hn::InterleaveLower(kF32, even_high, odd_high), target + 2 * stride, apart);
  store_quads(kF32, hn::InterleaveUpper(kF32, even_high, odd_high), target + 3 * stride, apart);
#endif
}

/// Takes sixteen rows of the source at a time, to fill whole cache lines of the target.
template <typename Reader>
void pack_transposed(const Reader source, const Block target) {
  const int64_t stride = target.stride();
  for (int64_t band = 0; band < target.cols; band += kBlockMultiple) {
    const int64_t covered = source.covered_cols(band, kBlockMultiple);
    const int64_t ahead = source.covered_cols(band, 2 * kBlockMultiple) > 0 ? kBlockMultiple : 0;
    for (int64_t col = 0; col < target.rows; col += kLanes) {
      for (int64_t row = band; row < band + kBlockMultiple; row += 4) {
        // NOLINTNEXTLINE(readability-suspicious-call-argument): this is the transposing.
        float* corner = target.at(col, row);
        if (col >= covered) {
          transpose_rows<false>(source, row, col, corner, stride);
          continue;
        }
#pragma GCC unroll 4
        for (int64_t line = 0; line < 4; ++line) source.prefetch(row + line + ahead, col);
        transpose_rows<true>(source, row, col, corner, stride);
      }
    }
  }
}

template <typename Value>
void pack_as(Tensor source, bool transpose, const Block& target) {
  if (transpose) return pack_transposed(Source<Value>(source), target);
  pack_straight(Source<Value>(source), target);
}

void pack(Tensor source, bool transpose, [[maybe_unused]] Packing packing, const Block& target) {
#if HWY_TARGET < HWY_AVX2
  if (packing != Packing::fp32) return pack_pairs(source, transpose, packing, target);
#endif
  if (source.dtype == DType::f32) return pack_as<float>(source, transpose, target);
  pack_as<uint16_t>(source, transpose, target);
}

void install(Kernels& table) { table.pack = pack; }

}  // namespace
}  // namespace tiercel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
TIERCEL_EXPORT_KERNELS(install_pack)
#endif
