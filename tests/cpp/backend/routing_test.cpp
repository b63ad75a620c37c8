#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <set>

#include "backend/conformance.h"

namespace tiercel::testing {
namespace {

using Doubles = std::vector<double>;
using Indices = std::vector<int64_t>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int32_t kLeastInteger = std::numeric_limits<int32_t>::min();
constexpr int32_t kMostInteger = std::numeric_limits<int32_t>::max();

constexpr RoutingRule kRules[] = {
    {},
    {.renormalize = false, .scale = 1.5F},
    {.scores = ScoreKind::sigmoid, .renormalize = false},
    {.scores = ScoreKind::sigmoid, .scale = 2.5F, .groups = 4, .chosen_groups = 2}};

Doubles row_of(Tensor tensor, int64_t row) { return Values(tensor.slice_rows({row, row + 1})).all; }

Indices highest(const Doubles& ranks, int64_t count) {
  Indices order(ranks.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int64_t first, int64_t second) { return ranks[first] > ranks[second]; });
  order.resize(count);
  return order;
}

Doubles softmax(Doubles values) {
  const double largest = *std::max_element(values.begin(), values.end());
  double sum = 0;
  for (double& value : values) sum += value = std::exp(value - largest);
  for (double& value : values) value /= sum;
  return values;
}

double sigmoid(double logit) { return 1 / (1 + std::exp(-logit)); }

Indices choices_for(const Routing& routing, const Doubles& logits) {
  const RoutingRule& rule = routing.rule;
  if (rule.scores == ScoreKind::softmax) return highest(logits, routing.choices.cols);
  Doubles ranks =
      routing.selection_bias ? row_of(routing.selection_bias, 0) : Doubles(logits.size());
  for (size_t expert = 0; expert < ranks.size(); ++expert) ranks[expert] += sigmoid(logits[expert]);
  const int64_t size = std::ssize(ranks) / rule.groups;
  Doubles group_ranks;
  for (auto first = ranks.begin(); first != ranks.end(); first += size) {
    const Doubles own(first, first + size);
    double sum = 0;
    for (const int64_t best : highest(own, std::min<int64_t>(size, 2))) sum += own[best];
    group_ranks.push_back(sum);
  }
  const Indices order = highest(group_ranks, rule.groups);
  for (int64_t place = rule.chosen_groups; place < rule.groups; ++place) {
    std::fill_n(ranks.begin() + order[place] * size, size, -kInfinity);
  }
  return highest(ranks, routing.choices.cols);
}

/// The weights before the experts' own scales.
Doubles shares_for(const RoutingRule& rule, const Doubles& logits, const Indices& choices) {
  const bool is_softmax = rule.scores == ScoreKind::softmax;
  const Doubles probabilities = is_softmax ? softmax(logits) : Doubles();
  Doubles shares;
  for (const int64_t expert : choices) {
    shares.push_back(is_softmax ? probabilities[expert] : sigmoid(logits[expert]));
  }
  const double sum = rule.renormalize ? std::accumulate(shares.begin(), shares.end(), 1e-20) : 1;
  for (double& share : shares) share *= rule.scale / sum;
  return shares;
}

}  // namespace

struct RoutingCase {
  Routing routing;
  RoutingResults results;
  RoutingGradients gradients;

  bool is_real(int64_t token) const {
    return !routing.is_real || get(routing.is_real, 0, token) != 0;
  }
  double expert_scale(int64_t expert) const {
    return routing.expert_scales ? get(routing.expert_scales, 0, expert) : 1;
  }
  double dweight(int64_t token, int64_t choice, int64_t expert) const {
    return get(gradients.dweights, token, choice) +
           (gradients.dall_weights ? get(gradients.dall_weights, token, expert) : 0);
  }

  /// What the gradients are those of.
  double loss(int64_t token, const Doubles& logits, const Indices& choices) const {
    const Doubles shares = shares_for(routing.rule, logits, choices);
    double sum = 0;
    for (int64_t choice = 0; choice < std::ssize(choices); ++choice) {
      const int64_t expert = choices[choice];
      sum += dweight(token, choice, expert) * shares[choice] * expert_scale(expert);
    }
    if (!gradients.loads || !is_real(token)) return sum;
    const Doubles probabilities = softmax(logits);
    return sum + gradients.balance * std::inner_product(probabilities.begin(), probabilities.end(),
                                                        gradients.loads.row<float>(0), 0.0);
  }
};

RoutingCase Conformance::random_routing(const RoutingRule& rule, int64_t tokens, int64_t experts,
                                        int64_t chosen, std::optional<DType> all_options) {
  RoutingCase made{{.rule = rule,
                    .logits = normal(DType::f32, tokens, experts, 2),
                    .choices = poisoned(DType::i32, tokens, chosen)},
                   {.weights = poisoned(DType::f32, tokens, chosen)},
                   {.dweights = normal(DType::f32, tokens, chosen),
                    .dlogits = poisoned(all_options.value_or(DType::f32), tokens, experts)}};
  if (!all_options) return made;
  if (rule.scores == ScoreKind::sigmoid) {
    made.routing.selection_bias = normal(DType::f32, 1, experts, 0.3, -0.8);
  }
  made.routing.expert_scales = normal(DType::f32, 1, experts, 0.2, 1);
  std::vector<int32_t> is_real(tokens);
  for (int64_t token = 0; token < tokens; ++token) is_real[token] = token % 3 == 1 ? 0 : 1;
  made.routing.is_real = integers(is_real);
  made.results.all_weights = poisoned(*all_options, tokens, experts);
  made.results.tallies = poisoned(DType::f32, tokens, kTallies * experts);
  made.gradients.dall_weights = normal(DType::f32, tokens, experts);
  made.gradients.loads = normal(DType::f32, 1, experts, 0.5, 1);
  made.gradients.dexpert_scales = poisoned(DType::f32, tokens, experts);
  made.gradients.balance = 0.7F;
  return made;
}

namespace {

/// An absent tensor passes.
void expect_row(Tensor actual, int64_t token, const Doubles& expected, const char* name) {
  if (!actual) return;
  Values values(1, actual.cols);
  values.all = expected;
  EXPECT_TRUE(is_near(actual.slice_rows({token, token + 1}), values, 1e-5))
      << name << " of token " << token;
}

void expect_results(const RoutingCase& tested, int64_t token) {
  const Doubles logits = row_of(tested.routing.logits, token);
  const int64_t experts = std::ssize(logits);
  const Indices choices = choices_for(tested.routing, logits);
  Doubles weights = shares_for(tested.routing.rule, logits, choices);
  Doubles all_weights(experts);
  for (size_t choice = 0; choice < choices.size(); ++choice) {
    all_weights[choices[choice]] = weights[choice] *= tested.expert_scale(choices[choice]);
  }
  Doubles tallies(kTallies * experts);
  if (tested.is_real(token)) {
    for (const int64_t expert : highest(logits, std::ssize(choices))) {
      tallies[kTallyLargest * experts + expert] = 1;
    }
    std::copy_n(softmax(logits).begin(), experts, tallies.begin() + kTallyProbability * experts);
    for (const int64_t expert : choices) tallies[kTallyChosen * experts + expert] = 1;
  }
  expect_row(tested.routing.choices, token, {choices.begin(), choices.end()}, "choices");
  expect_row(tested.results.weights, token, weights, "weights");
  expect_row(tested.results.all_weights, token, all_weights, "all_weights");
  expect_row(tested.results.tallies, token, tallies, "tallies");
}

void expect_gradients(const RoutingCase& tested, int64_t token) {
  Doubles logits = row_of(tested.routing.logits, token);
  const Indices choices = choices_for(tested.routing, logits);
  const Doubles shares = shares_for(tested.routing.rule, logits, choices);
  Doubles dscales(logits.size());
  for (int64_t choice = 0; choice < std::ssize(choices); ++choice) {
    dscales[choices[choice]] = tested.dweight(token, choice, choices[choice]) * shares[choice];
  }
  const double loss = tested.loss(token, logits, choices);
  Doubles dlogits;
  for (double& logit : logits) {
    const double before = logit;
    logit += 1e-7;
    dlogits.push_back((tested.loss(token, logits, choices) - loss) / 1e-7);
    logit = before;
  }
  expect_row(tested.gradients.dlogits, token, dlogits, "dlogits");
  expect_row(tested.gradients.dexpert_scales, token, dscales, "dexpert_scales");
}

void check_routing(Backend& backend, const RoutingCase& tested) {
  backend.route(tested.routing, tested.results);
  backend.route_backward(tested.routing, tested.gradients);
  for (int64_t token = 0; token < tested.routing.logits.rows; ++token) {
    expect_results(tested, token);
    expect_gradients(tested, token);
    if (::testing::Test::HasFailure()) return;
  }
}

bool chose_distinct_experts(const Routing& routing, int64_t token) {
  const Doubles choices = row_of(routing.choices, token);
  const std::set<double> distinct(choices.begin(), choices.end());
  return distinct.size() == choices.size() && *distinct.begin() >= 0 &&
         *distinct.rbegin() < static_cast<double>(routing.logits.cols);
}

TEST_P(Conformance, RoutingBothWays) {
  const int64_t shapes[][3] = {{1, 4, 1}, {67, 12, 3}, {5, 36, 8}, {3, 132, 6}};
  const std::optional<DType> options[] = {std::nullopt, DType::f32, DType::bf16};
  for (const auto& [tokens, experts, chosen] : shapes) {
    for (int trial = 0; trial < 12; ++trial) {
      SCOPED_TRACE(::testing::Message() << experts << " experts, trial " << trial);
      check_routing(*backend_,
                    random_routing(kRules[trial % 4], tokens, experts, chosen, options[trial / 4]));
    }
  }
}

TEST_P(Conformance, RoutingAtItsLimits) {
  for (int rule = 0; rule < 3; ++rule) {
    SCOPED_TRACE(rule);
    check_routing(*backend_, random_routing(kRules[rule], 2, 1, 1, DType::f32));
    check_routing(*backend_, random_routing(kRules[rule], 2, 7, 7, DType::f32));
  }
  check_routing(*backend_, random_routing(kRules[3], 1, kMostExperts, kMostChoices, DType::f32));
  const RoutingCase steep = random_routing(kRules[0], 2, 9, 3, DType::f32);
  set(steep.routing.logits, 0, 4, 300);
  set(steep.routing.logits, 1, 2, -300);
  check_routing(*backend_, steep);
}

TEST_P(Conformance, RoutingTakesTheFirstAmongEquals) {
  for (const RoutingRule& rule : kRules) {
    RoutingCase tested = random_routing(rule, 9, 72, 5, DType::f32);
    tested.routing.selection_bias = {};
    for (int64_t token = 0; token < 9; ++token) {
      for (int64_t expert = 0; expert < 72; ++expert) {
        const auto level = static_cast<double>(between(0, 2 * token));
        // Zeros of either sign are equal too.
        set(tested.routing.logits, token, expert, level == 0 && coin() ? -0.0 : level / 4);
      }
    }
    check_routing(*backend_, tested);
  }
}

TEST_P(Conformance, RoutingSurvivesValuesThatAreNotFinite) {
  const double wild[] = {std::nan(""), kInfinity, -kInfinity};
  for (const RoutingRule& rule : kRules) {
    const RoutingCase tested = random_routing(rule, 8, 40, 4, DType::bf16);
    for (int64_t token = 0; token < 6; ++token) {
      const Range spoiled = token < 3 ? Range{37, 38} : Range{0, 40};
      for (int64_t expert = spoiled.begin; expert < spoiled.end; ++expert) {
        set(tested.routing.logits, token, expert, wild[token % 3]);
      }
    }
    backend_->route(tested.routing, tested.results);
    backend_->route_backward(tested.routing, tested.gradients);
    for (int64_t token = 0; token < 6; ++token) {
      EXPECT_TRUE(chose_distinct_experts(tested.routing, token)) << token;
      for (const double weight : row_of(tested.results.weights, token)) {
        EXPECT_TRUE(std::isnan(weight)) << token;
      }
    }
    expect_row(tested.results.tallies, 4, Doubles(kTallies * 40), "tallies of padding");
    for (const int64_t token : {6, 7}) {
      expect_results(tested, token);
      expect_gradients(tested, token);
    }
  }
}

TEST_P(Conformance, RoutingChoosesDistinctExpertsWhateverItsBiasAndGroups) {
  for (const double wild : {std::nan(""), kInfinity, -kInfinity, 0.0}) {
    // The two chosen groups have fewer experts than a token chooses.
    const RoutingCase tested = random_routing(kRules[3], 3, 8, 6, DType::f32);
    for (int64_t expert = 1; expert < 8; ++expert) {
      set(tested.routing.selection_bias, 0, expert, wild);
    }
    backend_->route(tested.routing, tested.results);
    for (int64_t token = 0; token < 3; ++token) {
      EXPECT_TRUE(chose_distinct_experts(tested.routing, token)) << wild;
    }
  }
}

TEST_P(Conformance, RoutingBackwardKeepsWildChoicesToTheirToken) {
  for (const RoutingRule& rule : kRules) {
    const RoutingCase tested = random_routing(rule, 3, 8, 4, DType::f32);
    backend_->route(tested.routing, tested.results);
    std::copy_n(std::array{-1, 8, kLeastInteger, kMostInteger}.begin(), 4,
                tested.routing.choices.row<int32_t>(1));
    backend_->route_backward(tested.routing, tested.gradients);
    for (const int64_t token : {0, 2}) expect_gradients(tested, token);
  }
}

TEST_P(Conformance, ChoicesAreOrderedByExpertAndThenByToken) {
  // The last two bound the choices.
  const int64_t shapes[][5] = {{1, 1, 1, 0, 0},
                               {37, 3, 5, 0, 4},
                               {300, 2, 7, 3, 3},
                               {700, 8, 70, -2, 72},
                               {3, kMostChoices, kMostExperts, 0, kMostExperts - 1},
                               {9, 2, 4, kLeastInteger, kMostInteger}};
  for (const auto& [tokens, chosen, experts, least, most] : shapes) {
    std::vector<int32_t> choices(tokens * chosen);
    std::vector<Indices> by_expert(experts);
    for (int64_t index = 0; index < std::ssize(choices); ++index) {
      choices[index] = static_cast<int32_t>(between(least, most));
      by_expert[std::clamp<int64_t>(choices[index], 0, experts - 1)].push_back(index);
    }
    Values places(tokens, chosen);
    Values offsets(1, experts + 1);
    double row = 0;
    for (int64_t expert = 0; expert < experts; ++expert) {
      for (const int64_t index : by_expert[expert]) places.all[index] = row++;
      offsets(0, expert + 1) = row;
    }
    const ChoiceOrder order{
        Tensor::dense(integers(choices).data, DType::i32, tokens, chosen),
        Tensor::dense(poisoned(DType::i32, 1, tokens * chosen).data, DType::i32, tokens, chosen),
        poisoned(DType::i32, 1, experts + 1)};
    backend_->order_choices(order);
    EXPECT_TRUE(is_near(order.places, places, 0)) << experts << " experts";
    EXPECT_TRUE(is_near(order.offsets, offsets, 0)) << experts << " experts";
  }
}

}  // namespace
}  // namespace tiercel::testing
