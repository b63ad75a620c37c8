#include "tiercel/data/packed_part.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "tiercel/core/interruption.h"
#include "tiercel/data/permutation.h"

namespace tiercel {
namespace {

/// Documents are drawn into groups in runs of this many, each run with one read.
constexpr int64_t kRunDocuments = 8;
/// A group's last row is partly empty, so a group should fill many.
constexpr double kGroupRows = 64;
constexpr double kFewestGroupRuns = 128;
constexpr double kMostGroupRuns = 1024;
constexpr double kMostEpochRows = 0x1p46;

}  // namespace

int64_t count_targets(const TokenFile& file, Range tokens) {
  return count_piece(file, {tokens, tokens.begin}, std::nullopt).targets;
}

TokenCounts count_piece(const TokenFile& file, const RowPiece& piece,
                        const std::optional<Goldfish>& goldfish) {
  if (file.header().longest_whole == 0 && !goldfish) return {piece.size(), piece.size() - 1};
  std::vector<int32_t> ids(piece.size());
  std::vector<int32_t> labels(piece.size());
  const int64_t dropped = read_piece(file, piece, goldfish, ids, labels);
  return {piece.size(),
          std::count_if(labels.begin(), labels.end(), [](int32_t label) { return label >= 0; }),
          dropped};
}

int64_t read_piece(const TokenFile& file, const RowPiece& piece,
                   const std::optional<Goldfish>& goldfish, std::span<int32_t> ids,
                   std::span<int32_t> labels) {
  if (piece.empty()) return 0;
  file.read_tokens(piece.begin, ids, labels);
  labels.front() = -1;
  if (!goldfish) return 0;
  const int64_t lead = std::min(goldfish->context, piece.begin - piece.document_begin);
  if (lead == 0) return drop_targets(*goldfish, ids, labels);
  std::vector<int32_t> with_context(lead + piece.size());
  file.read_tokens(piece.begin - lead, with_context);
  return drop_targets(*goldfish, with_context, labels);
}

PackedPart::PackedPart(const TokenFile& file, Range documents, const BatchOptions& options,
                       DataCounts& counts)
    : file_(file),
      documents_(documents),
      options_(options),
      selection_(file, options),
      runs_(ceil_div(documents.size(), kRunDocuments)),
      group_runs_(choose_group_runs()) {
  for (int64_t group = 0; group < ceil_div(runs_, group_runs_); ++group) {
    check_interruption();
    const std::vector<Document> members = documents_of(group);
    for (const Document& document : members) count(document, counts);
    const Packing packing = pack(members);
    counts.targets += packing.followers();
    if (options.goldfish) count_goldfish(packing, counts);
    first_rows_.push_back(rows_);
    rows_ += packing.rows();
  }
  counts.rows += rows();
}

int64_t PackedPart::choose_group_runs() const {
  if (documents_.empty()) return 1;
  const int64_t tokens =
      file_.document(documents_.end - 1).tokens.end - file_.document(documents_.begin).tokens.begin;
  const double run_tokens = static_cast<double>(tokens + 1) / (runs_ + 1);
  const double wanted = kGroupRows * options_.row_length / run_tokens;
  return std::llround(std::clamp(wanted, kFewestGroupRuns, kMostGroupRuns));
}

std::vector<Document> PackedPart::documents_of(int64_t group) const {
  std::vector<Document> selected;
  std::vector<Document> read;
  const Range places = Range{group, group + 1}.scaled(group_runs_).intersect({0, runs_});
  for (int64_t place = places.begin; place < places.end; ++place) {
    const int64_t run = options_.shuffle ? permuted(place, runs_, options_.seed) : place;
    const Range indices =
        Range{run, run + 1}.scaled(kRunDocuments).shifted(documents_.begin).intersect(documents_);
    read.clear();
    file_.read_documents(indices, read);
    for (Document& document : read) {
      if (selection_.narrow(document)) selected.push_back(document);
    }
  }
  return selected;
}

Range kept_tokens(const Document& document, int64_t row_length) {
  Range tokens = document.tokens;
  if (document.whole) tokens.end = std::min(tokens.end, tokens.begin + row_length);
  if (document.first_target >= tokens.size()) tokens.end = tokens.begin;
  return tokens;
}

Packing PackedPart::pack(const std::vector<Document>& documents) const {
  std::vector<Range> kept;
  kept.reserve(documents.size());
  for (const Document& document : documents)
    kept.push_back(kept_tokens(document, options_.row_length));
  return options_.shuffle ? Packing::best_fit(kept, options_.row_length)
                          : Packing::in_order(kept, options_.row_length);
}

void PackedPart::count(const Document& document, DataCounts& counts) const {
  const int64_t size = document.tokens.size();
  const Range kept = kept_tokens(document, options_.row_length);
  counts.records += document.continues_record ? 0 : 1;
  ++counts.lengths[std::bit_width(static_cast<uint64_t>(std::max<int64_t>(size - 1, 0)))];
  counts.longest = std::max(counts.longest, size);
  counts.tokens += kept.size();
  counts.dropped += kept.empty() ? 1 : 0;
  if (!document.whole || document.targets == 0) return;

  int64_t targets = document.targets;
  if (kept.size() < size) {
    targets = kept.empty() ? 0 : count_targets(file_, kept);
    ++counts.truncated;
    counts.lost_targets += document.targets - targets;
  }
  if (targets < document.targets &&
      (!counts.first_cut || document.tokens.begin < counts.first_cut->tokens.begin)) {
    counts.first_cut = document;
    counts.first_cut_targets = document.targets - targets;
  }
  // The packing's count takes every token but the first for a target.
  if (!kept.empty()) counts.targets -= kept.size() - 1 - targets;
}

void PackedPart::count_goldfish(const Packing& packing, DataCounts& counts) {
  for (int64_t row = 0; row < packing.rows(); ++row) {
    int64_t tokens = 0;
    int64_t kept = 0;
    for (const RowPiece& piece : packing.pieces(row)) {
      const TokenCounts in_piece = count_piece(file_, piece, options_.goldfish);
      tokens += in_piece.tokens;
      kept += in_piece.targets;
      counts.goldfish_dropped += in_piece.goldfish_dropped;
    }
    if (kept > 0) continue;
    emptied_before_.push_back(rows() + row);
    counts.tokens -= tokens;
    ++counts.emptied_rows;
  }
}

std::vector<RowPiece> PackedPart::pieces(int64_t row) {
  row += std::upper_bound(emptied_before_.begin(), emptied_before_.end(), row) -
         emptied_before_.begin();
  const int64_t group =
      std::upper_bound(first_rows_.begin(), first_rows_.end(), row) - first_rows_.begin() - 1;
  if (group != packed_group_) {
    packed_ = pack(documents_of(group));
    packed_group_ = group;
  }
  return packed_->pieces(row - first_rows_[group]);
}

PackedFile::PackedFile(const std::filesystem::path& path, const BatchOptions& options)
    : file(path) {
  if (options.row_length < kShortestPiece) {
    throw UserError("--seq-len {} leaves no token to predict. Give 2 or more.", options.row_length);
  }
  const std::vector<PartEntry> entries =
      options.mix ? file.parts() : std::vector<PartEntry>{{file.header().documents}};
  double rows_per_weight = 0;
  int64_t begin = 0;
  for (const PartEntry& entry : entries) {
    parts.emplace_back(file, Range{begin, entry.end}, options, counts);
    rows_per_weight = std::max(rows_per_weight, parts.back().rows() / entry.weight);
    begin = entry.end;
  }
  for (size_t part = 0; part < parts.size(); ++part) {
    const double rows = rows_per_weight * entries[part].weight;
    if (rows > kMostEpochRows) throw UserError("the weights of --mix are too far apart.");
    epoch_rows.push_back(parts[part].rows() > 0 ? std::llround(rows) : 0);
  }
}

}  // namespace tiercel
