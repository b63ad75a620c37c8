#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "tiercel/model/config.h"

namespace tiercel {

enum class Role : uint8_t {
  token_embedding,
  position_embedding,
  attention_norm,
  query,
  key,
  value,
  query_norm,
  key_norm,
  attention_output,
  mlp_norm,
  gate,
  up,  ///< The only input projection of an MLP without a gate.
  down,
  final_norm,
  head,  ///< Absent when the embeddings are tied.
};

bool is_norm(Role role);

/// The parts of an adapter. A is rank × inputs, and B is outputs × rank. For the embedding and the
/// head, `token_rows` has a row for each trained token.
enum class Factor : uint8_t { none, a, b, token_rows };

/// A tensor of the decoder, whatever a family's files call it and however they lay it out.
struct TensorId {
  Role role = Role::token_embedding;
  int layer = 0;  ///< 0 outside the layers.
  bool bias = false;
  Factor factor = Factor::none;  ///< If set, this is a part of the named matrix's adapter.
  friend bool operator==(TensorId, TensorId) = default;
};

/// A matrix is outputs × inputs, an embedding is ids × hidden, and a vector is one column.
struct TensorShape {
  int64_t rows = 0;
  int64_t cols = 0;
};

/// The ids of a role's `token_rows`, in the order of those rows. Most roles have none.
std::span<const int64_t> trained_tokens_of(const ModelConfig& config, Role role);

TensorShape shape_of(const ModelConfig& config, TensorId tensor);

/// Every tensor of the model, each once. Adapters are not among them.
std::vector<TensorId> tensors_of(const ModelConfig& config);

int64_t value_count(const ModelConfig& config, std::span<const TensorId> tensors);
int64_t parameter_count(const ModelConfig& config);

}  // namespace tiercel
