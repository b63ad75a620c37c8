#include "tiercel/model/blocks/router.h"

#include <cmath>

#include "tiercel/model/blocks/id_table.h"
#include "tiercel/model/parts/elementwise.h"

namespace tiercel {
namespace {

std::optional<ParameterId> vector_if_declared(ParameterTable& table, TensorId tensor) {
  if (!table.tensors().contains(tensor)) return {};
  return table.add_vector({{tensor, table.tensors()[tensor].whole().rows}}, {Axis::x, Axis::y});
}

Value weights_if_any(const Pass& pass, std::optional<ParameterId> parameter) {
  return parameter ? pass.parameters.weights(*parameter) : Value{};
}

Value logits_of(Program& program, Value tokens, Value logits) {
  const Value taken = program.temporary_like(logits, DType::f32, logits.cols);
  program.zero(taken);
  add_lookup(program, logits, 0, tokens, taken);
  return taken;
}

}  // namespace

Router::Router(Assembly& assembly, const ExpertsConfig& config, int layer)
    : rule_(config.router.rule),
      chosen_(config.chosen),
      gives_all_weights_(config.down.bias),
      input_scale_(1 / std::sqrt(static_cast<float>(assembly.parameters.config().hidden))),
      own_experts_(assembly.parameters.own_experts({kExpertUp, layer})),
      index_(assembly.routers.add(config.count)),
      norm_(Normalization::over_hidden(assembly.parameters, {kRouterNorm, layer},
                                       config.router.norm)),
      projection_(Linear::to_whole(assembly.parameters, {{kRouter, layer}})),
      selection_bias_(vector_if_declared(assembly.parameters, {kSelectionBias, layer})),
      expert_scales_(vector_if_declared(assembly.parameters, {kExpertScales, layer})) {}

Router::Routed Router::forward(const Pass& pass, const MicroBatch& batch, Value x) const {
  Program& program = pass.program;
  Routed routed{.input = norm_ ? norm_->forward(pass, x) : Normalized{x}};
  if (norm_) routed.input.y = scaled(program, routed.input.y, input_scale_, pass.dtype);
  routed.logits = projection_.forward_in_f32(pass, routed.input.y);
  if (batch.routed_like) routed.logits = logits_of(program, batch.routed_like, routed.logits);
  // The caller has `x` anyway, or computes it again.
  if (!norm_) routed.input = {};

  const int64_t experts = routed.logits.cols;
  routed.choices = program.temporary_like(x, DType::i32, chosen_);
  const Value weights = program.temporary_like(x, DType::f32, chosen_);
  if (gives_all_weights_) routed.all_weights = program.temporary_like(x, pass.dtype, experts);
  const bool counts = pass.routers.tallies && program.phase() == Phase::forward;
  const Value tallies =
      counts ? program.temporary_like(x, DType::f32, kTallies * experts) : Value{};
  program.compute(
      {"route"},
      [rule = rule_](Backend& backend, Tensor logits, Tensor bias, Tensor scales, Tensor is_real,
                     Tensor choices, Tensor weights, Tensor all_weights, Tensor tallies) {
        backend.route({rule, logits, bias, scales, is_real, choices},
                      {weights, all_weights, tallies});
      },
      in(routed.logits), in(weights_if_any(pass, selection_bias_)),
      in(weights_if_any(pass, expert_scales_)), in(batch.is_real), out(routed.choices),
      out(weights), out(routed.all_weights), out(tallies));
  if (counts) {
    add_column_sums(program, "tally choices", tallies,
                    pass.routers.tallies.slice_rows({index_, index_ + 1}));
  }
  routed.rows = own_experts_.size() == experts
                    ? RoutedRows::of(program, routed.choices, experts)
                    : RoutedRows::pooled(program, routed.choices, batch.ids, own_experts_);
  if (pass.extends_cache) routed.rows.select_experts(program);
  routed.row_weights = routed.rows.by_row(program, weights);
  return routed;
}

Value Router::backward(const Pass& pass, const MicroBatch& batch, Value x, const Routed& routed,
                       Value dweights, Value dall_weights) const {
  const Value dlogits = logit_gradient(pass, batch, routed, dweights, dall_weights);
  const Value dinput = projection_.backward(pass, batch, norm_ ? routed.input.y : x, dlogits);
  const Value dx = scaled(pass.program, dinput, norm_ ? input_scale_ : 1, DType::f32);
  if (norm_) norm_->backward(pass, batch, x, routed.input.stats, dx, dx);
  return dx;
}

Value Router::logit_gradient(const Pass& pass, const MicroBatch& batch, const Routed& routed,
                             Value dweights, Value dall_weights) const {
  Program& program = pass.program;
  const Value logits = routed.logits;
  const Value dlogits = program.temporary_like(logits, pass.dtype, logits.cols);
  const Value dscales = expert_scales_ ? pass.parameters.gradient(*expert_scales_) : Value{};
  const Value terms = dscales ? program.temporary_like(logits, DType::f32, logits.cols) : Value{};
  program.compute(
      {"route gradient"},
      [rule = rule_, balance = pass.routers.balance](
          Backend& backend, Tensor logits, Tensor scales, Tensor is_real, Tensor choices,
          Tensor dweights, Tensor dall_weights, Tensor loads, Tensor dlogits, Tensor terms) {
        backend.route_backward({rule, logits, {}, scales, is_real, choices},
                               {dweights, dall_weights, loads, dlogits, terms, *balance});
      },
      in(logits), in(weights_if_any(pass, expert_scales_)), in(batch.is_real), in(routed.choices),
      in(dweights), in(dall_weights), in(pass.routers.loads), out(dlogits), out(terms));
  if (dscales) add_column_sums(program, "expert scale gradient", terms, dscales);
  // A gradient of zero leaves the selection bias as it is, since vectors do not decay.
  for (const std::optional<ParameterId> vector : {selection_bias_, expert_scales_}) {
    if (vector && batch.last && pass.parameters.gradient(*vector)) pass.parameters.finish(*vector);
  }
  return dlogits;
}

}  // namespace tiercel
