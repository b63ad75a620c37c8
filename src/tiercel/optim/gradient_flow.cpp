#include "tiercel/optim/gradient_flow.h"

namespace tiercel {

GradientFlow::GradientFlow(Program& program, const std::vector<Parameter>& parameters,
                           const ShardedState& state, const Options& options)
    : program_(program),
      parameters_(parameters),
      state_(state),
      options_(options),
      sums_(parameters.size()) {}

Value GradientFlow::storage_for(ParameterId parameter, DType dtype) {
  const Shard& shard = state_.shard(parameter);
  if (dtype != shard.gradient.dtype)
    return program_.temporary(dtype, 1, parameters_[parameter].size());
  if (shard.sharding.axes.empty()) return shard.gradient;
  return program_.temporary(dtype, 1, shard.sharding.padded_size);
}

Value GradientFlow::with_zero_padding(ParameterId parameter, DType dtype) {
  const Value storage = storage_for(parameter, dtype);
  const Range padding{parameters_[parameter].size(), storage.cols};
  if (!padding.empty()) program_.zero(storage.slice_cols(padding));
  return storage;
}

Value GradientFlow::shaped(ParameterId parameter, Value storage) const {
  const TensorShape shape = parameters_[parameter].view_shape();
  return storage.reshaped(shape.rows, shape.cols);
}

Value GradientFlow::gradient(ParameterId parameter) {
  if (parameters_[parameter].frozen) return {};
  Value& sum = sums_[parameter];
  if (!sum) {
    sum = storage_for(parameter, DType::f32);
    // All at once, so that the first group depends on nothing that the chunk held.
    program_.only_in(Turn::first, [&] { program_.zero(sum); });
    program_.carry(sum, ChunkKind::gradients);
  }
  if (sum.dtype != DType::f32) sum = program_.converted(shaped(parameter, sum), DType::f32);
  return shaped(parameter, sum);
}

void GradientFlow::add_product(ParameterId parameter, Value dy, Value x, const RowGroups& groups) {
  if (parameters_[parameter].frozen) return;
  Value& sum = sums_[parameter];
  const Value addend = sum || program_.groups() > 1 ? gradient(parameter) : Value{};
  // A product that nothing is added to is rounded by the matmul itself.
  const DType rounded = state_.shard(parameter).gradient.dtype;
  if (!sum) sum = with_zero_padding(parameter, options_.single_micro_batch ? rounded : DType::f32);
  multiply(program_, groups.offsets ? "expert weight gradient" : "weight gradient",
           {.a = dy,
            .b = x,
            .c = shaped(parameter, sum),
            .transpose_a = true,
            .addend = addend,
            .groups = groups});
}

void GradientFlow::round(ParameterId parameter) {
  Value& sum = sums_[parameter];
  const DType dtype = state_.shard(parameter).gradient.dtype;
  if (sum.dtype == dtype) return;
  const Value rounded = with_zero_padding(parameter, dtype);
  program_.copy(shaped(parameter, sum), shaped(parameter, rounded));
  sum = rounded;
}

void GradientFlow::pause(ParameterId parameter) {
  // A sum that later groups add to has to stay in fp32.
  if (parameters_[parameter].frozen || program_.groups() > 1) return;
  round(parameter);
  if (options_.owners_finish) send(parameter, false);
}

void GradientFlow::finish(ParameterId parameter) {
  if (parameters_[parameter].frozen) return;
  program_.only_in(Turn::last, [&] {
    round(parameter);
    send(parameter, true);
  });
}

void GradientFlow::finish_own(ParameterId parameter, const std::function<void(Value)>& add) {
  TIERCEL_ASSERT(!parameters_[parameter].frozen && parameters_[parameter].replicated_on.empty());
  TIERCEL_ASSERT(program_.groups() == 1);
  const Value own = state_.shard(parameter).gradient;
  const Value sum = own.dtype == DType::f32 ? own : program_.temporary(DType::f32, 1, own.size());
  if (!sums_[parameter]) {
    program_.zero(sum);
  } else if (sum.chunk != own.chunk) {
    program_.copy(own, sum);
  }
  add(sum);
  if (sum.chunk != own.chunk) program_.copy(sum, own);
  count_in_norm(own);
}

void GradientFlow::send(ParameterId parameter, bool complete) {
  const Shard& shard = state_.shard(parameter);
  const Parameter& layout = parameters_[parameter];
  Value sum = sums_[parameter];
  if (layout.partial_on) program_.all_reduce("sum gradients", *layout.partial_on, sum);
  for (const Axis axis : shard.sharding.axes) {
    if (axis != Axis::z && axis != Axis::d) break;
    const Value part =
        axis == shard.sharding.axes.back()
            ? shard.gradient
            : program_.temporary(sum.dtype, 1, sum.size() / program_.grid().size(axis));
    program_.reduce_scatter("reduce gradients", axis, sum, part);
    sum = part;
  }
  in_flight_.push_back({parameter, sum, complete});
  if (!layout.is_vector) ++tiles_in_flight_;
  while (tiles_in_flight_ > options_.tiles_in_flight) settle_oldest();
}

void GradientFlow::settle_oldest() {
  const Reduction oldest = in_flight_.front();
  in_flight_.pop_front();
  if (!parameters_[oldest.parameter].is_vector) --tiles_in_flight_;
  const Shard& shard = state_.shard(oldest.parameter);
  if (oldest.result.chunk != shard.gradient.chunk) {
    // Replicas have computed the same gradient, so each just takes its own run of it.
    const int64_t first = shard.sharding.owned.begin % oldest.result.size();
    program_.copy(oldest.result.slice_cols({first, first + shard.gradient.size()}), shard.gradient);
  }
  if (oldest.complete) {
    count_in_norm(shard.gradient);
  } else {
    // A collective holds its buffers until computation uses its result.
    program_.compute(
        {"await gradient"}, [](Backend& /*backend*/, Tensor /*gradient*/) {}, in(shard.gradient));
  }
}

void GradientFlow::count_in_norm(Value gradient) {
  program_.compute(
      {"gradient norm"},
      [](Backend& backend, Tensor gradient, Tensor total) { backend.add_squares(gradient, total); },
      in(gradient), inout(options_.squares));
}

void GradientFlow::drain() {
  program_.only_in(Turn::last, [&] {
    while (!in_flight_.empty()) settle_oldest();
  });
}

}  // namespace tiercel
