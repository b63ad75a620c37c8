#include "tiercel/model/weights/stored_adapter.h"

#include <fmt/ranges.h>

#include <algorithm>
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
  StoredFactors factors = find_factors(entries, config_, read_stack_settings(folder, config_));
  config_.lora = std::move(factors.lora);
  parts_ = std::move(factors.parts);
  std::ranges::move(token_rows_of(config_), std::back_inserter(factors.tensors));
  layout_ = FileLayout(factors.tensors, true);

  const std::string file = folder / kAdapterFileName;
  if (config_.lora.rank > kMostLoraRank) {
    throw UserError(
        "{} has a rank of {} for the experts' gate and up projections together, and the limit is "
        "{}. Merge the adapter in peft, and give Tiercel that model.",
        file, config_.lora.rank, kMostLoraRank);
  }
  for (size_t index = 0; index < layout_.size(); ++index) {
    matrices_.push_back(take(entries, layout_[index], file));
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
  if (block.tensor.factor == Factor::token_rows) return read_stored(block, values);
  std::ranges::fill(values, 0.0F);
  for (const FactorPart& part : parts_[block.tensor]) {
    if (block.tensor.factor == Factor::a) {
      read_a(part, block, values);
    } else {
      read_b(part, block, values);
    }
  }
}

void StoredAdapter::read_a(const FactorPart& part, const TensorBlock& block,
                           std::span<float> values) {
  const int64_t rank = config_.lora.rank;
  const int64_t width = block.cols.size();
  for (int64_t expert = block.rows.begin / rank; expert * rank < block.rows.end; ++expert) {
    const Range own = part.ranks.shifted(expert * rank);
    const Range rows = own.intersect(block.rows);
    if (rows.empty()) continue;
    read_stored({part.stored, rows.shifted(expert * own.size() - own.begin), block.cols},
                values.subspan((rows.begin - block.rows.begin) * width, rows.size() * width));
  }
}

void StoredAdapter::read_b(const FactorPart& part, const TensorBlock& block,
                           std::span<float> values) {
  const Range cols = part.ranks.intersect(block.cols);
  if (cols.empty()) return;
  // A B has one part. It is read into the start of `values`, and spread out from its last row on.
  const int64_t width = block.cols.size();
  read_stored({part.stored, block.rows, cols.shifted(-part.ranks.begin)},
              values.first(block.rows.size() * cols.size()));
  if (cols == block.cols && part.multiplier == 1) return;
  const Range filled = cols.shifted(-block.cols.begin);
  for (int64_t row = block.rows.size() - 1; row >= 0; --row) {
    for (int64_t col = width - 1; col >= 0; --col) {
      values[row * width + col] =
          filled.contains(col) ? part.multiplier * values[row * cols.size() + col - filled.begin]
                               : 0;
    }
  }
}

void StoredAdapter::read_stored(const TensorBlock& block, std::span<float> values) {
  for (const StoredPlace& place : layout_.locate(block)) {
    const FileMatrix& matrix = matrices_[place.index];
    if (!stream_.read(matrix, place.parts, values.first(place.size()))) {
      throw UserError("{}: tensor {} holds a NaN or an infinity. Use an undamaged adapter.",
                      matrix.file->path().string(), layout_[place.index].name);
    }
    values = values.subspan(place.size());
  }
}

}  // namespace tiercel
