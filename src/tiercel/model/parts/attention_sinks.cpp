#include "tiercel/model/parts/attention_sinks.h"

#include "tiercel/model/parts/elementwise.h"

namespace tiercel {

void AttentionSinks::forward(const Pass& pass, const AttentionScores::Result& attended) const {
  pass.program.compute(
      {"attention sinks"},
      [](Backend& backend, Tensor sinks, Tensor out, Tensor log_sums) {
        backend.add_sinks({sinks, out, log_sums});
      },
      in(scores(pass)), inout(attended.mixed), inout(attended.log_sums));
}

void AttentionSinks::backward(const Pass& pass, const MicroBatch& batch,
                              const AttentionScores::Result& attended, Value dmixed) const {
  const Value dsinks = pass.parameters.gradient(sinks_);
  if (!dsinks) return;
  const Value terms = pass.program.temporary_like(dmixed, DType::f32, dsinks.cols);
  pass.program.compute(
      {"attention sinks gradient"},
      [](Backend& backend, Tensor sinks, Tensor out, Tensor log_sums, Tensor dout, Tensor terms) {
        backend.add_sinks_backward({sinks, out, log_sums}, dout, terms);
      },
      in(scores(pass)), in(attended.mixed), in(attended.log_sums), in(dmixed), out(terms));
  add_column_sums(pass.program, "sum sinks gradient", terms, dsinks);
  if (batch.last) pass.parameters.finish(sinks_);
}

}  // namespace tiercel
