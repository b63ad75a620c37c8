#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>

#include "tiercel/backend/cuda/kernels/ptx.cuh"
#include "tiercel/core/tensor.h"

// A thread handles a pack of neighbouring values. Alignment decides only how a pack is moved, never
// which thread gets which values, so that no sum depends on an address.

/// Loops over an array must be unrolled for it to stay in registers.
#define TIERCEL_UNROLL _Pragma("unroll")
#define TIERCEL_KEEP_ROLLED _Pragma("unroll 1")

namespace tiercel::cuda {

inline constexpr int kPackValues = 8;

template <typename Value, int kSize = kPackValues>
struct alignas(sizeof(Value) * kSize < 16 ? sizeof(Value) * kSize : 16) Pack {
  Value values[kSize];

  __device__ __forceinline__ Value& operator[](int index) { return values[index]; }
  __device__ __forceinline__ const Value& operator[](int index) const { return values[index]; }
};

using Floats = Pack<float>;

/// The pack whose value `i` is `make(i)`.
template <typename Value = float, int kSize = kPackValues, typename Make>
__device__ __forceinline__ Pack<Value, kSize> pack_of(const Make& make) {
  Pack<Value, kSize> pack;
  TIERCEL_UNROLL
  for (int i = 0; i < kSize; ++i) pack[i] = static_cast<Value>(make(i));
  return pack;
}

/// The sum of `term(i)` over the first `count` places of a pack.
template <typename Term>
__device__ __forceinline__ auto sum_over(int count, const Term& term) {
  decltype(term(0) + term(0)) sum = 0;
  TIERCEL_UNROLL
  for (int i = 0; i < kPackValues; ++i) sum += i < count ? term(i) : 0;
  return sum;
}

__device__ __forceinline__ Floats operator+(const Floats& first, const Floats& second) {
  return pack_of([&](int i) { return first[i] + second[i]; });
}

__device__ __forceinline__ Floats operator*(const Floats& first, const Floats& second) {
  return pack_of([&](int i) { return first[i] * second[i]; });
}

template <typename Moved>
__device__ __forceinline__ bool is_aligned_for(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % alignof(Moved) == 0;
}

/// Loads `count` values, and zeros after them.
template <int kSize = kPackValues, typename Value>
__device__ __forceinline__ Pack<Value, kSize> load_pack(const Value* source, int count) {
  using Whole = Pack<Value, kSize>;
  if (count >= kSize && is_aligned_for<Whole>(source)) {
    return *reinterpret_cast<const Whole*>(source);
  }
  return pack_of<Value, kSize>([&](int i) { return i < count ? source[i] : Value{}; });
}

/// To global memory, in the widest stores that there are.
template <typename Whole>
__device__ __forceinline__ void store_aligned(const Whole& pack, Whole* target) {
  if constexpr (sizeof(Whole) < 8) {
    *target = pack;
  } else {
    uint32_t pieces[sizeof(Whole) / alignof(Whole)][alignof(Whole) / sizeof(uint32_t)];
    memcpy(pieces, &pack, sizeof(Whole));
    TIERCEL_UNROLL
    for (size_t i = 0; i < sizeof(Whole) / alignof(Whole); ++i) {
      store_words(reinterpret_cast<char*>(target) + i * alignof(Whole), pieces[i]);
    }
  }
}

/// Stores `count` values to global memory.
template <typename Value, int kSize>
__device__ __forceinline__ void store_pack(const Pack<Value, kSize>& pack, Value* target,
                                           int count) {
  using Whole = Pack<Value, kSize>;
  if (count >= kSize && is_aligned_for<Whole>(target)) {
    return store_aligned(pack, reinterpret_cast<Whole*>(target));
  }
  TIERCEL_UNROLL
  for (int i = 0; i < kSize; ++i) {
    if (i < count) target[i] = pack[i];
  }
}

template <typename Value>
__device__ __forceinline__ Value* address_in(const Tensor& tensor, int64_t row, int64_t col = 0) {
  return static_cast<Value*>(tensor.data) + row * tensor.stride + col;
}

__device__ __forceinline__ bool is_present(const Tensor& tensor) { return tensor.data != nullptr; }

/// Whether an operation computes this row, given its optional `row_count`.
__device__ __forceinline__ bool is_counted(const Tensor& row_count, int64_t row) {
  return !is_present(row_count) || row < *address_in<int32_t>(row_count, 0);
}

/// Where a pack lies in a tensor.
struct Spot {
  int64_t row;
  int64_t col;
  int count;

  __device__ __forceinline__ Spot in_row(int64_t other) const { return {other, col, count}; }
  __device__ __forceinline__ Spot shifted(int64_t cols) const { return {row, col + cols, count}; }
};

/// The pack that starts at `col` in a row of `cols` values. It is empty past the row's end.
__device__ __forceinline__ Spot spot_at(int64_t row, int64_t col, int64_t cols) {
  const int64_t left = cols - col;
  return {row, col, left >= kPackValues ? kPackValues : left > 0 ? static_cast<int>(left) : 0};
}

template <typename Value>
__device__ __forceinline__ Pack<Value> load_as(const Tensor& tensor, Spot spot) {
  return load_pack(address_in<Value>(tensor, spot.row, spot.col), spot.count);
}

template <typename Value>
__device__ __forceinline__ void store_as(const Pack<Value>& pack, const Tensor& tensor, Spot spot) {
  store_pack(pack, address_in<Value>(tensor, spot.row, spot.col), spot.count);
}

/// From a real tensor. All threads take the same branch, so kernels need no copy for each dtype.
__device__ __forceinline__ Floats load(const Tensor& tensor, Spot spot) {
  if (tensor.dtype == DType::f32) return load_as<float>(tensor, spot);
  const Pack<uint16_t> halves = load_as<uint16_t>(tensor, spot);
  return pack_of([&](int i) { return to_float({halves[i]}); });
}

__device__ __forceinline__ void store(const Floats& values, const Tensor& tensor, Spot spot) {
  if (tensor.dtype == DType::f32) return store_as(values, tensor, spot);
  store_as(pack_of<uint16_t>([&](int i) { return to_bfloat16(values[i]).bits; }), tensor, spot);
}

/// Adds to an f32 tensor.
__device__ __forceinline__ void add_to(const Floats& values, const Tensor& tensor, Spot spot) {
  store_as(load_as<float>(tensor, spot) + values, tensor, spot);
}

}  // namespace tiercel::cuda
