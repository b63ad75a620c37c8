#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <limits>
#include <utility>

#include "tiercel/core/hash.h"

namespace tiercel {

/// A token file is this header, the tokens of all documents end to end, an entry for each
/// document, one for each part, and the notes. Everything is little-endian.
struct TokenFileHeader {
  std::array<char, 8> magic{'T', 'I', 'E', 'R', 'T', 'O', 'K', 'S'};
  int32_t version = 2;
  int32_t largest_id = 0;
  int64_t documents = 0;
  int64_t tokens = 0;
  uint64_t fingerprint = 0;   ///< Of the tokens, the documents' ends and kinds, and the parts.
  int64_t longest_whole = 0;  ///< In tokens. With 0, all but a document's first token are targets.
  int64_t parts = 0;
  int64_t notes_bytes = 0;

  friend bool operator==(const TokenFileHeader&, const TokenFileHeader&) = default;
};

/// A token is its int32 id, with this bit set if it is only context, and no target. A document's
/// first token is never a target, and never has the bit.
inline constexpr int32_t kContextBit = std::numeric_limits<int32_t>::min();

struct DocumentEntry {
  int64_t end = 0;  ///< The index of the token after its last.
  uint32_t line = 0;
  /// How many documents, up to and with this one, belong to the record of the one before them.
  uint32_t continuations = 0;
  int64_t targets = 0;
  int32_t file = 0;
  /// 0 if the document may be split. If it is to stay whole, the index in it of its first target,
  /// or kNoTarget.
  int32_t first_target = 0;

  friend bool operator==(const DocumentEntry&, const DocumentEntry&) = default;
};
inline constexpr int32_t kNoTarget = std::numeric_limits<int32_t>::max();

/// Consecutive documents, whose share of the rows follows their weight.
struct PartEntry {
  int64_t end = 0;  ///< The index of the document after its last.
  double weight = 1;
};

static_assert(std::endian::native == std::endian::little);
static_assert(sizeof(TokenFileHeader) == 64 && sizeof(DocumentEntry) == 32);

constexpr int64_t offset_of_token(int64_t token) {
  return int64_t{sizeof(TokenFileHeader)} + token * int64_t{sizeof(int32_t)};
}

constexpr int64_t offset_of_document(const TokenFileHeader& header, int64_t document) {
  return offset_of_token(header.tokens) + document * int64_t{sizeof(DocumentEntry)};
}

constexpr int64_t offset_of_part(const TokenFileHeader& header, int64_t part) {
  return offset_of_document(header, header.documents) + part * int64_t{sizeof(PartEntry)};
}

/// Derives a header and entries from the tokens: to write a file, and to check one.
class TokenTally {
 public:
  const TokenFileHeader& header() const { return header_; }
  bool at_document_start() const { return header_.tokens == begin_; }

  void add_token(int32_t token) {
    if (token >= 0 && !at_document_start() && targets_++ == 0) {
      first_target_ = static_cast<int32_t>(std::min<int64_t>(header_.tokens - begin_, kNoTarget));
    }
    header_.largest_id = std::max(header_.largest_id, token & ~kContextBit);
    absorb(static_cast<uint32_t>(token));
    ++header_.tokens;
  }

  /// A document with context tokens is always whole, so that every piece of a row has a target.
  DocumentEntry end_document(int32_t file, int64_t line, bool whole, bool continues_record) {
    const int64_t size = header_.tokens - begin_;
    whole = whole || targets_ < size - 1;
    if (continues_record && header_.documents > 0) ++continuations_;
    const DocumentEntry entry{
        .end = header_.tokens,
        .line = std::in_range<uint32_t>(line) ? static_cast<uint32_t>(line) : 0,
        .continuations = continuations_,
        .targets = targets_,
        .file = file,
        .first_target = whole ? first_target_ : 0};
    if (whole && targets_ > 0) header_.longest_whole = std::max(header_.longest_whole, size);
    absorb(whole ? ~uint64_t{1} : ~uint64_t{0});
    ++header_.documents;
    begin_ = header_.tokens;
    targets_ = 0;
    first_target_ = kNoTarget;
    return entry;
  }

  void add_part(const PartEntry& part) {
    absorb(mix_bits(part.end, std::bit_cast<uint64_t>(part.weight)));
    ++header_.parts;
  }

 private:
  void absorb(uint64_t value) { header_.fingerprint = mix_bits(header_.fingerprint ^ value); }

  TokenFileHeader header_;
  int64_t begin_ = 0;
  int64_t targets_ = 0;
  int32_t first_target_ = kNoTarget;
  uint32_t continuations_ = 0;
};

}  // namespace tiercel
