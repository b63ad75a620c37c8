#include "tiercel/backend/cpu/pack_pairs.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define TIERCEL_AVX512 __attribute__((target("avx512f,avx512bw,avx512vl")))
#define TIERCEL_AVX512_INLINE [[gnu::always_inline]] TIERCEL_AVX512 inline

namespace tiercel::cpu {
namespace {

constexpr int kVectorWords = 16;
constexpr int kVectorValues = 32;
/// The masked forms of intrinsics avoid GCC 12's false warnings about the others.
constexpr __mmask16 kAllWords = 0xFFFF;
constexpr __mmask8 kAllDoubleWords = 0xFF;

/// Some rows of one vector of the source, with zeros where it ends. Is read from the top down.
template <int kRows>
class SourcePatch {
 public:
  TIERCEL_AVX512_INLINE SourcePatch(const Tensor& source, int64_t row, int64_t col)
      : next_(source.row<uint16_t>(row) + col),
        stride_(source.stride),
        ahead_(row + 2 * kRows <= source.rows ? kRows * source.stride : 0),
        rows_left_(source.rows - row),
        mask_((uint64_t{1} << std::clamp<int64_t>(source.cols - col, 0, kVectorValues)) - 1) {}

  TIERCEL_AVX512_INLINE __m512i read() {
    if (rows_left_-- <= 0) return _mm512_setzero_si512();
    // Rows are too short and too far apart for the CPU to fetch the next ones by itself.
    __builtin_prefetch(next_ + ahead_, 0, 2);
    const __m512i values = _mm512_maskz_loadu_epi16(mask_, next_);
    next_ += stride_;
    return values;
  }

 private:
  const uint16_t* next_;
  int64_t stride_;
  int64_t ahead_;
  int64_t rows_left_;
  __mmask32 mask_;
};

TIERCEL_AVX512_INLINE void transpose_words(__m512i (&rows)[kVectorWords]) {
  __m512i mixed[kVectorWords];
#pragma GCC unroll 8
  for (int row = 0; row < kVectorWords; row += 2) {
    mixed[row] = _mm512_maskz_unpacklo_epi32(kAllWords, rows[row], rows[row + 1]);
    mixed[row + 1] = _mm512_maskz_unpackhi_epi32(kAllWords, rows[row], rows[row + 1]);
  }
#pragma GCC unroll 8
  for (int pair = 0; pair < kVectorWords / 2; ++pair) {
    const int row = pair / 2 * 4 + pair % 2;
    rows[2 * pair] = _mm512_maskz_unpacklo_epi64(kAllDoubleWords, mixed[row], mixed[row + 2]);
    rows[2 * pair + 1] = _mm512_maskz_unpackhi_epi64(kAllDoubleWords, mixed[row], mixed[row + 2]);
  }
  constexpr int kEvenQuads = 0x88;
  constexpr int kOddQuads = 0xDD;
#pragma GCC unroll 8
  for (int pair = 0; pair < kVectorWords / 2; ++pair) {
    const int row = pair / 4 * 8 + pair % 4;
    mixed[row] = _mm512_maskz_shuffle_i32x4(kAllWords, rows[row], rows[row + 4], kEvenQuads);
    mixed[row + 4] = _mm512_maskz_shuffle_i32x4(kAllWords, rows[row], rows[row + 4], kOddQuads);
  }
#pragma GCC unroll 8
  for (int row = 0; row < kVectorWords / 2; ++row) {
    rows[row] = _mm512_maskz_shuffle_i32x4(kAllWords, mixed[row], mixed[row + 8], kEvenQuads);
    rows[row + 8] = _mm512_maskz_shuffle_i32x4(kAllWords, mixed[row], mixed[row + 8], kOddQuads);
  }
}

TIERCEL_AVX512 void copy_row_pairs(const Tensor source, const Block target) {
  constexpr int kRows = 8;
  for (int64_t row = 0; row < target.rows; row += kRows) {
    for (int64_t word = 0; word < target.cols; word += kVectorWords) {
      SourcePatch<kRows> patch(source, row, 2 * word);
      float* words = target.at(row, word);
#pragma GCC unroll 8
      for (int line = 0; line < kRows; ++line, words += target.stride()) {
        _mm512_storeu_si512(words, patch.read());
      }
    }
  }
}

TIERCEL_AVX512 void interleave_rows(const Tensor source, const Block target) {
  constexpr int kRows = 8;
  // Unpacking works within each quarter of a vector, and this order makes up for it.
  const __m512i order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
  for (int64_t row = 0; row < target.rows; row += kRows) {
    for (int64_t col = 0; col < target.cols; col += kVectorValues) {
      SourcePatch<2 * kRows> patch(source, 2 * row, col);
      float* words = target.at(row, col);
#pragma GCC unroll 8
      for (int line = 0; line < kRows; ++line, words += target.stride()) {
        const __m512i upper = _mm512_maskz_permutexvar_epi64(kAllDoubleWords, order, patch.read());
        const __m512i lower = _mm512_maskz_permutexvar_epi64(kAllDoubleWords, order, patch.read());
        _mm512_storeu_si512(words, _mm512_unpacklo_epi16(upper, lower));
        _mm512_storeu_si512(words + kVectorWords, _mm512_unpackhi_epi16(upper, lower));
      }
    }
  }
}

TIERCEL_AVX512 void transpose_row_pairs(const Tensor source, const Block target) {
  for (int64_t row = 0; row < target.cols; row += kVectorWords) {
    for (int64_t word = 0; word < target.rows; word += kVectorWords) {
      SourcePatch<kVectorWords> patch(source, row, 2 * word);
      __m512i lines[kVectorWords];
#pragma GCC unroll 16
      for (__m512i& line : lines) line = patch.read();
      transpose_words(lines);
      float* words = target.at(word, row);
#pragma GCC unroll 16
      for (const __m512i& line : lines) {
        _mm512_storeu_si512(words, line);
        words += target.stride();
      }
    }
  }
}

TIERCEL_AVX512 void transpose_column_pairs(const Tensor source, const Block target) {
  const int64_t stride = target.stride();
  for (int64_t word = 0; word < target.cols; word += kVectorWords) {
    for (int64_t first = 0; first < target.rows; first += kVectorValues) {
      SourcePatch<kVectorValues> patch(source, 2 * word, first);
      // Of each eight columns, one half has the first four and the other the rest.
      __m512i halves[2][kVectorWords];
#pragma GCC unroll 16
      for (int line = 0; line < kVectorWords; ++line) {
        const __m512i upper = patch.read();
        const __m512i lower = patch.read();
        halves[0][line] = _mm512_unpacklo_epi16(upper, lower);
        halves[1][line] = _mm512_unpackhi_epi16(upper, lower);
      }
      float* words = target.at(first, word);
      const bool has_all_rows = first + kVectorValues <= target.rows;
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        transpose_words(halves[half]);
#pragma GCC unroll 16
        for (int line = 0; line < kVectorWords; ++line) {
          const int64_t row = line / 4 * 8 + half * 4 + line % 4;
          if (row >= kVectorWords && !has_all_rows) break;
          _mm512_storeu_si512(words + row * stride, halves[half][line]);
        }
      }
    }
  }
}

}  // namespace

void pack_pairs(Tensor source, bool transpose, Packing packing, const Block& target) {
  if (packing == Packing::row_pairs) {
    return transpose ? transpose_column_pairs(source, target) : copy_row_pairs(source, target);
  }
  return transpose ? transpose_row_pairs(source, target) : interleave_rows(source, target);
}

}  // namespace tiercel::cpu
#endif
