#include <gtest/gtest.h>

#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "model/model_folder.h"
#include "support/expect_error.h"
#include "tiercel/model/families/model_config.h"

namespace tiercel::testing {
namespace {

ModelConfig configured(const std::string& settings) { return ModelFolder(settings).config(); }

std::vector<int64_t> windows(const std::string& settings) {
  std::vector<int64_t> result;
  for (const LayerConfig& layer : configured(kTinyLlama + "," + settings).layers) {
    result.push_back(attention_of(layer).window);
  }
  return result;
}

// The counts are those of `transformers` for each family's default configuration.
TEST(Config, AbsentKeysTakeTheDefaultsOfTransformers) {
  EXPECT_EQ(parameter_count(configured(R"("model_type": "gpt2")")), 124'439'808);
  EXPECT_EQ(parameter_count(configured(R"("model_type": "llama")")), 6'738'415'616);
  EXPECT_EQ(parameter_count(configured(R"("model_type": "mistral")")), 7'241'732'096);
  EXPECT_EQ(parameter_count(configured(R"("model_type": "qwen2")")), 12'049'846'272);
  EXPECT_EQ(parameter_count(configured(R"("model_type": "qwen3")")), 12'049'461'248);
  EXPECT_EQ(
      attention_of(configured(R"("model_type": "mistral", "num_key_value_heads": null)").layers[0])
          .kv_heads,
      32);
}

// So are these, with the selection biases.
TEST(Config, MixturesTakeTheDefaultsOfTransformers) {
  const std::pair<std::string, int64_t> cases[] = {
      {R"("deepseek_v3")", 671'026'419'200},
      {R"("glm4_moe", "head_dim": 128)", 106'851'591'808},
      {R"("glm4_moe_lite")", 29'943'393'920},
      {R"("gpt_oss")", 116'829'156'672},
      {R"("granitemoe")", 37'039'116'288},
      {R"("mixtral")", 46'702'792'704},
      {R"("qwen3_5_moe_text")", 34'660'610'688},
      {R"("qwen3_moe")", 15'350'731'776},
      {R"("qwen3_next")", 79'674'391'296},
  };
  for (const auto& [type, count] : cases) {
    EXPECT_EQ(parameter_count(configured(R"("model_type": )" + type)), count) << type;
  }
}

TEST(Config, PlacesSlidingWindows) {
  using Windows = std::vector<int64_t>;
  EXPECT_EQ(windows(R"("sliding_window": 8)"), (Windows{0, 0}));
  EXPECT_EQ(windows(R"("model_type": "mistral")"), (Windows{4096, 4096}));
  EXPECT_EQ(windows(R"("model_type": "mistral", "sliding_window": null)"), (Windows{0, 0}));
  const std::string qwen = R"("model_type": "qwen2", "sliding_window": 8, "max_window_layers": 1)";
  EXPECT_EQ(windows(qwen), (Windows{0, 0}));
  EXPECT_EQ(windows(qwen + R"(, "use_sliding_window": true)"), (Windows{0, 8}));
  EXPECT_EQ(windows(qwen + R"(, "use_sliding_window": true,
                               "layer_types": ["sliding_attention", "full_attention"])"),
            (Windows{8, 0}));
}

TEST(Config, ReadsBothSpellingsOfRope) {
  const auto frequencies = [](const std::string& settings) {
    const ModelConfig model = configured(kTinyLlama + "," + settings);
    return attention_of(model.layers[0]).rotary.frequencies;
  };
  const std::vector<float> expected = {0.25F, 0.25F / 16};
  EXPECT_EQ(frequencies(R"("rope_theta": 256, "rope_scaling": {"type": "linear", "factor": 4})"),
            expected);
  EXPECT_EQ(
      frequencies(R"("rope_parameters": {"rope_type": "linear", "factor": 4, "rope_theta": 256})"),
      expected);
}

TEST(Config, CountsANegativePaddingTokenFromTheEnd) {
  EXPECT_EQ(configured(kTinyLlama).padding_token, -1);
  EXPECT_EQ(configured(kTinyLlama + R"(, "pad_token_id": -1)").padding_token, 10);
  EXPECT_EQ(configured(kTinyGpt2 + R"(, "pad_token_id": 3)").padding_token, -1);
}

TEST(Config, WarnsOnceOfDropout) {
  EXPECT_EQ(configured(kTinyGpt2).warnings.size(), 1);
  EXPECT_EQ(configured(kTinyLlama + R"(, "attention_dropout": 0.1)").warnings.size(), 1);
  EXPECT_TRUE(configured(kTinyLlama).warnings.empty());
}

TEST(Config, RefusesSettingsByName) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("model_type": "jamba")", "jamba"},
      {R"("model_type": null)", "`model_type`"},
      {R"("architectures": ["LlamaForSequenceClassification"])", "LlamaForSequenceClassification"},
      {R"("rope_scaling": {"type": "axial"})", R"(`rope_scaling.type` is "axial")"},
      {R"("rope_scaling": {"type": "linear"})", "`rope_scaling.factor` is missing"},
      {R"("rope_parameters": {"beta_fast": 8})", "beta_fast"},
      {R"("rope_parameters": {"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
      {R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {R"("quantization_config": {"bits": 4})", "quantization_config"},
      {R"("quantization_config": {"quant_method": "fp8"})", "BF16 release"},
      {R"("per_layer_config": {"0": {"head_dim": 2}})", "tiercel.torch.AdamW"},
      {R"("model_type": "qwen3_vl_text")", "qwen3_vl, smollm3"},
      {R"("model_type": "qwen3_vl")", "`text_config` is missing"},
      {R"("add_cross_attention": true)", "add_cross_attention"},
      {R"("is_causal": false)", "is_causal"},
      {R"("hidden_act": "relu2")", "relu2"},
      {R"("model_type": "qwen3", "layer_types": ["full_attention"])", "each of 2 layers"},
      {R"("model_type": "qwen3", "layer_types": ["full_attention", "moe"])", "moe is not"},
      {R"("num_key_value_heads": 2)", "num_key_value_heads"},
      {R"("num_attention_heads": 5)", "num_attention_heads"},
      {R"("head_dim": 3)", "head_dim"},
      {R"("pad_token_id": 11)", "pad_token_id"},
      {R"("num_hidden_layers": 1000000000)", "num_hidden_layers"},
      {R"("hidden_size": 0)", "hidden_size"},
      {R"("hidden_size": 12.5)", "hidden_size"},
      {R"("vocab_size": 18446744073709551615)", "vocab_size"},
      {R"("vocab_size": "11")", "vocab_size"},
      {R"("tie_word_embeddings": "false")", "tie_word_embeddings"},
      {R"("rms_norm_eps": -1)", "rms_norm_eps"},
  };
  for (const auto& test : cases) {
    EXPECT_TRUE(fails_with<UserError>(test.second, [&] {
      configured(kTinyLlama + "," + test.first);
    })) << test.first;
  }
}

TEST(Config, RefusesWhatAFamilyDoesNotBuild) {
  const std::tuple<std::string, const char*, const char*> cases[] = {
      {"qwen3_5_text", R"("attn_output_gate": false)", "`attn_output_gate`"},
      {"qwen3_5_text", R"("output_gate_type": "sigmoid")", "`output_gate_type`"},
      {"qwen3_5_text", R"("linear_num_value_heads": 24)", "`linear_num_value_heads`"},
      {"qwen3_5_text", R"("layer_types": ["full_attention", "conv"])", "conv is not"},
      {"gemma4_text", R"("enable_moe_block": true)", "`num_experts` is missing"},
      {"gemma4_unified_text", R"("enable_moe_block": true)", "`enable_moe_block`"},
      {"mixtral", R"("router_jitter_noise": 0.01)", "`router_jitter_noise`"},
      {"mixtral", R"("norm_topk_prob": false)", "`norm_topk_prob`"},
      {"mixtral", R"("num_local_experts": 1025)", "`num_local_experts`"},
      {"mixtral", R"("num_local_experts": 1)", "cannot choose 2 of 1 experts"},
      {"mixtral", R"("num_local_experts": 5, "num_experts": 6)", "num_experts means the same"},
      {"granitemoe", R"("n_shared_experts": 1)", "`n_shared_experts`"},
      {"qwen3_moe", R"("num_experts_per_tok": 33)", "`num_experts_per_tok`"},
      {"qwen3_moe", R"("decoder_sparse_step": 0)", "`decoder_sparse_step`"},
      {"qwen3_moe", R"("scoring_func": "sigmoid")", "`scoring_func`"},
      {"qwen3_moe", R"("router_aux_loss_coef": -1)", "`router_aux_loss_coef`"},
      {"qwen3_5_moe_text", R"("mlp_only_layers": [0])", "`mlp_only_layers`"},
      {"gpt_oss", R"("hidden_act": "gelu")", "`hidden_act`"},
      {"gpt_oss", R"("quantization_config": {"quant_method": "mxfp4"})", "mxfp4"},
      {"deepseek_v3", R"("scoring_func": "softmax")", "`scoring_func`"},
      {"deepseek_v3", R"("topk_method": "group_limited_greedy")", "`topk_method`"},
      {"deepseek_v3", R"("moe_layer_freq": 2)", "`moe_layer_freq`"},
      {"deepseek_v3", R"("n_group": 7)", "`n_group`"},
      {"deepseek_v3", R"("n_routed_experts": 8)", "`n_group`"},
      {"deepseek_v3", R"("topk_group": 9)", "`topk_group`"},
      {"deepseek_v3", R"("n_routed_experts": 16, "topk_group": 3)", "hold only 6 experts"},
      {"deepseek_v3", R"("num_key_value_heads": 8)", "`num_key_value_heads`"},
      {"deepseek_v3", R"("qk_rope_head_dim": 7)", "`qk_rope_head_dim`"},
      {"deepseek_v3", R"("head_dim": 192)", "`head_dim`"},
      {"glm4_moe_lite", R"("first_k_dense_replace": 2)", "`first_k_dense_replace`"},
      {"glm4_moe_lite", R"("mlp_layer_types": ["dense", "moe"])", "`mlp_layer_types`"},
      {"gemma4_text", R"("use_bidirectional_attention": "all")", "`use_bidirectional_attention`"},
      {"gemma4_text", R"("num_kv_shared_layers": 1)", "`num_kv_shared_layers`"},
      {"gemma4_text", R"("vocab_size": 11)", "`vocab_size_per_layer_input`"},
      {"gemma4_text", R"("per_layer_config": {"2": {}})", "`per_layer_config.2`"},
      {"gemma4_text", R"("per_layer_config": {"1": {"skip": ["mlp"]}})", "1.skip`"},
      {"gemma4_text", R"("rope_scaling": {"rope_type": "linear"})", "`rope_scaling`"},
      {"gemma4_unified_text", R"("hidden_size_per_layer_input": 8)", "per_layer_input`"},
      {"gemma3_text", R"("attn_logit_softcapping": 50)", "`attn_logit_softcapping`"},
      {"gemma3_text", R"("rope_scaling": {"type": "linear", "factor": 8})", "`rope_scaling.type`"},
      {"gemma2", R"("final_logit_softcapping": 0)", "`final_logit_softcapping`"},
      {"olmo3", R"("rope_parameters": {"rope_type": "yarn"})", "under sliding_attention or"},
      {"lfm2", R"("use_pos_enc": false)", "`use_pos_enc`"},
      {"lfm2", R"("block_use_swiglu": false)", "`block_use_swiglu`"},
      {"lfm2", R"("hidden_act": "gelu")", "`hidden_act`"},
      {"gpt_neox", R"("head_dim": 48)", "`head_dim`"},
  };
  for (const auto& test : cases) {
    EXPECT_TRUE(fails_with<UserError>(std::get<2>(test), [&] {
      configured(R"("num_hidden_layers": 2, "model_type": ")" + std::get<0>(test) + "\"," +
                 std::get<1>(test));
    })) << std::get<1>(test);
  }
}

TEST(Config, NamesTheKeysThatHaveNoEffect) {
  const std::tuple<std::string, const char*, const char*> cases[] = {
      {"llama", R"("sliding_window": 8, "use_rope": false)", ": sliding_window, use_rope"},
      {"olmo2", R"("clip_qkv": 8, "mlp_bias": true)", ": clip_qkv, mlp_bias"},
      {"gemma2", R"("hidden_act": "silu", "sliding_window_size": 4096)", ": hidden_act"},
      {"lfm2", R"("conv_dim": 2560, "num_heads": 4, "theta": 1e4)", ": num_heads, theta"},
      {"gpt_neox", R"("rope_theta": 500, "partial_rotary_factor": 0.25)", ": rope_theta"},
      {"qwen3_5", R"("text_config": {"rope_teta": 500})", "qwen3_5_text model: rope_teta"},
      {"qwen3_vl", R"("rope_theta": 9, "head_dim": 2, "text_config": {"head_dim": 2})",
       "into text_config: rope_theta"},
  };
  for (const auto& [type, settings, ending] : cases) {
    const ModelConfig model = configured(R"("model_type": ")" + type + "\"," + settings);
    ASSERT_EQ(model.warnings.size(), 1) << settings;
    EXPECT_TRUE(model.warnings[0].ends_with(ending)) << model.warnings[0];
  }
}

TEST(Config, SaysNothingOfHarmlessKeys) {
  const std::pair<std::string, const char*> cases[] = {
      {"llama", R"("_name_or_path": "a", "eos_token_id": 2, "use_cache": true, "clip_qkv": null)"},
      {"qwen2", R"("sliding_window": 8, "use_sliding_window": false, "mlp_bias": false)"},
      {"qwen3_5_text", R"("mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1)"},
      {"qwen3_moe", R"("max_window_layers": 48, "shared_expert_intermediate_size": 0)"},
      {"mixtral", R"("router_jitter_noise": 0.0, "router_aux_loss_coef": 0.02)"},
      {"gpt_oss", R"("experts_per_token": 4, "initial_context_length": 4096)"},
      {"deepseek_v3", R"("topk_method": "noaux_tc", "scoring_func": "sigmoid", "seq_aux": true)"},
      {"lfm2", R"("block_dim": 2560, "block_norm_eps": 1e-5, "theta": 1000000)"},
      {"phi3", R"("full_attn_mod": 1, "original_max_position_embeddings": 4096)"},
      {"gemma3", R"("initializer_range": 0.02, "mm_tokens_per_image": 4, "text_config": {})"},
  };
  for (const auto& [type, settings] : cases) {
    EXPECT_EQ(configured(R"("model_type": ")" + type + "\"," + settings).warnings,
              std::vector<std::string>());
  }
}

TEST(Config, ReadsFilesAsEditorsSaveThemAndRefusesOthers) {
  const ModelFolder folder(kTinyLlama);
  const auto read = [&](const std::string& text) {
    write_text(folder.path() / "config.json", text);
    return folder.config();
  };
  EXPECT_EQ(read("\xEF\xBB\xBF{\r\n" + kTinyLlama + "\r\n}\r\n").hidden, 12);
  const std::pair<std::string, const char*> cases[] = {
      {"", "invalid JSON"},
      {"{\n\"a\": 1,\n}", "line 3"},
      {"{\"a\": 1e999}", "invalid JSON"},
      {"[]", "not an object"},
      {std::string("\xFF\xFE{\0}\0", 6), "UTF-16"},
      {std::string(100'000, '['), "levels deep"},
      {std::string(9 * kMiB, ' '), "the limit is"},
  };
  for (const auto& test : cases) {
    EXPECT_TRUE(fails_with<UserError>(test.second, [&] { read(test.first); }));
  }
  EXPECT_TRUE(
      fails_with<UserError>("no config.json", [] { read_model_config(TempFolder().path()); }));
}

}  // namespace
}  // namespace tiercel::testing
