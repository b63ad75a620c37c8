#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "tiercel/core/range.h"
#include "tiercel/model/config.h"

namespace tiercel {

/// The parts of an adapter. A is rank × inputs, and B is outputs × rank. For the embedding and the
/// head, `token_rows` has a row for each trained token.
enum class Factor : uint8_t { none, a, b, token_rows };

/// A tensor of the model, whatever a family's files call it and however they lay it out.
struct TensorId {
  Role role;
  int layer = 0;  ///< 0 outside the layers.
  bool bias = false;
  Factor factor = Factor::none;  ///< If set, this is a part of the named matrix's adapter.
  friend auto operator<=>(const TensorId&, const TensorId&) = default;
};

/// A matrix is outputs × inputs, an embedding is ids × hidden, and a vector is one column.
struct TensorShape {
  int64_t rows = 0;
  int64_t cols = 0;
};

/// A rectangle of a tensor, in the orientation of its TensorShape. Its values are row-major.
struct TensorBlock {
  TensorId tensor;
  Range rows;
  Range cols;
};

/// A tensor's values in a model that is trained from scratch, or in a new adapter.
struct InitialValues {
  enum class Kind : uint8_t { constant, normal, uniform, log_of_uniform };

  Kind kind = Kind::constant;
  float size = 0;  ///< The constant, the deviation or the bound.
  int64_t zero_row = -1;
  float least = 0;  ///< `log_of_uniform` draws from between this and `size`.
};

/// What an adapter may put on a tensor.
enum class Adaptation : uint8_t {
  none,
  low_rank,
  low_rank_if_named,  ///< A router, which "all-linear" leaves out.
  token_rows
};

/// How PyTorch holds a tensor.
enum class Holding : uint8_t {
  weight,     ///< As MODULE.weight, or MODULE.bias.
  attribute,  ///< Under the name MODULE itself.
  filters     ///< As MODULE.weight, with the shape rows × 1 × cols.
};

/// All that is known of a tensor outside the block that declares it.
struct TensorSpec {
  TensorId id;
  TensorShape shape;
  bool is_vector = false;
  InitialValues initial;
  Adaptation adaptation = Adaptation::none;

  /// The PyTorch module that holds it, such as model.layers.0.mlp.up_proj.
  std::string module;
  /// Of the tensors that are stored as one in that module, which is most often this one alone.
  Role first_of_module;
  bool transposed = false;  ///< Stored as inputs × outputs.
  /// The module's tensors take so many turns, each with an equal part of its outputs. With a turn
  /// for each head, a file has the first head's queries and keys, then the second's, and so on.
  int64_t turns = 1;
  Holding holding = Holding::weight;

  /// Unless it is 0, the rows are those of so many experts, one after the other. PyTorch then holds
  /// them as an attribute whose first axis is the experts', and `transposed` and `turns` describe
  /// one expert's part. A bias goes by its matrix's name and "_bias".
  int64_t experts = 0;
  int64_t chosen_experts = 0;  ///< By each token.
  /// Where files may have a tensor for each expert instead, as in experts.7.NAME.weight: the NAME.
  std::string_view of_one_expert;

  TensorBlock whole() const { return {id, {0, shape.rows}, {0, shape.cols}}; }
};

/// Every tensor of the model, each once and in the order of use. Adapters are not among them.
std::vector<TensorSpec> tensors_of(const ModelConfig& config);
std::vector<TensorSpec> tensors_of_layer(const ModelConfig& config, int layer);
/// The tensor that LayerConfig::output_scale names.
TensorId output_scale(int layer);

int64_t value_count(std::span<const TensorSpec> tensors);
int64_t parameter_count(const ModelConfig& config);
/// Without the experts that a token does not choose.
int64_t active_parameter_count(const ModelConfig& config);
bool has_experts(const ModelConfig& config);

/// Finds tensors by their ids.
class TensorIndex {
 public:
  explicit TensorIndex(std::vector<TensorSpec> tensors);

  bool contains(TensorId id) const { return tensors_.contains(id); }
  const TensorSpec& operator[](TensorId id) const { return tensors_.at(id); }

 private:
  std::map<TensorId, TensorSpec> tensors_;
};

}  // namespace tiercel
