#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tiercel/core/file.h"
#include "tiercel/core/range.h"
#include "tiercel/data/token_format.h"

namespace tiercel {

/// One record of the data, or one of the examples that a chat was made into.
struct Document {
  Range tokens;
  int64_t targets = 0;
  int64_t first_target = 1;       ///< Its index in the document, if there is one.
  bool whole = false;             ///< It is never split over rows, but cut short.
  int32_t file = 0;               ///< An index into the names that the notes list.
  int64_t line = 0;               ///< From 1, or 0 if the document is all of its file.
  int64_t record = 0;             ///< The index of its record, which its neighbours may share.
  bool continues_record = false;  ///< The document before it is of the same record.
};

/// Is told the share of the work that is done. It may throw, to stop the work.
using Progress = std::function<void(double)>;

/// Reads a token file without keeping any of it resident. Damage is a UserError, and a file
/// that is overwritten while it is open a RunError.
class TokenFile {
 public:
  explicit TokenFile(const std::filesystem::path& path);

  const TokenFileHeader& header() const { return header_; }
  int64_t records() const;
  const std::vector<PartEntry>& parts() const { return parts_; }
  /// What the writer left for people and for the front end. No result depends on it.
  std::string notes() const;

  /// Appends these documents to `documents`.
  void read_documents(Range indices, std::vector<Document>& documents) const;
  Document document(int64_t index) const;
  /// Each label is its token's id, or -1 if that is only context. `labels` may be empty.
  void read_tokens(int64_t first_token, std::span<int32_t> ids,
                   std::span<int32_t> labels = {}) const;

  /// Reads the whole file, and refuses it unless it is as it was written.
  void verify(const Progress& progress) const;
  [[noreturn]] void refuse_as_damaged() const;

 private:
  friend class TokenFileWriter;

  /// Visits every document's tokens as they are stored, in runs, and then its entry and
  /// whether it continues a record.
  void walk(const std::function<void(std::span<const int32_t>)>& on_tokens,
            const std::function<void(const DocumentEntry&, bool)>& on_end,
            const Progress& progress) const;
  void read_parts();
  void read(int64_t offset, std::span<std::byte> bytes) const;
  void require_unchanged() const;

  File file_;
  int64_t size_;
  TokenFileHeader header_;
  std::vector<PartEntry> parts_;
};

struct DocumentOptions {
  int32_t file = 0;
  int64_t line = 0;
  bool whole = false;  ///< Implied if any of its tokens is only context.
  bool continues_record = false;
};

/// Writes a token file in constant memory. Until `finish`, readers refuse the file.
class TokenFileWriter {
 public:
  explicit TokenFileWriter(const std::filesystem::path& path);

  /// Continues the current document with ids that are not negative. Those whose `is_target` is 0
  /// are only context. Without `is_target`, all are targets.
  void append(std::span<const int32_t> ids, std::span<const uint8_t> is_target = {});
  void end_document(const DocumentOptions& options = {});
  /// Adds all the documents of another file, whose `file` indices move up by `first_file`.
  void append_documents(const TokenFile& source, int32_t first_file, const Progress& progress);
  /// Gives the documents since the last call a positive weight. Call it for all, or never.
  void end_part(double weight);
  TokenFileHeader finish(std::string_view notes = {});

 private:
  void add_token(int32_t token);
  void flush();

  File file_;
  File entries_file_;  ///< Unnamed; holds the entries until the tokens are complete.
  TokenTally tally_;
  std::vector<int32_t> tokens_;
  std::vector<DocumentEntry> entries_;
  std::vector<PartEntry> parts_;
};

}  // namespace tiercel
