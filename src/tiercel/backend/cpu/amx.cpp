#include "tiercel/backend/cpu/amx.h"

#include "tiercel/backend/cpu/instruction_set.h"

#if defined(__x86_64__)
#include <immintrin.h>

// Every CPU with AMX has these. The tiles' own instructions are written in assembly, because GCC's
// intrinsics for them do not say that they read memory, and cannot take a template's argument.
#define TIERCEL_BESIDE_TILES __attribute__((target("avx512f,avx512bw,avx512vl,avx512bf16,bmi2")))

namespace tiercel::cpu {
namespace {

/// A tile has this many rows, of this many words.
constexpr int64_t kTileSide = 16;
/// Four tiles hold a square of sums, and the other four its operands.
constexpr int64_t kSquare = 2 * kTileSide;

struct alignas(64) TileShapes {
  uint8_t palette = 1;
  std::array<uint8_t, 15> reserved{};
  std::array<uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
  std::array<uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
};

template <int kTmm>
void load_tile(const float* words, int64_t stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(words), "r"(stride), "i"(kTmm) : "memory");
}
/// Leaves the first-level cache to the left operand, which makes a large product 40% faster.
template <int kTmm>
void stream_tile(const float* words, int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" : : "r"(words), "r"(stride), "i"(kTmm) : "memory");
}
template <int kTmm>
void store_tile(float* words, int64_t stride) {  // NOLINT(readability-non-const-parameter)
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(words), "r"(stride), "i"(kTmm) : "memory");
}
template <int kTmm>
void start_tile(const float* words, int64_t stride, bool accumulate) {
  if (accumulate) return stream_tile<kTmm>(words, stride);
  asm volatile("tilezero %%tmm%c0" : : "i"(kTmm));
}
template <int kSums, int kLeft, int kRight>
void add_tile_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}

/// A row of a square.
struct SquareRow {
  __m512 low;
  __m512 high;
};

TIERCEL_BESIDE_TILES inline SquareRow load_row(const float* values, __mmask32 mask) {
  return {_mm512_maskz_loadu_ps(static_cast<__mmask16>(mask), values),
          _mm512_maskz_loadu_ps(static_cast<__mmask16>(mask >> 16), values + kTileSide)};
}
TIERCEL_BESIDE_TILES inline __m512 load_widened(const uint16_t* values, __mmask16 mask) {
  const __m512i halves = _mm512_maskz_cvtepu16_epi32(mask, _mm256_maskz_loadu_epi16(mask, values));
  return _mm512_castsi512_ps(_mm512_maskz_slli_epi32(mask, halves, 16));
}
TIERCEL_BESIDE_TILES inline SquareRow load_row(const uint16_t* values, __mmask32 mask) {
  return {load_widened(values, static_cast<__mmask16>(mask)),
          load_widened(values + kTileSide, static_cast<__mmask16>(mask >> 16))};
}
TIERCEL_BESIDE_TILES inline void store_row(const SquareRow& row, float* values, __mmask32 mask) {
  _mm512_mask_storeu_ps(values, static_cast<__mmask16>(mask), row.low);
  _mm512_mask_storeu_ps(values + kTileSide, static_cast<__mmask16>(mask >> 16), row.high);
}
TIERCEL_BESIDE_TILES inline void store_row(const SquareRow& row, uint16_t* values, __mmask32 mask) {
  _mm512_mask_storeu_epi16(values, mask,
                           reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(row.high, row.low)));
}

/// Takes a finished square to the output a few rows at a time, while the tiles work on the next.
template <typename Value>
class SquareWriter {
 public:
  explicit SquareWriter(const Output* output) : output_(output) {}

  /// Where the square at this place is to be stored, once the one before has been written.
  TIERCEL_BESIDE_TILES float* accept(int64_t row, int64_t col) {
    write_rows(kSquare);
    const Tensor& target = output_->target;
    next_row_ = 0;
    rows_ = std::min(kSquare, target.rows - row);
    mask_ = _bzhi_u32(~0U, static_cast<unsigned>(std::min(kSquare, target.cols - col)));
    target_ = target.row<Value>(row) + col;
    if (output_->addend) addend_ = output_->addend.row<Value>(row) + col;
    if (output_->bias) bias_ = output_->bias.row<float>(0) + col;
    return sums_;
  }

  [[gnu::always_inline]] TIERCEL_BESIDE_TILES void write_rows(int64_t count) {
    const int64_t end = std::min(next_row_ + count, rows_);
    if (end == next_row_) return;
    const __mmask32 mask = mask_;
    const __m512 scale = _mm512_set1_ps(output_->scale);
    const SquareRow bias = bias_ != nullptr ? load_row(bias_, mask) : SquareRow{};
    const Value* const addend = addend_;
    Value* const target = target_;
    const int64_t addend_stride = output_->addend.stride;
    const int64_t target_stride = output_->target.stride;
    for (int64_t row = next_row_; row < end; ++row) {
      const float* sums = sums_ + row * kSquare;
      SquareRow values{_mm512_fmadd_ps(_mm512_load_ps(sums), scale, bias.low),
                       _mm512_fmadd_ps(_mm512_load_ps(sums + kTileSide), scale, bias.high)};
      if (addend != nullptr) {
        const SquareRow extra = load_row(addend + row * addend_stride, mask);
        values = {values.low + extra.low, values.high + extra.high};
      }
      store_row(values, target + row * target_stride, mask);
    }
    next_row_ = end;
  }

 private:
  alignas(64) float sums_[kSquare * kSquare];
  const Output* output_;
  Value* target_ = nullptr;
  const Value* addend_ = nullptr;
  const float* bias_ = nullptr;
  int64_t next_row_ = 0;
  int64_t rows_ = 0;
  __mmask32 mask_ = 0;
};

/// The squares of `row`, or their upper halves unless `kTall`.
template <bool kTall, typename Value>
[[gnu::always_inline]] TIERCEL_BESIDE_TILES inline void multiply_squares(
    const Product& product, int64_t row, Fetcher& fetcher, SquareWriter<Value>& writer) {
  const int64_t depth_words = product.depth_words;
  const int64_t left_stride = product.left.cols;
  const int64_t right_stride = product.right.stride();
  const int64_t rows_each_turn = ceil_div(kSquare * kTileSide, depth_words);
  const float* left = product.left.words + row * left_stride;
  for (int64_t col = 0; col < product.result.cols; col += kSquare) {
    const float* right = product.right.at(0, col);
    int64_t stride = product.result.cols;
    float* sums = product.result.at(row, col);
    start_tile<0>(sums, stride, product.accumulate);
    start_tile<1>(sums + kTileSide, stride, product.accumulate);
    if (kTall) start_tile<2>(sums + kTileSide * stride, stride, product.accumulate);
    if (kTall) start_tile<3>(sums + kTileSide * stride + kTileSide, stride, product.accumulate);
    for (int64_t word = 0; word < depth_words; word += kTileSide) {
      load_tile<4>(left + word, left_stride);
      stream_tile<6>(right + word * right_stride, right_stride);
      add_tile_product<0, 4, 6>();
      stream_tile<7>(right + word * right_stride + kTileSide, right_stride);
      add_tile_product<1, 4, 7>();
      if (kTall) {
        load_tile<5>(left + kTileSide * left_stride + word, left_stride);
        add_tile_product<2, 5, 6>();
        add_tile_product<3, 5, 7>();
      }
      fetcher.take_turn();
      if (product.output != nullptr) writer.write_rows(rows_each_turn);
    }
    if (product.output != nullptr) {
      sums = writer.accept(row, col);
      stride = kSquare;
    }
    store_tile<0>(sums, stride);
    store_tile<1>(sums + kTileSide, stride);
    if (kTall) store_tile<2>(sums + kTileSide * stride, stride);
    if (kTall) store_tile<3>(sums + kTileSide * stride + kTileSide, stride);
  }
}

template <typename Value>
TIERCEL_BESIDE_TILES void multiply_into(const Product& product) {
  const int64_t squares = ceil_div(product.rows, kSquare) * (product.result.cols / kSquare);
  Fetcher fetcher(product.upcoming, squares * (product.depth_words / kTileSide));
  SquareWriter<Value> writer(product.output);
  int64_t row = 0;
  for (; product.rows - row > kTileSide; row += kSquare) {
    multiply_squares<true>(product, row, fetcher, writer);
  }
  if (row < product.rows) multiply_squares<false>(product, row, fetcher, writer);
  writer.write_rows(kSquare);
}

}  // namespace

ConfiguredTiles::ConfiguredTiles() {
  static constexpr TileShapes kShapes;
  if (instruction_set().amx) asm volatile("ldtilecfg %0" : : "m"(kShapes));
}

ConfiguredTiles::~ConfiguredTiles() {
  if (instruction_set().amx) asm volatile("tilerelease");
}

void multiply_on_tiles(const Product& product) {
  if (product.output != nullptr && product.output->target.dtype == DType::bf16)
    return multiply_into<uint16_t>(product);
  multiply_into<float>(product);
}

}  // namespace tiercel::cpu
#else
tiercel::cpu::ConfiguredTiles::ConfiguredTiles() = default;
tiercel::cpu::ConfiguredTiles::~ConfiguredTiles() = default;
#endif
