#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tiercel/audit/compression.h"
#include "tiercel/engine/inference_site.h"
#include "tiercel/job/inference_options.h"
#include "tiercel/plan/budget/least_memory.h"

namespace tiercel {

/// The most memory that an audit takes for a record, whatever its length.
inline constexpr int64_t kAuditBytesPerRecord = 512;

struct AuditedData {
  std::filesystem::path tokens;
  std::vector<std::string> files;  ///< In UTF-8: the names that its documents point to.
};

struct AuditOptions {
  AuditedData data;
  AuditedData control;             ///< Text that the model has not seen.
  std::optional<double> holdout;   ///< Instead: the share of `data` that training left out.
  std::optional<int64_t> seq_len;  ///< As in training, if unset.
  ModelPaths base;                 ///< The model before fine-tuning, with the same tokenizer.
  std::filesystem::path canaries;  ///< The list that training wrote.

  int64_t suffix_tokens = 50;
  int64_t sample = 16;  ///< Records of each set that are decoded for ROUGE-L.
  std::optional<double> max_extracted;

  std::string tokenizer;  ///< Its digest, as in CanaryFormat.
  TextOf text_of;
  int64_t start_tokens = 0;  ///< As in RecordOptions, like the next.
  std::vector<int32_t> stop_ids;

  std::filesystem::path listing;  ///< Gets a line of JSON for each record.
  std::filesystem::path scratch;  ///< A file that the canaries' candidates are written to.

  /// If set, is called once the data has been checked, and before any weights are opened.
  std::function<void()> fetch_weights;
};

/// Throws the UserError that `audit` would for the options, without opening weights or data.
void check_audit(const InferenceOptions& options, const AuditOptions& audit);

/// What the largest of the audit's passes will need, beside its records. It opens no weights.
LeastMemory least_for_audit(const InferenceOptions& options, const AuditOptions& audit,
                            const JobOutline& outline);

/// Measures what `options.model` has memorized of the data, on a single rank and within the
/// budgets, and returns the findings as JSON. The observer gets a `note` before each model is
/// loaded.
std::string audit(const InferenceOptions& options, const InferenceSite& site,
                  const AuditOptions& audit);

}  // namespace tiercel
