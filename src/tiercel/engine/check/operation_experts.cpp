#include <fmt/core.h>

#include <array>
#include <string>

#include "tiercel/engine/check/operation_cases.h"

// The operations of a mixture of experts.

namespace tiercel {
namespace {

constexpr int64_t kChosenExperts = 3;

/// Whole numbers from 0 to below `count`, each once as `index` goes through them. No count of
/// experts here has the factor 7.
float shuffled_level(int64_t index, int64_t count) { return static_cast<float>(7 * index % count); }

void check_routing(const OperationCases& cases, const RoutingRule& rule) {
  Trial& trial = cases.trial;
  trial.start(cases.ragged);
  const int64_t tokens = cases.tokens();
  const int64_t experts = cases.ragged ? 12 : 64;
  const bool sigmoid = rule.scores == ScoreKind::sigmoid;
  // No rounding may change a choice. So a token's logits lie well apart, and a group's biases
  // outweigh its scores, while those within a group are equal.
  const Tensor logits = trial.filled(DType::f32, tokens, experts, [&](int64_t token, int64_t col) {
    return 6 * shuffled_level(col + token, experts) / static_cast<float>(experts) - 3;
  });
  const auto group_bias = [&](int64_t /*row*/, int64_t expert) {
    return 2 * shuffled_level(expert * rule.groups / experts, rule.groups);
  };
  const Tensor bias = sigmoid ? trial.filled(DType::f32, 1, experts, group_bias) : Tensor{};
  const Tensor scales = sigmoid ? Tensor{} : trial.random(DType::f32, 1, experts);
  const Tensor is_real = trial.integers(tokens, [](int64_t token) { return token % 5 != 3; });
  const Tensor choices = trial.blank(DType::i32, tokens, kChosenExperts);
  const Tensor weights = trial.blank(DType::f32, tokens, kChosenExperts);
  const Tensor all_weights = trial.blank(cases.dtype, tokens, experts);
  const Tensor tallies = trial.blank(DType::f32, tokens, kTallies * experts);
  const auto routing = [&](Twins on) {
    return Routing{rule, on(logits), on(bias), on(scales), on(is_real), on(choices)};
  };
  const std::string details = fmt::format("({}{})", sigmoid ? "sigmoid" : "softmax",
                                          rule.renormalize ? ", renormalized" : "");
  cases.compare("route " + details, logits, kReordered, [&](Backend& backend, Twins on) {
    backend.route(routing(on), {on(weights), on(all_weights), on(tallies)});
  });

  const Tensor dweights = trial.random(DType::f32, tokens, kChosenExperts);
  const Tensor dall_weights = trial.random(DType::f32, tokens, experts);
  const Tensor loads = trial.random(DType::f32, 1, experts);
  const Tensor dlogits = trial.blank(cases.dtype, tokens, experts);
  const Tensor dscales = scales ? trial.blank(DType::f32, tokens, experts) : Tensor{};
  cases.compare("route_backward " + details, logits, kReordered, [&](Backend& backend, Twins on) {
    backend.route_backward(
        routing(on), {on(dweights), on(dall_weights), on(loads), on(dlogits), on(dscales), 0.5F});
  });
}

void check_expert_rows(const OperationCases& cases) {
  constexpr int64_t kExperts = 6;
  Trial& trial = cases.trial;
  trial.start(cases.ragged);
  const int64_t count = cases.tokens() * kChosenExperts;
  const auto by_token = [&](Tensor row) {
    return Tensor::dense(row.data, DType::i32, cases.tokens(), kChosenExperts);
  };
  const Tensor choices =
      by_token(trial.integers(count, [&](int64_t) { return 1 + trial.draw(kExperts - 1); }));
  const Tensor places = by_token(trial.blank(DType::i32, 1, count));
  const Tensor offsets = trial.blank(DType::i32, 1, kExperts + 1);
  const Tensor ids = trial.integers(cases.tokens(), [](int64_t token) { return token % 4 - 1; });
  cases.compare("order_choices (some experts)", choices, kSameBits,
                [&](Backend& backend, Twins on) {
                  backend.order_choices({on(choices), on(places), on(offsets), on(ids), 2});
                });
  cases.compare("order_choices", choices, kSameBits, [&](Backend& backend, Twins on) {
    backend.order_choices({on(choices), on(places), on(offsets)});
  });

  const int64_t cols = cases.width() / 4;
  const Tensor tokens = trial.random(cases.dtype, cases.tokens(), cols);
  const Tensor rows = trial.blank(cases.dtype, count, cols);
  const Tensor others = trial.random(cases.dtype, count, cols);
  const Tensor weights = trial.random(DType::f32, count, 1);
  const Tensor products = trial.random(DType::f32, count, 1);
  const Tensor row_count =
      cases.ragged ? trial.integers(1, [&](int64_t) { return count - 2; }) : Tensor{};
  const Tensor collected = trial.random(DType::f32, tokens.rows, cols);
  const Tensor sums = trial.random(DType::f32, kExperts, cols);
  cases.compare("spread_rows", rows, kSameBits, [&](Backend& backend, Twins on) {
    backend.spread_rows({on(tokens), on(rows), on(places)});
  });
  cases.compare("weigh_rows", rows, kSameBits, [&](Backend& backend, Twins on) {
    backend.weigh_rows(on(weights), on(rows), on(row_count));
  });
  cases.compare("row_products", rows, kReordered, [&](Backend& backend, Twins on) {
    backend.row_products(on(rows), on(others), on(products), on(row_count));
  });
  cases.compare("collect_rows", rows, kSameBits, [&](Backend& backend, Twins on) {
    backend.collect_rows({on(collected), on(rows), on(places)}, on(collected));
  });
  cases.compare("add_group_sums", rows, kReordered, [&](Backend& backend, Twins on) {
    backend.add_group_sums(on(rows), on(offsets), on(sums));
  });
}

/// The first rows are of no group, and the groups have one row, none, and many.
void check_grouped_matmul(const OperationCases& cases, bool transpose_a, bool transpose_b,
                          bool accumulate) {
  Trial& trial = cases.trial;
  trial.start(cases.ragged);
  const int64_t rows = cases.ragged ? 37 : 160;
  const int64_t inputs = cases.ragged ? 43 : 128;
  const int64_t outputs = cases.ragged ? 27 : 64;
  const std::array<int64_t, 5> ends{2, 3, 3, 20, rows};
  const int64_t groups = std::ssize(ends) - 1;
  const Tensor offsets = trial.integers(groups + 1, [&](int64_t index) { return ends[index]; });
  const Tensor a = trial.random(cases.dtype, rows, inputs);
  const Tensor b = transpose_b
                       ? trial.random(cases.dtype, groups * outputs, inputs)
                       : trial.random(cases.dtype, transpose_a ? rows : groups * inputs, outputs);
  const bool biased = transpose_b && !accumulate;
  const Tensor bias = biased ? trial.random(DType::f32, groups, outputs, 20) : Tensor{};
  const int64_t height = transpose_a ? groups * inputs : rows;
  const Tensor c = accumulate ? trial.random(DType::f32, height, outputs, 20)
                              : trial.blank(cases.dtype, height, outputs);
  const std::string name =
      fmt::format("grouped_matmul ({}{}{}{})", transpose_a ? 't' : 'n', transpose_b ? 't' : 'n',
                  biased ? ", bias" : "", accumulate ? ", addend, scale" : "");
  // Tensor cores truncate their partial sums.
  const double tolerance = cases.dtype == DType::bf16 ? 5 * kReordered : kReordered;
  cases.compare(name, a, tolerance, [&](Backend& backend, Twins on) {
    backend.grouped_matmul({{on(a), on(b), on(c), transpose_a, transpose_b, on(bias),
                             accumulate ? on(c) : Tensor{}, accumulate ? 0.7F : 1},
                            on(offsets)});
  });
}

}  // namespace

void check_experts(const OperationCases& cases) {
  check_routing(cases, {});
  check_routing(cases, {.renormalize = false});
  check_routing(cases,
                {.scores = ScoreKind::sigmoid, .scale = 2.5F, .groups = 4, .chosen_groups = 2});
  check_expert_rows(cases);
  for (int layout = 0; layout < 3; ++layout) {
    for (const bool accumulate : {false, true}) {
      check_grouped_matmul(cases, layout == 2, layout == 1, accumulate);
    }
  }
}

}  // namespace tiercel
