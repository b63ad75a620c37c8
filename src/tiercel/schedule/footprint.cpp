#include "tiercel/schedule/footprint.h"

#include <numeric>

#include "tiercel/schedule/memory_profile.h"

namespace tiercel {

Footprint::Footprint(const Usage& step, const Placement& placement) {
  for (size_t id = 0; id < placement.homes.size(); ++id) {
    const bool stored = placement.homes[id] == kHomeBelow;
    const ChunkUsage& chunk = step.chunks[id];
    if (!chunk.is_state() || chunk.visits.empty()) continue;
    (stored ? storage_bytes : memory_bytes)[static_cast<size_t>(chunk.kind)] += chunk.bytes;
    stored_chunks += stored ? 1 : 0;
  }
  MemoryProfile in_memory(step.duration);
  MemoryProfile on_storage(step.duration);
  ChunkId last_stored = -1;
  for (const Stay& stay : placement.stays) {
    const ChunkUsage& chunk = step.chunks[stay.chunk];
    if (chunk.is_state()) continue;
    in_memory.add(stay.time, chunk.bytes);
    if (!stay.written_back() || stay.chunk == last_stored) continue;
    on_storage.add({stay.last_write, chunk.visits.back().time.end}, chunk.bytes);
    last_stored = stay.chunk;
    ++stored_chunks;
  }
  const auto activations = static_cast<size_t>(ChunkKind::activations);
  memory_bytes[activations] = in_memory.peak({0, step.duration});
  storage_bytes[activations] = on_storage.peak({0, step.duration});
}

int64_t Footprint::total_storage_bytes() const {
  return std::accumulate(storage_bytes.begin(), storage_bytes.end(), int64_t{0});
}

int64_t held_bytes(const Program& step) {
  enum Use : uint8_t { kForward = 1, kBackward = 2 };
  std::vector<uint8_t> uses(step.chunks().size());
  Use use = kForward;
  for (const Operation& operation : step.operations()) {
    if (operation.phase == Phase::recompute || operation.phase == Phase::backward) use = kBackward;
    for (const Operand& operand : operation.operands) {
      if (operand.value) uses[operand.value.chunk] |= use;
    }
  }
  std::array<int64_t, 4> bytes{};
  int64_t carried = 0;
  for (size_t id = 0; id < uses.size(); ++id) {
    const Chunk& chunk = step.chunks()[id];
    if (chunk.carried) {
      carried += chunk.bytes;
    } else if (chunk.kind == ChunkKind::activations ? uses[id] == (kForward | kBackward)
                                                    : uses[id] != 0) {
      bytes[static_cast<size_t>(chunk.kind)] += chunk.bytes;
    }
  }
  const auto [weights, gradients, optimizer, activations] = bytes;
  return weights + optimizer + carried + std::max(gradients, activations);
}

MemoryCurve memory_curve(const Usage& step, const Placement& placement) {
  constexpr int64_t kMostSamples = 240;
  std::vector<std::array<int64_t, 4>> changes(step.duration + 1);
  for (const Stay& stay : placement.stays) {
    const ChunkUsage& chunk = step.chunks[stay.chunk];
    changes[stay.time.begin][static_cast<size_t>(chunk.kind)] += chunk.bytes;
    changes[stay.time.end][static_cast<size_t>(chunk.kind)] -= chunk.bytes;
  }
  const auto total = [](const MemorySample& sample) {
    return std::reduce(sample.bytes.begin(), sample.bytes.end());
  };
  const int64_t stretch = ceil_div(step.duration, kMostSamples);
  MemoryCurve curve;
  for (MemorySample now; now.operation < step.duration; ++now.operation) {
    for (size_t kind = 0; kind < now.bytes.size(); ++kind) {
      now.bytes[kind] += changes[now.operation][kind];
    }
    if (now.operation % stretch == 0) curve.push_back(now);
    if (total(now) > total(curve.back())) curve.back() = now;
  }
  return curve;
}

}  // namespace tiercel
