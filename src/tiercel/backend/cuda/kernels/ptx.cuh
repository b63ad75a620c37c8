#pragma once

#include <cuda_runtime.h>

#include <cstdint>

// All that the kernels need beyond plain CUDA C++. The tests that run them on a CPU replace this
// file alone, so it holds single instructions and no logic.

namespace tiercel::cuda {

/// The block's dynamic shared memory, aligned to 16 bytes.
__device__ inline void* shared_memory() {
  extern __shared__ uint4 shared_words[];
  return shared_words;
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Starts to copy 16 aligned bytes from global to shared memory.
__device__ inline void start_copy(void* target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(target)),
               "l"(__cvta_generic_to_global(source))
               : "memory");
}

/// Like `start_copy`, but reads only the first `bytes`, which may be none, and writes zeros after
/// them. It asks the cache for the rest of the line too.
__device__ inline void start_short_copy(void* target, const void* source, int bytes) {
  asm volatile(
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
      "l"(__cvta_generic_to_global(source)), "r"(bytes)
      : "memory");
}

/// Makes a batch, which may be empty, of this thread's copies since its last batch.
__device__ inline void close_batch() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all of this thread's batches but the newest `kNewest`.
template <int kNewest>
__device__ inline void finish_batches_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kNewest) : "memory");
}

/// Waits for this thread's copies.
__device__ inline void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Stores two or four aligned words to global memory at once. The compiler may split an assignment
/// into its values, and does where the store of one value is left to share with another branch.
__device__ inline void store_words(void* target, const uint32_t (&words)[2]) {
  asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(target)),
               "r"(words[0]), "r"(words[1])
               : "memory");
}

__device__ inline void store_words(void* target, const uint32_t (&words)[4]) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(target)),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

/// Rounds two values to bf16, and puts them in one word.
__device__ inline uint32_t bf16_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

/// A warp loads four 8 × 8 matrices of bf16 from shared memory. Lane 8m + r gives row r of matrix
/// m, and lane 4r + p gets pair p of row r of each matrix, or of its transpose.
template <bool kTranspose>
__device__ inline void load_matrices(uint32_t (&pairs)[4], const void* row) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

/// A warp adds a (16 × 16) · b (16 × 8) to c (16 × 8). Lane 4r + p holds:
///   a: pair p of rows r and r + 8, then pair p + 4 of the same rows
///   b: pairs p and p + 4 of column r
///   c: columns 2p and 2p + 1 of row r, then of row r + 8
__device__ inline void multiply_matrices(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                         uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace tiercel::cuda
