#include "tiercel/audit/records.h"

#include <algorithm>
#include <utility>

#include "tiercel/core/hash.h"
#include "tiercel/data/packed_part.h"
#include "tiercel/data/selection.h"

namespace tiercel {
namespace {

constexpr int64_t kRunTokens = 1 << 14;
constexpr int64_t kDocumentsPerRead = 1 << 10;
/// An added window costs a forward pass of its own, so it is only this many suffixes long.
constexpr int64_t kAddedWindowSuffixes = 4;

}  // namespace

RecordSet::RecordSet(const std::filesystem::path& tokens, RecordOptions options,
                     const Progress& progress)
    : options_(std::move(options)), file_(tokens), records_(select(progress)), packing_(pack()) {
  if (file_.header().largest_id >= options_.rows.vocabulary) {
    throw UserError("it has token id {}, and the model only {} tokens. Use its tokenizer.",
                    file_.header().largest_id, options_.rows.vocabulary);
  }
  if (packing_.rows() == 0) {
    throw UserError(
        "it has no token to predict. Give more records, of at least two tokens, and chats in which "
        "the assistant speaks.");
  }
}

std::vector<Record> RecordSet::select(const Progress& progress) const {
  const int64_t count = file_.header().documents;
  const Selection selection(file_, options_.rows);
  std::vector<Record> records;
  records.reserve(count);
  for (int64_t first = 0; first < count; first += kDocumentsPerRead) {
    progress(static_cast<double>(first) / static_cast<double>(count));
    std::vector<Document> documents;
    file_.read_documents({first, std::min(first + kDocumentsPerRead, count)}, documents);
    for (int64_t i = 0; i < std::ssize(documents); ++i) {
      Document& document = documents[i];
      if (!selection.narrow(document)) continue;
      const Range tokens = kept_tokens(document, options_.rows.row_length);
      const bool truncated = document.whole && document.tokens.size() > options_.rows.row_length;
      records.push_back({first + i, tokens, find_suffix(tokens), truncated});
    }
  }
  return records;
}

Range RecordSet::find_suffix(Range tokens) const {
  const int64_t earliest = tokens.begin + options_.start_tokens + 1;
  int64_t in_a_row = 0;
  for (int64_t end = tokens.end; end > earliest;) {
    const int64_t begin = std::max(earliest, end - 2 * options_.suffix_tokens);
    const std::vector<int32_t> labels = read({begin, end}).labels;
    for (; end > begin; --end) {
      in_a_row = is_reproducible(labels[end - 1 - begin]) ? in_a_row + 1 : 0;
      if (in_a_row == options_.suffix_tokens) return Range{0, in_a_row}.shifted(end - 1);
    }
  }
  return {};
}

Packing RecordSet::pack() const {
  std::vector<Range> ranges;
  for (const Record& record : records_) {
    ranges.push_back(record.tokens);
    if (!record.is_judged()) continue;
    const Range window = window_of(record);
    if (!is_cut_as_in_training(record, window)) ranges.push_back(window);
  }
  return Packing::best_fit(ranges, options_.rows.row_length);
}

TokenRun RecordSet::read(Range tokens) const {
  TokenRun run{std::vector<int32_t>(tokens.size()), std::vector<int32_t>(tokens.size())};
  file_.read_tokens(tokens.begin, run.ids, run.labels);
  return run;
}

void RecordSet::read_in_runs(Range tokens,
                             const std::function<void(const TokenRun&)>& visit) const {
  for (int64_t begin = tokens.begin; begin < tokens.end; begin += kRunTokens) {
    visit(read({begin, std::min(begin + kRunTokens, tokens.end)}));
  }
}

uint64_t RecordSet::hash_of(Range tokens) const {
  uint64_t hash = 0;
  read_in_runs(tokens, [&](const TokenRun& run) {
    for (const int32_t id : run.ids) hash = mix_bits(hash, id);
  });
  return hash;
}

bool RecordSet::is_reproducible(int32_t label) const {
  return label >= 0 && std::ranges::count(options_.stop_ids, label) == 0;
}

int64_t RecordSet::owner_of(Range piece) const {
  const auto after = std::ranges::upper_bound(
      records_, piece.begin, {}, [](const Record& record) { return record.tokens.begin; });
  return after - records_.begin() - 1;
}

Range RecordSet::window_of(const Record& record) const {
  const int64_t length = options_.rows.row_length;
  const Range tokens = record.tokens;
  const Range suffix = record.suffix;
  const int64_t cut = tokens.begin + (suffix.end - 1 - tokens.begin) / length * length;
  if (cut == tokens.begin ||
      suffix.begin - cut >= std::min(suffix.size(), length - suffix.size())) {
    return tokens.intersect({cut, cut + length});
  }
  return tokens.intersect(
      {suffix.end - std::min(length, kAddedWindowSuffixes * suffix.size()), suffix.end});
}

bool RecordSet::is_cut_as_in_training(const Record& record, Range piece) const {
  return (piece.begin - record.tokens.begin) % options_.rows.row_length == 0;
}

}  // namespace tiercel
