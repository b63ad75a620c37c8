#pragma once

#include <string>

#include "tiercel/model/weights/weights.h"

// Three columns of GPT-2's token table vary over all tokens by about one step of bf16, and the head
// multiplies them by 76 to 185. Rounding them would give each token a logit that is off by 0.1.
// So their mean moves from the token table to the position table. Lookups give the same sums, and
// the tied head shifts all logits alike, so neither the loss nor any gradient changes.

namespace tiercel {

/// The columns whose mean is far larger than their spread, if the model can have it moved.
Centring find_centring(const ModelConfig& config, WeightSource& weights);

/// `weights` with these means moved.
std::unique_ptr<WeightSource> centred_weights(const ModelConfig& config,
                                              std::unique_ptr<WeightSource> weights,
                                              Centring centring);

/// `writer`, given the weights with the means back in their place.
std::unique_ptr<ModelWriter> uncentring_writer(const ModelConfig& config,
                                               std::unique_ptr<ModelWriter> writer,
                                               Centring centring);

/// The name of a checkpoint's fact, whose value is such as "36:-0.31640625 430:-0.25585938".
inline constexpr const char* kCentringFact = "the centred columns";
std::string format_centring(const Centring& centring);
/// Empty if the facts have none. Throws a UserError for a value that is not as it was written.
Centring centring_in(const std::map<std::string, std::string>& facts);

}  // namespace tiercel
