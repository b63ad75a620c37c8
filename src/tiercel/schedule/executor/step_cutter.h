#pragma once

#include <atomic>
#include <exception>
#include <mutex>
#include <utility>
#include <vector>
#include "tiercel/program/program.h"

namespace tiercel {

/// Ends a step or an evaluation early, and leaves the state fit for a checkpoint.
///
/// A schedule cannot just stop: the update of the step before may be half applied, and other ranks
/// wait for its collectives. So it runs to its end, but without the arithmetic and the transfers
/// that the trained state does not depend on. Its results are then worthless, on all ranks, and so
/// are those of every later one. Any thread may call this class.
class StepCutter {
 public:
  /// `is_trained` tells, by chunk, which belong to the trained state.
  explicit StepCutter(std::vector<bool> is_trained) : is_trained_(std::move(is_trained)) {}

  /// Keeps the first `cause`, if there is one.
  void cut(const std::exception_ptr& cause = nullptr);
  bool is_cut() const { return is_cut_; }
  std::exception_ptr cause() const;

  /// Runs what the trained state does not depend on, and cuts if that fails.
  template <typename Action>
  void attempt(Action action) {
    try {
      action();
    } catch (const std::exception&) {
      cut(std::current_exception());
    }
  }

  static bool can_spare(const Operation& operation) {
    return computes(operation.queue) && operation.phase != Phase::update;
  }
  /// Activations and frozen weights.
  bool can_spare(ChunkId chunk) const {
    return chunk >= std::ssize(is_trained_) || !is_trained_[chunk];
  }

 private:
  std::vector<bool> is_trained_;
  std::atomic<bool> is_cut_ = false;
  mutable std::mutex mutex_;
  std::exception_ptr cause_;
};

}  // namespace tiercel
