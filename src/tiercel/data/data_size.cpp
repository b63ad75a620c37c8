#include "tiercel/data/data_size.h"

#include <algorithm>
#include <vector>

#include "tiercel/core/interruption.h"
#include "tiercel/data/packed_part.h"

namespace tiercel {

DataSize measure_data(const std::filesystem::path& token_file, const BatchOptions& options) {
  constexpr int64_t kDocumentsPerRead = 1024;
  const TokenFile file(token_file);
  const Selection selection(file, options);
  const int64_t count = file.header().documents;
  DataSize size;
  int64_t last_record = -1;
  std::vector<Document> documents;
  for (int64_t first = 0; first < count; first += kDocumentsPerRead) {
    check_interruption();
    documents.clear();
    file.read_documents({first, std::min(first + kDocumentsPerRead, count)}, documents);
    for (Document& document : documents) {
      if (document.targets == 0) continue;
      size.longest = std::max(size.longest, document.tokens.size());
      if (document.file == kPlantedFile || !selection.narrow(document)) continue;
      const int64_t tokens = kept_tokens(document, options.row_length).size();
      if (tokens == 0) continue;
      size.records += document.record != last_record ? 1 : 0;
      last_record = document.record;
      size.examples += ceil_div(tokens, options.row_length);
      size.tokens += tokens;
      size.targets += std::min(document.targets, tokens - document.first_target);
    }
  }
  return size;
}

}  // namespace tiercel
