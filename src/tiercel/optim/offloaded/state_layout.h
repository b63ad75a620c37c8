#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "tiercel/backend/operations.h"
#include "tiercel/store/chunk_store.h"

namespace tiercel {

/// The arrays that AdamW keeps for a parameter. Wider types come first, which keeps all aligned.
enum class StatePart : uint8_t { scales, first_moment, second_moment, remainder, fingerprints };

inline constexpr std::array kStateParts{StatePart::scales, StatePart::first_moment,
                                        StatePart::second_moment, StatePart::remainder,
                                        StatePart::fingerprints};

/// A parameter whose weights and gradient someone else holds.
struct OutsideParameter {
  int64_t size = 0;
  DType dtype = DType::f32;  ///< f32, which is its own master weight, or bf16.
  MomentFormat format = MomentFormat::fp32;

  DType dtype_of(StatePart part) const;
  /// The entries of a part that serve a run of values: none, if the parameter has no such part.
  Range entries_of(StatePart part, Range values) const;
  int64_t state_bytes(int64_t values) const;
};

/// A run of one parameter's values, whose parts lie one after another in a chunk.
struct Segment {
  int64_t parameter = 0;
  Range values;
  int64_t offset_bytes = 0;
};

/// Packs the state of parameters end to end into chunks, so that a large one spans many and small
/// ones share one.
class StateLayout {
 public:
  explicit StateLayout(int64_t chunk_bytes) : chunk_bytes_(chunk_bytes) {}

  /// Moves no state that is there already, but may lengthen the last chunk.
  void add(const OutsideParameter& parameter);

  const std::vector<OutsideParameter>& parameters() const { return parameters_; }
  /// The chunks that hold a parameter's state.
  Range chunks_of(int64_t parameter) const { return chunks_of_[parameter]; }
  std::span<const Segment> segments_in(ChunkId chunk) const { return segments_[chunk]; }
  /// The bytes that each chunk uses, in whole pages.
  std::vector<int64_t> chunk_sizes() const;

  /// One part for `values` of the segment, in a chunk that lies at `chunk`. It may be absent.
  Tensor view(std::byte* chunk, const Segment& segment, StatePart part, Range values) const;

 private:
  int64_t used_bytes(std::span<const Segment> chunk) const;

  int64_t chunk_bytes_;
  std::vector<OutsideParameter> parameters_;
  std::vector<Range> chunks_of_;
  std::vector<std::vector<Segment>> segments_;  ///< By chunk.
};

}  // namespace tiercel
