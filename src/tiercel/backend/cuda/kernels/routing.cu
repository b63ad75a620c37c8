#include "tiercel/backend/cuda/kernels/activations.cuh"
#include "tiercel/backend/cuda/kernels/kernel_backend.h"
#include "tiercel/backend/cuda/kernels/teams.cuh"

// A warp routes a token. Each lane has every 32nd expert, and one of the choices.

namespace tiercel::cuda {
namespace {

constexpr int kRoutingWarps = 4;
constexpr float kLeastScoreSum = 1e-20F;
static_assert(kMostChoices <= kWarpLanes);

template <typename Body>
__device__ __forceinline__ void for_lanes_share(int count, const Body& body) {
  for (int index = threadIdx.x; index < count; index += kWarpLanes) body(index);
}

__device__ __forceinline__ float warp_sum(float value) {
  return over_lanes(kWarpLanes, value, Sum());
}

__device__ __forceinline__ void store_one(float value, const Tensor& tensor, int64_t row, int col) {
  if (tensor.dtype == DType::f32) {
    *address_in<float>(tensor, row, col) = value;
  } else {
    *address_in<BFloat16>(tensor, row, col) = to_bfloat16(value);
  }
}

/// Larger for a larger key, and then for a lower index. So no two are equal, even among NaNs, which
/// count as -∞.
using Standing = unsigned long long;  // NOLINT(google-runtime-int): the type that CUDA shuffles.

__device__ __forceinline__ Standing standing_of(float key, int index) {
  constexpr uint32_t kSign = 0x80000000;
  const uint32_t bits = __float_as_uint(key == 0 ? 0 : fmaxf(key, -INFINITY));
  return Standing{(bits & kSign) != 0 ? ~bits : bits | kSign} << 32 | ~static_cast<uint32_t>(index);
}

/// The highest few of some keys.
struct Winners {
  Standing last;
  int own;  ///< The index of the one that is as far down as this lane, or 0 past the last.

  __device__ __forceinline__ bool include(const float* keys, int index) const {
    return standing_of(keys[index], index) >= last;
  }
};

/// The whole warp calls it. Each lane reads only its share of the keys.
__device__ __forceinline__ Winners highest_of(const float* keys, int count, int wanted) {
  const auto higher = [](Standing first, Standing second) { return std::max(first, second); };
  Winners winners{~Standing{0}, 0};
  for (int place = 0; place < min(wanted, count); ++place) {
    Standing best = 0;
    for_lanes_share(count, [&](int index) {
      const Standing standing = standing_of(keys[index], index);
      if (standing < winners.last) best = higher(best, standing);
    });
    winners.last = over_lanes(kWarpLanes, best, higher);
    if (place == static_cast<int>(threadIdx.x)) {
      winners.own = static_cast<int>(~static_cast<uint32_t>(winners.last));
    }
  }
  return winners;
}

/// What both passes know of a token.
struct RoutedToken {
  const Routing& routing;
  int64_t index;
  int experts = static_cast<int>(routing.logits.cols);
  int choices = static_cast<int>(routing.choices.cols);
  const float* logits = address_in<float>(routing.logits, index);
  float largest = -INFINITY;
  float exponentials = 0;  ///< Their sum.
  bool is_finite = true;

  /// The whole warp calls it.
  __device__ __forceinline__ RoutedToken(const Routing& operands, int64_t token)
      : routing(operands), index(token) {
    for_lanes_share(experts, [&](int expert) {
      largest = fmaxf(largest, logits[expert]);
      is_finite = is_finite && fabsf(logits[expert]) < INFINITY;
    });
    largest = over_lanes(kWarpLanes, largest, Largest());
    for_lanes_share(experts, [&](int expert) { exponentials += expf(logits[expert] - largest); });
    exponentials = warp_sum(is_finite ? exponentials : NAN);
    is_finite = exponentials < INFINITY;
  }

  __device__ __forceinline__ bool has_softmax() const {
    return routing.rule.scores == ScoreKind::softmax;
  }
  __device__ __forceinline__ bool is_real() const {
    return !is_present(routing.is_real) || *address_in<int32_t>(routing.is_real, 0, index) != 0;
  }
  __device__ __forceinline__ bool lane_has_choice() const {
    return static_cast<int>(threadIdx.x) < choices;
  }
  __device__ __forceinline__ float probability(int expert) const {
    return expf(logits[expert] - largest) / exponentials;
  }
  __device__ __forceinline__ float score(int expert) const {
    return has_softmax() ? probability(expert) : sigmoid(logits[expert], 1).value;
  }
  __device__ __forceinline__ float own_scale(int expert) const {
    const Tensor& scales = routing.expert_scales;
    return is_present(scales) ? *address_in<float>(scales, 0, expert) : 1;
  }

  /// What the chosen scores are divided by. The whole warp calls it, with each lane's choice.
  __device__ __forceinline__ float divisor(int choice) const {
    if (!is_finite) return NAN;
    if (!routing.rule.renormalize) return 1;
    return warp_sum(lane_has_choice() ? score(choice) : 0) + kLeastScoreSum;
  }

  /// This warp's part of shared memory: a value for each expert, and one for each group.
  __device__ __forceinline__ float* scratch() const {
    return static_cast<float*>(shared_memory()) + threadIdx.y * (experts + routing.rule.groups);
  }
};

/// Lowers the keys of the experts outside the best groups to -∞. The whole warp calls it.
__device__ __forceinline__ void keep_best_groups(const RoutingRule& rule, float* keys,
                                                 int experts) {
  const auto groups = static_cast<int>(rule.groups);
  const int size = experts / groups;
  float* group_keys = keys + experts;
  __syncwarp();
  for_lanes_share(groups, [&](int group) {
    float best = -INFINITY;
    float second = -INFINITY;
    for (int expert = group * size; expert < (group + 1) * size; ++expert) {
      second = fmaxf(second, fminf(best, keys[expert]));
      best = fmaxf(best, keys[expert]);
    }
    group_keys[group] = size > 1 ? best + second : best;
  });
  const Winners kept = highest_of(group_keys, groups, static_cast<int>(rule.chosen_groups));
  __syncwarp();
  for_lanes_share(experts, [&](int expert) {
    if (!kept.include(group_keys, min(expert / size, groups - 1))) keys[expert] = -INFINITY;
  });
}

/// What the experts rank by. The whole warp calls it.
__device__ __forceinline__ const float* selection_keys(const RoutedToken& token) {
  if (token.has_softmax()) return token.logits;
  const Tensor& bias = token.routing.selection_bias;
  float* keys = token.scratch();
  for_lanes_share(token.experts, [&](int expert) {
    keys[expert] =
        token.score(expert) + (is_present(bias) ? *address_in<float>(bias, 0, expert) : 0);
  });
  if (token.routing.rule.groups > 1) keep_best_groups(token.routing.rule, keys, token.experts);
  return keys;
}

__device__ __forceinline__ void route_token(const RoutedToken& token,
                                            const RoutingResults& results) {
  const float* keys = selection_keys(token);
  const Winners chosen = highest_of(keys, token.experts, token.choices);
  const float divisor = token.divisor(chosen.own);
  const auto weight_of = [&](int expert) {
    return token.score(expert) / divisor * token.routing.rule.scale * token.own_scale(expert);
  };
  if (token.lane_has_choice()) {
    *address_in<int32_t>(token.routing.choices, token.index, threadIdx.x) = chosen.own;
    *address_in<float>(results.weights, token.index, threadIdx.x) = weight_of(chosen.own);
  }
  if (is_present(results.all_weights)) {
    for_lanes_share(token.experts, [&](int expert) {
      const float weight = chosen.include(keys, expert) ? weight_of(expert) : 0;
      store_one(weight, results.all_weights, token.index, expert);
    });
  }
  if (!is_present(results.tallies)) return;
  const Winners largest =
      token.has_softmax() ? chosen : highest_of(token.logits, token.experts, token.choices);
  const bool is_real = token.is_real();
  for_lanes_share(token.experts, [&](int expert) {
    const auto tally = [&](Tally third, float value) {
      *address_in<float>(results.tallies, token.index, third * token.experts + expert) =
          is_real ? value : 0;
    };
    tally(kTallyLargest, largest.include(token.logits, expert) ? 1 : 0);
    tally(kTallyProbability, token.probability(expert));
    tally(kTallyChosen, chosen.include(keys, expert) ? 1 : 0);
  });
}

/// Leaves in the token's scratch, for each expert, the `value` of the lane that chose it, or 0.
/// The whole warp calls it. Each lane writes only its share.
__device__ __forceinline__ const float* by_expert(const RoutedToken& token, int choice,
                                                  float value) {
  float* values = token.scratch();
  for_lanes_share(token.experts, [&](int expert) { values[expert] = 0; });
  for (int giver = 0; giver < token.choices; ++giver) {
    const int expert = __shfl_sync(kAllLanes, choice, giver);
    const float given = __shfl_sync(kAllLanes, value, giver);
    if (expert % kWarpLanes == static_cast<int>(threadIdx.x)) values[expert] += given;
  }
  return values;
}

__device__ __forceinline__ void route_token(const RoutedToken& token,
                                            const RoutingGradients& gradients) {
  const RoutingRule& rule = token.routing.rule;
  int choice = 0;
  float dweight = 0;
  if (token.lane_has_choice()) {
    choice = *address_in<int32_t>(token.routing.choices, token.index, threadIdx.x);
    choice = max(0, min(choice, token.experts - 1));
    dweight = *address_in<float>(gradients.dweights, token.index, threadIdx.x);
    if (is_present(gradients.dall_weights)) {
      dweight += *address_in<float>(gradients.dall_weights, token.index, choice);
    }
  }
  const float score = token.score(choice);
  const float share = score / token.divisor(choice);
  if (is_present(gradients.dexpert_scales)) {
    const float* dscales = by_expert(token, choice, dweight * rule.scale * share);
    for_lanes_share(token.experts, [&](int expert) {
      *address_in<float>(gradients.dexpert_scales, token.index, expert) = dscales[expert];
    });
  }

  // The gradients of the logarithms of the scores.
  const float direct = dweight * rule.scale * token.own_scale(choice) * share;
  const float all_direct = warp_sum(token.lane_has_choice() ? direct : 0);
  const float dlog_score = rule.renormalize ? direct - share * all_direct : direct;
  const float* dchosen =
      by_expert(token, choice, token.has_softmax() ? dlog_score : dlog_score * (1 - score));
  // Renormalizing cancels the softmax's own divisor, which is what the other logits act through.
  const float through_divisor = token.has_softmax() && !rule.renormalize ? all_direct : 0;

  const bool balances = is_present(gradients.loads) && token.is_real();
  const auto load_of = [&](int expert) { return *address_in<float>(gradients.loads, 0, expert); };
  float mean_load = 0;
  if (balances) {
    for_lanes_share(token.experts,
                    [&](int expert) { mean_load += load_of(expert) * token.probability(expert); });
    mean_load = warp_sum(mean_load);
  }
  for_lanes_share(token.experts, [&](int expert) {
    const float balancing = balances ? gradients.balance * (load_of(expert) - mean_load) : 0;
    store_one(dchosen[expert] + token.probability(expert) * (balancing - through_divisor),
              gradients.dlogits, token.index, expert);
  });
}

/// `Pass` is RoutingResults or RoutingGradients. The block's y runs over tokens.
template <typename Pass>
__global__ void __launch_bounds__(kRoutingWarps* kWarpLanes, kResidentBlocks)
    routing_kernel(Routing routing, Pass pass) {
  const int64_t step = int64_t{gridDim.x} * kRoutingWarps;
  for (int64_t token = blockIdx.x * kRoutingWarps + threadIdx.y; token < routing.logits.rows;
       token += step) {
    route_token(RoutedToken(routing, token), pass);
  }
}

template <typename Pass>
void launch_routing(Task task, const Routing& routing, const Pass& pass) {
  if (routing.choices.cols > kMostChoices) fail_kernel(task.name, "a token has too many choices");
  const int64_t scratch_bytes = (routing.logits.cols + routing.rule.groups) * size_of(DType::f32);
  const Geometry geometry{blocks_for(routing.logits.rows, kRoutingWarps),
                          {kWarpLanes, kRoutingWarps},
                          static_cast<int>(kRoutingWarps * scratch_bytes)};
  launch(task, geometry, routing_kernel<Pass>, routing, pass);
}

}  // namespace

void KernelBackend::route(const Routing& routing, const RoutingResults& results) {
  launch_routing({"route", stream_}, routing, results);
}

void KernelBackend::route_backward(const Routing& routing, const RoutingGradients& gradients) {
  launch_routing({"route_backward", stream_}, routing, gradients);
}

}  // namespace tiercel::cuda
