#include "tiercel/optim/offloaded/state_layout.h"

#include <algorithm>

#include "tiercel/core/pages.h"
#include "tiercel/optim/moments.h"
#include "tiercel/optim/offloaded/fingerprints.h"

namespace tiercel {
namespace {

/// A vector of the widest kind. Large segments start at one, and are cut after whole ones.
constexpr int64_t kVectorValues = 16;
constexpr int64_t kVectorBytes = 64;
/// Below this, the padding to a vector would show in the traffic.
constexpr int64_t kValuesWorthAligning = 1024;

}  // namespace

DType OutsideParameter::dtype_of(StatePart part) const {
  if (part == StatePart::remainder) return DType::i16;
  if (part == StatePart::fingerprints) return DType::u8;
  return part == StatePart::scales ? DType::f32 : moment_dtype(format);
}

Range OutsideParameter::entries_of(StatePart part, Range values) const {
  if (part == StatePart::remainder) return dtype == DType::bf16 ? values : Range{};
  if (part == StatePart::scales) return moment_scales(format, values);
  if (part != StatePart::fingerprints) return values;
  const Range blocks{values.begin / kFingerprintedValues,
                     ceil_div(values.end, kFingerprintedValues)};
  return blocks.scaled(dtype == DType::bf16 ? kFingerprintBytes : 0);
}

int64_t OutsideParameter::state_bytes(int64_t values) const {
  int64_t bytes = 0;
  for (const StatePart part : kStateParts) {
    bytes += entries_of(part, {0, values}).size() * size_of(dtype_of(part));
  }
  return bytes;
}

void StateLayout::add(const OutsideParameter& parameter) {
  TIERCEL_ASSERT(parameter.size >= 0);
  TIERCEL_ASSERT(parameter.dtype == DType::f32 || parameter.dtype == DType::bf16);
  static_assert(kFingerprintedValues == kMomentBlockValues);
  const bool has_blocks = has_moment_scales(parameter.format) || parameter.dtype == DType::bf16;
  const int64_t grain = has_blocks ? kMomentBlockValues : kVectorValues;
  TIERCEL_ASSERT(parameter.state_bytes(grain) <= chunk_bytes_);
  const int64_t alignment =
      parameter.size < kValuesWorthAligning ? size_of(DType::f32) : kVectorBytes;

  const int64_t index = std::ssize(parameters_);
  parameters_.push_back(parameter);
  Range chunks;
  for (Range rest{0, parameter.size}; !rest.empty();) {
    const int64_t offset =
        segments_.empty() ? chunk_bytes_ : round_up(used_bytes(segments_.back()), alignment);
    const int64_t grains = (chunk_bytes_ - offset) / parameter.state_bytes(grain);
    if (grains <= 0) {
      segments_.emplace_back();
      continue;
    }
    if (rest.begin == 0) chunks.begin = std::ssize(segments_) - 1;
    const Range values{rest.begin, std::min(rest.end, rest.begin + grains * grain)};
    segments_.back().push_back({index, values, offset});
    chunks.end = std::ssize(segments_);
    rest.begin = values.end;
  }
  chunks_of_.push_back(chunks);
}

std::vector<int64_t> StateLayout::chunk_sizes() const {
  std::vector<int64_t> sizes;
  sizes.reserve(segments_.size());
  for (const auto& chunk : segments_) sizes.push_back(round_up(used_bytes(chunk), kPageBytes));
  return sizes;
}

Tensor StateLayout::view(std::byte* chunk, const Segment& segment, StatePart part,
                         Range values) const {
  const OutsideParameter& parameter = parameters_[segment.parameter];
  const Range held = parameter.entries_of(part, segment.values);
  if (held.empty()) return {};
  std::byte* start = chunk + segment.offset_bytes;
  for (const StatePart before : kStateParts) {
    if (before == part) break;
    start +=
        parameter.entries_of(before, segment.values).size() * size_of(parameter.dtype_of(before));
  }
  return Tensor::dense(start, parameter.dtype_of(part), 1, held.size())
      .slice_cols(parameter.entries_of(part, values).shifted(-held.begin));
}

int64_t StateLayout::used_bytes(std::span<const Segment> chunk) const {
  if (chunk.empty()) return 0;
  const Segment& last = chunk.back();
  return last.offset_bytes + parameters_[last.parameter].state_bytes(last.values.size());
}

}  // namespace tiercel
