#pragma once

#include <optional>

#include "tiercel/model/blocks/attention.h"
#include "tiercel/model/blocks/mlp.h"
#include "tiercel/model/families/common_settings.h"
#include "tiercel/model/families/rope.h"

namespace tiercel {

/// A Llama before its layers are laid. A descendant changes the parts that it differs in, between
/// one layer and the next if need be.
struct LlamaParts {
  ModelConfig model;
  int layers = 0;  ///< That the model is to have.
  AttentionConfig attention;
  MlpConfig mlp;
  BlockConfig attention_block;  ///< Without its body, like the next.
  BlockConfig mlp_block;

  /// With Llama's names and RMS norms, and no sizes.
  explicit LlamaParts(float norm_epsilon, float norm_offset = 0);

  /// An RMS norm like the model's others.
  NormConfig norm(std::string_view module) const;
  void set_attention_biases(bool of_inputs, bool of_output);
  void set_mlp_biases(bool bias);
  /// Gives attention a norm of its queries and one of its keys.
  void add_head_norms();
  /// Gives the model a layer of the parts as they are now.
  void add_layer();
  /// The model, with as many more such layers as it lacks.
  ModelConfig finish();
};

/// What absent keys mean, where Llama's descendants differ. 0 is derived from the other sizes.
struct LlamaDefaults {
  int64_t vocabulary = 32000;
  int64_t hidden = 4096;
  int64_t mlp = 11008;
  int64_t layers = 32;
  int64_t heads = 32;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t max_positions = 2048;
  double norm_epsilon = 1e-6;
  std::optional<RopeDefaults> rope = RopeDefaults{};  ///< Absent if the family reads its own.
  bool tied_embeddings = false;
  std::optional<int64_t> padding_token;
  float norm_offset = 0;  ///< As in NormConfig.
  std::string_view norm_epsilon_key = "rms_norm_eps";
  std::string_view activation_key = "hidden_act";
  std::string_view activation = "silu";
};

/// Reads the settings that all of them have. That leaves out biases and windows.
LlamaParts read_llama_parts(const JsonObject& settings, const LlamaDefaults& defaults);

/// Reads `attention_bias`, which holds for all of attention's projections.
void read_attention_bias(const JsonObject& settings, LlamaParts& llama);

/// Reads `attention_bias` and `mlp_bias`.
void read_llama_biases(const JsonObject& settings, LlamaParts& llama);

}  // namespace tiercel
