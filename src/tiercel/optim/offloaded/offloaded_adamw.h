#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tiercel/backend/backend.h"
#include "tiercel/optim/offloaded/chunk_cache.h"
#include "tiercel/optim/offloaded/state_layout.h"

namespace tiercel {

/// One parameter's part in a step. Of `update`'s tensors it gives the whole `weights` and
/// `gradient`, or neither if they are staged.
struct ParameterStep {
  int64_t parameter = 0;
  bool starts_afresh = false;  ///< From a state of zeros, whatever was stored.
  AdamWUpdate update;
};

/// Moves runs of the tensors that are not contiguous in this process's memory: a GPU's, say.
class Stager {
 public:
  struct Run {
    Tensor weights;
    Tensor gradient;
  };

  virtual ~Stager() = default;
  /// Copies `values` of the entry of a step into buffers, which last until `put_back`.
  virtual Run fetch(int64_t entry, Range values) = 0;
  /// Copies the new weights from there.
  virtual void put_back(int64_t entry, Range values) = 0;
};

/// AdamW for a training loop that is not ours. The caller holds weights and gradients. The moments,
/// and the bits that make fp32 master weights of bf16 ones, are kept here within a budget of
/// memory, and otherwise in a chunk store. No budget and no paths change a result.
///
/// One thread calls it at a time. A call that throws a UserError has changed nothing. If a call
/// that changes the state fails part of the way, all calls but `restore` throw from then on.
class OffloadedAdamW {
 public:
  /// Gets or gives the `entries` of one part of a parameter's state.
  using PartVisit =
      std::function<void(int64_t parameter, StatePart part, Range entries, Tensor values)>;

  /// `memory_bytes` includes the caller's two staging buffers.
  OffloadedAdamW(int64_t memory_bytes, ChunkCache::OpenStore open);

  /// Opens the store before it is needed, so that a bad path shows at once, and measures the
  /// paths if there are several.
  void open_store();
  /// For the warnings that it gives then. No call may follow.
  void close_store() { cache_.close_store(); }
  bool is_paused() const { return cache_.is_paused(); }
  std::vector<PathStatus> paths() const { return cache_.paths(); }
  /// The most values in a staged run.
  int64_t staging_values() const;

  /// Parameters are numbered in the order that they come in. Returns the first of these.
  int64_t add(std::span<const OutsideParameter> parameters);
  /// Updates the parameters that have an entry. None has two.
  void step(std::span<const ParameterStep> entries, int threads, Stager& stager);

  /// Shows all the state of these parameters, in any order.
  void inspect(std::span<const int64_t> parameters, const PartVisit& visit);
  /// Likewise, and `edit` may change it.
  void modify(std::span<const int64_t> parameters, const PartVisit& edit);
  /// Replaces all parameters, and has `fill` write their state, in any order.
  void restore(std::span<const OutsideParameter> parameters, const PartVisit& fill);

 private:
  using SegmentVisit = std::function<void(int64_t position, const Segment&, std::byte* chunk)>;

  void extend(StateLayout layout, std::span<const OutsideParameter> parameters);
  void sweep(std::span<const int64_t> parameters, ChunkCache::Access access,
             const SegmentVisit& visit);
  void sweep_parts(std::span<const int64_t> parameters, ChunkCache::Access access,
                   const PartVisit& visit);
  /// Runs `change`, and remembers if it did not get through.
  void change_state(const char* what, const std::function<void()>& change);
  void require_whole() const;

  int64_t memory_bytes_;
  int64_t chunk_bytes_;
  StateLayout layout_;
  ChunkCache cache_;
  int threads_ = 0;
  std::unique_ptr<Backend> backend_;
  std::optional<std::string> unfinished_;  ///< What failed part of the way.
};

}  // namespace tiercel
