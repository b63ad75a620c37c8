#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <utility>

#include "tiercel/model/selection_bias.h"
#include "tiercel/model/weights/adapted_weights.h"
#include "tiercel/model/weights/inventory.h"
#include "tiercel/model/weights/weights.h"

namespace tiercel {
namespace {

class StoredWeights final : public WeightSource {
 public:
  StoredWeights(const std::filesystem::path& folder, const ModelConfig& config) {
    const std::vector<TensorSpec> tensors = tensors_of(config);
    Inventory inventory(folder, config);
    layout_ = FileLayout(tensors, inventory.names().one_by_one);
    // A tied matrix may be stored under either of its names, or under both.
    const StoredTensor head{fmt::format("{}.weight", config.head.module), layout_[0].shape};
    const bool head_only =
        config.tied_embeddings && !inventory.has(layout_[0].name) && inventory.has(head.name);
    std::map<DType, int64_t> counts;
    matrices_.reserve(layout_.size());
    for (size_t index = 0; index < layout_.size(); ++index) {
      const StoredTensor tensor = index == 0 && head_only ? head : layout_[index];
      matrices_.push_back(inventory.take(tensor));
      counts[matrices_.back().dtype] += tensor.size();
    }
    dtype_ =
        std::ranges::max_element(counts, {}, [](const auto& count) { return count.second; })->first;
    if (inventory.has(head.name)) check_tied(inventory.take(head), head);
    carried_ = inventory.take_rest(wide_vectors(tensors));
  }

  void read(const TensorBlock& block, std::span<float> values) override {
    for (const StoredPlace& place : layout_.locate(block)) {
      const FileMatrix& matrix = matrices_[place.index];
      if (!stream_.read(matrix, place.parts, values.first(place.size()))) {
        refuse_not_finite(matrix, layout_[place.index]);
      }
      values = values.subspan(place.size());
    }
  }

  DType dtype() const override { return dtype_; }
  std::shared_ptr<const CarriedTensors> carried() const override { return carried_; }

 private:
  std::set<std::string> wide_vectors(std::span<const TensorSpec> tensors) const {
    std::set<std::string> names;
    for (const TensorSpec& tensor : tensors) {
      if (!tensor.is_vector && tensor.adaptation != Adaptation::low_rank_if_named) continue;
      if (dtype_ == DType::f32 && tensor.id.role != kSelectionBias) continue;
      for (const StoredPlace& place : layout_.locate(tensor.whole())) {
        if (matrices_[place.index].dtype == DType::f32) names.insert(layout_[place.index].name);
      }
    }
    return names;
  }

  [[noreturn]] static void refuse_not_finite(const FileMatrix& matrix, const StoredTensor& tensor) {
    throw UserError("{}: tensor {} holds a NaN or an infinity. Use an undamaged checkpoint.",
                    matrix.file->path().string(), tensor.name);
  }

  void read_finite(const FileMatrix& matrix, const StoredTensor& tensor,
                   std::span<const StoredBlock> parts, std::span<float> values) {
    if (!stream_.read(matrix, parts, values)) refuse_not_finite(matrix, tensor);
  }

  void check_tied(FileMatrix head_matrix, const StoredTensor& head) {
    constexpr int64_t kRunValues = 16384;
    const StoredTensor embedding = layout_[0];
    FileMatrix embedding_matrix = matrices_.front();
    embedding_matrix.cols = head_matrix.cols = head.size();  // Compared as one long row.
    std::vector<float> embedding_values;
    std::vector<float> head_values;
    for (int64_t first = 0; first < head.size(); first += kRunValues) {
      const StoredBlock run{.rows = {0, 1},
                            .cols = {first, std::min(head.size(), first + kRunValues)}};
      embedding_values.resize(run.cols.size());
      head_values.resize(run.cols.size());
      read_finite(embedding_matrix, embedding, std::array{run}, embedding_values);
      read_finite(head_matrix, head, std::array{run}, head_values);
      if (embedding_values != head_values) {
        throw UserError(
            "{}: {} differs from {}, but config.json ties them. Set tie_word_embeddings to false.",
            head_matrix.file->path().string(), head.name, embedding.name);
      }
    }
  }

  FileLayout layout_;
  std::vector<FileMatrix> matrices_;  ///< One for each tensor of the layout.
  DType dtype_ = DType::f32;
  std::shared_ptr<const CarriedTensors> carried_;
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
