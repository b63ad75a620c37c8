#include "tiercel/data/token_file.h"

#include <algorithm>
#include <cmath>

#include "tiercel/core/error.h"
#include "tiercel/core/units.h"

namespace tiercel {
namespace {

constexpr int64_t kWalkTokens = 1 << 16;
constexpr int64_t kWalkEntries = 1 << 10;
constexpr int64_t kMostParts = 1 << 16;
constexpr int64_t kMostNotesBytes = 256 * kMiB;

}  // namespace

TokenFile::TokenFile(const std::filesystem::path& path)
    : file_(File::open(path)), size_(file_.size()) {
  const TokenFileHeader known;
  if (size_ < offset_of_token(0)) refuse_as_damaged();
  file_.read_at(0, as_writable_bytes(std::span(&header_, 1)));
  if (header_.magic != known.magic) refuse_as_damaged();
  if (header_.version != known.version) {
    throw UserError(
        "{} is a token file of version {}, and this Tiercel reads {}. Prepare it again.",
        path.string(), header_.version, known.version);
  }
  const Range possible{0, size_};
  if (!possible.contains(header_.tokens) || !possible.contains(header_.documents) ||
      !possible.contains(header_.longest_whole) || !Range{1, kMostParts}.contains(header_.parts) ||
      !Range{0, kMostNotesBytes}.contains(header_.notes_bytes) ||
      offset_of_part(header_, header_.parts) + header_.notes_bytes != size_) {
    refuse_as_damaged();
  }
  read_parts();
}

void TokenFile::read(int64_t offset, std::span<std::byte> bytes) const {
  try {
    file_.read_at(offset, bytes);
  } catch (const RunError&) {
    require_unchanged();
    throw;
  }
  require_unchanged();
}

/// Whatever overwrites a file begins with its header, which holds a hash of all the rest.
void TokenFile::require_unchanged() const {
  TokenFileHeader now;
  if (file_.size() == size_) {
    file_.read_at(0, as_writable_bytes(std::span(&now, 1)));
    if (now == header_) return;
  }
  throw RunError("{} was overwritten while it was in use. Put it back as it was.",
                 file_.path().string());
}

void TokenFile::read_parts() {
  parts_.resize(header_.parts);
  read(offset_of_part(header_, 0), as_writable_bytes(std::span(parts_)));
  int64_t reached = 0;
  for (const PartEntry& part : parts_) {
    if (part.end < reached || !std::isnormal(part.weight) || part.weight < 0) refuse_as_damaged();
    reached = part.end;
  }
  if (reached != header_.documents) refuse_as_damaged();
}

int64_t TokenFile::records() const {
  return header_.documents == 0 ? 0 : document(header_.documents - 1).record + 1;
}

std::string TokenFile::notes() const {
  std::string notes(header_.notes_bytes, '\0');
  read(offset_of_part(header_, header_.parts), as_writable_bytes(std::span(notes)));
  return notes;
}

void TokenFile::read_documents(Range indices, std::vector<Document>& documents) const {
  TIERCEL_ASSERT(indices.begin >= 0 && indices.end <= header_.documents);
  // A document begins where the one before it ends.
  std::vector<DocumentEntry> entries(indices.size() + 1);
  const int64_t implied = indices.begin == 0 ? 1 : 0;
  read(offset_of_document(header_, indices.begin - 1 + implied),
       as_writable_bytes(std::span(entries).subspan(implied)));
  for (int64_t i = 0; i < indices.size(); ++i) {
    const DocumentEntry& entry = entries[i + 1];
    const Range tokens{entries[i].end, entry.end};
    if (tokens.begin < 0 || tokens.end < tokens.begin || tokens.end > header_.tokens ||
        entry.targets < 0 || entry.targets > tokens.size() || entry.first_target < 0 ||
        entry.continuations > indices.begin + i) {
      refuse_as_damaged();
    }
    documents.push_back({tokens, entry.targets, std::max(entry.first_target, 1),
                         entry.first_target != 0, entry.file, entry.line,
                         indices.begin + i - entry.continuations,
                         entry.continuations != entries[i].continuations});
  }
}

Document TokenFile::document(int64_t index) const {
  std::vector<Document> documents;
  read_documents({index, index + 1}, documents);
  return documents.front();
}

void TokenFile::read_tokens(int64_t first_token, std::span<int32_t> ids,
                            std::span<int32_t> labels) const {
  const Range bytes{offset_of_token(first_token), offset_of_token(first_token + std::ssize(ids))};
  TIERCEL_ASSERT(first_token >= 0 && bytes.end <= offset_of_token(header_.tokens));
  TIERCEL_ASSERT(labels.empty() || labels.size() == ids.size());
  if (ids.empty()) return;
  read(bytes.begin, as_writable_bytes(ids));
  for (size_t i = 0; i < labels.size(); ++i) labels[i] = std::max(ids[i], -1);
  for (int32_t& id : ids) {
    id &= ~kContextBit;
    if (id > header_.largest_id) refuse_as_damaged();
  }
}

void TokenFile::walk(const std::function<void(std::span<const int32_t>)>& on_tokens,
                     const std::function<void(const DocumentEntry&, bool)>& on_end,
                     const Progress& progress) const {
  std::vector<int32_t> buffer;
  std::span<const int32_t> unvisited;
  int64_t next_token = 0;
  const auto visit_tokens_before = [&](int64_t end) {
    if (end < next_token || end > header_.tokens) refuse_as_damaged();
    while (next_token < end) {
      if (unvisited.empty()) {
        if (progress) progress(static_cast<double>(next_token) / header_.tokens);
        buffer.resize(std::min(kWalkTokens, header_.tokens - next_token));
        read(offset_of_token(next_token), as_writable_bytes(std::span(buffer)));
        unvisited = buffer;
      }
      const int64_t count = std::min<int64_t>(std::ssize(unvisited), end - next_token);
      on_tokens(unvisited.first(count));
      unvisited = unvisited.subspan(count);
      next_token += count;
    }
  };
  uint32_t continuations = 0;
  for (int64_t first = 0; first < header_.documents; first += kWalkEntries) {
    std::vector<DocumentEntry> entries(std::min(kWalkEntries, header_.documents - first));
    read(offset_of_document(header_, first), as_writable_bytes(std::span(entries)));
    for (const DocumentEntry& entry : entries) {
      visit_tokens_before(entry.end);
      on_end(entry, entry.continuations != continuations);
      continuations = entry.continuations;
    }
  }
}

void TokenFile::verify(const Progress& progress) const {
  TokenTally tally;
  walk(
      [&](std::span<const int32_t> tokens) {
        for (const int32_t token : tokens) tally.add_token(token);
      },
      [&](const DocumentEntry& entry, bool continues) {
        if (entry !=
            tally.end_document(entry.file, entry.line, entry.first_target != 0, continues)) {
          refuse_as_damaged();
        }
      },
      progress);
  for (const PartEntry& part : parts_) tally.add_part(part);
  TokenFileHeader expected = tally.header();
  expected.notes_bytes = header_.notes_bytes;
  if (header_ != expected) refuse_as_damaged();
}

void TokenFile::refuse_as_damaged() const {
  throw UserError("{} is damaged or is not a token file. Prepare the data again.",
                  file_.path().string());
}

}  // namespace tiercel
