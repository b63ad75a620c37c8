#include "tiercel/data/batches.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <numeric>
#include <vector>

#include "tiercel/core/hash.h"
#include "tiercel/data/packed_part.h"
#include "tiercel/data/permutation.h"
#include "tiercel/data/truncation.h"

namespace tiercel {
namespace {

constexpr double kMostRows = 0x1p53;
constexpr int64_t kUsualRowLength = 1024;
constexpr double kRepeatsWorthAWarning = 4;

/// How many of the first `places` go to something that has `share` of every `total`, evenly.
int64_t places_taken(int64_t places, int64_t share, int64_t total) {
  return static_cast<int64_t>(static_cast<__int128>(places) * share / total);
}

/// The rows are the same in every pass over a part, and their order is new. Parts take turns.
class PackedBatches final : public Batches {
 public:
  PackedBatches(const std::filesystem::path& path, const BatchOptions& options, const Warn& warn)
      : options_(options),
        packed_(path, options),
        epoch_rows_(std::reduce(packed_.epoch_rows.begin(), packed_.epoch_rows.end())) {
    if (packed_.file.header().largest_id >= options.vocabulary) {
      throw UserError("the data has token id {}, and the model only {} tokens. Use its tokenizer.",
                      packed_.file.header().largest_id, options.vocabulary);
    }
    refuse_losses();
    if (warn) report(warn);
    run_rows_ = count_run_rows();
  }

  int64_t steps() const override { return ceil_div(run_rows_, options_.batch_rows); }

  TokenCounts count(int64_t step) const override {
    TokenCounts counts;
    for (int64_t row = 0; row < options_.batch_rows; ++row) {
      for (const RowPiece& piece : pieces(step, row)) {
        const TokenCounts in_piece = count_piece(packed_.file, piece, options_.goldfish);
        if (in_piece.targets + in_piece.goldfish_dropped == 0) packed_.file.refuse_as_damaged();
        counts.tokens += in_piece.tokens;
        counts.targets += in_piece.targets;
        counts.goldfish_dropped += in_piece.goldfish_dropped;
      }
    }
    return counts;
  }

  void fill(int64_t step, Range rows, const RowBuffers& buffers) const override {
    const int64_t slots = rows.size() * options_.row_length;
    TIERCEL_ASSERT(std::ssize(buffers.ids) >= slots && std::ssize(buffers.positions) >= slots &&
                   std::ssize(buffers.targets) >= slots);
    std::fill_n(buffers.ids.begin(), slots, 0);
    std::fill_n(buffers.positions.begin(), slots, 0);
    std::fill_n(buffers.targets.begin(), slots, -1);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      int64_t slot = (row - rows.begin) * options_.row_length;
      for (const RowPiece& piece : pieces(step, row)) {
        const auto ids = buffers.ids.subspan(slot, piece.size());
        const auto positions = buffers.positions.subspan(slot, piece.size());
        const auto targets = buffers.targets.subspan(slot, piece.size());
        read_piece(packed_.file, piece, options_.goldfish, ids, targets);
        std::shift_left(targets.begin(), targets.end(), 1);
        targets.back() = -1;
        std::iota(positions.begin(), positions.end(), 0);
        slot += piece.size();
      }
    }
  }

  uint64_t fingerprint() const override { return packed_.file.header().fingerprint; }

 private:
  void refuse_losses() const {
    check_truncation(packed_, options_);
    if (packed_.counts.emptied_rows > 0 &&
        std::find(packed_.epoch_rows.begin(), packed_.epoch_rows.end(), 0) !=
            packed_.epoch_rows.end()) {
      throw UserError(
          "--goldfish leaves no token to predict in {}. Give more varied records, or another "
          "--goldfish-context.",
          epoch_rows_ == 0 ? "the data" : "a source of --mix");
    }
    if (epoch_rows_ == 0 && options_.holdout > 0) {
      throw UserError(
          "--holdout {} leaves no token to predict in the {} data. Give more records, or a file "
          "of its own to --eval-data.",
          options_.holdout, options_.side == Side::held_out ? "held-out" : "training");
    }
    if (epoch_rows_ == 0) {
      throw UserError(
          "the data has no token to predict. Give records of at least two tokens, and chats in "
          "which the assistant speaks.");
    }
    for (size_t part = 0; part < packed_.parts.size(); ++part) {
      if (packed_.parts[part].rows() > 0) continue;
      throw UserError("source {} of --mix has no token to predict. Leave it out.", part + 1);
    }
  }

  void report(const Warn& warn) const {
    const DataCounts& counts = packed_.counts;
    if (counts.truncated > 0) warn(describe_truncation(counts, options_.row_length) + ".");
    if (counts.dropped > 0) {
      warn(fmt::format("skipped {} of {} records, which have no target token{}.", counts.dropped,
                       counts.records, counts.truncated > 0 ? " within a row" : ""));
    }
    if (counts.emptied_rows > 0) {
      warn(fmt::format("skipped {} of {} rows, in which --goldfish drops every target.",
                       counts.emptied_rows, counts.rows + counts.emptied_rows));
    }
    for (size_t part = 0; part < packed_.parts.size(); ++part) {
      const double repeats =
          static_cast<double>(packed_.epoch_rows[part]) / packed_.parts[part].rows();
      if (repeats <= kRepeatsWorthAWarning) continue;
      warn(fmt::format("--mix repeats source {} {:.1f} times in an epoch.", part + 1, repeats));
    }
  }

  int64_t count_run_rows() const {
    // The slack keeps 0.1 epochs of 30 rows from being rounded up to 4.
    const double rows = options_.steps
                            ? static_cast<double>(*options_.steps) * options_.batch_rows
                            : std::max(1.0, std::ceil(options_.epochs * epoch_rows_ - 1e-6));
    if (rows > kMostRows) throw UserError("the run is too long. Give fewer --steps or --epochs.");
    return std::llround(rows);
  }

  std::vector<RowPiece> pieces(int64_t step, int64_t row_in_step) const {
    int64_t place = step * options_.batch_rows + row_in_step;
    if (place >= run_rows_) return {};
    // Each part takes its places evenly, and leaves the rest to the parts after it.
    int64_t total = epoch_rows_;
    for (size_t part = 0;; ++part) {
      const int64_t share = packed_.epoch_rows[part];
      const int64_t taken = places_taken(place, share, total);
      if (places_taken(place + 1, share, total) > taken) return draw(packed_.parts[part], taken);
      place -= taken;
      total -= share;
    }
  }

  std::vector<RowPiece> draw(PackedPart& part, int64_t turn) const {
    int64_t row = turn % part.rows();
    if (options_.shuffle) {
      row = permuted(row, part.rows(), mix_bits(options_.seed, turn / part.rows()));
    }
    const std::lock_guard lock(mutex_);
    return part.pieces(row);
  }

  BatchOptions options_;
  mutable std::mutex mutex_;
  mutable PackedFile packed_;
  int64_t epoch_rows_;
  int64_t run_rows_ = 0;
};

}  // namespace

BatchOptions one_pass(BatchOptions options, Side side) {
  options.steps.reset();
  options.epochs = 1;
  options.shuffle = false;
  options.side = side;
  options.mix = false;
  options.goldfish.reset();
  return options;
}

int64_t default_row_length(const std::filesystem::path& token_file, int64_t max_positions) {
  const int64_t needed = token_file.empty() ? 0 : TokenFile(token_file).header().longest_whole;
  return std::min(std::max(kUsualRowLength, round_up(needed, kRowLengthMultiple)), max_positions);
}

std::unique_ptr<Batches> open_batches(const std::filesystem::path& token_file,
                                      const BatchOptions& options, const Warn& warn) {
  TIERCEL_ASSERT(options.batch_rows > 0 && options.epochs > 0);
  return std::make_unique<PackedBatches>(token_file, options, warn);
}

}  // namespace tiercel
