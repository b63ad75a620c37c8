#include "tiercel/optim/offloaded/offloaded_adamw.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "tiercel/backend/cpu/cpu_backend.h"
#include "tiercel/core/units.h"
#include "tiercel/optim/offloaded/fingerprints.h"

namespace tiercel {
namespace {

constexpr int64_t kLeastMemoryBytes = kMiB;
/// Enough frames to read, update and write at once, and one more for staging.
constexpr int64_t kFewestFrames = 8;
/// Each of several paths then still gets pieces of a good size.
constexpr int64_t kLargestChunkBytes = 8 * kMiB;
constexpr int64_t kProbeBytes = 32 * kMiB;

int64_t chunk_bytes_within(int64_t memory_bytes) {
  if (memory_bytes < kLeastMemoryBytes) {
    throw UserError("--memory is {}, which is too little for the optimizer. Give at least {}.",
                    format_bytes(memory_bytes), format_bytes(kLeastMemoryBytes));
  }
  return std::min(memory_bytes / kFewestFrames / kPageBytes * kPageBytes, kLargestChunkBytes);
}

/// The update of a run of a segment, given that run's weights and gradient.
AdamWUpdate update_of(const StateLayout& layout, std::byte* chunk, const Segment& segment,
                      Range values, AdamWUpdate update, const Stager::Run& run) {
  const OutsideParameter& parameter = layout.parameters()[segment.parameter];
  TIERCEL_ASSERT(run.weights.dtype == parameter.dtype);
  TIERCEL_ASSERT(run.weights.size() == values.size() && run.gradient.size() == values.size());
  update.weights = run.weights;
  update.gradient = run.gradient;
  update.format = parameter.format;
  update.scales = layout.view(chunk, segment, StatePart::scales, values);
  update.first_moment = layout.view(chunk, segment, StatePart::first_moment, values);
  update.second_moment = layout.view(chunk, segment, StatePart::second_moment, values);
  update.remainder = layout.view(chunk, segment, StatePart::remainder, values);
  update.first_index += values.begin;
  return update;
}

}  // namespace

OffloadedAdamW::OffloadedAdamW(int64_t memory_bytes, ChunkCache::OpenStore open)
    : memory_bytes_(memory_bytes),
      chunk_bytes_(chunk_bytes_within(memory_bytes)),
      layout_(chunk_bytes_),
      cache_(memory_bytes / chunk_bytes_ - 1, chunk_bytes_, std::move(open)) {}

void OffloadedAdamW::open_store() {
  ChunkStore& store = cache_.store();
  if (store.paths().size() < 2) return;
  const Pages buffer(std::min(memory_bytes_, kProbeBytes) / kPageBytes * kPageBytes);
  store.probe(buffer.span());
}

int64_t OffloadedAdamW::staging_values() const {
  static_assert(kPageBytes / (2 * size_of(DType::f32)) % kMomentBlockValues == 0);
  return chunk_bytes_ / (2 * size_of(DType::f32));
}

int64_t OffloadedAdamW::add(std::span<const OutsideParameter> parameters) {
  require_whole();
  const int64_t first = std::ssize(layout_.parameters());
  extend(layout_, parameters);
  return first;
}

void OffloadedAdamW::step(std::span<const ParameterStep> entries, int threads, Stager& stager) {
  require_whole();
  std::vector<int64_t> parameters;
  for (const auto& [index, starts_afresh, update] : entries) {
    const int64_t size = layout_.parameters().at(index).size;
    TIERCEL_ASSERT(update.step >= 1);
    TIERCEL_ASSERT(!update.weights ||
                   (update.weights.size() == size && update.gradient.size() == size));
    parameters.push_back(index);
  }
  if (threads != threads_) backend_ = make_cpu_backend({.threads = threads});
  threads_ = threads;
  const cpu::Workers workers(threads);
  const auto apply = [&](int64_t entry, const Segment& segment, std::byte* chunk) {
    const AdamWUpdate& whole = entries[entry].update;
    const auto update_run = [&](Range values, const Stager::Run& run) {
      const AdamWUpdate update = update_of(layout_, chunk, segment, values, whole, run);
      const Tensor fingerprints = layout_.view(chunk, segment, StatePart::fingerprints, values);
      if (fingerprints)
        clear_stale_remainders(workers, run.weights, fingerprints, update.remainder);
      backend_->adamw(update);
      if (fingerprints) take_fingerprints(workers, run.weights, fingerprints);
    };
    const Range all = segment.values;
    if (entries[entry].starts_afresh) {
      std::memset(chunk + segment.offset_bytes, 0,
                  layout_.parameters()[segment.parameter].state_bytes(all.size()));
    }
    if (whole.weights) {
      return update_run(all, {whole.weights.slice_cols(all), whole.gradient.slice_cols(all)});
    }
    for (int64_t begin = all.begin; begin < all.end; begin += staging_values()) {
      const Range values = all.intersect({begin, begin + staging_values()});
      update_run(values, stager.fetch(entry, values));
      stager.put_back(entry, values);
    }
  };
  change_state("step", [&] { sweep(parameters, ChunkCache::Access::modify, apply); });
}

void OffloadedAdamW::inspect(std::span<const int64_t> parameters, const PartVisit& visit) {
  require_whole();
  sweep_parts(parameters, ChunkCache::Access::read, visit);
}

void OffloadedAdamW::modify(std::span<const int64_t> parameters, const PartVisit& edit) {
  require_whole();
  change_state("write", [&] { sweep_parts(parameters, ChunkCache::Access::modify, edit); });
}

void OffloadedAdamW::restore(std::span<const OutsideParameter> parameters, const PartVisit& fill) {
  extend(StateLayout(chunk_bytes_), parameters);
  std::vector<int64_t> all(parameters.size());
  std::iota(all.begin(), all.end(), 0);
  change_state("load", [&] {
    cache_.forget();
    sweep_parts(all, ChunkCache::Access::modify, fill);
  });
}

void OffloadedAdamW::extend(StateLayout layout, std::span<const OutsideParameter> parameters) {
  for (const OutsideParameter& parameter : parameters) layout.add(parameter);
  cache_.reserve(layout.chunk_sizes());
  layout_ = std::move(layout);
}

void OffloadedAdamW::sweep(std::span<const int64_t> parameters, ChunkCache::Access access,
                           const SegmentVisit& visit) {
  std::vector<std::optional<int64_t>> positions(layout_.parameters().size());
  for (int64_t position = 0; position < std::ssize(parameters); ++position) {
    TIERCEL_ASSERT(!positions.at(parameters[position]));
    positions[parameters[position]] = position;
  }
  std::vector<ChunkId> chunks;
  for (int64_t parameter = 0; parameter < std::ssize(positions); ++parameter) {
    const Range own = positions[parameter] ? layout_.chunks_of(parameter) : Range{};
    for (auto chunk = static_cast<ChunkId>(own.begin); chunk < own.end; ++chunk) {
      if (chunks.empty() || chunks.back() != chunk) chunks.push_back(chunk);
    }
  }
  cache_.sweep(std::move(chunks), access, [&](ChunkId chunk, std::byte* bytes) {
    for (const Segment& segment : layout_.segments_in(chunk)) {
      if (const auto position = positions[segment.parameter]) visit(*position, segment, bytes);
    }
  });
}

void OffloadedAdamW::sweep_parts(std::span<const int64_t> parameters, ChunkCache::Access access,
                                 const PartVisit& visit) {
  sweep(parameters, access, [&](int64_t /*position*/, const Segment& segment, std::byte* chunk) {
    const OutsideParameter& parameter = layout_.parameters()[segment.parameter];
    for (const StatePart part : kStateParts) {
      if (const Tensor values = layout_.view(chunk, segment, part, segment.values)) {
        visit(segment.parameter, part, parameter.entries_of(part, segment.values), values);
      }
    }
  });
}

void OffloadedAdamW::change_state(const char* what, const std::function<void()>& change) {
  unfinished_ = what;
  try {
    change();
  } catch (const RunError& error) {
    throw RunError("the optimizer's {} stopped part of the way, so resume from a checkpoint: {}",
                   what, error.what());
  }
  unfinished_.reset();
}

void OffloadedAdamW::require_whole() const {
  if (!unfinished_) return;
  throw RunError(
      "an earlier {} failed part of the way, and left some of the state old and some new. Load the "
      "model and the optimizer from a checkpoint.",
      *unfinished_);
}

}  // namespace tiercel
