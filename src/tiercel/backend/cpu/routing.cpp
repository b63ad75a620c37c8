#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>

#include "tiercel/backend/cpu/cpu_operations.h"
#include "tiercel/backend/cpu/kernels.h"
#include "tiercel/core/error.h"

// A token's routing costs about a thousandth of its experts' products, so none of it uses vectors.

namespace tiercel::cpu {
namespace {

/// Only as many are set as there are experts.
using ExpertValues = std::array<float, kMostExperts>;

constexpr float kLowestRank = -std::numeric_limits<float>::infinity();
/// An expert takes about as long as this many values of a plain loop.
constexpr int64_t kValuesForAnExpert = 32;

int64_t nearest_expert(int32_t choice, int64_t experts) {
  return std::clamp<int64_t>(choice, 0, experts - 1);
}

/// Fills `best` with the indices of the highest ranks, best first and the first among equals.
void choose_highest(std::span<const float> ranks, std::span<int32_t> best) {
  const auto rank_of = [&](int32_t index) {
    return std::isnan(ranks[index]) ? kLowestRank : ranks[index];
  };
  for (int32_t index = 0; index < std::ssize(ranks); ++index) {
    int64_t place = std::min<int64_t>(index, std::ssize(best));
    for (; place > 0 && rank_of(index) > rank_of(best[place - 1]); --place) {
      if (place < std::ssize(best)) best[place] = best[place - 1];
    }
    if (place < std::ssize(best)) best[place] = index;
  }
}

/// Gives the lowest rank to the experts outside the best groups.
void keep_best_groups(const RoutingRule& rule, std::span<float> ranks) {
  const size_t size = ranks.size() / rule.groups;
  ExpertValues group_ranks;
  for (int64_t group = 0; group < rule.groups; ++group) {
    const std::span<const float> own = ranks.subspan(group * size, size);
    std::array<int32_t, 2> two{};
    choose_highest(own, std::span(two).first(std::min(size, two.size())));
    group_ranks[group] = own[two[0]] + (size > 1 ? own[two[1]] : 0);
  }
  std::array<int32_t, kMostExperts> storage;
  const auto best = std::span(storage).first(rule.chosen_groups);
  choose_highest(std::span(group_ranks).first(rule.groups), best);
  for (int32_t group = 0; group < rule.groups; ++group) {
    if (std::ranges::find(best, group) != best.end()) continue;
    std::ranges::fill(ranks.subspan(group * size, size), kLowestRank);
  }
}

/// What both passes need of one token.
class RoutedToken {
 public:
  RoutedToken(const Routing& routing, int64_t token)
      : routing_(routing),
        token_(token),
        experts_(routing.logits.cols),
        logits_(routing.logits.row<float>(token), experts_),
        choices_(routing.choices.row<int32_t>(token), routing.choices.cols) {
    const float largest = std::ranges::max(logits_);
    double sum = 0;
    for (int64_t expert = 0; expert < experts_; ++expert) {
      probabilities_[expert] = std::exp(logits_[expert] - largest);
      sum += probabilities_[expert];
      if (!std::isfinite(logits_[expert])) scale_ = std::numeric_limits<float>::quiet_NaN();
    }
    for (float& probability : own(probabilities_)) probability /= static_cast<float>(sum);
  }

  void choose() const {
    if (is_softmax()) return choose_highest(logits_, choices_);
    const Tensor& bias = routing_.selection_bias;
    ExpertValues ranks;
    for (int64_t expert = 0; expert < experts_; ++expert) {
      ranks[expert] = score(expert) + (bias ? bias.row<float>(0)[expert] : 0);
    }
    if (routing_.rule.groups > 1) keep_best_groups(routing_.rule, own(ranks));
    choose_highest(own(ranks), choices_);
  }

  void write_weights(const RoutingResults& results) const {
    const float sum = divisor();
    ExpertValues by_expert;
    std::ranges::fill(own(by_expert), 0.0F);
    for (int64_t choice = 0; choice < std::ssize(choices_); ++choice) {
      const int64_t expert = chosen(choice);
      by_expert[expert] = score(expert) / sum * scale_ * expert_scale(expert);
      results.weights.row<float>(token_)[choice] = by_expert[expert];
    }
    if (results.all_weights) write_row(by_expert, results.all_weights);
  }

  void write_tallies(Tensor tallies) const {
    float* row = tallies.row<float>(token_);
    std::fill_n(row, kTallies * experts_, 0.0F);
    if (!is_real()) return;
    std::array<int32_t, kMostChoices> storage{};
    const auto largest = std::span(storage).first(choices_.size());
    choose_highest(logits_, largest);
    for (const int32_t expert : largest) row[kTallyLargest * experts_ + expert] = 1;
    std::copy_n(probabilities_.begin(), experts_, row + kTallyProbability * experts_);
    for (const int32_t expert : choices_) row[kTallyChosen * experts_ + expert] = 1;
  }

  void write_gradients(const RoutingGradients& gradients) const {
    float* dscales = nullptr;
    if (gradients.dexpert_scales) {
      dscales = gradients.dexpert_scales.row<float>(token_);
      std::fill_n(dscales, experts_, 0.0F);
    }
    // A share is a chosen score after any renormalizing.
    const float sum = divisor();
    std::array<float, kMostChoices> dshares{};
    float mean = 0;
    for (int64_t choice = 0; choice < std::ssize(choices_); ++choice) {
      const int64_t expert = chosen(choice);
      const float share = score(expert) / sum;
      float dweight = gradients.dweights.row<float>(token_)[choice];
      if (gradients.dall_weights) dweight += gradients.dall_weights.row<float>(token_)[expert];
      if (dscales != nullptr) dscales[expert] += dweight * scale_ * share;
      dshares[choice] = dweight * scale_ * expert_scale(expert);
      mean += dshares[choice] * share;
    }

    // Renormalizing cancels the softmax's own sum, and the other experts get exactly nothing.
    const bool renormalize = routing_.rule.renormalize;
    ExpertValues dlogits;
    for (int64_t expert = 0; expert < experts_; ++expert) {
      dlogits[expert] = is_softmax() && !renormalize ? -mean * probabilities_[expert] : 0;
    }
    for (int64_t choice = 0; choice < std::ssize(choices_); ++choice) {
      const float own_score = score(chosen(choice));
      const float dshare = renormalize ? dshares[choice] - mean : dshares[choice];
      dlogits[chosen(choice)] += dshare * (own_score / sum) * (is_softmax() ? 1 : 1 - own_score);
    }
    if (gradients.loads && is_real()) add_balance(gradients, dlogits);
    write_row(dlogits, gradients.dlogits);
  }

 private:
  std::span<float> own(ExpertValues& values) const { return std::span(values).first(experts_); }
  bool is_softmax() const { return routing_.rule.scores == ScoreKind::softmax; }
  bool is_real() const {
    return !routing_.is_real || routing_.is_real.row<int32_t>(0)[token_] != 0;
  }
  int64_t chosen(int64_t choice) const { return nearest_expert(choices_[choice], experts_); }

  float score(int64_t expert) const {
    return is_softmax() ? probabilities_[expert] : 1 / (1 + std::exp(-logits_[expert]));
  }
  float expert_scale(int64_t expert) const {
    return routing_.expert_scales ? routing_.expert_scales.row<float>(0)[expert] : 1;
  }
  float divisor() const {
    if (!routing_.rule.renormalize) return 1;
    float sum = 0;
    for (int64_t choice = 0; choice < std::ssize(choices_); ++choice) sum += score(chosen(choice));
    return sum + 1e-20F;
  }

  void add_balance(const RoutingGradients& gradients, ExpertValues& dlogits) const {
    const float* loads = gradients.loads.row<float>(0);
    double mean = 0;
    for (int64_t expert = 0; expert < experts_; ++expert) {
      mean += static_cast<double>(loads[expert]) * probabilities_[expert];
    }
    for (int64_t expert = 0; expert < experts_; ++expert) {
      const auto above_mean = static_cast<float>(loads[expert] - mean);
      dlogits[expert] += gradients.balance * probabilities_[expert] * above_mean;
    }
  }

  void write_row(ExpertValues& values, Tensor target) const {
    kernels().write_sum(Tensor::dense(values.data(), DType::f32, 1, experts_), {}, {},
                        target.slice_rows({token_, token_ + 1}));
  }

  const Routing& routing_;
  int64_t token_;
  int64_t experts_;
  std::span<const float> logits_;
  std::span<int32_t> choices_;
  float scale_ = routing_.rule.scale;  ///< NaN if a logit is not finite.
  ExpertValues probabilities_;
};

void for_routed_tokens(Workers& workers, const Routing& routing,
                       Callback<const RoutedToken&> body) {
  const RoutingRule& rule = routing.rule;
  const int64_t experts = routing.logits.cols;
  TIERCEL_ASSERT(experts <= kMostExperts);
  TIERCEL_ASSERT(routing.choices.cols <= std::min(experts, kMostChoices));
  TIERCEL_ASSERT(rule.groups >= 1 && experts % rule.groups == 0);
  TIERCEL_ASSERT(rule.groups == 1 ||
                 (rule.chosen_groups >= 1 && rule.chosen_groups <= rule.groups));
  workers.for_parts(routing.logits.rows, kValuesForAnExpert * experts,
                    [&](Range tokens, float* /*scratch*/) {
                      for (int64_t token = tokens.begin; token < tokens.end; ++token) {
                        body(RoutedToken(routing, token));
                      }
                    });
}

}  // namespace

void route(Workers& workers, const Routing& routing, const RoutingResults& results) {
  for_routed_tokens(workers, routing, [&](const RoutedToken& token) {
    token.choose();
    token.write_weights(results);
    if (results.tallies) token.write_tallies(results.tallies);
  });
}

void route_backward(Workers& workers, const Routing& routing, const RoutingGradients& gradients) {
  for_routed_tokens(workers, routing,
                    [&](const RoutedToken& token) { token.write_gradients(gradients); });
}

/// A counting sort. Each offset first becomes its expert's end, and falls as the rows are given
/// out.
void order_choices(Workers& /*workers*/, const ChoiceOrder& operands) {
  const std::span<const int32_t> choices = operands.choices.values<int32_t>();
  const std::span<int32_t> places = operands.places.values<int32_t>();
  const std::span<int32_t> offsets = operands.offsets.values<int32_t>();
  const int64_t experts = std::ssize(offsets) - 1;
  // Negative for a choice that gets no row.
  const auto expert_at = [&](int64_t index) -> int64_t {
    if (!operands.ids) return nearest_expert(choices[index], experts);
    const int64_t expert = choices[index] - operands.first_expert;
    const bool is_used = operands.ids.row<int32_t>(0)[index / operands.choices.cols] >= 0;
    return is_used && expert < experts ? expert : -1;
  };
  std::ranges::fill(offsets, 0);
  for (int64_t index = 0; index < std::ssize(choices); ++index) {
    if (const int64_t expert = expert_at(index); expert >= 0) ++offsets[expert];
  }
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  for (int64_t index = std::ssize(choices) - 1; index >= 0; --index) {
    const int64_t expert = expert_at(index);
    places[index] = expert >= 0 ? --offsets[expert] : -1;
  }
}

}  // namespace tiercel::cpu
