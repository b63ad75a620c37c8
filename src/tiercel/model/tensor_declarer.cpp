#include "tiercel/model/tensor_declarer.h"

#include <algorithm>
#include <utility>

namespace tiercel {

TensorDeclarer::TensorDeclarer(const ModelConfig& model, int layer, std::string prefix,
                               std::vector<TensorSpec>& tensors)
    : model_(model),
      layer_(layer),
      prefix_(std::move(prefix)),
      tensors_(tensors),
      first_(tensors.size()) {}

void TensorDeclarer::block(const BlockConfig& block) {
  const NormRoles roles = block.body->norm_roles();
  if (block.norm_before) norm(roles.before, *block.norm_before, hidden());
  block.body->declare(*this);
  if (block.norm_after) norm(roles.after, *block.norm_after, hidden());
}

void TensorDeclarer::projection(Role role, const Projection& projection, TensorShape shape,
                                Adaptation adaptation) {
  add({.id = {role},
       .shape = shape,
       .initial = {InitialValues::Kind::normal, model_.initializer_range / projection.init_divisor},
       .adaptation = adaptation,
       .module = std::string(projection.module),
       .transposed = projection.transposed,
       .turns = projection.turns});
  if (projection.bias) bias(role, projection.module, shape.rows, projection.turns);
}

void TensorDeclarer::experts(Role role, const Projection& projection, TensorShape shape,
                             int64_t count, int64_t chosen) {
  const size_t first = tensors_.size();
  this->projection(role, projection, {count * shape.rows, shape.cols});
  for (TensorSpec& tensor : std::span(tensors_).subspan(first)) {
    tensor.holding = Holding::attribute;
    tensor.experts = count;
    tensor.chosen_experts = chosen;
    tensor.of_one_expert = projection.of_one_expert;
  }
}

void TensorDeclarer::norm(Role role, const NormConfig& norm, int64_t width) {
  add({.id = {role},
       .shape = {width, 1},
       .is_vector = true,
       .initial = {.size = 1 - norm.weight_offset},
       .module = std::string(norm.module)});
  if (norm.kind == NormKind::layer) bias(role, norm.module, width);
}

void TensorDeclarer::bias(Role role, std::string_view module, int64_t width, int64_t turns) {
  add({.id = {.role = role, .bias = true},
       .shape = {width, 1},
       .is_vector = true,
       .module = std::string(module),
       .turns = turns});
}

void TensorDeclarer::filters(Role role, std::string_view module, TensorShape shape) {
  add({.id = {role},
       .shape = shape,
       .initial = usual_values(),
       .module = std::string(module),
       .holding = Holding::filters});
}

void TensorDeclarer::attribute(Role role, std::string_view name, int64_t width,
                               const InitialValues& initial) {
  add({.id = {role},
       .shape = {width, 1},
       .is_vector = true,
       .initial = initial,
       .module = std::string(name),
       .holding = Holding::attribute});
}

void TensorDeclarer::add(TensorSpec tensor) {
  tensor.id.layer = layer_;
  tensor.module.insert(0, prefix_);
  const std::span earlier = std::span(tensors_).subspan(first_);
  const auto first = std::ranges::find(earlier, tensor.module, &TensorSpec::module);
  tensor.first_of_module = first == earlier.end() ? tensor.id.role : first->id.role;
  tensors_.push_back(std::move(tensor));
}

}  // namespace tiercel
