#include "tiercel/audit/scoring.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "tiercel/core/hash.h"
#include "tiercel/data/packed_part.h"
#include "tiercel/engine/evaluation.h"

namespace tiercel {
namespace {

/// Min-K% (Shi et al., 2023), with K = 20.
constexpr int64_t kTargetsPerLowest = 5;

/// The rows of some sets, one set after the other, with one row in each step.
class AuditRows final : public Batches {
 public:
  explicit AuditRows(std::span<const SetToScore> sets) : sets_(sets) {
    for (const SetToScore& each : sets) rows_ += each.set.packing().rows();
  }

  int64_t steps() const override { return rows_; }

  TokenCounts count(int64_t step) const override {
    TokenCounts counts;
    for_each_piece(step, [&](const SetToScore& owner, Range piece, int64_t /*column*/) {
      counts.tokens += piece.size();
      counts.targets += count_targets(owner.set.file(), piece);
    });
    return counts;
  }

  void fill(int64_t step, Range /*rows*/, const RowBuffers& buffers) const override {
    std::ranges::fill(buffers.ids, 0);
    std::ranges::fill(buffers.positions, 0);
    std::ranges::fill(buffers.targets, -1);
    for_each_piece(step, [&](const SetToScore& owner, Range piece, int64_t column) {
      const TokenRun run = owner.set.read(piece);
      std::ranges::copy(run.ids, buffers.ids.begin() + column);
      std::copy(run.labels.begin() + 1, run.labels.end(), buffers.targets.begin() + column);
      std::iota(&buffers.positions[column], &buffers.positions[column] + piece.size(), 0);
    });
  }

  uint64_t fingerprint() const override {
    uint64_t hash = 0;
    for (const SetToScore& each : sets_)
      hash = mix_bits(hash, each.set.file().header().fingerprint);
    return hash;
  }

  /// A row past the last has none.
  void for_each_piece(int64_t row,
                      const std::function<void(const SetToScore&, Range, int64_t)>& visit) const {
    for (const SetToScore& each : sets_) {
      const Packing& packing = each.set.packing();
      if (row >= packing.rows()) {
        row -= packing.rows();
        continue;
      }
      int64_t column = 0;
      for (const Range piece : packing.pieces(row)) {
        visit(each, piece, std::exchange(column, column + piece.size()));
      }
      return;
    }
  }

 private:
  std::span<const SetToScore> sets_;
  int64_t rows_ = 0;
};

void add_likelihoods(std::vector<double> log_probabilities, RecordScore& score) {
  const auto first = log_probabilities.begin();
  const int64_t count = std::ssize(log_probabilities);
  if (count == 0) return;
  score.loss_sum -= std::accumulate(first, first + count, 0.0);
  score.targets += count;
  const int64_t lowest = std::max<int64_t>(count / kTargetsPerLowest, 1);
  std::nth_element(first, first + lowest - 1, first + count);
  score.lowest_sum += std::accumulate(first, first + lowest, 0.0);
  score.lowest_count += lowest;
}

/// The scores of `piece` start at `first_slot`, and each slot has that of the token after it.
void add_piece(const SetToScore& owner, Range piece, const RowScores& given, int64_t first_slot) {
  const RecordSet& set = owner.set;
  const int64_t place = set.owner_of(piece);
  const Record& record = set.records()[place];
  RecordScore& score = owner.scores[place];
  const bool tests_suffix = record.is_judged() && piece == set.window_of(record);
  const std::vector<int32_t> labels = set.read(piece).labels;

  std::vector<double> log_probabilities;
  Range span = Range{}.shifted(piece.begin + 1);
  for (int64_t i = 1; i < piece.size(); ++i) {
    const int64_t slot = first_slot + i - 1;
    if (labels[i] >= 0) log_probabilities.push_back(given.log_probability(slot));
    ++span.end;
    if (!set.is_reproducible(labels[i]) || !given.is_likeliest(slot)) span.begin = span.end;
    if (std::pair(span.size(), -span.begin) > std::pair(score.span.size(), -score.span.begin)) {
      score.span = span;
    }
    if (tests_suffix && span.end == record.suffix.end) {
      score.extracted = span.begin <= record.suffix.begin;
    }
  }
  if (set.is_cut_as_in_training(record, piece)) {
    add_likelihoods(std::move(log_probabilities), score);
  }
}

}  // namespace

double score_records(const InferenceOptions& options, const InferenceSite& site,
                     std::span<const SetToScore> sets) {
  const AuditRows rows(sets);
  const ScoreSink sink = [&](const RowScores& given) {
    rows.for_each_piece(given.row(), [&](const SetToScore& owner, Range piece, int64_t column) {
      add_piece(owner, piece, given, column);
    });
  };
  const int64_t row_length = sets.front().set.options().rows.row_length;
  return score_rows(options, site, row_length, rows, sink).seconds;
}

}  // namespace tiercel
