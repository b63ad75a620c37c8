#include "tiercel/model/weights/stored_adapter.h"

#include <fmt/ranges.h>

#include <utility>

#include "tiercel/core/json_object.h"
#include "tiercel/model/lora.h"
#include "tiercel/model/weights/adapter_config.h"
#include "tiercel/model/weights/inventory.h"
#include "tiercel/model/weights/safetensors.h"

namespace tiercel {
namespace {

namespace fs = std::filesystem;

SafetensorsEntries read_entries(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::exists(folder / kAdapterFileName, ignored) &&
      fs::exists(folder / "adapter_model.bin", ignored)) {
    throw UserError(
        "{} has its weights only as adapter_model.bin, a pickle that Tiercel does not read. Load "
        "the adapter in peft and call save_pretrained, which writes safetensors.",
        folder.string());
  }
  return read_safetensors_file(folder / kAdapterFileName);
}

/// An adapter that was made on another class, or before transformers 5, has other names.
SafetensorsEntries with_names_of_pytorch(SafetensorsEntries entries, const ModelConfig& config) {
  const StoredNames names = names_in(entries, config, kAdapterPrefix);
  const auto rename = [&](std::string_view old_start, std::string_view start) {
    const std::string old_key = fmt::format("{}{}", kAdapterPrefix, old_start);
    SafetensorsEntries renamed;
    for (auto next = entries.lower_bound(old_key);
         next != entries.end() && next->first.starts_with(old_key);) {
      auto node = entries.extract(next++);
      node.key().replace(kAdapterPrefix.size(), old_start.size(), start);
      renamed.insert(std::move(node));
    }
    entries.merge(renamed);
  };
  rename(names.head, kPyTorchHead);
  rename(names.prefix, config.prefix);
  return entries;
}

LoraTargets targets_in(const SafetensorsEntries& entries, const ModelConfig& config) {
  LoraTargets targets;
  for (const TensorSpec& matrix : adaptable_tensors_of(config, Adaptation::low_rank)) {
    for (const Factor factor : {Factor::a, Factor::b}) {
      if (entries.contains(stored_name(factor_of(matrix, factor, config.lora.rank)))) {
        targets.emplace(matrix.id.layer, matrix.id.role);
      }
    }
  }
  return targets;
}

FileMatrix take(SafetensorsEntries& entries, const StoredTensor& tensor, const std::string& file) {
  const auto node = entries.extract(tensor.name);
  if (node.empty()) {
    throw UserError("{} lacks tensor {}. Download or save it again.", file, tensor.name);
  }
  const SafetensorsEntry& entry = node.mapped();
  if (!entry.dtype) {
    throw UserError("{}: tensor {} is {}. Use an adapter in F32, BF16 or F16.", file, tensor.name,
                    printable(entry.dtype_name));
  }
  if (entry.shape != tensor.shape) {
    throw UserError(
        "{}: tensor {} has shape [{}], but its settings and the base model call for [{}]. Check "
        "that the adapter was trained on this base model.",
        file, tensor.name, printable(fmt::format("{}", fmt::join(entry.shape, ", "))),
        fmt::join(tensor.shape, ", "));
  }
  return {entry.file, entry.bytes.begin, *entry.dtype, tensor.cols(), tensor.transposition};
}

}  // namespace

StoredAdapter::StoredAdapter(const fs::path& folder, ModelConfig model)
    : config_(std::move(model)) {
  config_.frozen = true;
  config_.lora = read_adapter_config(folder).lora;
  config_.lora.tokens = read_trained_tokens(folder, config_);
  SafetensorsEntries entries = with_names_of_pytorch(read_entries(folder), config_);
  config_.lora.targets = targets_in(entries, config_);
  layout_ = FileLayout(trained_tensors_of(config_));

  const std::string file = folder / kAdapterFileName;
  for (const StoredTensor& tensor : layout_.tensors()) {
    matrices_.push_back(take(entries, tensor, file));
  }
  if (!entries.empty()) {
    throw UserError(
        "{} has the tensor {}, which is not LoRA on a projection in {}. Check the "
        "base model. If it is right, merge the adapter in peft, and give Tiercel that model.",
        file, printable(entries.begin()->first),
        config_.wrapper ? "the text model" : "this model's layers");
  }
  if (matrices_.empty()) throw UserError("{} holds no tensors. Download or save it again.", file);
}

void StoredAdapter::read(const TensorBlock& block, std::span<float> values) {
  const StoredPlace stored = layout_.locate(block).at(0);
  const FileMatrix& matrix = matrices_[stored.index];
  if (!stream_.read(matrix, stored.parts, values)) {
    throw UserError("{}: tensor {} holds a NaN or an infinity. Use an undamaged adapter.",
                    matrix.file->path().string(), layout_[stored.index].name);
  }
}

}  // namespace tiercel
