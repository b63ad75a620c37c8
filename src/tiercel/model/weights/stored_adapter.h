#pragma once

#include "tiercel/model/weights/block_stream.h"
#include "tiercel/model/weights/stored_factors.h"
#include "tiercel/model/weights/weights.h"

namespace tiercel {

/// The factors in a folder that peft or Tiercel saved, read block by block.
class StoredAdapter final : public WeightSource {
 public:
  /// Throws a UserError unless the folder holds LoRA that fits `model`.
  StoredAdapter(const std::filesystem::path& folder, ModelConfig model);

  /// The model, with the adapter's settings and targets as its `lora`.
  const ModelConfig& config() const { return config_; }

  void read(const TensorBlock& block, std::span<float> values) override;
  DType dtype() const override { return matrices_.front().dtype; }

 private:
  void read_stored(const TensorBlock& block, std::span<float> values);
  void read_a(const FactorPart& part, const TensorBlock& block, std::span<float> values);
  void read_b(const FactorPart& part, const TensorBlock& block, std::span<float> values);

  ModelConfig config_;
  std::map<TensorId, std::vector<FactorPart>> parts_;
  FileLayout layout_;
  std::vector<FileMatrix> matrices_;  ///< One for each tensor of the layout.
  BlockStream stream_;
};

}  // namespace tiercel
