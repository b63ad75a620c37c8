#pragma once

#include <functional>
#include <vector>

#include "tiercel/engine/run/rank_trainer.h"
#include "tiercel/model/families/llama_parts.h"

namespace tiercel {

/// Of a small Llama with grouped heads.
LlamaParts tiny_parts();

/// A few steps, which need no files, on two layers of these parts. The second has a window.
Settings tiny_settings(DType precision, LlamaParts parts = tiny_parts());

/// Seeded rows of documents of many lengths, so that micro-batches differ in their targets.
std::unique_ptr<Batches> synthetic_batches(const BatchOptions& options);

struct TinyRun {
  std::vector<double> losses;
  std::vector<double> gradient_norms;
  std::vector<double> held_out_losses;  ///< Before the first step, and after each.
  std::vector<float> weights;           ///< This rank's shards, end to end.

  friend bool operator==(const TinyRun&, const TinyRun&) = default;
};

/// Trains random weights on synthetic batches, by the plan that `make_plan` gives.
TinyRun train_tiny(const Settings& settings, const Hardware& hardware,
                   const std::function<Plan(const Planner&)>& make_plan,
                   const Batches* held_out = nullptr);

}  // namespace tiercel
