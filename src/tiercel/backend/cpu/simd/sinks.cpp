#include "tiercel/backend/cpu/simd/targets.h"

#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tiercel/backend/cpu/simd/sinks.cpp"
#include <hwy/foreach_target.h>

#include "tiercel/backend/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tiercel::cpu::HWY_NAMESPACE {
namespace {

void add_sinks_to_token(const Sinks& operands, int64_t token) {
  const int64_t head_dim = operands.out.cols / operands.sinks.cols;
  for (int64_t head = 0; head < operands.sinks.cols; ++head) {
    const float sink = operands.sinks.row<float>(0)[head];
    float& log_sum = operands.log_sums.row<float>(head)[token];
    const float ratio = std::exp(-std::abs(log_sum - sink));  // Of the smaller to the larger.
    const Floats share_of_keys = splat((log_sum >= sink ? 1 : ratio) / (1 + ratio));
    log_sum = std::max(log_sum, sink) + std::log1p(ratio);
    const Row out(operands.out, token, head * head_dim);
    for_vectors(head_dim, [&](int64_t index, int64_t count) TIERCEL_VECTOR_LAMBDA {
      out.store(out.load(index, count) * share_of_keys, index, count);
    });
  }
}

void write_sink_terms(const Sinks& operands, Tensor dout, int64_t token, float* terms) {
  const int64_t head_dim = operands.out.cols / operands.sinks.cols;
  for (int64_t head = 0; head < operands.sinks.cols; ++head) {
    const Row out(operands.out, token, head * head_dim);
    const Row incoming(dout, token, head * head_dim);
    Floats products = splat(0);
    for_vectors(head_dim, [&](int64_t index, int64_t count) TIERCEL_VECTOR_LAMBDA {
      products = hn::MulAdd(out.load(index, count), incoming.load(index, count), products);
    });
    const float log_sum = operands.log_sums.row<float>(head)[token];
    terms[head] = -std::exp(operands.sinks.row<float>(0)[head] - log_sum) * sum_of(products);
  }
}

void add_sinks(Workers& workers, const Sinks& operands) {
  workers.for_parts(operands.out.rows, operands.out.cols, [&](Range tokens, float* /*scratch*/) {
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      add_sinks_to_token(operands, token);
    }
  });
}

void add_sinks_backward(Workers& workers, const Sinks& operands, Tensor dout, Tensor dsinks) {
  workers.for_parts(dout.rows, dout.cols, [&](Range tokens, float* /*scratch*/) {
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      write_sink_terms(operands, dout, token, dsinks.row<float>(token));
    }
  });
}

}  // namespace
}  // namespace tiercel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
TIERCEL_EXPORT_OPERATION(add_sinks, (const Sinks& operands), (operands))
TIERCEL_EXPORT_OPERATION(add_sinks_backward, (const Sinks& operands, Tensor dout, Tensor dsinks),
                         (operands, dout, dsinks))
#endif
