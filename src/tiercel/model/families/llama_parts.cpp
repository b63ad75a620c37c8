#include "tiercel/model/families/llama_parts.h"

#include <fmt/core.h>

namespace tiercel {
namespace {

void read_heads(const JsonObject& settings, const LlamaDefaults& defaults, int64_t hidden,
                AttentionConfig& attention) {
  const int64_t heads = settings.integer("num_attention_heads", 1, kMaxHeads, defaults.heads);
  const bool derived = defaults.kv_heads == 0 || settings.contains("num_key_value_heads");
  const int64_t kv_heads =
      settings.integer("num_key_value_heads", 1, kMaxHeads, derived ? heads : defaults.kv_heads);
  if (heads % kv_heads != 0) {
    settings.refuse("num_key_value_heads",
                    fmt::format("but {} key-value heads do not divide the {} attention heads.",
                                kv_heads, heads));
  }
  int64_t head_dim = settings.integer("head_dim", 1, kMaxWidth / heads, defaults.head_dim);
  if (head_dim == 0) head_dim = even_head_width(settings, "num_attention_heads", hidden, heads);
  if (head_dim % 2 != 0) {
    settings.refuse("head_dim",
                    fmt::format("but rotary positions need an even head width, not {}.", head_dim));
  }
  attention.heads = heads;
  attention.kv_heads = kv_heads;
  attention.head_dim = head_dim;
  attention.scale = static_cast<float>(usual_attention_scale(head_dim));
}

int64_t read_padding_token(const JsonObject& settings, std::optional<int64_t> fallback,
                           int64_t vocabulary) {
  if (settings.has("pad_token_id")) {
    // A negative id counts from the end, as in PyTorch.
    const int64_t id = settings.integer("pad_token_id", -vocabulary, vocabulary - 1);
    return id < 0 ? id + vocabulary : id;
  }
  if (!fallback || settings.contains("pad_token_id")) return -1;
  if (*fallback >= vocabulary) {
    settings.refuse("pad_token_id",
                    fmt::format("which in this family means {}, but the model has {} tokens. Set "
                                "it to a token's id, or to null.",
                                *fallback, vocabulary));
  }
  return *fallback;
}

}  // namespace

LlamaParts::LlamaParts(float norm_epsilon, float norm_offset) {
  model.head.norm.epsilon = norm_epsilon;
  model.head.norm.weight_offset = norm_offset;
  attention_block.norm_before = norm("input_layernorm");
  attention.query = {"self_attn.q_proj"};
  attention.key = {"self_attn.k_proj"};
  attention.value = {"self_attn.v_proj"};
  attention.output = {"self_attn.o_proj"};
  mlp_block.norm_before = norm("post_attention_layernorm");
  mlp.gate = {"mlp.gate_proj"};
  mlp.up = {"mlp.up_proj"};
  mlp.down = {"mlp.down_proj"};
}

NormConfig LlamaParts::norm(std::string_view module) const {
  return {module, NormKind::rms, model.head.norm.epsilon, model.head.norm.weight_offset};
}

void LlamaParts::set_attention_biases(bool of_inputs, bool of_output) {
  attention.query.bias = attention.key.bias = attention.value.bias = of_inputs;
  attention.output.bias = of_output;
}

void LlamaParts::set_mlp_biases(bool bias) {
  mlp.up.bias = mlp.down.bias = bias;
  if (mlp.gate) mlp.gate->bias = bias;
}

void LlamaParts::add_head_norms() {
  attention.query_norm = norm("self_attn.q_norm");
  attention.key_norm = norm("self_attn.k_norm");
}

void LlamaParts::add_layer() {
  model.layers.push_back({{attention_block.around(attention), mlp_block.around(mlp)}});
}

ModelConfig LlamaParts::finish() {
  while (std::ssize(model.layers) < layers) add_layer();
  return model;
}

LlamaParts read_llama_parts(const JsonObject& settings, const LlamaDefaults& defaults) {
  LlamaParts llama(
      static_cast<float>(settings.number(defaults.norm_epsilon_key, 0, 1, defaults.norm_epsilon)),
      defaults.norm_offset);
  ModelConfig& model = llama.model;
  model.hidden = settings.integer("hidden_size", 1, kMaxWidth, defaults.hidden);
  llama.mlp.width = settings.integer("intermediate_size", 1, kMaxWidth, defaults.mlp);
  read_heads(settings, defaults, model.hidden, llama.attention);
  model.vocabulary = settings.integer("vocab_size", 1, kMaxVocabulary, defaults.vocabulary);
  model.max_positions =
      settings.integer("max_position_embeddings", 1, kMaxPositions, defaults.max_positions);
  model.padding_token = read_padding_token(settings, defaults.padding_token, model.vocabulary);
  llama.mlp.activation = read_activation(settings, defaults.activation_key, defaults.activation);
  model.tied_embeddings = settings.flag("tie_word_embeddings", defaults.tied_embeddings);
  if (defaults.rope) {
    llama.attention.rotary = read_rotary(settings, *defaults.rope, llama.attention.head_dim, model);
  }
  llama.layers =
      static_cast<int>(settings.integer("num_hidden_layers", 1, kMaxLayers, defaults.layers));
  warn_of_dropout(settings, {"attention_dropout"}, 0, model);
  return llama;
}

void read_attention_bias(const JsonObject& settings, LlamaParts& llama) {
  const bool bias = settings.flag("attention_bias", false);
  llama.set_attention_biases(bias, bias);
}

void read_llama_biases(const JsonObject& settings, LlamaParts& llama) {
  read_attention_bias(settings, llama);
  llama.set_mlp_biases(settings.flag("mlp_bias", false));
}

}  // namespace tiercel
