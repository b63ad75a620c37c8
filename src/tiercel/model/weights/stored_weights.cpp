#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "tiercel/core/json_object.h"
#include "tiercel/model/weights/adapted_weights.h"
#include "tiercel/model/weights/safetensors.h"
#include "tiercel/model/weights/weights.h"

namespace tiercel {
namespace {

/// Masks and frequencies that old checkpoints stored, and that follow from the configuration.
bool is_buffer(std::string_view name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with("rotary_emb.inv_freq");
}

/// The tensors of a folder, from which the model takes its own one by one.
class Inventory {
 public:
  Inventory(const std::filesystem::path& folder, std::string_view prefix)
      : folder_(folder.string()), prefix_(prefix), entries_(read_safetensors_folder(folder)) {}

  bool has(const std::string& name) const { return find(name) != entries_.end(); }

  FileMatrix take(const StoredTensor& tensor) {
    const auto found = find(tensor.name);
    if (found == entries_.end()) {
      throw UserError("{} lacks tensor {}, which its config.json calls for. {}", folder_,
                      tensor.name,
                      tensor.name.starts_with(prefix_)
                          ? "Check that the weights and the configuration belong together."
                          : "If the model is tied, set tie_word_embeddings to true.");
    }
    const SafetensorsEntry entry = std::move(entries_.extract(found).mapped());
    if (!entry.dtype) {
      throw UserError("{}: tensor {} is {}. Use weights in F32, BF16 or F16.",
                      entry.file->path().string(), tensor.name, printable(entry.dtype_name));
    }
    if (entry.shape != tensor.shape) {
      throw UserError(
          "{}: tensor {} has shape [{}], but config.json calls for [{}]. Check that the weights "
          "and "
          "the configuration belong together.",
          entry.file->path().string(), tensor.name,
          printable(fmt::format("{}", fmt::join(entry.shape, ", "))),
          fmt::join(tensor.shape, ", "));
    }
    return {entry.file, entry.bytes.begin, *entry.dtype, tensor.cols()};
  }

  /// A tensor left over is a part of the model that training would silently drop.
  void refuse_leftovers() const {
    for (const auto& [name, entry] : entries_) {
      if (is_buffer(name)) continue;
      throw UserError(
          "{} has the unexpected tensor {}, which config.json has no place for. Check that the "
          "weights and the configuration belong together.",
          entry.file->path().string(), printable(name));
    }
  }

 private:
  SafetensorsEntries::const_iterator find(const std::string& name) const {
    const auto found = entries_.find(name);
    if (found != entries_.end() || !name.starts_with(prefix_)) return found;
    return entries_.find(name.substr(prefix_.size()));
  }

  std::string folder_;
  std::string_view prefix_;
  SafetensorsEntries entries_;
};

class StoredWeights final : public WeightSource {
 public:
  StoredWeights(const std::filesystem::path& folder, const ModelConfig& config)
      : layout_(tensors_of(config)) {
    Inventory inventory(folder, config.prefix);
    // A tied matrix may be stored under either of its names, or under both.
    const StoredTensor& embedding = layout_.tensors().front();
    const StoredTensor head{fmt::format("{}.weight", config.head.module), embedding.shape};
    const bool head_only = config.tied_embeddings && !inventory.has(embedding.name);
    for (const StoredTensor& tensor : layout_.tensors()) {
      const bool from_head = &tensor == &embedding && head_only && inventory.has(head.name);
      matrices_.push_back(inventory.take(from_head ? head : tensor));
    }
    if (inventory.has(head.name)) check_tied(inventory.take(head), head);
    inventory.refuse_leftovers();
  }

  void read(const TensorBlock& block, std::span<float> values) override {
    const StoredBlock stored = layout_.locate(block);
    read_finite(matrices_[stored.index], layout_.tensors()[stored.index], stored, values);
  }

  DType dtype() const override {
    std::map<DType, int64_t> counts;
    for (size_t index = 0; index < matrices_.size(); ++index) {
      counts[matrices_[index].dtype] += layout_.tensors()[index].size();
    }
    const auto fewer = [](const auto& left, const auto& right) {
      return left.second < right.second;
    };
    return std::max_element(counts.begin(), counts.end(), fewer)->first;
  }

 private:
  void read_finite(const FileMatrix& matrix, const StoredTensor& tensor, const StoredBlock& block,
                   std::span<float> values) {
    if (!stream_.read(matrix, block, values)) {
      throw UserError("{}: tensor {} holds a NaN or an infinity. Use an undamaged checkpoint.",
                      matrix.file->path().string(), tensor.name);
    }
  }

  void check_tied(FileMatrix head_matrix, const StoredTensor& head) {
    constexpr int64_t kRunValues = 16384;
    const StoredTensor& embedding = layout_.tensors().front();
    FileMatrix embedding_matrix = matrices_.front();
    embedding_matrix.cols = head_matrix.cols = head.size();  // Compared as one long row.
    std::vector<float> embedding_values;
    std::vector<float> head_values;
    for (int64_t first = 0; first < head.size(); first += kRunValues) {
      const StoredBlock run{.rows = {0, 1},
                            .cols = {first, std::min(head.size(), first + kRunValues)}};
      embedding_values.resize(run.cols.size());
      head_values.resize(run.cols.size());
      read_finite(embedding_matrix, embedding, run, embedding_values);
      read_finite(head_matrix, head, run, head_values);
      if (embedding_values != head_values) {
        throw UserError(
            "{}: {} differs from {}, but config.json ties them. Set tie_word_embeddings to false.",
            head_matrix.file->path().string(), head.name, embedding.name);
      }
    }
  }

  FileLayout layout_;
  std::vector<FileMatrix> matrices_;  ///< One for each tensor of the layout.
  BlockStream stream_;
};

}  // namespace

std::unique_ptr<WeightSource> open_weights(const std::filesystem::path& folder,
                                           const ModelConfig& config,
                                           const std::filesystem::path& adapter) {
  auto weights = std::make_unique<StoredWeights>(folder, config);
  if (adapter.empty()) return weights;
  auto factors = std::make_unique<StoredAdapter>(adapter, config);
  return config.lora ? with_stored_factors(config, std::move(weights), std::move(factors))
                     : merged_weights(std::move(weights), std::move(factors));
}

}  // namespace tiercel
