#pragma once

#include <array>
#include <cstdint>

#include "tiercel/backend/operations.h"

// The operands of the operations that a mixture of experts adds, under the rules of operations.h.
// Each token makes k choices, and each choice is a row for the experts to multiply. Only the order
// of those rows depends on the data, so no shape does, and the host need not know the routing.

namespace tiercel {

inline constexpr int64_t kMostExperts = 1024;
inline constexpr int64_t kMostChoices = 32;

enum class ScoreKind : uint8_t { softmax, sigmoid };

/// How a token's logits become its choices and their weights.
struct RoutingRule {
  ScoreKind scores = ScoreKind::softmax;
  bool renormalize = true;  ///< Divides the chosen scores by their sum plus 1e-20.
  float scale = 1;          ///< Of the weights.
  /// For sigmoid scores. The experts form so many equal runs, and a token chooses only within the
  /// `chosen_groups` whose two best experts rank highest together. With one run, it is unlimited.
  int64_t groups = 1;
  int64_t chosen_groups = 1;
};

/// The thirds of a token's row of tallies, each with a column for each expert.
enum Tally : int64_t {
  kTallyLargest,      ///< 1 for the k largest logits, and 0 for the others.
  kTallyProbability,  ///< The softmax of the logits, whatever the rule's scores are.
  kTallyChosen,       ///< 1 for the choices.
  kTallies
};

/// Each token chooses the k experts that rank highest, best first, and the first among equals.
/// With softmax scores they rank by logit, and with sigmoid ones by score plus `selection_bias`.
/// Its choices are distinct experts whatever the operands hold. If any of its logits is not finite,
/// all its weights are NaN.
struct Routing {
  RoutingRule rule;
  Tensor logits;          ///< f32, tokens × experts.
  Tensor selection_bias;  ///< Optional f32 row.
  Tensor expert_scales;   ///< Optional f32 row, which multiplies the finished weights.
  /// Optional i32 row with a value for each token. Where it is 0 the token is padding, which has
  /// tallies of zero and no part in the load-balancing loss.
  Tensor is_real;
  Tensor choices;  ///< i32, tokens × k: written forward, read backward.

  auto tensors() {
    return std::array{&logits, &selection_bias, &expert_scales, &is_real, &choices};
  }
};

/// All are overwritten.
struct RoutingResults {
  Tensor weights;      ///< f32, tokens × k.
  Tensor all_weights;  ///< Optional real, tokens × experts: the same by expert, and 0 elsewhere.
  Tensor tallies;      ///< Optional f32, tokens × (kTallies · experts).

  auto tensors() { return std::array{&weights, &all_weights, &tallies}; }
};

struct RoutingGradients {
  Tensor dweights;      ///< f32, tokens × k.
  Tensor dall_weights;  ///< Optional f32, tokens × experts. A chosen one adds to `dweights`.
  /// Optional f32 row. With it, the loss has the term `balance` · loads · softmax(logits) for each
  /// real token.
  Tensor loads;
  Tensor dlogits;         ///< Real, tokens × experts. Overwritten, like the next.
  Tensor dexpert_scales;  ///< Optional f32, tokens × experts: each token's term of that gradient.
  float balance = 0;

  auto tensors() { return std::array{&dweights, &dall_weights, &loads, &dlogits, &dexpert_scales}; }
};

/// Gives each choice a row: those of the first expert come first, in the order of their tokens.
/// Without `ids`, a choice that is no expert counts as the nearest one.
struct ChoiceOrder {
  Tensor choices;  ///< Contiguous i32, tokens × k, like the next.
  Tensor places;   ///< Written: each choice's row.
  Tensor offsets;  ///< Written, an i32 row: where each expert's rows start, and then their end.
  /// Optional i32 row with a value for each token. With it, only the experts from `first_expert` on
  /// that have offsets get rows, and only from tokens whose id is not negative. Any other choice
  /// has the place -1.
  Tensor ids;
  int64_t first_expert = 0;

  auto tensors() { return std::array{&choices, &places, &offsets, &ids}; }
};

/// Each token has k of the rows. A place outside the rows is passed over.
struct TokenRowMap {
  Tensor tokens;  ///< Real.
  Tensor rows;    ///< Real, with k times as many rows, and as many columns.
  Tensor places;  ///< Optional i32, tokens × k. Without it, a token's rows follow each other.

  auto tensors() { return std::array{&tokens, &rows, &places}; }
};

/// One matmul for each of g groups of rows. Group i has the rows from `offsets[i]` up to
/// `offsets[i + 1]`, which may be none. Rows of no group are neither read nor written.
///
/// Usually `a`, `c` and `addend` have all the rows, `b` is g matrices one under the other, and
/// `bias` has a row for each group. With `transpose_a`, which goes with neither `transpose_b` nor
/// `bias`, it is `a` and `b` that have all the rows, and `c` and `addend` that are g matrices. That
/// of a group without rows is then its addend, or zero.
struct GroupedMatmul {
  Matmul product;
  /// An i32 row of g + 1. Each is taken as at least 0 and at most the number of rows, and a group
  /// that would end before its start is empty, so that no value can lead out of bounds.
  Tensor offsets;

  auto tensors() {
    return std::array{&product.a, &product.b, &product.c, &product.bias, &product.addend, &offsets};
  }
};

}  // namespace tiercel
