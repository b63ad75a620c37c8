#include <algorithm>

#include "tiercel/core/error.h"
#include "tiercel/data/token_file.h"

namespace tiercel {
namespace {

constexpr int64_t kBufferTokens = 1 << 16;
constexpr int64_t kBufferEntries = 1 << 13;
constexpr int64_t kEntryBytes = sizeof(DocumentEntry);

}  // namespace

TokenFileWriter::TokenFileWriter(const std::filesystem::path& path)
    : file_(File::create(path)), entries_file_(File::create(path.string() + ".entries")) {
  std::filesystem::remove(entries_file_.path());
}

void TokenFileWriter::append(std::span<const int32_t> ids, std::span<const uint8_t> is_target) {
  TIERCEL_ASSERT(is_target.empty() || is_target.size() == ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    TIERCEL_ASSERT(ids[i] >= 0);
    const bool plain = is_target.empty() || is_target[i] != 0 || tally_.at_document_start();
    add_token(plain ? ids[i] : ids[i] | kContextBit);
  }
}

void TokenFileWriter::add_token(int32_t token) {
  tally_.add_token(token);
  tokens_.push_back(token);
  if (std::ssize(tokens_) == kBufferTokens) flush();
}

void TokenFileWriter::end_document(const DocumentOptions& options) {
  entries_.push_back(
      tally_.end_document(options.file, options.line, options.whole, options.continues_record));
  if (std::ssize(entries_) == kBufferEntries) flush();
}

void TokenFileWriter::append_documents(const TokenFile& source, int32_t first_file,
                                       const Progress& progress) {
  source.walk(
      [&](std::span<const int32_t> tokens) {
        for (const int32_t token : tokens) add_token(token);
      },
      [&](const DocumentEntry& entry, bool continues) {
        end_document({first_file + entry.file, entry.line, entry.first_target != 0, continues});
      },
      progress);
}

void TokenFileWriter::end_part(double weight) {
  TIERCEL_ASSERT(weight > 0 && tally_.at_document_start());
  parts_.push_back({tally_.header().documents, weight});
}

void TokenFileWriter::flush() {
  const TokenFileHeader& header = tally_.header();
  file_.write_at(offset_of_token(header.tokens - std::ssize(tokens_)),
                 as_bytes(std::span(tokens_)));
  entries_file_.write_at((header.documents - std::ssize(entries_)) * kEntryBytes,
                         as_bytes(std::span(entries_)));
  tokens_.clear();
  entries_.clear();
}

TokenFileHeader TokenFileWriter::finish(std::string_view notes) {
  if (parts_.empty()) end_part(1);
  TIERCEL_ASSERT(tally_.at_document_start() && parts_.back().end == tally_.header().documents);
  flush();
  for (const PartEntry& part : parts_) tally_.add_part(part);
  TokenFileHeader header = tally_.header();
  header.notes_bytes = std::ssize(notes);

  for (int64_t first = 0; first < header.documents; first += kBufferEntries) {
    std::vector<std::byte> bytes(std::min(kBufferEntries, header.documents - first) * kEntryBytes);
    entries_file_.read_at(first * kEntryBytes, bytes);
    file_.write_at(offset_of_document(header, first), bytes);
  }
  file_.write_at(offset_of_part(header, 0), as_bytes(std::span(parts_)));
  file_.write_at(offset_of_part(header, header.parts), as_bytes(std::span(notes)));
  file_.write_at(0, as_bytes(std::span(&header, 1)));
  file_.sync();  // Ranks on other hosts read it next.
  return header;
}

}  // namespace tiercel
