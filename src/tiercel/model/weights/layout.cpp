#include "tiercel/model/weights/layout.h"

#include <fmt/core.h>

#include "tiercel/core/error.h"

namespace tiercel {
namespace {

bool lies_within(Range range, int64_t size) {
  return 0 <= range.begin && range.begin <= range.end && range.end <= size;
}

}  // namespace

std::string stored_name(const TensorSpec& tensor) {
  const Factor factor = tensor.id.factor;
  if (factor == Factor::none) return tensor.module + (tensor.id.bias ? ".bias" : ".weight");
  if (factor == Factor::token_rows) {
    // Despite this name, peft stores the rows themselves.
    return fmt::format("base_model.model.{}.token_adapter.trainable_tokens_delta", tensor.module);
  }
  return fmt::format("base_model.model.{}.lora_{}.weight", tensor.module,
                     factor == Factor::a ? 'A' : 'B');
}

FileLayout::FileLayout(std::span<const TensorSpec> tensors) {
  std::map<std::string, size_t> indices;
  for (const TensorSpec& tensor : tensors) {
    const auto [entry, is_new] = indices.emplace(stored_name(tensor), tensors_.size());
    if (is_new) tensors_.push_back({entry->first, std::vector<int64_t>(tensor.is_vector ? 1 : 2)});

    std::vector<int64_t>& stored_shape = tensors_[entry->second].shape;
    if (!tensor.is_vector) stored_shape[tensor.transposed ? 0 : 1] = tensor.shape.cols;
    int64_t& outputs = stored_shape[tensor.transposed ? 1 : 0];
    places_[tensor.id] = {entry->second, outputs, tensor.transposed, tensor.shape};
    outputs += tensor.shape.rows;
  }
}

StoredBlock FileLayout::locate(const TensorBlock& block) const {
  const auto found = places_.find(block.tensor);
  TIERCEL_ASSERT(found != places_.end());
  const Place& place = found->second;
  TIERCEL_ASSERT(lies_within(block.rows, place.shape.rows));
  TIERCEL_ASSERT(lies_within(block.cols, place.shape.cols));
  const Range outputs = block.rows.shifted(place.first_output);
  if (place.transposed) return {place.index, block.cols, outputs, true};
  return {place.index, outputs, block.cols};
}

}  // namespace tiercel
