#include "tiercel/job/untrained_rows.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <span>

#include "tiercel/model/ends.h"
#include "tiercel/model/families/model_config.h"
#include "tiercel/model/weights/weights.h"

namespace tiercel {
namespace {

/// How the data uses a token.
struct TokenUse {
  bool is_read = false;       ///< Another token follows it, which needs its row of the embedding.
  bool is_predicted = false;  ///< It is a target, which needs its row of the head.
};

/// By id.
std::vector<TokenUse> uses_in(const TokenFile& file, int64_t vocabulary, const Progress& progress) {
  constexpr int64_t kRunLength = 4096;
  std::vector<TokenUse> uses(vocabulary);
  std::vector<int32_t> ids(kRunLength);
  std::vector<int32_t> labels(kRunLength);
  int64_t next_report = 0;
  for (int64_t index = 0; index < file.header().documents; ++index) {
    const Range tokens = file.document(index).tokens;
    for (int64_t first = tokens.begin; first < tokens.end; first += kRunLength) {
      const int64_t count = std::min(kRunLength, tokens.end - first);
      file.read_tokens(first, std::span(ids).first(count), std::span(labels).first(count));
      for (int64_t i = 0; i < count; ++i) {
        if (ids[i] >= vocabulary) continue;  // Training refuses these, with their record.
        uses[ids[i]].is_read |= first + i + 1 < tokens.end;
        uses[ids[i]].is_predicted |= first + i > tokens.begin && labels[i] >= 0;
      }
      if (!progress || first < next_report) continue;
      next_report = first + 1024 * kRunLength;
      progress(static_cast<double>(first) / static_cast<double>(file.header().tokens));
    }
  }
  return uses;
}

/// Tells the untrained rows of the embedding or the head. Tokens that never occurred all got the
/// same gradients, so their rows end up alike, or else at zero by weight decay.
class UntrainedRows {
 public:
  UntrainedRows(const ModelConfig& config, WeightSource& weights, TensorId table,
                const std::set<int64_t>& added)
      : weights_(weights), table_(table), zero_(std::min(config.hidden, kComparedColumns)) {
    std::vector<double> lengths;
    for (int64_t sample = 0; sample < kSampledRows; ++sample) {
      lengths.push_back(distance(row(sample * config.vocabulary / kSampledRows), zero_));
    }
    std::ranges::sort(lengths);
    limit_ = kAlikeWithin * lengths[kSampledRows / 2];
    for (const int64_t id : added) {
      if (id < config.vocabulary && std::ssize(peers_) < kMostPeers) peers_[id] = row(id);
    }
  }

  bool contains(int64_t id) const {
    const std::vector<float> own = row(id);
    return distance(own, zero_) < limit_ || std::ranges::any_of(peers_, [&](const auto& peer) {
             return peer.first != id && distance(own, peer.second) < limit_;
           });
  }

 private:
  /// Of a typical row's length. In SmolLM2-135M, ChatML's tokens lie within 0.03 of an unused one.
  /// Tuning it for chat has moved them to 0.12, and an ordinary token has no other within 0.4.
  static constexpr double kAlikeWithin = 0.05;
  static constexpr int64_t kSampledRows = 63;
  // These two keep the memory near 1 MiB.
  static constexpr int64_t kComparedColumns = 256;
  static constexpr int64_t kMostPeers = 1024;

  static double distance(std::span<const float> one, std::span<const float> other) {
    double squares = 0;
    for (size_t i = 0; i < one.size(); ++i) squares += (one[i] - other[i]) * (one[i] - other[i]);
    return std::sqrt(squares);
  }

  std::vector<float> row(int64_t id) const {
    std::vector<float> values(zero_.size());
    weights_.read({table_, {id, id + 1}, {0, std::ssize(values)}}, values);
    return values;
  }

  WeightSource& weights_;
  TensorId table_;
  std::vector<float> zero_;
  double limit_ = 0;
  std::map<int64_t, std::vector<float>> peers_;
};

}  // namespace

std::vector<int64_t> choose_token_rows(const std::filesystem::path& model, bool has_weights,
                                       const std::filesystem::path& tokens,
                                       const AddedTokens& added, const Progress& progress) {
  const ModelConfig config = read_model_config(model);
  const std::vector<TokenUse> uses = uses_in(TokenFile(tokens), config.vocabulary, progress);
  const auto weights = has_weights ? open_weights(model, config) : nullptr;
  std::optional<UntrainedRows> embedding;
  std::optional<UntrainedRows> head;
  if (weights) {
    embedding.emplace(config, *weights, token_table(), added.all);
    head.emplace(config, *weights, head_table(config), added.all);
  }
  std::vector<int64_t> chosen;
  for (const int64_t id : added.all) {
    if (id >= config.vocabulary) break;
    const auto needs = [&](const std::optional<UntrainedRows>& untrained) {
      return added.new_to_model.contains(id) || (untrained && untrained->contains(id));
    };
    // Looking the padding token up gives its row no gradient.
    if ((uses[id].is_read && id != config.padding_token && needs(embedding)) ||
        (uses[id].is_predicted && needs(head))) {
      chosen.push_back(id);
    }
  }
  return chosen;
}

}  // namespace tiercel
