#include "cuda_kernels/emulator.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <span>
#include <vector>

#include "tiercel/core/hash.h"

namespace tiercel::emulator {
namespace {

constexpr unsigned kMostThreads = 1024;
constexpr size_t kMostSharedBytes = size_t{99} * 1024;
constexpr size_t kPieceBytes = 16;
/// Not a power of two, or all stacks would compete for the same lines of the cache.
constexpr size_t kStackBytes = 128 * 1024 + 320;

/// What __builtin_setjmp saves. swapcontext would make a system call for every switch.
using Context = void* [5];

// `noipa` stops callers from trusting any register across a switch.
[[gnu::noipa, noreturn]] void jump_to(Context& context) { __builtin_longjmp(context, 1); }

[[gnu::noipa]] void switch_context(Context& from, Context& to) {
  if (__builtin_setjmp(from) == 0) jump_to(to);
}

enum class Stop : uint8_t { finished, block_barrier, warp_instruction };

struct Copy {
  void* target;
  size_t batch;
  std::array<std::byte, kPieceBytes> bytes;
};

struct Fiber {
  Context context{};
  dim3 index;
  Stop stop = Stop::finished;
  WarpInstruction instruction = nullptr;
  void* operands = nullptr;
  std::vector<Copy> copies;
  size_t closed_batches = 0;
};

struct Machine {
  std::array<Fiber, kMostThreads> fibers;
  unsigned started_fibers = 0;
  Context scheduler{};
  Fiber* running = nullptr;
  const std::function<void()>* kernel = nullptr;
  std::span<std::byte> shared;
  uint64_t draws = 0;
};

Machine machine;
alignas(64) std::byte stacks[kMostThreads][kStackBytes];

void stop_at(Stop stop, WarpInstruction instruction = nullptr) {
  machine.running->stop = stop;
  machine.running->instruction = instruction;
  switch_context(machine.running->context, machine.scheduler);
}

[[noreturn]] void serve_kernels() {
  while (true) {
    stop_at(Stop::finished);
    (*machine.kernel)();
    if (!machine.running->copies.empty()) fault("a thread ended with a copy under way");
  }
}

[[gnu::noipa]] void start_fiber(unsigned index) {
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = stacks[index], .ss_size = kStackBytes};
  makecontext(&start, serve_kernels, 0);
  machine.running = &machine.fibers[index];
  if (__builtin_setjmp(machine.scheduler) == 0) setcontext(&start);
}

/// Visits each index below `count`, from a random one, upwards or downwards.
template <typename Body>
void in_random_order(uint64_t count, const Body& body) {
  const uint64_t bits = mix_bits(machine.draws++);
  const uint64_t step = bits % 2 == 0 ? 1 : count - 1;
  for (uint64_t visited = 0, index = bits / 2 % count; visited < count; ++visited) {
    body(index);
    index += index + step < count ? step : step - count;
  }
}

/// Runs a warp until it ends or reaches a barrier of the block.
Stop run_warp(std::span<Fiber> lanes) {
  while (true) {
    in_random_order(lanes.size(), [&](uint64_t lane) {
      machine.running = &lanes[lane];
      threadIdx = machine.running->index;
      switch_context(machine.scheduler, machine.running->context);
    });
    std::array<void*, kLanes> operands{};
    for (size_t lane = 0; lane < lanes.size(); ++lane) {
      if (lanes[lane].stop != lanes[0].stop || lanes[lane].instruction != lanes[0].instruction) {
        fault("the lanes of a warp wait for different things");
      }
      operands[lane] = lanes[lane].operands;
    }
    if (lanes[0].stop != Stop::warp_instruction) return lanes[0].stop;
    if (lanes.size() < kLanes) fault("a warp's instruction lacks some lanes");
    lanes[0].instruction(operands);
  }
}

void run_block(std::span<Fiber> threads) {
  std::ranges::fill(machine.shared, std::byte{0xFF});
  const size_t warps = (threads.size() + kLanes - 1) / kLanes;
  for (size_t finished = 0; finished < warps;) {
    in_random_order(warps, [&](uint64_t warp) {
      const std::span<Fiber> rest = threads.subspan(warp * kLanes);
      finished += run_warp(rest.first(std::min<size_t>(kLanes, rest.size()))) == Stop::finished;
    });
    if (finished > 0 && finished < warps) fault("some warps of a block miss a barrier");
  }
}

uint64_t volume(dim3 size) { return uint64_t{size.x} * size.y * size.z; }

dim3 place_in(dim3 size, uint64_t index) {
  return {static_cast<unsigned>(index % size.x), static_cast<unsigned>(index / size.x % size.y),
          static_cast<unsigned>(index / size.x / size.y)};
}

}  // namespace

bool within_limits(dim3 grid, dim3 block, size_t shared_bytes) {
  return volume(grid) > 0 && grid.x <= INT32_MAX && grid.y <= UINT16_MAX && grid.z <= UINT16_MAX &&
         volume(block) > 0 && volume(block) <= kMostThreads && block.z <= 64 &&
         shared_bytes <= kMostSharedBytes;
}

bool run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& kernel) {
  if (!within_limits(grid, block, shared_bytes)) return false;
  const std::span<Fiber> threads(machine.fibers.data(), volume(block));
  while (machine.started_fibers < threads.size()) start_fiber(machine.started_fibers++);
  for (size_t i = 0; i < threads.size(); ++i) threads[i].index = place_in(block, i);
  std::vector<std::byte> shared(shared_bytes);  // From the heap, where AddressSanitizer guards it.
  machine.shared = shared;
  machine.kernel = &kernel;
  gridDim = grid;
  blockDim = block;
  in_random_order(volume(grid), [&](uint64_t index) {
    blockIdx = place_in(grid, index);
    run_block(threads);
  });
  return true;
}

void* shared_memory() { return machine.shared.data(); }

void check_shared_piece(const void* piece) {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(piece) - reinterpret_cast<uintptr_t>(machine.shared.data());
  if (offset % kPieceBytes != 0 || offset / kPieceBytes >= machine.shared.size() / kPieceBytes) {
    fault("an address is misaligned, or outside shared memory");
  }
}

void wait_for_block() { stop_at(Stop::block_barrier); }

void run_in_warp(WarpInstruction instruction, void* operands) {
  machine.running->operands = operands;
  stop_at(Stop::warp_instruction, instruction);
}

void start_copy(void* target, const void* source) {
  check_shared_piece(target);
  Fiber& thread = *machine.running;
  Copy& copy = thread.copies.emplace_back(Copy{target, thread.closed_batches, {}});
  std::memcpy(copy.bytes.data(), source, kPieceBytes);
  std::memset(target, 0xFF, kPieceBytes);
}

void finish_copies() {
  close_batch();
  finish_batches_but(0);
}

void close_batch() { ++machine.running->closed_batches; }

void finish_batches_but(size_t newest) {
  Fiber& thread = *machine.running;
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->batch + newest < thread.closed_batches; ++copy) {
    std::memcpy(copy->target, copy->bytes.data(), kPieceBytes);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

void fault(const char* reason) {
  std::fprintf(stderr, "In block (%u, %u, %u), %s.\n", blockIdx.x, blockIdx.y, blockIdx.z, reason);
  std::abort();
}

}  // namespace tiercel::emulator
