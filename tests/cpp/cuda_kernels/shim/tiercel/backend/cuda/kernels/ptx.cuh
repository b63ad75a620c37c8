#pragma once

// Stands in for the kernels' header of the same name.

#include <bit>
#include <cstring>

#include "cuda_kernels/emulator.h"
#include "tiercel/core/dtype.h"

namespace tiercel::cuda {

using emulator::close_batch;
using emulator::finish_copies;
using emulator::multiply_matrices;
using emulator::shared_memory;

inline void start_copy(void* target, const void* source) {
  struct alignas(16) Piece {
    uint64_t words[2];
  };
  // The sanitizers check this read's bounds and alignment.
  const Piece piece = *static_cast<const Piece*>(source);
  emulator::start_copy(target, &piece);
}

inline void start_short_copy(void* target, const void* source, int bytes) {
  if (reinterpret_cast<uintptr_t>(source) % 16 != 0 || bytes < 0 || bytes > 16) {
    emulator::fault("a copy is misaligned, or longer than a piece");
  }
  char piece[16] = {};
  if (bytes > 0) std::memcpy(piece, source, static_cast<size_t>(bytes));
  emulator::start_copy(target, piece);
}

template <int kNewest>
void finish_batches_but() {
  emulator::finish_batches_but(kNewest);
}

template <int kWords>
void store_words(void* target, const uint32_t (&words)[kWords]) {
  struct alignas(sizeof(words)) [[gnu::may_alias]] Piece {
    uint32_t words[kWords];
  };
  // The sanitizers check this write's bounds and alignment.
  *static_cast<Piece*>(target) = std::bit_cast<Piece>(words);
}

inline uint32_t bf16_pair(float low, float high) {
  return to_bfloat16(low).bits | uint32_t{to_bfloat16(high).bits} << 16;
}

template <bool kTranspose>
void load_matrices(uint32_t (&pairs)[4], const void* row) {
  emulator::load_matrices(pairs, row, kTranspose);
}

}  // namespace tiercel::cuda
