#include <optional>

#include "tiercel/model/blocks/body.h"
#include "tiercel/model/blocks/experts.h"
#include "tiercel/model/blocks/router.h"
#include "tiercel/model/blocks/shared_expert.h"
#include "tiercel/model/parts/activation.h"
#include "tiercel/model/parts/elementwise.h"
#include "tiercel/model/parts/expert_linear.h"

namespace tiercel {
namespace {

/// A choice's weight multiplies the expert's activations instead of its output. That is the same
/// sum, and its gradient then needs no output to be kept, which would be k times the hidden state.
class ExpertMixture final : public Body {
 public:
  ExpertMixture(Assembly& assembly, const ExpertsConfig& config, int layer)
      : kind_(config.activation),
        clamping_(config.clamping),
        experts_(config.count),
        inner_(assembly.parameters.grid().share(Axis::x, config.width)),
        router_(assembly, config, layer),
        shared_(config.shared ? std::optional(SharedExpert(assembly, *config.shared, layer))
                              : std::nullopt),
        norm_(Normalization::over_hidden(assembly.parameters, {kExpertInputNorm, layer},
                                         config.norm)),
        up_(ExpertLinear::from_hidden(
            assembly.parameters, {{{kExpertGate, layer}, inner_}, {{kExpertUp, layer}, inner_}})),
        output_biases_(add_output_biases(assembly.parameters, layer)),
        down_(ExpertLinear::to_hidden(assembly.parameters, {kExpertDown, layer}, inner_)) {}

  void prepare(const Pass& pass, const MicroBatch& batch, Value x, std::any& kept) const override {
    Program& program = pass.program;
    auto& saved = started<Saved>(kept);
    if (!saved.routed.choices) saved.routed = router_.forward(pass, batch, x);
    const RoutedRows& rows = saved.routed.rows;
    if (!saved.tokens) {
      saved.input = norm_ ? norm_->forward(pass, x) : Normalized{x};
      saved.tokens = rows.pool(program, saved.input.y);
    }
    // Pooled tokens travel meanwhile.
    if (shared_) shared_->prepare(pass, batch, x, saved.shared);
    if (!saved.projected)
      saved.projected = up_.forward(pass, rows.spread(program, saved.tokens), rows);
    if (saved.weighted) return;
    saved.weighted = activations(program, saved);
    weigh_rows(program, saved.routed.row_weights, saved.weighted, rows.row_count());
  }

  Value output(const Pass& pass, const std::any& kept, Value residual) const override {
    const auto& saved = std::any_cast<const Saved&>(kept);
    const RoutedRows& rows = saved.routed.rows;
    Value others = shared_ ? shared_->output(pass, saved.shared, residual) : residual;
    if (output_biases_) others = with_output_biases(pass, saved.routed.all_weights, others);
    return summed(pass, "sum outputs", rows, down_.forward(pass, saved.weighted, rows),
                  residual ? DType::f32 : pass.dtype, others);
  }

  void forget_cheap(std::any& kept) const override {
    auto& saved = std::any_cast<Saved&>(kept);
    saved.input = {};
    saved.tokens = saved.weighted = {};
    // With room for the choices of all ranks, it is too large to keep.
    if (saved.routed.rows.is_pooled()) saved.projected = {};
    if (shared_) shared_->forget_cheap(saved.shared);
  }

  Value backward(const Pass& pass, const MicroBatch& batch, Value x, const std::any& kept,
                 Value dy) const override {
    Program& program = pass.program;
    const auto& saved = std::any_cast<const Saved&>(kept);
    const RoutedRows& rows = saved.routed.rows;
    const Value count = rows.row_count();
    const Value dactivated = down_.backward(pass, batch, saved.weighted, rows.offsets,
                                            rows.spread(program, rows.pool(program, dy)));
    const Value dweights = rows.by_choice(
        program, row_products(program, activations(program, saved), dactivated, count));
    program.all_reduce("sum routing gradients", Axis::x, dweights);
    weigh_rows(program, saved.routed.row_weights, dactivated, count);
    activate_backward(program, kind_, gates(saved), multipliers(saved), dactivated, clamping_,
                      count);
    const Value drows = up_.backward(pass, batch, rows.spread(program, saved.tokens), rows.offsets,
                                     saved.projected);

    const Value dall_weights =
        output_biases_ ? output_biases_backward(pass, batch, saved.routed.all_weights, dy)
                       : Value{};
    const Value dx = router_.backward(pass, batch, x, saved.routed, dweights, dall_weights);
    if (shared_) shared_->backward(pass, batch, x, saved.shared, dy, dx);
    const Value dinput =
        summed(pass, "sum input gradients", rows, drows, DType::f32, norm_ ? Value{} : dx);
    if (norm_) norm_->backward(pass, batch, x, saved.input.stats, dinput, dinput, dx);
    return dinput;
  }

 private:
  struct Saved {
    Router::Routed routed;
    SharedExpert::Saved shared;
    Normalized input;
    Value tokens;     ///< That input, pooled.
    Value projected;  ///< With a row for each choice, like the next.
    Value weighted;
  };

  std::optional<ParameterId> add_output_biases(ParameterTable& table, int layer) const {
    return table.add_biases(
        {.parts = table.for_experts({{{kExpertDown, layer}, table.hidden()}}, {0, experts_}),
         .row_axis = Axis::y,
         .col_axis = Axis::x});
  }

  /// For each token, the optional `addend` plus its rows on all ranks.
  static Value summed(const Pass& pass, const char* name, const RoutedRows& routed, Value rows,
                      DType dtype, Value addend) {
    Program& program = pass.program;
    if (program.grid().size(Axis::x) == 1 && !routed.is_pooled()) {
      return routed.collect(program, rows, dtype, addend);
    }
    const Value own = routed.collect(program, rows, pass.dtype);
    program.all_reduce(name, Axis::x, own);
    if (!addend) return program.converted(own, dtype);
    const Value sum = program.converted(own, DType::f32);
    add_residual(program, addend, sum);
    return program.converted(sum, dtype);
  }

  Value by_expert(Value vector) const { return vector.reshaped(experts_, vector.cols / experts_); }
  Value output_biases(const Pass& pass) const {
    return pass.program.converted(by_expert(pass.parameters.weights(*output_biases_)), pass.dtype);
  }

  Value with_output_biases(const Pass& pass, Value all_weights, Value addend) const {
    const Value biases = output_biases(pass);
    const Value sum = pass.program.temporary_like(all_weights, DType::f32, biases.cols);
    if (addend) addend = pass.program.converted(addend, DType::f32);
    multiply(pass.program, "expert biases",
             {.a = all_weights, .b = biases, .c = sum, .addend = addend});
    return sum;
  }

  /// Returns the gradient of `all_weights`.
  Value output_biases_backward(const Pass& pass, const MicroBatch& batch, Value all_weights,
                               Value dy) const {
    Program& program = pass.program;
    const Value biases = output_biases(pass);
    const Value dall_weights = program.temporary_like(dy, DType::f32, experts_);
    multiply(program, "expert biases' routing gradient",
             {.a = dy, .b = biases, .c = dall_weights, .transpose_b = true});
    program.all_reduce("sum routing gradients", Axis::y, dall_weights);
    if (const Value gradient = pass.parameters.gradient(*output_biases_)) {
      const Value sums = by_expert(gradient);
      multiply(program, "expert bias gradient",
               {.a = all_weights, .b = dy, .c = sums, .transpose_a = true, .addend = sums});
      if (batch.last) pass.parameters.finish(*output_biases_);
    }
    return dall_weights;
  }

  Value activations(Program& program, const Saved& saved) const {
    return activated(program, kind_, gates(saved), multipliers(saved), clamping_,
                     saved.routed.rows.row_count());
  }
  Value gates(const Saved& saved) const { return saved.projected.slice_cols({0, inner_.size()}); }
  Value multipliers(const Saved& saved) const {
    return saved.projected.slice_cols({inner_.size(), 2 * inner_.size()});
  }

  ActivationKind kind_;
  Clamping clamping_;
  int64_t experts_;
  Range inner_;  ///< This rank's part of each expert's width.
  Router router_;
  std::optional<SharedExpert> shared_;
  std::optional<Normalization> norm_;
  ExpertLinear up_;  ///< With the gate.
  std::optional<ParameterId> output_biases_;
  ExpertLinear down_;
};

}  // namespace

std::unique_ptr<Body> ExpertsConfig::build(Assembly& assembly, int layer) const {
  return std::make_unique<ExpertMixture>(assembly, *this, layer);
}

}  // namespace tiercel
