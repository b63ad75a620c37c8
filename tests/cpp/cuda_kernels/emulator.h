#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>

// Runs CUDA kernels on one CPU thread, with a fiber for each thread of a block. Blocks, warps and
// lanes take turns in a random order, and each runs as far ahead as barriers let it, so a missing
// barrier shows. What would hang or crash a GPU aborts with a message.

#ifndef __VECTOR_TYPES_H__  // NVIDIA's header has the same.
struct dim3 {               // NOLINT(readability-identifier-naming): CUDA's name.
  constexpr dim3(unsigned width = 1, unsigned height = 1, unsigned depth = 1)
      : x(width), y(height), z(depth) {}

  unsigned x, y, z;
};
#endif

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace tiercel::emulator {

inline constexpr int kLanes = 32;

/// Whether every GPU from Ampere on would take this launch.
bool within_limits(dim3 grid, dim3 block, size_t shared_bytes);
/// Runs a grid to its end. False if it is not within the limits.
bool run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& kernel);

/// Exactly as large as was asked, and full of NaNs when a block starts.
void* shared_memory();
/// Aborts unless these are 16 aligned bytes of shared memory.
void check_shared_piece(const void* piece);
void wait_for_block();

/// An instruction of a whole warp, given what each lane passed to `run_in_warp`.
using WarpInstruction = void (*)(const std::array<void*, kLanes>& operands);
void run_in_warp(WarpInstruction instruction, void* operands);

/// The 16 bytes at `target` are NaNs until this thread finishes its copies.
void start_copy(void* target, const void* source);
void finish_copies();
/// A batch is the thread's copies since its last batch.
void close_batch();
void finish_batches_but(size_t newest);

[[noreturn]] void fault(const char* reason);

/// An instruction of the warp: `value` becomes that of lane `source`.
uint64_t shuffle(uint64_t value, int source);
/// A bit for each lane that gives the same value.
uint32_t lanes_with(uint64_t value);
void load_matrices(uint32_t (&pairs)[4], const void* row, bool transpose);
void multiply_matrices(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);

}  // namespace tiercel::emulator
