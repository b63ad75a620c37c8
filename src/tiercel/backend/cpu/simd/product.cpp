#include "tiercel/backend/cpu/simd/targets.h"

#include <cstdint>

#include "tiercel/backend/cpu/amx.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tiercel/backend/cpu/simd/product.cpp"
#include <hwy/foreach_target.h>

#include "tiercel/backend/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tiercel::cpu::HWY_NAMESPACE {
namespace {

/// The register tile is kTileRows rows of this many vectors: 24 of 32 registers, or 12 of 16.
constexpr int kPanelVectors = HWY_ARCH_ARM_A64 ? 4 : 2;
constexpr int64_t kPanelColumns = kPanelVectors * kLanes;
static_assert(kColumnMultiple % kPanelColumns == 0);
constexpr int kTileRows = HWY_TARGET < HWY_AVX2 ? 12 : 6;
constexpr int64_t kLineWords = kLineBytes / 4;
/// A panel comes from the second-level cache, and is asked for this many of its rows early.
constexpr int64_t kPanelRowsAhead = 8;

/// sums + left · right, lane by lane. A lane of pairs adds both of its products.
template <Arithmetic kArithmetic>
HWY_INLINE Floats multiply_add(Floats left, Floats right, Floats sums) {
  if constexpr (kArithmetic == Arithmetic::fp32) {
#if HWY_TARGET <= HWY_AVX2
    // Left to itself, GCC moves the sums from register to register, and with AVX2 to the stack.
    auto raw = sums.raw;
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(raw) : "v"(left.raw), "v"(right.raw));
    return Floats{raw};
#else
    return hn::MulAdd(left, right, sums);
#endif
  } else if constexpr (kArithmetic == Arithmetic::emulated_bf16_pairs) {
    const Words high = splat_bits(0xFFFF0000);
    sums = hn::MulAdd(from_bits(hn::And(bits_of(left), high)),
                      from_bits(hn::And(bits_of(right), high)), sums);
    return hn::MulAdd(from_bits(hn::ShiftLeft<16>(bits_of(left))),
                      from_bits(hn::ShiftLeft<16>(bits_of(right))), sums);
  } else {
#if HWY_TARGET < HWY_AVX2
    // Highway 1.0 has no target with this instruction, so the compiler would refuse its intrinsic.
    // With a member as its output, GCC keeps the sums on the stack and loses most of the speed.
    auto raw = sums.raw;
    asm("vdpbf16ps %2, %1, %0" : "+v"(raw) : "v"(left.raw), "v"(right.raw));
    sums = Floats{raw};
#endif
    return sums;
  }
}

/// Adds the outer product of a column of `left` and a row of `right`.
template <Arithmetic kArithmetic, int kRows, int kVectors>
HWY_INLINE void add_outer_product(const float* left, int64_t left_stride, const float* right,
                                  Floats (&sums)[kRows * kVectors]) {
  Floats columns[kVectors];
#pragma GCC unroll 4
  for (int vector = 0; vector < kVectors; ++vector) {
    columns[vector] = hn::LoadU(kF32, right + vector * kLanes);
    if (vector * kLanes % kLineWords == 0) {
      __builtin_prefetch(right + kPanelRowsAhead * kPanelColumns + vector * kLanes);
    }
  }
#pragma GCC unroll 12
  for (int row = 0; row < kRows; ++row) {
    const Floats value = splat(left[row * left_stride]);
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) {
      Floats& sum = sums[row * kVectors + vector];
      sum = multiply_add<kArithmetic>(value, columns[vector], sum);
    }
  }
}

/// One register tile of the result, over the whole depth.
template <Arithmetic kArithmetic, int kRows, int kVectors>
HWY_NOINLINE void multiply_tile(const Product& product, int64_t first_row, int64_t first_col,
                                Fetcher& fetcher) {
  const int64_t left_stride = product.left.cols;
  const int64_t right_stride = product.right.stride();
  const float* left = product.left.words + first_row * left_stride;
  const float* right = product.right.at(0, first_col);
  Floats sums[kRows * kVectors];
#pragma GCC unroll 24
  for (Floats& sum : sums) sum = splat(0);

  const float* const end = left + product.depth_words;
  do {
    fetcher.take_turn();
    for (int64_t run = 0; run < kBlockMultiple; run += 4) {
#pragma GCC unroll 4
      for (int word = 0; word < 4; ++word, ++left, right += right_stride) {
        add_outer_product<kArithmetic, kRows, kVectors>(left, left_stride, right, sums);
      }
    }
  } while (left != end);

  const int64_t result_stride = product.result.cols;
  float* result = product.result.words + first_row * result_stride + first_col;
  const bool accumulate = product.accumulate;
#pragma GCC unroll 24
  for (int cell = 0; cell < kRows * kVectors; ++cell) {
    float* target = result + cell / kVectors * result_stride + cell % kVectors * kLanes;
    hn::StoreU(accumulate ? sums[cell] + hn::LoadU(kF32, target) : sums[cell], kF32, target);
  }
}

void write_output(const Product& product) {
  const Output& output = *product.output;
  const Block& sums = product.result;
  if (output.scale != 1) {
    for (int64_t index = 0; index < product.rows * sums.cols; index += kLanes) {
      hn::StoreU(hn::LoadU(kF32, sums.words + index) * splat(output.scale), kF32,
                 sums.words + index);
    }
  }
  kernels().write_sum(sums.corner(output.target.rows, output.target.cols), output.bias,
                      output.addend, output.target);
}

template <Arithmetic kArithmetic, int kRows>
void multiply_strip(const Product& product, int64_t row, Fetcher& fetcher) {
  for (int64_t col = 0; col < product.result.cols; col += kPanelColumns) {
    multiply_tile<kArithmetic, kRows, kPanelVectors>(product, row, col, fetcher);
  }
}

template <Arithmetic kArithmetic>
void multiply_as(const Product& product) {
  const int64_t tiles =
      ceil_div(product.rows, kTileRows) * ceil_div(product.result.cols, kPanelColumns);
  Fetcher fetcher(product.upcoming, tiles * (product.depth_words / kBlockMultiple));
  int64_t row = 0;
  for (; product.rows - row > kTileRows - 2; row += kTileRows) {
    multiply_strip<kArithmetic, kTileRows>(product, row, fetcher);
  }
  for (; product.rows - row > 4; row += 6) multiply_strip<kArithmetic, 6>(product, row, fetcher);
  if (product.rows - row > 2) {
    multiply_strip<kArithmetic, 4>(product, row, fetcher);
  } else if (product.rows - row > 0) {
    multiply_strip<kArithmetic, 2>(product, row, fetcher);
  }
  if (product.output != nullptr) write_output(product);
}

void multiply(const Product& product) {
#if HWY_TARGET < HWY_AVX2
  if (product.arithmetic == Arithmetic::bf16_tiles) return multiply_on_tiles(product);
  if (product.arithmetic == Arithmetic::bf16_pairs) {
    return multiply_as<Arithmetic::bf16_pairs>(product);
  }
  if (product.arithmetic == Arithmetic::emulated_bf16_pairs) {
    return multiply_as<Arithmetic::emulated_bf16_pairs>(product);
  }
#endif
  multiply_as<Arithmetic::fp32>(product);
}

void install(Kernels& table) {
  table.vector_bytes = sizeof(Floats);
  table.panel_columns = kPanelColumns;
  table.multiply = multiply;
}

}  // namespace
}  // namespace tiercel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
TIERCEL_EXPORT_KERNELS(install_product)
#endif
