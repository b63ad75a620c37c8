#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>

#include "tiercel/core/error.h"
#include "tiercel/core/range.h"
#include "tiercel/data/goldfish.h"

namespace tiercel {

/// cuDNN takes no other rows.
inline constexpr int64_t kRowLengthMultiple = 128;

enum class Side : uint8_t { training, held_out };

struct BatchOptions {
  int64_t row_length = 0;
  int64_t batch_rows = 0;
  int64_t vocabulary = 0;  ///< A token file with an id at or above this is refused.
  /// With `steps`, the data starts again as often as needed. Without, training ends after
  /// `epochs` passes, and the last step is filled up with empty rows.
  std::optional<int64_t> steps;
  double epochs = 1;
  bool shuffle = true;
  uint64_t seed = 0;
  /// The share of the records, chosen by `seed`, that is on the held-out side. A text longer than
  /// both that share of all tokens and a row has that share of itself there, from its end.
  double holdout = 0;
  Side side = Side::training;
  bool mix = true;  ///< Repeats parts of the file until their rows follow their weights.
  bool allow_truncation = false;     ///< Even if that loses many targets.
  std::optional<Goldfish> goldfish;  ///< A row in which it drops every target is left out.
  /// The user gave no row length, and so has agreed to no truncation at all.
  bool length_is_default = false;
};

/// The options that give each record of `side` once, in order and with all its targets, as for
/// an evaluation.
BatchOptions one_pass(BatchOptions options, Side side);

/// 1024, or what the longest record that is not split needs, up to the model's limit. The path
/// may be empty while there is no token file yet.
int64_t default_row_length(const std::filesystem::path& token_file, int64_t max_positions);

/// Rows laid end to end, one value a token in each span. Padding has id 0, position 0, no target.
struct RowBuffers {
  std::span<int32_t> ids;
  std::span<int32_t> positions;  ///< From 0 in each document and each row.
  std::span<int32_t> targets;    ///< The document's next id, if a target and in this row; or -1.
};

struct TokenCounts {
  int64_t tokens = 0;  ///< Without padding.
  int64_t targets = 0;
  int64_t goldfish_dropped = 0;  ///< Tokens that would be targets too, but for that mask.
};

/// The rows of every step, as a pure function of the token file and the options. Every step has
/// at least one target. Resident memory stays small however large the file is.
class Batches {
 public:
  virtual ~Batches() = default;

  virtual int64_t steps() const = 0;
  /// Of a whole step, counted from 0.
  virtual TokenCounts count(int64_t step) const = 0;
  /// Writes some rows of a step, and reads no others.
  virtual void fill(int64_t step, Range rows, const RowBuffers& buffers) const = 0;
  /// A hash of the file's ids, targets and weights. It covers neither names nor the options.
  virtual uint64_t fingerprint() const = 0;
};

/// Packs a token file's documents into rows. Throws a UserError if it is damaged, has no target,
/// or loses more to truncation than the user has agreed to.
std::unique_ptr<Batches> open_batches(const std::filesystem::path& token_file,
                                      const BatchOptions& options, const Warn& warn);

}  // namespace tiercel
