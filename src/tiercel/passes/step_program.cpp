#include "tiercel/passes/step_program.h"

#include <algorithm>
#include <vector>

#include "tiercel/model/layers/owner_lookup.h"
#include "tiercel/model/layers/rotary.h"
#include "tiercel/optim/gradient_flow.h"
#include "tiercel/optim/weight_flow.h"

namespace tiercel {
namespace {

/// Owners finish a gradient that has been reduced already, which suits a single group alone.
bool owners_look_up(const TrainingJob& job, const Recipe& recipe) {
  return job.layout(recipe.batching()).groups == 1 &&
         looks_up_at_owners(job.decoder.config(), job.decoder.grid(), job.batch_rows,
                            job.row_length);
}

/// Spreads the recomputed layers evenly, so that the traffic of the others is even too.
bool is_recomputed(const Decoder& decoder, const Recipe& recipe, size_t layer) {
  const int64_t count = recipe.recomputed_layers;
  return static_cast<int64_t>(layer) * count % std::ssize(decoder.config().layers) < count;
}

/// The parameters that are gathered in each stage of the forward pass, then of the backward pass.
/// There, a recomputed layer is one stage.
std::vector<std::vector<ParameterId>> stages_of_step(const TrainingJob& job, const Recipe& recipe) {
  const Decoder& decoder = job.decoder;
  std::vector<std::vector<ParameterId>> stages = decoder.stages();
  stages.push_back(decoder.stages().back());
  for (size_t layer = decoder.config().layers.size(); layer-- > 0;) {
    const std::vector<ParameterId>& attention = decoder.stages()[2 * layer + 1];
    stages.push_back(decoder.stages()[2 * layer + 2]);
    if (!is_recomputed(decoder, recipe, layer)) stages.emplace_back();
    stages.back().insert(stages.back().begin(), attention.begin(), attention.end());
  }
  stages.emplace_back();  // The gradient of a lookup needs no weights.
  if (owners_look_up(job, recipe)) {
    for (const Tile& tile : decoder.embedding().tokens().tiles) {
      std::erase(stages.front(), tile.parameter);
    }
  }
  return stages;
}

int64_t overlapped_tiles(const Decoder& decoder, const Recipe& recipe) {
  const bool travels = decoder.grid().ranks() > 1 || recipe.host_updates_in_four > 0;
  if (!recipe.overlap || !travels) return 0;
  int64_t tiles = 1;
  for (const size_t stage_of_first_layer : {1, 2}) {
    tiles += std::ranges::count_if(decoder.stages()[stage_of_first_layer], [&](ParameterId id) {
      return !decoder.parameters()[id].is_vector;
    });
  }
  return tiles;
}

/// The embedding's stage comes before the two of each layer.
size_t first_kept_stage(const Decoder& decoder, const Recipe& recipe) {
  if (recipe.regathered_layers >= std::ssize(decoder.config().layers))
    return WeightPolicy::kKeepsNone;
  return recipe.regathered_layers == 0 ? 0 : 1 + 2 * recipe.regathered_layers;
}

/// Writes a row of the running group, given its place in the first.
void fill_in_group(const StepPorts& ports, const GroupLayout& layout, int64_t place,
                   const RowBuffers& buffers) {
  const int64_t row = place + ports.group * layout.rows;
  if (layout.own_rows.contains(row)) ports.fill_row(row, buffers);
}

class StepWriter final : ParameterAccess, OwnerAccess {
 public:
  StepWriter(Program& program, const TrainingJob& job, const Recipe& recipe, StepPorts& ports)
      : job_(job),
        recipe_(recipe),
        ports_(ports),
        layout_(job.layout(recipe.batching())),
        pass_{program, *this, job.precision, job.row_length, &ports.whole_rows},
        totals_(program.temporary(DType::f64, 1, 2)),
        weights_(program, job.decoder.parameters(), job.state, stages_of_step(job, recipe),
                 {overlapped_tiles(job.decoder, recipe), recipe.host_updates_in_four,
                  first_kept_stage(job.decoder, recipe)},
                 &ports.pending),
        gradients_(
            program, job.decoder.parameters(), job.state,
            {layout_.groups * layout_.micro_batches == 1, overlapped_tiles(job.decoder, recipe),
             totals_.slice_cols({1, 2}), owners_look_up(job, recipe)}) {}

  void write() {
    read_inputs();
    forward();
    backward();
    pass_.program.compute_on(
        Queue::host, {"report"},
        [&ports = ports_](Backend& /*backend*/, Tensor totals) {
          if (ports.group == 0) ports.loss_sum = 0;
          ports.loss_sum += totals.values<double>()[0];
          ports.gradient_squares = totals.values<double>()[1];
        },
        in(totals_));
  }

 private:
  void read_inputs() {
    Program& program = pass_.program;
    program.zero(totals_);
    pass_.document_share = job_.fill.document;
    pass_.rotations =
        rotation_table(program, job_.decoder.config().rope_frequencies, job_.row_length);
    batches_ = read_micro_batches(program, layout_, job_.row_length, job_.fill,
                                  std::bind_front(fill_in_group, std::cref(ports_), layout_));
  }

  void forward() {
    const Decoder& decoder = job_.decoder;
    begin_stage();
    std::vector<Value> hidden = decoder.embedding().forward(pass_, batches_, owners());
    for (size_t block = 0; block < decoder.blocks().size(); ++block) {
      begin_stage();
      std::vector<Activations>& saved = saved_.emplace_back(batches_.size());
      for (size_t i = 0; i < batches_.size(); ++i) {
        hidden[i] =
            decoder.blocks()[block].forward(pass_, batches_[i], hidden[i], keep(block), saved[i]);
      }
    }
    begin_stage();
    saved_head_ = decoder.head().forward(pass_, batches_, hidden, recipe_.keep_logits,
                                         totals_.slice_cols({0, 1}));
  }

  void backward() {
    const Decoder& decoder = job_.decoder;
    pass_.program.set_phase(Phase::backward);
    begin_stage();
    dhidden_ = decoder.head().backward(pass_, batches_, saved_head_, &ports_.loss_scale);
    for (size_t layer = decoder.config().layers.size(); layer-- > 0;) {
      if (is_recomputed(decoder, recipe_, layer)) {
        backward_through_recomputed(layer);
      } else {
        backward_through(2 * layer + 1);
        backward_through(2 * layer);
      }
    }
    begin_stage();
    decoder.embedding().backward(pass_, batches_, dhidden_, owners());
    gradients_.drain();
  }

  void backward_through(size_t block) {
    begin_stage();
    for (size_t i = 0; i < batches_.size(); ++i) {
      job_.decoder.blocks()[block].backward(pass_, batches_[i], saved_[block][i], dhidden_[i]);
    }
  }

  /// Runs the attention block again, which gives the MLP its input back.
  void backward_through_recomputed(size_t layer) {
    const ResidualBlock& attention = job_.decoder.blocks()[2 * layer];
    const ResidualBlock& mlp = job_.decoder.blocks()[2 * layer + 1];
    begin_stage();
    for (size_t i = 0; i < batches_.size(); ++i) {
      pass_.program.set_phase(Phase::recompute);
      Activations again;
      const Value middle = attention.forward(pass_, batches_[i], saved_[2 * layer][i].input,
                                             Keep::everything, again);
      mlp.backward(pass_, batches_[i], {.input = middle}, dhidden_[i]);
      attention.backward(pass_, batches_[i], again, dhidden_[i]);
    }
  }

  Keep keep(size_t block) const {
    return is_recomputed(job_.decoder, recipe_, block / 2) ? Keep::input : recipe_.keep;
  }

  void begin_stage() {
    pass_.program.begin_stage();
    weights_.begin_stage();
  }

  Value weights(ParameterId parameter) override { return weights_.weights(parameter); }
  Value gradient(ParameterId parameter) override { return gradients_.gradient(parameter); }
  void add_product(ParameterId parameter, Value dy, Value x) override {
    gradients_.add_product(parameter, dy, x);
  }
  void pause(ParameterId parameter) override { gradients_.pause(parameter); }
  void finish(ParameterId parameter) override { gradients_.finish(parameter); }

  OwnerAccess* owners() { return owners_look_up(job_, recipe_) ? this : nullptr; }
  OwnedRun own_weights(ParameterId parameter) override {
    return owned(parameter, weights_.own_weights(parameter));
  }
  void finish_own_gradient(ParameterId parameter,
                           const std::function<void(const OwnedRun&)>& add) override {
    gradients_.finish_own(parameter, [&](Value sum) { add(owned(parameter, sum)); });
  }
  OwnedRun owned(ParameterId parameter, Value values) const {
    return {values, job_.state.shard(parameter).sharding.owned.begin};
  }

  const TrainingJob& job_;
  const Recipe& recipe_;
  StepPorts& ports_;
  GroupLayout layout_;
  Pass pass_;
  Value totals_;  ///< The loss, and the squared norm of the gradient.
  WeightFlow weights_;
  GradientFlow gradients_;
  std::vector<MicroBatch> batches_;
  std::vector<std::vector<Activations>> saved_;  ///< By block and micro-batch.
  std::vector<LossHead::Saved> saved_head_;
  std::vector<Value> dhidden_;  ///< By micro-batch.
};

}  // namespace

Program make_step_program(const TrainingJob& job, const Recipe& recipe, StepPorts& ports) {
  Program program = job.new_program(Lifetime::repeating, job.layout(recipe.batching()).groups);
  StepWriter(program, job, recipe, ports).write();
  return program;
}

}  // namespace tiercel
