#include "tiercel/data/truncation.h"

#include <nlohmann/json.hpp>

namespace tiercel {
namespace {

/// "record 7 (chats.jsonl, line 9)". A token file that a C++ program wrote may name no files.
std::string name_record(const TokenFile& file, const Document& document) {
  using Json = nlohmann::json;
  std::string record = fmt::format("record {}", document.record + 1);
  const Json notes = Json::parse(file.notes(), nullptr, false);
  const Json::json_pointer name(fmt::format("/files/{}", document.file));
  if (!notes.contains(name) || !notes[name].is_string()) return record;
  return fmt::format("{} ({}{})", record, notes[name].get<std::string>(),
                     document.line > 0 ? fmt::format(", line {}", document.line) : "");
}

}  // namespace

bool needs_consent_to_truncate(const DataCounts& counts, const BatchOptions& options) {
  const double share = options.length_is_default ? 0 : kLostShareWithoutAsking;
  return counts.lost_targets > share * (counts.targets + counts.lost_targets);
}

std::string describe_truncation(const DataCounts& counts, int64_t row_length) {
  return fmt::format(
      "rows of {} tokens truncate {} of {} records, which loses {} of {} target tokens", row_length,
      counts.truncated, counts.records, counts.lost_targets, counts.targets + counts.lost_targets);
}

void check_truncation(const PackedFile& packed, const BatchOptions& options) {
  const DataCounts& counts = packed.counts;
  const bool leaves_some = counts.rows > 0;
  if (!counts.first_cut || !needs_consent_to_truncate(counts, options)) return;
  if (options.allow_truncation && leaves_some) return;
  const std::string remedy = options.length_is_default
                                 ? "This model takes no longer rows. Choose one that does"
                                 : fmt::format("Give --seq-len {} if the model allows it",
                                               packed.file.header().longest_whole);
  throw UserError(
      "{}. The first is {}: it has {} tokens, and would lose the last {} of its {} targets. {}, "
      "{}.",
      describe_truncation(counts, options.row_length), name_record(packed.file, *counts.first_cut),
      counts.first_cut->tokens.size(), counts.first_cut_targets, counts.first_cut->targets, remedy,
      leaves_some ? "shorten the records, or accept the loss with --allow-truncation"
                  : "or shorten the records");
}

}  // namespace tiercel
