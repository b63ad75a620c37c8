#include "tiercel/model/weights/layout.h"

#include <algorithm>

#include "tiercel/model/families.h"

namespace tiercel {
namespace {

const TensorName& name_of(const Family& family, Role role) {
  const auto found = std::find_if(family.names.begin(), family.names.end(),
                                  [&](const TensorName& name) { return name.role == role; });
  TIERCEL_ASSERT(found != family.names.end());
  return *found;
}

bool lies_within(Range range, int64_t size) {
  return 0 <= range.begin && range.begin <= range.end && range.end <= size;
}

}  // namespace

std::string module_name(const ModelConfig& config, TensorId tensor) {
  const Family& family = family_of(config);
  return fmt::format("{}{}", tensor.role == Role::head ? "" : family.prefix,
                     fmt::format(fmt::runtime(name_of(family, tensor.role).name), tensor.layer));
}

Role first_role_of_module(const ModelConfig& config, Role role) {
  const Family& family = family_of(config);
  return std::ranges::find(family.names, name_of(family, role).name, &TensorName::name)->role;
}

bool is_stored_transposed(const ModelConfig& config, Role role) {
  return name_of(family_of(config), role).transposed;
}

std::string stored_name(const ModelConfig& config, TensorId tensor) {
  const std::string module = module_name(config, tensor);
  if (tensor.factor == Factor::none) return module + (tensor.bias ? ".bias" : ".weight");
  if (tensor.factor == Factor::token_rows) {
    // Despite this name, peft stores the rows themselves.
    return fmt::format("base_model.model.{}.token_adapter.trainable_tokens_delta", module);
  }
  return fmt::format("base_model.model.{}.lora_{}.weight", module,
                     tensor.factor == Factor::a ? 'A' : 'B');
}

FileLayout::FileLayout(const ModelConfig& config, std::span<const TensorId> tensors) {
  std::map<std::string, size_t> indices;
  for (const TensorId tensor : tensors) {
    const TensorShape shape = shape_of(config, tensor);
    const bool is_vector = tensor.bias || is_norm(tensor.role);
    const bool transposed =
        !is_vector && tensor.factor == Factor::none && is_stored_transposed(config, tensor.role);
    const auto [entry, is_new] = indices.emplace(stored_name(config, tensor), tensors_.size());
    if (is_new) tensors_.push_back({entry->first, std::vector<int64_t>(is_vector ? 1 : 2)});

    std::vector<int64_t>& stored_shape = tensors_[entry->second].shape;
    if (!is_vector) stored_shape[transposed ? 0 : 1] = shape.cols;
    int64_t& outputs = stored_shape[transposed ? 1 : 0];
    places_[{tensor.role, tensor.layer, tensor.bias, tensor.factor}] = {entry->second, outputs,
                                                                        transposed, shape};
    outputs += shape.rows;
  }
}

StoredBlock FileLayout::locate(const TensorBlock& block) const {
  const TensorId tensor = block.tensor;
  const auto found = places_.find({tensor.role, tensor.layer, tensor.bias, tensor.factor});
  TIERCEL_ASSERT(found != places_.end());
  const Place& place = found->second;
  TIERCEL_ASSERT(lies_within(block.rows, place.shape.rows));
  TIERCEL_ASSERT(lies_within(block.cols, place.shape.cols));
  const Range outputs = block.rows.shifted(place.first_output);
  if (place.transposed) return {place.index, block.cols, outputs, true};
  return {place.index, outputs, block.cols};
}

}  // namespace tiercel
