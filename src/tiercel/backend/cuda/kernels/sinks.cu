#include "tiercel/backend/cuda/kernels/kernel_backend.h"
#include "tiercel/backend/cuda/kernels/teams.cuh"

namespace tiercel::cuda {
namespace {

/// What one team works on: a head of a token.
struct HeadOfToken {
  __device__ __forceinline__ HeadOfToken(const Sinks& operands, Team team)
      : token(team.row / operands.sinks.cols),
        head(team.row - token * operands.sinks.cols),
        sink(*address_in<float>(operands.sinks, 0, head)),
        log_sum(address_in<float>(operands.log_sums, head, token)) {}

  __device__ __forceinline__ Spot in_out(Spot spot, int64_t head_dim) const {
    return spot.in_row(token).shifted(head * head_dim);
  }

  int64_t token;
  int64_t head;
  float sink;
  float* log_sum;
};

}  // namespace

void KernelBackend::add_sinks(const Sinks& operands) {
  const int64_t head_dim = operands.out.cols / operands.sinks.cols;
  for_teams({"add_sinks", stream_}, operands.log_sums.size(), head_dim, [=] __device__(Team team) {
    const HeadOfToken own(operands, team);
    // Only the thread that overwrites the logarithm may read it.
    const float log_sum = over_team(team.leads() ? *own.log_sum : 0.0F, Sum());
    const float ratio = expf(-fabsf(log_sum - own.sink));  // Of the smaller to the larger.
    const float share_of_keys = (log_sum >= own.sink ? 1 : ratio) / (1 + ratio);
    if (team.leads()) *own.log_sum = fmaxf(log_sum, own.sink) + log1pf(ratio);
    team.for_packs([&](Spot spot) {
      const Spot place = own.in_out(spot, head_dim);
      const Floats values = load(operands.out, place);
      store(pack_of([&](int i) { return values[i] * share_of_keys; }), operands.out, place);
    });
  });
}

void KernelBackend::add_sinks_backward(const Sinks& operands, Tensor dout, Tensor dsinks) {
  const int64_t head_dim = operands.out.cols / operands.sinks.cols;
  for_teams({"add_sinks_backward", stream_}, dsinks.size(), head_dim, [=] __device__(Team team) {
    const HeadOfToken own(operands, team);
    float product = 0;
    team.for_packs([&](Spot spot) {
      const Spot place = own.in_out(spot, head_dim);
      const Floats products = load(operands.out, place) * load(dout, place);
      product += sum_over(kPackValues, [&](int i) { return products[i]; });
    });
    product = over_team(product, Sum());
    if (!team.leads()) return;
    *address_in<float>(dsinks, own.token, own.head) = -expf(own.sink - *own.log_sum) * product;
  });
}

}  // namespace tiercel::cuda
