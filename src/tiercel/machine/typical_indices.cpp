#include "tiercel/machine/typical_indices.h"

namespace tiercel {

std::vector<int32_t> typical_indices(std::string_view name, std::span<const Tensor> tensors,
                                     Tensor target, RowPattern rows) {
  const auto filled = [&](auto value_at) {
    std::vector<int32_t> values(target.size());
    for (int64_t i = 0; i < target.size(); ++i) values[i] = static_cast<int32_t>(value_at(i));
    return values;
  };
  const auto offsets = [&](int64_t i) { return i * tensors.front().rows / (target.cols - 1); };
  // A token's rows lie as far apart as those of different experts do.
  // Of pooled tokens, some have places beyond the rows, as most choices are for other ranks.
  const auto places = [&](int64_t i) { return i % target.cols * target.rows + i / target.cols; };
  const auto choices_among = [](int64_t experts) { return [=](int64_t i) { return i % experts; }; };
  // They are valid as ids and as targets too.
  const auto positions = [&](int64_t i) { return i % rows.length % rows.document_length; };

  if (name.starts_with("expert")) return filled(offsets);
  if (name == "spread rows" || name == "collect rows") return filled(places);
  if (name == "order choices") return filled(choices_among(tensors.back().cols - 1));
  if (name.starts_with("activation") || name == "weigh rows" || name == "row products") {
    return {static_cast<int32_t>(tensors.front().rows)};  // The count of the rows to compute.
  }
  if (name == "route gradient") return filled(choices_among(tensors.front().cols));
  return filled(positions);
}

}  // namespace tiercel
