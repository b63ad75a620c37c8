#include "tiercel/model/tensors.h"

namespace tiercel {
namespace {

TensorShape weight_shape(const ModelConfig& config, Role role) {
  switch (role) {
    case Role::token_embedding:
    case Role::head:
      return {config.vocabulary, config.hidden};
    case Role::position_embedding:
      return {config.max_positions, config.hidden};
    case Role::query:
      return {config.heads * config.head_dim, config.hidden};
    case Role::key:
    case Role::value:
      return {config.kv_heads * config.head_dim, config.hidden};
    case Role::query_norm:
    case Role::key_norm:
      return {config.head_dim, 1};
    case Role::attention_output:
      return {config.hidden, config.heads * config.head_dim};
    case Role::gate:
    case Role::up:
      return {config.mlp, config.hidden};
    case Role::down:
      return {config.hidden, config.mlp};
    case Role::attention_norm:
    case Role::mlp_norm:
    case Role::final_norm:
      break;
  }
  return {config.hidden, 1};
}

}  // namespace

bool is_norm(Role role) {
  return role == Role::attention_norm || role == Role::query_norm || role == Role::key_norm ||
         role == Role::mlp_norm || role == Role::final_norm;
}

std::span<const int64_t> trained_tokens_of(const ModelConfig& config, Role role) {
  if (role == Role::token_embedding) return config.lora.tokens.embedding;
  if (role == Role::head) return config.lora.tokens.head;
  return {};
}

TensorShape shape_of(const ModelConfig& config, TensorId tensor) {
  const TensorShape shape = weight_shape(config, tensor.role);
  if (tensor.factor == Factor::a) return {config.lora.rank, shape.cols};
  if (tensor.factor == Factor::b) return {shape.rows, config.lora.rank};
  if (tensor.factor == Factor::token_rows) {
    return {std::ssize(trained_tokens_of(config, tensor.role)), shape.cols};
  }
  return {shape.rows, tensor.bias ? 1 : shape.cols};
}

std::vector<TensorId> tensors_of(const ModelConfig& config) {
  std::vector<TensorId> tensors;
  const auto add = [&](Role role, int layer = 0, bool with_bias = false) {
    tensors.push_back({role, layer});
    if (with_bias) tensors.push_back({role, layer, true});
  };
  const bool norm_bias = config.norm == NormKind::layer;
  add(Role::token_embedding);
  if (config.rope_frequencies.empty()) add(Role::position_embedding);
  for (int layer = 0; layer < std::ssize(config.layers); ++layer) {
    add(Role::attention_norm, layer, norm_bias);
    for (const Role role : {Role::query, Role::key, Role::value}) add(role, layer, config.qkv_bias);
    if (config.head_norms) {
      add(Role::query_norm, layer);
      add(Role::key_norm, layer);
    }
    add(Role::attention_output, layer, config.attention_output_bias);
    add(Role::mlp_norm, layer, norm_bias);
    if (config.gated_mlp) add(Role::gate, layer, config.mlp_bias);
    add(Role::up, layer, config.mlp_bias);
    add(Role::down, layer, config.mlp_bias);
  }
  add(Role::final_norm, 0, norm_bias);
  if (!config.tied_embeddings) add(Role::head);
  return tensors;
}

int64_t value_count(const ModelConfig& config, std::span<const TensorId> tensors) {
  int64_t count = 0;
  for (const TensorId tensor : tensors) {
    const TensorShape shape = shape_of(config, tensor);
    count += shape.rows * shape.cols;
  }
  return count;
}

int64_t parameter_count(const ModelConfig& config) {
  return value_count(config, tensors_of(config));
}

}  // namespace tiercel
