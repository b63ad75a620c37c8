#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include "tiercel/data/batches.h"
#include "tiercel/data/packing.h"
#include "tiercel/data/selection.h"
#include "tiercel/data/token_file.h"

namespace tiercel {

/// What one pass over some records comes to, at a row length.
struct DataCounts {
  int64_t records = 0;
  int64_t tokens = 0;        ///< That are left after truncating and dropping.
  int64_t targets = 0;       ///< In the rows.
  int64_t truncated = 0;     ///< Records that are longer than a row, and may not be split.
  int64_t dropped = 0;       ///< Records that have no target, or none left.
  int64_t lost_targets = 0;  ///< To truncation.
  int64_t longest = 0;       ///< Record, in tokens.
  int64_t rows = 0;
  int64_t goldfish_dropped = 0;  ///< Of `targets`.
  int64_t emptied_rows = 0;      ///< Not among `rows`, since goldfish drops all their targets.
  /// Entry i counts the records of more than 2^(i-1) tokens and at most 2^i.
  std::array<int64_t, 64> lengths{};
  /// The first in the file that loses targets, and how many.
  std::optional<Document> first_cut;
  int64_t first_cut_targets = 0;
};

/// The rows of one part of a token file. Documents are packed a group at a time, and only each
/// group's first row is remembered. A row is found by packing its group again, so memory does not
/// grow with the number of rows. Not for several threads at once.
class PackedPart {
 public:
  /// Adds the part's counts to `counts`. With goldfish, that reads all its tokens.
  PackedPart(const TokenFile& file, Range documents, const BatchOptions& options,
             DataCounts& counts);

  int64_t rows() const { return rows_ - std::ssize(emptied_before_); }
  /// The tokens in a row, from its first column on and without gaps.
  std::vector<RowPiece> pieces(int64_t row);

 private:
  int64_t choose_group_runs() const;
  std::vector<Document> documents_of(int64_t group) const;
  Packing pack(const std::vector<Document>& documents) const;
  void count(const Document& document, DataCounts& counts) const;
  void count_goldfish(const Packing& packing, DataCounts& counts);

  const TokenFile& file_;
  Range documents_;
  BatchOptions options_;
  Selection selection_;
  int64_t runs_;
  int64_t group_runs_;
  std::vector<int64_t> first_rows_;      ///< By group.
  int64_t rows_ = 0;                     ///< With the emptied ones, as are `first_rows_`.
  std::vector<int64_t> emptied_before_;  ///< For each emptied row, the next that is left.

  int64_t packed_group_ = -1;
  std::optional<Packing> packed_;
};

/// Every part of a token file, or all of it as one part where the options do not mix.
struct PackedFile {
  PackedFile(const std::filesystem::path& path, const BatchOptions& options);

  TokenFile file;
  DataCounts counts;
  std::vector<PackedPart> parts;
  /// By part. Each gives all its rows, and as many again as its weight asks for.
  std::vector<int64_t> epoch_rows;
};

/// What truncation leaves of a document. Empty, at its start, if none of that is a target.
Range kept_tokens(const Document& document, int64_t row_length);

/// The targets among `tokens`, which are of one document.
int64_t count_targets(const TokenFile& file, Range tokens);

TokenCounts count_piece(const TokenFile& file, const RowPiece& piece,
                        const std::optional<Goldfish>& goldfish);

/// Each label is its token's id, or -1 if that is no target. Returns how many goldfish dropped.
int64_t read_piece(const TokenFile& file, const RowPiece& piece,
                   const std::optional<Goldfish>& goldfish, std::span<int32_t> ids,
                   std::span<int32_t> labels);

}  // namespace tiercel
