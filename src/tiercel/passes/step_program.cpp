#include "tiercel/passes/step_program.h"

#include <algorithm>
#include <iterator>
#include <span>
#include <utility>
#include <vector>

#include "tiercel/model/blocks/owner_lookup.h"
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
  return static_cast<int64_t>(layer) * count % std::ssize(decoder.layers()) < count;
}

std::vector<ParameterId> parameters_of(const Decoder& decoder, Range blocks) {
  std::vector<ParameterId> parameters;
  for (int64_t block = blocks.begin; block < blocks.end; ++block) {
    std::ranges::copy(decoder.stages()[Decoder::stage_of_block(block)],
                      std::back_inserter(parameters));
  }
  return parameters;
}

/// The runs of blocks that form the stages of the backward pass, in its order: a recomputed layer,
/// or a single block of another.
std::vector<Range> backward_runs(const Decoder& decoder, const Recipe& recipe) {
  std::vector<Range> runs;
  for (size_t layer = decoder.layers().size(); layer-- > 0;) {
    const Range blocks = decoder.layers()[layer];
    const int64_t size = is_recomputed(decoder, recipe, layer) ? blocks.size() : 1;
    for (int64_t end = blocks.end; end > blocks.begin; end -= size)
      runs.push_back({end - size, end});
  }
  return runs;
}

/// The parameters that are gathered in each stage of the forward pass, then of the backward pass.
std::vector<std::vector<ParameterId>> stages_of_step(const TrainingJob& job, const Recipe& recipe) {
  const Decoder& decoder = job.decoder;
  std::vector<std::vector<ParameterId>> stages = decoder.stages();
  stages.push_back(decoder.stages().back());
  for (const Range run : backward_runs(decoder, recipe))
    stages.push_back(parameters_of(decoder, run));
  stages.push_back(decoder.embedding().weights_of_backward());
  if (owners_look_up(job, recipe)) {
    for (const Tile& tile : decoder.embedding().tiles_by_token()) {
      std::erase(stages.front(), tile.parameter);
    }
  }
  return stages;
}

/// One more than the largest layer has.
int64_t overlapped_tiles(const Decoder& decoder, const Recipe& recipe) {
  const bool travels = decoder.grid().ranks() > 1 || recipe.host_updates_in_four > 0;
  if (!recipe.overlap || !travels) return 0;
  const auto is_tile = [&](ParameterId id) { return !decoder.parameters()[id].is_vector; };
  int64_t most = 0;
  for (const Range blocks : decoder.layers()) {
    most = std::max<int64_t>(most, std::ranges::count_if(parameters_of(decoder, blocks), is_tile));
  }
  return most + 1;
}

size_t first_kept_stage(const Decoder& decoder, const Recipe& recipe) {
  if (recipe.regathered_layers >= std::ssize(decoder.layers())) return WeightPolicy::kKeepsNone;
  if (recipe.regathered_layers == 0) return 0;
  return Decoder::stage_of_block(decoder.layers()[recipe.regathered_layers].begin);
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
    pass_.program.zero(totals_);
    batches_ = read_group(pass_, job_, layout_, ports_);
    forward();
    backward();
    report_tallies(pass_, ports_.routers);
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
  void forward() {
    const Decoder& decoder = job_.decoder;
    begin_stage();
    std::vector<Value> hidden = decoder.embedding().forward(pass_, batches_, owners());
    for (size_t layer = 0; layer < decoder.layers().size(); ++layer) {
      const Keep keep = is_recomputed(decoder, recipe_, layer) ? Keep::input : recipe_.keep;
      const Range blocks = decoder.layers()[layer];
      for (const ResidualBlock& block : blocks_in(blocks)) {
        begin_stage();
        std::vector<Activations>& saved = saved_.emplace_back(batches_.size());
        for (size_t i = 0; i < batches_.size(); ++i) {
          hidden[i] = block.forward(pass_, batches_[i], hidden[i], keep, saved[i]);
        }
      }
    }
    sum_tallies(pass_);
    begin_stage();
    saved_head_ = decoder.head().forward(pass_, batches_, hidden, recipe_.keep_logits,
                                         totals_.slice_cols({0, 1}));
  }

  void backward() {
    const Decoder& decoder = job_.decoder;
    pass_.program.set_phase(Phase::backward);
    begin_stage();
    dhidden_ = decoder.head().backward(pass_, batches_, saved_head_, &ports_.loss_scale);
    if (pass_.routers.tallies && decoder.config().router_loss > 0) {
      apply_router_loss(pass_, ports_.routers);
    }
    for (const Range run : backward_runs(decoder, recipe_)) {
      begin_stage();
      for (size_t i = 0; i < batches_.size(); ++i) {
        backward_through(blocks_in(run), batches_[i], saved_[run.begin][i], dhidden_[i]);
      }
    }
    begin_stage();
    decoder.embedding().backward(pass_, batches_, dhidden_, owners());
    gradients_.drain();
  }

  /// Only the first of the blocks has `saved` anything. Each but the last runs again, which gives
  /// the next its input back.
  void backward_through(std::span<const ResidualBlock> blocks, const MicroBatch& batch,
                        Activations saved, Value dhidden) {
    if (blocks.size() > 1) {
      pass_.program.set_phase(Phase::recompute);
      const Value next = blocks.front().forward(pass_, batch, saved.input, Keep::everything, saved);
      backward_through(blocks.subspan(1), batch, {.input = next}, dhidden);
    }
    blocks.front().backward(pass_, batch, std::move(saved), dhidden);
  }

  std::span<const ResidualBlock> blocks_in(Range run) const {
    return std::span(job_.decoder.blocks()).subspan(run.begin, run.size());
  }

  void begin_stage() {
    pass_.program.begin_stage();
    weights_.begin_stage();
  }

  Value weights(ParameterId parameter) override { return weights_.weights(parameter); }
  Value gradient(ParameterId parameter) override { return gradients_.gradient(parameter); }
  void add_product(ParameterId parameter, Value dy, Value x, const RowGroups& groups) override {
    gradients_.add_product(parameter, dy, x, groups);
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

std::vector<MicroBatch> read_group(Pass& pass, const TrainingJob& job, const GroupLayout& layout,
                                   const StepPorts& ports) {
  const Decoder& decoder = job.decoder;
  pass.document_share = job.fill.document;
  pass.rotations = decoder.rotary().write_for_positions(pass.program, job.row_length);
  pass.routers.balance = &ports.routers.balance;
  start_tallies(pass, decoder.routers());
  const RowPort fill = std::bind_front(fill_in_group, std::cref(ports), layout);
  return read_micro_batches(pass.program, layout, job.row_length, job.fill,
                            as_looked_up(decoder.config(), fill), decoder.rotary(),
                            pass.routers.tallies ? Needed::all_tokens : Needed::up_to_last_target);
}

Program make_step_program(const TrainingJob& job, const Recipe& recipe, StepPorts& ports) {
  Program program = job.new_program(Lifetime::repeating, job.layout(recipe.batching()).groups);
  StepWriter(program, job, recipe, ports).write();
  return program;
}

}  // namespace tiercel
