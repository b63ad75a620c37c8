#include "tiercel/model/weights/inventory.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>

#include "tiercel/core/error.h"
#include "tiercel/core/json_object.h"
#include "tiercel/model/lora.h"

namespace tiercel {
namespace {

constexpr std::string_view kMismatchRemedy =
    "Check that the weights and the configuration belong together.";

/// Masks and frequencies that old checkpoints stored, and that follow from the configuration.
bool is_buffer(std::string_view name) {
  constexpr auto kEndings =
      std::to_array<std::string_view>({".attn.bias", ".attn.masked_bias", ".attention.bias",
                                       ".attention.masked_bias", "rotary_emb.inv_freq"});
  return std::ranges::any_of(kEndings, [&](std::string_view end) { return name.ends_with(end); });
}

bool lies_in_module(std::string_view name, std::string_view module) {
  return name.starts_with(module) && (name.size() == module.size() || name[module.size()] == '.');
}

/// Where releases and versions of `transformers` have put the text model of a multimodal one.
constexpr auto kTextPrefixes = std::to_array<std::string_view>(
    {"model.language_model.", "language_model.model.", "language_model.", "model."});
constexpr std::string_view kHeadInTextModel = "language_model.lm_head";

bool has_module(const SafetensorsEntries& entries, std::string_view module) {
  const auto first = entries.lower_bound(fmt::format("{}.", module));
  return first != entries.end() && lies_in_module(first->first, module);
}

}  // namespace

StoredNames names_in(const SafetensorsEntries& entries, const ModelConfig& config,
                     std::string_view start) {
  StoredNames names = usual_names(config);
  const auto has_layers = [&](std::string_view prefix) {
    return has_module(entries, fmt::format("{}{}{}", start, prefix, config.layers_module));
  };
  const auto* prefix = std::ranges::find_if(kTextPrefixes, has_layers);
  if (prefix != kTextPrefixes.end() && !has_layers(config.prefix)) names.prefix = *prefix;
  for (const std::string_view head : {kHeadInTextModel, kPyTorchHead, config.head.module}) {
    if (has_module(entries, fmt::format("{}{}", start, head))) names.head = head;
  }
  return names;
}

Inventory::Inventory(const std::filesystem::path& folder, const ModelConfig& config)
    : folder_(folder.string()),
      config_(config),
      entries_(read_safetensors_folder(folder)),
      names_(names_in(entries_, config)) {
  find_form();
}

void Inventory::find_form() {
  if (!names_.released && !names_.one_by_one) return;
  const std::vector<TensorSpec> tensors = tensors_of(config_);
  const auto first_of = [&](const TensorSpec& tensor, const StoredNames& form) {
    const bool apart = form.one_by_one && !tensor.of_one_expert.empty();
    return find(apart ? stored_name(tensor, 0) : stored_name(tensor), form);
  };
  std::vector<StoredNames> forms;
  for (const bool released : {names_.released, false}) {
    for (const bool one_by_one : {names_.one_by_one, false}) {
      forms.push_back({names_.prefix, names_.head, released, one_by_one});
    }
  }
  names_ = std::ranges::max(forms, {}, [&](const StoredNames& form) {
    return std::ranges::count_if(tensors, [&](const TensorSpec& tensor) {
      return first_of(tensor, form) != entries_.end();
    });
  });
  for (const TensorSpec& tensor : tensors) {
    if (first_of(tensor, names_) != entries_.end()) continue;
    for (const StoredNames& form : forms) {
      const auto other = first_of(tensor, form);
      if (other == entries_.end()) continue;
      throw UserError(
          "{} mixes two ways of storing experts: tensor {} is not named and laid out like the "
          "rest. Load the model in transformers and call save_pretrained.",
          folder_, other->first);
    }
  }
}

FileMatrix Inventory::take(const StoredTensor& tensor) {
  const auto found = find(tensor.name, names_);
  if (found == entries_.end()) {
    throw UserError("{} lacks tensor {}, which its config.json calls for. {}", folder_,
                    names_.of(tensor.name, config_),
                    tensor.name.starts_with(config_.prefix)
                        ? kMismatchRemedy
                        : "If the model is tied, set tie_word_embeddings to true.");
  }
  const auto node = entries_.extract(found);
  const SafetensorsEntry& entry = node.mapped();
  if (!entry.dtype) {
    throw UserError("{}: tensor {} is {}. Use weights in F32, BF16 or F16.",
                    entry.file->path().string(), node.key(), printable(entry.dtype_name));
  }
  if (entry.shape != tensor.shape) {
    throw UserError("{}: tensor {} has shape [{}], but config.json calls for [{}]. {}",
                    entry.file->path().string(), node.key(),
                    printable(fmt::format("{}", fmt::join(entry.shape, ", "))),
                    fmt::join(tensor.shape, ", "), kMismatchRemedy);
  }
  return {entry.file, entry.bytes.begin, *entry.dtype, tensor.cols(), tensor.transposition};
}

std::shared_ptr<const CarriedTensors> Inventory::take_rest(std::set<std::string> wide_vectors) {
  CarriedTensors carried{.names = config_.wrapper ? names_ : usual_names(config_),
                         .wide_vectors = std::move(wide_vectors)};
  carried.names.released = names_.released;
  carried.names.one_by_one = names_.one_by_one;
  for (auto& [name, entry] : std::exchange(entries_, {})) {
    if (is_carried(name)) {
      carried.tensors.emplace(name, std::move(entry));
    } else if (!is_buffer(name)) {
      throw UserError("{} has the unexpected tensor {}, which config.json has no place for. {}",
                      entry.file->path().string(), printable(name), kMismatchRemedy);
    }
  }
  if (carried.tensors.empty() && !config_.wrapper && !has_experts(config_)) return nullptr;
  return std::make_shared<const CarriedTensors>(std::move(carried));
}

SafetensorsEntries::const_iterator Inventory::find(const std::string& name,
                                                   const StoredNames& names) const {
  const std::string stored = names.of(name, config_);
  const auto found = entries_.find(stored);
  if (found != entries_.end() || !name.starts_with(config_.prefix)) return found;
  return entries_.find(stored.substr(names.prefix.size()));
}

bool Inventory::is_carried(std::string_view name) const {
  const auto is_unused_after = [&](std::string_view prefix) {
    return std::ranges::any_of(config_.unused_modules, [&](const std::string& module) {
      return lies_in_module(name, fmt::format("{}{}", prefix, module));
    });
  };
  if (is_unused_after("") || is_unused_after(names_.prefix) || is_unused_after(config_.prefix)) {
    return true;
  }
  // A second copy of the layers, under other names, could be loaded in place of the trained ones.
  const auto is_layer_after = [&](std::string_view prefix) {
    return lies_in_module(name, fmt::format("{}{}", prefix, config_.layers_module));
  };
  return config_.wrapper && !name.starts_with(names_.prefix) &&
         !lies_in_module(name, names_.head) && std::ranges::none_of(kTextPrefixes, is_layer_after);
}

}  // namespace tiercel
