#include "tiercel/backend/cpu/amx.h"

#include "tiercel/backend/cpu/instruction_set.h"

// Written in assembly, which needs no compiler flags and only an assembler from 2020.

namespace tiercel::cpu {

#if defined(__x86_64__)
namespace {

constexpr int64_t kSide = 16;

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
template <int kTmm>
void store_tile(float* words, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(words), "r"(stride), "i"(kTmm) : "memory");
}
template <int kTmm>
void start_tile(const float* words, int64_t stride, bool accumulate) {
  if (accumulate) return load_tile<kTmm>(words, stride);
  asm volatile("tilezero %%tmm%c0" : : "i"(kTmm));
}
template <int kSums, int kLeft, int kRight>
void add_tile_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}

template <bool kTall>
void multiply_square(const Product& product, int64_t row, int64_t col) {
  constexpr int64_t kPanel = 64;
  const int64_t left_stride = product.left.cols;
  const int64_t right_stride = product.right.in_panels ? kPanel : product.right.cols;
  const int64_t stride = product.result.cols;
  const float* left = product.left.words + row * left_stride;
  const float* right = product.right.words + col % kPanel +
                       (col - col % kPanel) * (product.right.in_panels ? product.right.rows : 1);
  float* upper = product.result.words + row * stride + col;
  float* lower = upper + kSide * stride;
  start_tile<0>(upper, stride, product.accumulate);
  start_tile<1>(upper + kSide, stride, product.accumulate);
  if (kTall) start_tile<2>(lower, stride, product.accumulate);
  if (kTall) start_tile<3>(lower + kSide, stride, product.accumulate);
  for (int64_t word = 0; word < product.depth_words; word += kSide) {
    load_tile<4>(left + word, left_stride);
    load_tile<6>(right + word * right_stride, right_stride);
    add_tile_product<0, 4, 6>();
    load_tile<7>(right + word * right_stride + kSide, right_stride);
    add_tile_product<1, 4, 7>();
    if (!kTall) continue;
    load_tile<5>(left + kSide * left_stride + word, left_stride);
    add_tile_product<2, 5, 6>();
    add_tile_product<3, 5, 7>();
  }
  store_tile<0>(upper, stride);
  store_tile<1>(upper + kSide, stride);
  if (kTall) store_tile<2>(lower, stride);
  if (kTall) store_tile<3>(lower + kSide, stride);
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
  for (int64_t row = 0; row < product.rows; row += 2 * kSide) {
    for (int64_t col = 0; col < product.result.cols; col += 2 * kSide) {
      if (product.rows - row > kSide) {
        multiply_square<true>(product, row, col);
      } else {
        multiply_square<false>(product, row, col);
      }
    }
  }
}
#else
ConfiguredTiles::ConfiguredTiles() = default;
ConfiguredTiles::~ConfiguredTiles() = default;
#endif

}  // namespace tiercel::cpu
