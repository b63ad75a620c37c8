#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <string>
#include <vector>

#include "tiercel/model/blocks/branch_sum.h"
#include "tiercel/model/blocks/layer_input_gate.h"
#include "tiercel/model/families/families.h"
#include "tiercel/model/families/gemma_parts.h"
#include "tiercel/model/families/layer_rotations.h"
#include "tiercel/model/families/mixture_parts.h"

namespace tiercel {
namespace {

using Sharing = AttentionConfig::Sharing;

constexpr std::string_view kGemma4Rotations = R"({"rope_parameters": {"full_attention":
    {"rope_type": "proportional", "partial_rotary_factor": 0.25}}})";

void read_gemma4_heads(const JsonObject& settings, std::string_view head_dim_key,
                       std::string_view kv_heads_key, AttentionConfig& attention) {
  attention.head_dim =
      settings.integer(head_dim_key, 2, kMaxWidth / attention.heads, attention.head_dim);
  if (attention.head_dim % 2 != 0) settings.refuse(head_dim_key, "but must be even.");
  attention.kv_heads = settings.integer(kv_heads_key, 1, kMaxHeads, attention.kv_heads);
  if (attention.heads % attention.kv_heads != 0) {
    settings.refuse(kv_heads_key, fmt::format("but must divide the {} heads.", attention.heads));
  }
}

/// `transformers` saves this list in place of the two keys for the full layers.
void read_per_layer_config(const JsonObject& list, std::vector<AttentionConfig>& layers) {
  for (const std::string& number : list.keys()) {
    size_t layer = layers.size();
    const char* end = number.data() + number.size();
    if (std::from_chars(number.data(), end, layer).ptr != end || layer >= layers.size()) {
      list.refuse(number, fmt::format("but the layers are numbered 0 to {}.", layers.size() - 1));
    }
    const JsonObject own = list.object(number);
    for (const std::string& key : own.keys()) {
      if (key == "head_dim" || key == "num_key_value_heads") continue;
      own.refuse(key, "which is not implemented. Layers may differ only in their heads.");
    }
    read_gemma4_heads(own, "head_dim", "num_key_value_heads", layers[layer]);
  }
}

/// Each of the last layers takes from the last one before them that has the same window.
void share_gemma4_keys(const JsonObject& settings, std::vector<AttentionConfig>& layers) {
  constexpr std::string_view kKey = "num_kv_shared_layers";
  const auto takers = layers.rbegin() + settings.integer(kKey, 0, std::ssize(layers), 0);
  for (auto taker = layers.rbegin(); taker != takers; ++taker) {
    const auto giver =
        std::ranges::find(takers, layers.rend(), taker->window, &AttentionConfig::window);
    if (giver == layers.rend() || giver->head_dim != taker->head_dim ||
        giver->kv_heads != taker->kv_heads) {
      settings.refuse(kKey, "but one of them has no earlier layer of its kind to take keys from.");
    }
    giver->sharing = Sharing::gives;
    taker->sharing = Sharing::takes;
    giver->shared_as = taker->shared_as = taker->window > 0 ? "sliding" : "full";
  }
}

std::vector<AttentionConfig> read_gemma4_attention(const JsonObject& settings, LlamaParts& llama,
                                                   int64_t default_window) {
  llama.attention.scale = 1;
  llama.add_head_norms();
  llama.attention.value_norm_epsilon = llama.model.head.norm.epsilon;
  AttentionConfig full = llama.attention;
  const bool keys_are_values = settings.flag("attention_k_eq_v", false);
  if (keys_are_values) full.value = {};
  if (!keys_are_values) settings.pass_over({"num_global_key_value_heads"});
  if (!settings.contains("per_layer_config")) {
    full.head_dim = 512;
    read_gemma4_heads(settings, "global_head_dim",
                      keys_are_values ? "num_global_key_value_heads" : "num_key_value_heads", full);
  }
  std::vector<AttentionConfig> layers;
  for (const int64_t window : place_windows(
           settings, llama.layers, read_window(settings, default_window), all_but_every(6))) {
    llama.attention.window = window;
    layers.push_back(window > 0 ? llama.attention : full);
  }
  layers.back() = full;  // Whatever `layer_types` says, as in `transformers`.
  if (settings.has("per_layer_config")) {
    read_per_layer_config(settings.object("per_layer_config"), layers);
  }
  share_gemma4_keys(settings, layers);

  if (settings.is_set("rope_scaling")) {
    settings.refuse("rope_scaling", "but Gemma 4 reads only rope_parameters. Move it there.");
  }
  const LayerRotations rotations(settings.has("rope_parameters")
                                     ? settings
                                     : JsonObject::parse(kGemma4Rotations, "config.json"),
                                 {.theta_key = ""}, {.theta = 1e6, .theta_key = ""});
  for (AttentionConfig& attention : layers) rotations.apply(attention, llama.model);
  return layers;
}

LlamaParts read_gemma4(const JsonObject& settings, int64_t max_positions, int64_t default_window) {
  if (settings.text("use_bidirectional_attention", "vision") != "vision") {
    settings.refuse("use_bidirectional_attention",
                    "which is not implemented. Use a model with causal attention.");
  }
  // Releases give the sizes of parts that they do not have.
  settings.pass_over(
      {"num_experts", "top_k_experts", "moe_intermediate_size", "vocab_size_per_layer_input"});
  LlamaDefaults defaults = gemma_defaults(262144, max_positions);
  defaults.layers = 30;
  defaults.norm_offset = 0;
  LlamaParts llama = read_gemma_parts(settings, defaults, 0);
  const int64_t width = llama.mlp.width;
  const bool doubles = settings.flag("use_double_wide_mlp", false);
  for (const AttentionConfig& attention : read_gemma4_attention(settings, llama, default_window)) {
    if (!attention.has_keys()) {
      // The first releases hold these for every layer.
      for (const char* module : {"k_proj", "v_proj", "k_norm", "v_norm"}) {
        llama.model.unused_modules.push_back(
            fmt::format("layers.{}.self_attn.{}", llama.model.layers.size(), module));
      }
    }
    llama.attention = attention;
    llama.mlp.width = doubles && !attention.has_keys() ? 2 * width : width;
    llama.add_layer();
    llama.model.layers.back().output_scale = "layer_scalar";
  }
  return llama;
}

/// Experts beside each layer's MLP. The norm that followed the MLP now follows their sum.
void add_gemma4_experts(const JsonObject& settings, LlamaParts& llama) {
  ExpertsConfig experts =
      read_experts(settings, {.router_loss = 0, .chosen_key = "top_k_experts"}, llama);
  name_stacked_experts(experts, "experts.gate_up_proj", "experts.down_proj");
  experts.router.projection = {"router.proj"};
  experts.router.norm = llama.norm("router.scale");
  experts.router.expert_scales = "router.per_expert_scale";
  experts.norm = llama.norm("pre_feedforward_layernorm_2");
  refuse_other_routing(settings, experts);
  const BlockConfig sparse{.norm_after = llama.norm("post_feedforward_layernorm_2")};
  for (LayerConfig& layer : llama.model.layers) {
    BlockConfig& block = layer.blocks.back();
    BranchSumConfig sum;
    sum.branches = {block, sparse.around(experts)};
    sum.branches.front().norm_after = llama.norm("post_feedforward_layernorm_1");
    block = BlockConfig{.norm_after = block.norm_after}.around(sum);
  }
}

void add_layer_inputs(const JsonObject& settings, LlamaParts& llama) {
  ModelConfig& model = llama.model;
  LayerInputGateConfig gate;
  gate.width = settings.integer("hidden_size_per_layer_input", 0, kMaxWidth / llama.layers,
                                settings.contains("hidden_size_per_layer_input") ? 0 : 256);
  if (gate.width == 0) return;
  if (settings.integer("vocab_size_per_layer_input", 1, kMaxVocabulary, 262144) !=
      model.vocabulary) {
    settings.refuse("vocab_size_per_layer_input",
                    fmt::format("but must be vocab_size, which is {}.", model.vocabulary));
  }
  model.embedding.layer_inputs = {gate.width,
                                  "embed_tokens_per_layer",
                                  {"per_layer_model_projection"},
                                  llama.norm("per_layer_projection_norm")};
  gate.activation = llama.mlp.activation;
  gate.gate = {"per_layer_input_gate"};
  gate.output = {"per_layer_projection"};
  const BlockConfig block{.norm_after = llama.norm("post_per_layer_input_norm")};
  for (LayerConfig& layer : model.layers) layer.blocks.push_back(block.around(gate));
}

}  // namespace

ModelConfig configure_gemma4_text(const JsonObject& settings) {
  LlamaParts llama = read_gemma4(settings, 131072, 512);
  if (settings.flag("enable_moe_block", false)) add_gemma4_experts(settings, llama);
  add_layer_inputs(settings, llama);
  return llama.finish();
}

ModelConfig configure_gemma4_unified_text(const JsonObject& settings) {
  if (settings.is_set("hidden_size_per_layer_input")) {
    settings.refuse("hidden_size_per_layer_input",
                    "but this family has no such inputs. Set it to 0.");
  }
  if (settings.flag("enable_moe_block", false)) {
    settings.refuse("enable_moe_block", "but this family has no experts. Set it to false.");
  }
  return read_gemma4(settings, 262144, 1024).finish();
}

}  // namespace tiercel
