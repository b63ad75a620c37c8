#include "tiercel/model/weights/adapted_weights.h"

#include <algorithm>
#include <array>
#include <utility>

#include "tiercel/model/ends.h"
#include "tiercel/model/lora.h"

namespace tiercel {
namespace {

/// Of each factor at a time. With two block streams, that stays within kWeightStreamBytes.
constexpr int64_t kFactorValues = int64_t{32} * 1024;
/// As many sums as stay in registers.
constexpr int64_t kRunValues = 32;
static_assert(kFactorValues >= kRunValues * kMostLoraRank);

/// row += scale · b · a, where `a` has a row of that length for each value of `b`, and may be read
/// a run beyond its end. A value's sum is the same wherever it lies in the row.
void add_product(std::span<const float> b, const float* a, float scale, std::span<float> row) {
  const int64_t cols = std::ssize(row);
  for (int64_t first = 0; first < cols; first += kRunValues) {
    std::array<float, kRunValues> sums{};
    const float* run = a + first;
    for (const float factor : b) {
#pragma GCC unroll 32
      for (int64_t i = 0; i < kRunValues; ++i) sums[i] += factor * run[i];
      run += cols;
    }
    const int64_t count = std::min(kRunValues, cols - first);
    for (int64_t i = 0; i < count; ++i) row[first + i] += scale * sums[i];
  }
}

/// Overwrites those rows of a block of the model's that the adapter has its own for.
void replace_token_rows(StoredAdapter& adapter, const TensorBlock& block, std::span<float> values) {
  const auto ids = trained_tokens_of(adapter.config(), block.tensor);
  const TensorId rows{.role = block.tensor.role, .factor = Factor::token_rows};
  const int64_t width = block.cols.size();
  for (int64_t row = 0; row < std::ssize(ids); ++row) {
    if (!block.rows.contains(ids[row])) continue;
    adapter.read({rows, {row, row + 1}, block.cols},
                 values.subspan((ids[row] - block.rows.begin) * width, width));
  }
}

class MergedWeights final : public WeightSource {
 public:
  MergedWeights(std::unique_ptr<WeightSource> base, std::unique_ptr<StoredAdapter> adapter)
      : base_(std::move(base)),
        adapter_(std::move(adapter)),
        matrices_(adaptable_matrices_of(adapter_->config())) {}

  void read(const TensorBlock& block, std::span<float> values) override {
    base_->read(block, values);
    replace_token_rows(*adapter_, block, values);
    if (!is_adapted(adapter_->config(), block.tensor)) return;
    const TensorSpec& matrix = matrices_[block.tensor];
    const int64_t outputs = matrix.shape.rows / std::max<int64_t>(matrix.experts, 1);
    for (int64_t expert = block.rows.begin / outputs; expert * outputs < block.rows.end; ++expert) {
      const Range rows = block.rows.intersect(Range{expert, expert + 1}.scaled(outputs));
      add_factors({block.tensor, rows, block.cols}, expert,
                  values.subspan((rows.begin - block.rows.begin) * block.cols.size()));
    }
  }

  DType dtype() const override { return base_->dtype(); }
  std::shared_ptr<const CarriedTensors> carried() const override { return base_->carried(); }

 private:
  /// To a block that lies within one expert's rows. Any other matrix counts as expert 0.
  void add_factors(const TensorBlock& block, int64_t expert, std::span<float> values) {
    const LoraConfig& lora = adapter_->config().lora;
    const int64_t rank = lora.rank;
    const TensorId a = factor_of(matrices_[block.tensor], Factor::a, rank).id;
    const TensorId b = factor_of(matrices_[block.tensor], Factor::b, rank).id;
    const int64_t piece = kFactorValues / rank;
    for (int64_t col = block.cols.begin; col < block.cols.end; col += piece) {
      const Range cols = block.cols.intersect({col, col + piece});
      adapter_->read({a, Range{expert, expert + 1}.scaled(rank), cols},
                     std::span(a_).first(rank * cols.size()));
      for (int64_t row = block.rows.begin; row < block.rows.end; row += piece) {
        const Range rows = block.rows.intersect({row, row + piece});
        adapter_->read({b, rows, {0, rank}}, std::span(b_).first(rows.size() * rank));
        const int64_t corner =
            (row - block.rows.begin) * block.cols.size() + col - block.cols.begin;
        for (int64_t i = 0; i < rows.size(); ++i) {
          add_product(std::span(b_).subspan(i * rank, rank), a_.data(), lora.scale(),
                      values.subspan(corner + i * block.cols.size(), cols.size()));
        }
      }
    }
  }

  std::unique_ptr<WeightSource> base_;
  std::unique_ptr<StoredAdapter> adapter_;
  TensorIndex matrices_;
  std::vector<float> a_ = std::vector<float>(kFactorValues + kRunValues);
  std::vector<float> b_ = std::vector<float>(kFactorValues);
};

class WeightsWithFactors final : public WeightSource {
 public:
  WeightsWithFactors(ModelConfig config, std::unique_ptr<WeightSource> base,
                     std::unique_ptr<WeightSource> factors, StoredAdapter* stored)
      : config_(std::move(config)),
        base_(std::move(base)),
        factors_(std::move(factors)),
        stored_(stored) {}

  void read(const TensorBlock& block, std::span<float> values) override {
    if (block.tensor.factor == Factor::token_rows) return read_token_rows(block, values);
    (block.tensor.factor == Factor::none ? base_ : factors_)->read(block, values);
  }

  /// Of what is trained and saved.
  DType dtype() const override { return factors_->dtype(); }

 private:
  /// A row that no stored adapter has yet starts as the model's own.
  void read_token_rows(const TensorBlock& block, std::span<float> values) {
    const auto ids = trained_tokens_of(config_, block.tensor);
    const int64_t width = block.cols.size();
    for (const int64_t id : ids.subspan(block.rows.begin, block.rows.size())) {
      const TensorBlock row{{block.tensor.role}, {id, id + 1}, block.cols};
      base_->read(row, values.first(width));
      if (stored_ != nullptr) replace_token_rows(*stored_, row, values.first(width));
      values = values.subspan(width);
    }
  }

  ModelConfig config_;
  std::unique_ptr<WeightSource> base_;
  std::unique_ptr<WeightSource> factors_;
  StoredAdapter* stored_;  ///< `factors_` itself, or null if those are new.
};

}  // namespace

std::unique_ptr<WeightSource> merged_weights(std::unique_ptr<WeightSource> base,
                                             std::unique_ptr<StoredAdapter> adapter) {
  return std::make_unique<MergedWeights>(std::move(base), std::move(adapter));
}

std::unique_ptr<WeightSource> with_stored_factors(const ModelConfig& config,
                                                  std::unique_ptr<WeightSource> base,
                                                  std::unique_ptr<StoredAdapter> adapter) {
  StoredAdapter* stored = adapter.get();
  return std::make_unique<WeightsWithFactors>(config, std::move(base), std::move(adapter), stored);
}

std::unique_ptr<WeightSource> with_new_factors(const ModelConfig& config,
                                               std::unique_ptr<WeightSource> base, uint64_t seed) {
  return std::make_unique<WeightsWithFactors>(config, std::move(base), random_weights(config, seed),
                                              nullptr);
}

}  // namespace tiercel
