#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "tiercel/model/blocks/decoder.h"
#include "tiercel/optim/sharded_state.h"
#include "tiercel/passes/micro_batches.h"
#include "tiercel/passes/router_loss.h"

namespace tiercel {

/// What a rank trains, however that is scheduled.
struct TrainingJob {
  const Decoder& decoder;
  const ShardedState& state;
  DType precision = DType::bf16;
  int64_t batch_rows = 0;  ///< Over all ranks.
  int64_t row_length = 0;
  bool has_device = false;
  RowFill fill;

  Program new_program(Lifetime lifetime, int64_t groups = 1) const {
    return {lifetime, decoder.grid(), has_device, state.chunks(), groups};
  }
  GroupLayout layout(const Batching& batching) const {
    return {decoder.grid(), batch_rows, batching,
            keeps_experts_in_place(decoder.config(), decoder.grid())};
  }
  /// With the state that suits `batching`. All programs of a run have to be written for it.
  TrainingJob with_state_for(const Batching& batching) const {
    return {decoder,    layout(batching).groups > 1 ? state.for_groups() : state,
            precision,  batch_rows,
            row_length, has_device,
            fill};
  }
  /// The first rank has the most rows.
  GroupLayout largest_layout(const Batching& batching) const {
    return {{decoder.grid().shape}, batch_rows, batching};
  }
};

/// The choices that shape a step. All ranks make the same ones, and only the first two can change
/// the bits of the result.
struct Recipe {
  int64_t micro_batch_rows = 1;
  int64_t group = kWholeStep;     ///< As in Batching.
  int64_t recomputed_layers = 0;  ///< That many keep just their input.
  Keep keep = Keep::everything;   ///< What the other layers keep.
  bool keep_logits = true;
  bool overlap = true;  ///< Whether weights and gradients travel a layer ahead of and behind use.
  int64_t host_updates_in_four = 0;  ///< As in WeightPolicy.
  /// So many layers gather their weights again: the first, which are needed last. If all do, so
  /// does the head.
  int64_t regathered_layers = 0;

  Batching batching() const { return {micro_batch_rows, group}; }
};

/// What a step exchanges with its caller each time it runs.
struct StepPorts {
  RowPort fill_row;
  int64_t group = 0;  ///< The one that is running.
  float loss_scale = 1;
  bool whole_rows = false;               ///< Whether each row is one document.
  std::optional<PendingUpdate> pending;  ///< The update from the step before.
  RouterPorts routers;

  double loss_sum = 0;          ///< Over this rank's rows so far; the same along X and Y.
  double gradient_squares = 0;  ///< Of the gradients that this rank owns.
};

/// Starts a pass over the running group of a step, and returns its micro-batches.
std::vector<MicroBatch> read_group(Pass& pass, const TrainingJob& job, const GroupLayout& layout,
                                   const StepPorts& ports);

/// One group of a training step, in layer-major order. The first group applies the pending update
/// during its forward pass, and the backward pass of the last leaves the gradients with their
/// owners. `ports` must outlive the program.
Program make_step_program(const TrainingJob& job, const Recipe& recipe, StepPorts& ports);

}  // namespace tiercel
