#include "tiercel/model/families/wrappers.h"

#include <fmt/core.h>

#include <memory>
#include <utility>

#include "tiercel/model/wrapper.h"

namespace tiercel {
namespace {

void leave_logits_uncapped(const JsonObject& /*settings*/, ModelConfig& model,
                           Wrapper& /*wrapper*/) {
  if (const float cap = std::exchange(model.head.cap, 0); cap != 0) {
    model.warnings.push_back(fmt::format(
        "final_logit_softcapping {} is not applied, since {} does not apply it in transformers",
        cap, model.architecture));
  }
}

void read_gemma4_placeholders(const JsonObject& settings, ModelConfig& model, Wrapper& wrapper) {
  constexpr auto kDefaults = std::to_array<std::pair<std::string_view, int64_t>>(
      {{"image_token_id", 258880}, {"audio_token_id", 258881}, {"video_token_id", 258884}});
  for (const auto& [key, fallback] : kDefaults) {
    const int64_t id = settings.integer(key, -1, INT32_MAX, settings.contains(key) ? -1 : fallback);
    if (id >= 0 && id < model.vocabulary) wrapper.placeholders.push_back(static_cast<int32_t>(id));
  }
  if (model.padding_token < 0 && !wrapper.placeholders.empty()) {
    settings.object("text_config")
        .refuse("pad_token_id", "but this model reads placeholders as that token. Set its id.");
  }
}

void tie_if_text_does(const JsonObject& settings, ModelConfig& model, Wrapper& /*wrapper*/) {
  if (!settings.has("text_config")) return;
  model.tied_embeddings |= settings.object("text_config").flag("tie_word_embeddings", false);
}

constexpr auto kWrapperTypes = std::to_array<WrapperType>({
    {.model_type = "gemma3",
     .architecture = "Gemma3ForConditionalGeneration",
     .text_types = {"gemma3_text"},
     .is_tied_by_default = true,
     .adjust = leave_logits_uncapped},
    {.model_type = "gemma4",
     .architecture = "Gemma4ForConditionalGeneration",
     .text_types = {"gemma4_text"},
     .is_tied_by_default = true,
     .adjust = read_gemma4_placeholders},
    {.model_type = "gemma4_unified",
     .architecture = "Gemma4UnifiedForConditionalGeneration",
     .text_types = {"gemma4_unified_text"},
     .is_tied_by_default = true,
     .adjust = read_gemma4_placeholders},
    {.model_type = "mistral3",
     .architecture = "Mistral3ForConditionalGeneration",
     .text_types = {"mistral", "ministral3"},
     .is_tied_by_default = true},
    {.model_type = "qwen2_5_vl",
     .architecture = "Qwen2_5_VLForConditionalGeneration",
     .text_types = {"qwen2_5_vl_text"},
     .like_its_text = "qwen2",
     .adjust = tie_if_text_does},
    {.model_type = "qwen3_5",
     .architecture = "Qwen3_5ForConditionalGeneration",
     .text_types = {"qwen3_5_text"}},
    {.model_type = "qwen3_5_moe",
     .architecture = "Qwen3_5MoeForConditionalGeneration",
     .text_types = {"qwen3_5_moe_text"}},
    {.model_type = "qwen3_vl",
     .architecture = "Qwen3VLForConditionalGeneration",
     .text_types = {"qwen3_vl_text"},
     .like_its_text = "qwen3"},
});

}  // namespace

std::span<const WrapperType> wrapper_types() { return kWrapperTypes; }

JsonObject text_settings_of(const WrapperType& type, const JsonObject& settings) {
  // Its releases are older than `text_config`.
  if (type.model_type == "qwen2_5_vl" && !settings.has("text_config")) return settings;
  return settings.object("text_config").watched();
}

bool read_tying(const WrapperType& type, const JsonObject& settings, const ModelConfig& text) {
  // transformers now saves the key. The versions that did not tied as the text model said, and
  // their files have a head or lack one accordingly: Mistral Small 3 has its own.
  const bool was_saved = settings.has("transformers_version");
  return settings.flag("tie_word_embeddings",
                       was_saved ? text.tied_embeddings : type.is_tied_by_default);
}

ModelConfig wrap(const WrapperType& type, const JsonObject& settings, ModelConfig text) {
  Wrapper wrapper;
  text.architecture = type.architecture;
  text.prefix = "model.language_model.";
  text.spelled_out.clear();  // The saved `text_config` stays as it was given.
  if (type.adjust != nullptr) type.adjust(settings, text, wrapper);
  text.wrapper = std::make_shared<const Wrapper>(std::move(wrapper));
  return text;
}

}  // namespace tiercel
