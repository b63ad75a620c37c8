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
  static constexpr int64_t kLineValues = kLineBytes / sizeof(Value);

  explicit Source(Tensor tensor) : tensor_(tensor) {}

  HWY_INLINE int64_t rows() const { return tensor_.rows; }
  HWY_INLINE int64_t stride() const { return tensor_.stride; }
  HWY_INLINE const Value* at(int64_t row, int64_t col) const {
    return tensor_.row<Value>(row) + col;
  }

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
    __builtin_prefetch(at(row, col), 0, 2);
  }

 private:
  HWY_INLINE Floats load(int64_t row, int64_t col, int64_t count) const {
    const Value* values = at(row, col);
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
    if (row >= source.rows()) {
      for (int64_t col = 0; col < target.cols; col += kLanes)
        hn::StoreU(splat(0), kF32, target.at(row, col));
      continue;
    }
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
/// Transposes each square of four lanes of the four vectors.
template <typename Tag>
HWY_INLINE void interleave(Tag tag, const hn::Vec<Tag> (&rows)[4], hn::Vec<Tag> (&columns)[4]) {
  const auto even_low = hn::InterleaveLower(tag, rows[0], rows[2]);
  const auto odd_low = hn::InterleaveLower(tag, rows[1], rows[3]);
  const auto even_high = hn::InterleaveUpper(tag, rows[0], rows[2]);
  const auto odd_high = hn::InterleaveUpper(tag, rows[1], rows[3]);
  columns[0] = hn::InterleaveLower(tag, even_low, odd_low);
  columns[1] = hn::InterleaveUpper(tag, even_low, odd_low);
  columns[2] = hn::InterleaveLower(tag, even_high, odd_high);
  columns[3] = hn::InterleaveUpper(tag, even_high, odd_high);
}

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
  Floats columns[4];
  interleave(kF32, rows, columns);
#pragma GCC unroll 4
  for (int64_t line = 0; line < 4; ++line)
    store_quads(kF32, columns[line], target + line * stride, 4 * stride);
#endif
}

#if HWY_TARGET != HWY_SCALAR
/// More rows than this would evict each other from the first-level cache, if they lie a power of
/// two apart.
constexpr hn::CappedTag<uint32_t, 8> kTurned;
constexpr int64_t kTurnedRows = hn::MaxLanes(kTurned);
using TurnedWords = hn::Vec<decltype(kTurned)>;

/// Each run of four lanes comes from `stride_bytes` after the one before.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> load_quads(Tag tag, const uint8_t* source, int64_t stride_bytes) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return hn::BitCast(tag, hn::LoadU(hn::Repartition<uint8_t, Tag>(), source));
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, load_quads(half, source + stride_bytes, 0),
                       load_quads(half, source, 0));
  }
}

/// Turns `count` values of each of kTurnedRows rows into columns. Stores limit its speed, so it
/// fills whole vectors, and bf16 is turned in pairs before it is widened.
template <typename Value>
HWY_INLINE void transpose_runs(const Value* values, int64_t values_apart, int64_t count,
                               float* target, int64_t stride) {
  const auto* source = reinterpret_cast<const uint8_t*>(values);
  constexpr int64_t kBytes = sizeof(Value);
  const int64_t apart = values_apart * kBytes;
  const auto store = [&](TurnedWords column) TIERCEL_VECTOR_LAMBDA {
    const hn::RebindToFloat<decltype(kTurned)> floats;
    hn::StoreU(hn::BitCast(floats, column), floats, target);
    target += stride;
  };
  for (int64_t offset = 0; offset < count * kBytes; offset += 16) {
    TurnedWords rows[4];
#pragma GCC unroll 4
    for (int64_t row = 0; row < 4; ++row) {
      rows[row] = load_quads(kTurned, source + row * apart + offset, 4 * apart);
    }
    TurnedWords columns[4];
    interleave(kTurned, rows, columns);
#pragma GCC unroll 4
    for (const TurnedWords column : columns) {
      if constexpr (std::is_same_v<Value, float>) {
        store(column);
      } else {
        store(hn::ShiftLeft<16>(column));
        store(hn::And(column, hn::Set(kTurned, 0xFFFF0000)));
      }
    }
  }
}
#endif

/// Takes sixteen rows of the source at a time, to fill whole cache lines of the target.
template <typename Reader>
void pack_transposed(const Reader source, const Block target) {
  const int64_t stride = target.stride();
  // NOLINTBEGIN(readability-suspicious-call-argument): this is the transposing.
  for (int64_t band = 0; band < target.cols; band += kBlockMultiple) {
    const int64_t covered = std::min(source.covered_cols(band, kBlockMultiple), target.rows);
    int64_t col = 0;
#if HWY_TARGET != HWY_SCALAR
    const int64_t ahead = source.covered_cols(band, 2 * kBlockMultiple) > 0 ? kBlockMultiple : 0;
    while (col + kBlockMultiple <= covered) {
      const int64_t count =
          col + Reader::kLineValues <= covered ? Reader::kLineValues : kBlockMultiple;
      for (int64_t row = band; row < band + kBlockMultiple; row += kTurnedRows) {
#pragma GCC unroll 8
        for (int64_t line = 0; line < kTurnedRows; ++line) source.prefetch(row + line + ahead, col);
        transpose_runs(source.at(row, col), source.stride(), count, target.at(col, row), stride);
      }
      col += count;
    }
#endif
    for (; col < target.rows; col += kLanes) {
      for (int64_t row = band; row < band + kBlockMultiple; row += 4) {
        if (col < covered) {
          transpose_rows<true>(source, row, col, target.at(col, row), stride);
        } else {
          transpose_rows<false>(source, row, col, target.at(col, row), stride);
        }
      }
    }
  }
  // NOLINTEND(readability-suspicious-call-argument)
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
