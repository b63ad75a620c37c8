#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "tiercel/core/content.h"
#include "tiercel/core/error.h"
#include "tiercel/job/observer.h"

namespace tiercel {

/// For files that are published with a model: the default scratch is named from within `out`.
std::string published_path_name(const std::string& name, const std::filesystem::path& out);

/// A run's metrics.jsonl. Lines stay in memory until they are synced, so the file may lag, fail or
/// vanish. If the folder holds a model with metrics of its own, those come back unless the run
/// replaces that model.
class MetricsLog {
 public:
  /// Touches no file yet.
  MetricsLog(const std::filesystem::path& folder, Warn warn);
  ~MetricsLog();
  MetricsLog(const MetricsLog&) = delete;
  MetricsLog& operator=(const MetricsLog&) = delete;

  void add(const StepMetrics& metrics);
  void add_text(std::string_view text) { tail_ += text; }
  /// All that was added, until the next call.
  Content content();

  /// Brings the file up to date, or throws and leaves it with whole lines.
  void write();
  /// After `write`.
  void sync();
  /// Removes the file, if this log has made it.
  void discard();
  /// Says that the run's model is saved.
  void commit();

 private:
  void find_synced_lines();
  void replace_file();

  std::filesystem::path path_;
  std::filesystem::path set_aside_;
  Warn warn_;
  bool must_set_aside_;
  std::optional<File> file_;
  bool is_writable_ = false;
  int64_t synced_bytes_ = 0;
  std::string tail_;  ///< What follows those.
  int64_t written_tail_bytes_ = 0;
};

}  // namespace tiercel
