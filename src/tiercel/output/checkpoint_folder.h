#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>
#include <vector>

namespace tiercel {

/// In `out`: the manifest of a finished run, the plan, and the metrics of a model that is still to
/// be replaced.
inline constexpr std::string_view kRecordName = "tiercel-run.json";
inline constexpr std::string_view kPlanName = "plan.json";
inline constexpr std::string_view kPreviousMetricsName = "metrics.previous.jsonl";

/// In a checkpoint.
inline constexpr std::string_view kManifestName = "manifest.json";
inline constexpr std::string_view kMetricsName = "metrics.jsonl";
inline constexpr std::string_view kModelFilesName = "model";

/// The checkpoints of a run's `out`. One gets its name only when it is whole, and loses it before
/// it is removed, so a kill at any moment leaves nothing that looks like a checkpoint and is none.
class CheckpointFolder {
 public:
  explicit CheckpointFolder(const std::filesystem::path& out) : root_(out / "checkpoints") {}

  const std::filesystem::path& root() const { return root_; }
  std::filesystem::path path_of(int64_t step) const;
  /// A step of this folder's, or else the path of any checkpoint.
  std::filesystem::path named(std::string_view step_or_path) const;
  std::filesystem::path draft_of(int64_t step) const;

  /// In rising order.
  std::vector<int64_t> steps() const;
  /// Of the checkpoints, and of what killed runs left.
  int64_t used_bytes() const;

  /// Throws a UserError if it holds another program's checkpoints, or cannot take those to come.
  void require_usable(bool is_needed) const;

  // These throw a RunError.
  void make_draft(int64_t step) const;
  void publish(int64_t step) const;
  void retire_after(int64_t step) const;
  void retire_before(int64_t step) const;
  void retire_all_but_newest(int64_t count) const;

  /// This can take seconds, and may run beside the others.
  void remove_retired() const;
  void remove_drafts() const;

 private:
  void retire(int64_t step) const;

  std::filesystem::path root_;
};

}  // namespace tiercel
