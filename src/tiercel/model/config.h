#pragma once

#include <cmath>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "tiercel/model/block_config.h"

namespace tiercel {

struct Wrapper;

/// The layer and role of each matrix that has an adapter.
using LoraTargets = std::set<std::pair<int, Role>>;

/// The ids whose rows an adapter replaces with its own: peft's `trainable_token_indices`.
struct TrainedTokens {
  std::vector<int64_t> embedding;
  std::vector<int64_t> head;  ///< Empty if the head is tied, and so shares the embedding's.
};

/// Low-rank adapters: a target W acts as W + scale · B · A.
struct LoraConfig {
  int64_t rank = 0;  ///< 0 for none.
  double alpha = 0;
  bool rank_stabilized = false;  ///< peft's `use_rslora`.
  LoraTargets targets;
  TrainedTokens tokens;

  explicit operator bool() const { return rank > 0; }
  float scale() const {
    const auto divisor = static_cast<double>(rank > 0 ? rank : 1);
    return static_cast<float>(alpha / (rank_stabilized ? std::sqrt(divisor) : divisor));
  }
};

/// An input for each layer beside the hidden state: (norm(projection(embedding) / √hidden) +
/// √width · the token's row of the table) / √2, with `width` columns of both for each layer.
struct LayerInputsConfig {
  int64_t width = 0;
  std::string_view table;  ///< A module.
  Projection projection;
  NormConfig norm;
  int64_t absent_layers = 0;  ///< That have columns too, in a planner's sample of the layers.

  int64_t columns(int64_t layers) const { return width * (layers + absent_layers); }
};

/// scale · (the token's row + the position's row)
struct EmbeddingConfig {
  std::string_view tokens = "embed_tokens";  ///< A module, like `positions`.
  /// Empty unless the model learns them. If it does, no block rotates.
  std::string_view positions;
  float scale = 1;
  std::optional<LayerInputsConfig> layer_inputs;
};

/// The logits are scale · norm(x) · tableᵀ.
struct HeadConfig {
  NormConfig norm{"norm"};
  std::string_view module = "lm_head";  ///< It alone lacks the model's prefix.
  float scale = 1;
  float cap = 0;  ///< Unless it is 0, a logit x becomes cap · tanh(x / cap).
};

/// Blocks that are recomputed together, and whose tensors have the same number in their names.
struct LayerConfig {
  std::vector<BlockConfig> blocks;
  /// The name of a stored number that multiplies the layer's output and is never trained, if any.
  std::string_view output_scale;
};

/// An embedding, layers of residual blocks, and a head. A family makes it from config.json.
struct ModelConfig {
  std::string family;             ///< The `model_type` of config.json.
  std::string_view architecture;  ///< The class that `transformers` trains.
  /// Before the name of a module. Files may leave it out.
  std::string_view prefix = "model.";
  std::string_view layers_module = "layers";

  int64_t hidden = 0;
  int64_t vocabulary = 0;
  int64_t max_positions = 0;
  /// Unless it is 0, the limit that a dynamic rotation has stretched to `max_positions`.
  int64_t unstretched_positions = 0;
  /// Looking this token up adds nothing to its row's gradient; a tied head still does. -1 for none.
  int64_t padding_token = -1;
  bool tied_embeddings = false;
  float initializer_range = 0.02F;
  DType precision = DType::bf16;  ///< For a job that names none.

  EmbeddingConfig embedding;
  std::vector<LayerConfig> layers;
  HeadConfig head;

  /// The multimodal checkpoint that this is the text model of, if any.
  std::shared_ptr<const Wrapper> wrapper;
  /// Modules, without the prefix, that files may hold although the model computes nothing with
  /// them.
  std::vector<std::string> unused_modules;

  /// Parts of PyTorch's names, each with what a family's releases have in its place. Files may
  /// use either.
  std::vector<std::pair<std::string_view, std::string_view>> released_names;

  /// The weight of the experts' load-balancing loss. A job may replace it.
  double router_loss = 0;

  /// Keys that a saved config.json spells out, with their values as JSON.
  std::map<std::string, std::string> spelled_out;
  std::vector<std::string> warnings;  ///< Settings that are knowingly not applied.

  // The rest comes from the job, and never from config.json.
  bool frozen = false;  ///< Whether training leaves the model's own tensors as they are.
  LoraConfig lora;
  /// The most values in a tile of a matrix. 0 leaves that to the model's size.
  int64_t tile_values = 0;
  /// Whether each rank of Z holds some of the experts whole and is sent their tokens, instead of
  /// gathering all experts. Z must divide their number.
  bool experts_in_place = false;
};

}  // namespace tiercel
