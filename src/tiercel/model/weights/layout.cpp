#include "tiercel/model/weights/layout.h"

#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "tiercel/core/error.h"
#include "tiercel/model/module_names.h"

namespace tiercel {
namespace {

bool lies_within(Range range, int64_t size) {
  return 0 <= range.begin && range.begin <= range.end && range.end <= size;
}

std::vector<int64_t> plain_shape(const TensorSpec& tensor, int64_t outputs) {
  if (tensor.is_vector) return {outputs};
  if (tensor.holding == Holding::filters) return {outputs, 1, tensor.shape.cols};
  if (tensor.transposed) return {tensor.shape.cols, outputs};
  return {outputs, tensor.shape.cols};
}

StoredTensor stored_stack(const TensorSpec& tensor, int64_t outputs) {
  const int64_t experts = tensor.experts;
  const int64_t inputs = tensor.shape.cols;
  const std::string name = stored_name(tensor);
  if (tensor.id.factor == Factor::a) return {name, {experts * outputs, inputs}};
  if (tensor.id.factor == Factor::b) {
    // In peft, the expert is the fastest index of B.
    return {
        name, {outputs, inputs * experts}, {experts, outputs * inputs, kFactorWindowBytes}, inputs};
  }
  // Transposing one line changes nothing, but spares interleaved values a system call each.
  if (tensor.is_vector) {
    return {name, {experts, outputs}, {1, experts * outputs, kStackWindowBytes}, 1};
  }
  if (tensor.transposed) {
    return {name, {experts, inputs, outputs}, {outputs, inputs, kStackWindowBytes}, inputs};
  }
  return {name, {experts, outputs, inputs}};
}

std::string name_in_module(const TensorSpec& tensor, std::string_view module) {
  const Factor factor = tensor.id.factor;
  if (factor == Factor::none)
    return fmt::format("{}.{}", module, tensor.id.bias ? "bias" : "weight");
  if (factor == Factor::token_rows) {
    // Despite this name, peft stores the rows themselves.
    return fmt::format("{}{}.token_adapter.trainable_tokens_delta", kAdapterPrefix, module);
  }
  return fmt::format("{}{}.lora_{}.weight", kAdapterPrefix, module,
                     factor == Factor::a ? 'A' : 'B');
}

}  // namespace

int64_t StoredTensor::cols() const {
  if (width > 0) return width;
  return shape.size() > 1 ? shape.back() : 1;
}

int64_t StoredTensor::size() const {
  return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

int64_t StoredPlace::size() const {
  int64_t values = 0;
  for (const StoredBlock& part : parts) values += part.rows.size() * part.cols.size();
  return values;
}

std::string stored_name(const TensorSpec& tensor) {
  if (tensor.holding != Holding::attribute) return name_in_module(tensor, tensor.module);
  return tensor.id.bias ? tensor.module + "_bias" : tensor.module;
}

std::string stored_name(const TensorSpec& stack, int64_t expert) {
  return name_in_module(
      stack, fmt::format("{}.{}.{}", parent_of(stack.module), expert, stack.of_one_expert));
}

std::string StoredNames::of(std::string_view name, const ModelConfig& config) const {
  if (name.starts_with(config.prefix)) {
    const std::string whole = released ? released_name(name, config) : std::string(name);
    return prefix + whole.substr(config.prefix.size());
  }
  TIERCEL_ASSERT(name.starts_with(config.head.module));
  return head + std::string(name.substr(config.head.module.size()));
}

FileLayout::FileLayout(std::span<const TensorSpec> tensors, bool one_by_one) {
  std::map<std::string, size_t> by_name;
  for (const TensorSpec& tensor : tensors) {
    const bool apart = one_by_one && !tensor.of_one_expert.empty();
    const int64_t outputs = tensor.shape.rows / std::max<int64_t>(tensor.experts, 1);
    TIERCEL_ASSERT(outputs % tensor.turns == 0);
    TIERCEL_ASSERT(tensor.turns == 1 || !tensor.transposed || (tensor.experts > 0 && !apart));
    const auto [entry, is_new] =
        by_name.emplace(apart ? stored_name(tensor, 0) : stored_name(tensor), modules_.size());
    if (is_new) {
      modules_.push_back({tensor, apart, size_});
      size_ += apart ? tensor.experts : 1;
    }
    Module& module = modules_[entry->second];
    members_[tensor.id] = {entry->second, module.outputs, outputs};
    module.outputs += outputs;
  }
}

StoredTensor FileLayout::operator[](size_t index) const {
  TIERCEL_ASSERT(index < size_);
  const Module& module = *std::prev(std::ranges::upper_bound(modules_, index, {}, &Module::index));
  const TensorSpec& first = module.first;
  if (first.experts > 0 && !module.one_by_one) return stored_stack(first, module.outputs);
  const auto expert = static_cast<int64_t>(index - module.index);
  return {module.one_by_one ? stored_name(first, expert) : stored_name(first),
          plain_shape(first, module.outputs)};
}

std::vector<StoredTensor> FileLayout::tensors() const {
  std::vector<StoredTensor> all;
  for (size_t index = 0; index < size_; ++index) all.push_back((*this)[index]);
  return all;
}

std::vector<StoredPlace> FileLayout::locate(const TensorBlock& block) const {
  const auto found = members_.find(block.tensor);
  TIERCEL_ASSERT(found != members_.end());
  const Member& member = found->second;
  const Module& module = modules_[member.module];
  const TensorSpec& first = module.first;
  TIERCEL_ASSERT(lies_within(block.rows, member.outputs * std::max<int64_t>(first.experts, 1)));
  TIERCEL_ASSERT(lies_within(block.cols, first.shape.cols));
  const bool by_columns = first.transposed && (first.experts == 0 || module.one_by_one);
  // In a stack, the turns of each expert follow those of the one before.
  const int64_t own_rows = member.outputs / first.turns;
  const int64_t turn_rows = module.outputs / first.turns;
  std::vector<StoredPlace> places;
  for (int64_t row = block.rows.begin; row < block.rows.end;) {
    const int64_t turn = row / own_rows;
    const int64_t apart = module.one_by_one ? row / member.outputs : 0;
    const Range rows{row, std::min(block.rows.end, (turn + 1) * own_rows)};
    const Range stored = rows.shifted(turn * (turn_rows - own_rows) - apart * module.outputs +
                                      member.earlier_outputs / first.turns);
    const size_t index = module.index + apart;
    if (places.empty() || places.back().index != index) places.push_back({index});
    places.back().parts.push_back(by_columns ? StoredBlock{block.cols, stored, true}
                                             : StoredBlock{stored, block.cols});
    row = rows.end;
  }
  return places;
}

}  // namespace tiercel
