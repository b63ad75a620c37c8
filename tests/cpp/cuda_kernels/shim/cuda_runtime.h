#pragma once

// The part of CUDA that our kernels use, on the emulator.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)

#include <math.h>

#include <bit>

#ifdef TIERCEL_STAND_IN
#include "cuda_stand_in/launch.h"
#else
#include "cuda_kernels/instant_runtime.h"
#endif
#include "cuda_kernels/emulator.h"

// NVIDIA's headers have their own.
#undef __global__
#undef __device__
#undef __forceinline__
#undef __launch_bounds__
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

inline void __syncthreads() { tiercel::emulator::wait_for_block(); }

template <typename Value>
Value __shfl_sync(unsigned mask, Value value, int source) {
  if (mask != 0xFFFFFFFF) tiercel::emulator::fault("only whole warps can shuffle here");
  using Bits = std::conditional_t<sizeof(Value) == 8, uint64_t, uint32_t>;
  return std::bit_cast<Value>(
      static_cast<Bits>(tiercel::emulator::shuffle(std::bit_cast<Bits>(value), source)));
}

template <typename Value>
Value __shfl_xor_sync(unsigned mask, Value value, int distance) {
  const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  return __shfl_sync(mask, value, static_cast<int>(thread) ^ distance);
}

/// The lanes of the emulator meet at every instruction of their warp.
inline void __syncwarp() { tiercel::emulator::shuffle(0, 0); }

inline unsigned __match_any_sync(unsigned mask, int value) {
  if (mask != 0xFFFFFFFF) tiercel::emulator::fault("only whole warps can match here");
  return tiercel::emulator::lanes_with(static_cast<uint32_t>(value));
}

inline int __popc(unsigned bits) { return std::popcount(bits); }

inline int min(int first, int second) { return first < second ? first : second; }
inline int max(int first, int second) { return first < second ? second : first; }

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }

// These are exact because the tests are built without contraction.
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __fsqrt_rn(float a) { return sqrtf(a); }

// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
