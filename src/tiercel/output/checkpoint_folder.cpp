#include "tiercel/output/checkpoint_folder.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>

#include "tiercel/core/error.h"
#include "tiercel/core/folder.h"

namespace tiercel {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kWhole = "step-";
constexpr std::string_view kDraft = ".draft-";
constexpr std::string_view kRetired = ".retired-";

std::string name_of(std::string_view kind, int64_t step) {
  return fmt::format("{}{:06}", kind, step);
}

/// Only names that we would give count, so a user's own copies are left alone.
std::vector<int64_t> steps_in(const fs::path& root, std::string_view kind) {
  std::vector<int64_t> steps;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(root, absent)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(kind)) continue;
    int64_t step = -1;
    std::from_chars(name.data() + kind.size(), name.data() + name.size(), step);
    if (step >= 0 && name == name_of(kind, step)) steps.push_back(step);
  }
  std::ranges::sort(steps);
  return steps;
}

void remove_kind(const fs::path& root, std::string_view kind) {
  std::error_code ignored;  // The next sweep tries again.
  for (const int64_t step : steps_in(root, kind)) remove_all(root / name_of(kind, step), ignored);
}

/// Even a damaged checkpoint of ours has one of our files, or none at all.
bool is_another_programs(const fs::path& checkpoint) {
  std::error_code absent;
  bool has_files = is_regular_file(checkpoint, absent);
  for (const fs::directory_entry& entry : fs::directory_iterator(checkpoint, absent)) {
    const std::string name = entry.path().filename();
    if (name == kManifestName || name == kMetricsName || name.starts_with("state-")) return false;
    has_files = true;
  }
  return has_files;
}

}  // namespace

fs::path CheckpointFolder::path_of(int64_t step) const { return root_ / name_of(kWhole, step); }

fs::path CheckpointFolder::named(std::string_view step_or_path) const {
  int64_t step = 0;
  const auto [end, error] = std::from_chars(step_or_path.begin(), step_or_path.end(), step);
  return error == std::errc() && end == step_or_path.end() ? path_of(step) : fs::path(step_or_path);
}

fs::path CheckpointFolder::draft_of(int64_t step) const { return root_ / name_of(kDraft, step); }

std::vector<int64_t> CheckpointFolder::steps() const { return steps_in(root_, kWhole); }

int64_t CheckpointFolder::used_bytes() const {
  int64_t bytes = 0;
  for (const std::string_view kind : {kWhole, kDraft, kRetired}) {
    for (const int64_t step : steps_in(root_, kind)) {
      std::error_code unknown;
      for (const auto& entry : fs::directory_iterator(root_ / name_of(kind, step), unknown)) {
        const auto size = static_cast<int64_t>(entry.file_size(unknown));
        if (!unknown) bytes += size;
      }
    }
  }
  return bytes;
}

void CheckpointFolder::require_usable(bool is_needed) const {
  std::error_code absent;
  if (is_needed && exists(symlink_status(root_, absent)) &&
      (!is_directory(root_, absent) || access(root_.c_str(), W_OK) != 0)) {
    throw UserError(
        "{} is no folder that checkpoints can be written to. Move it, or choose another --out.",
        root_.string());
  }
  for (const int64_t step : steps()) {
    if (!is_another_programs(path_of(step))) continue;
    throw UserError("{} is no checkpoint that Tiercel wrote. Move it, or choose another --out.",
                    path_of(step).string());
  }
}

void CheckpointFolder::make_draft(int64_t step) const {
  make_folder(root_);
  make_folder(draft_of(step));
}

void CheckpointFolder::publish(int64_t step) const {
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(draft_of(step))) {
    if (entry.is_directory()) sync_folder(entry);
  }
  sync_folder(draft_of(step));
  move_into_place(draft_of(step), path_of(step));
  sync_folder(root_);
  sync_folder(root_.parent_path());
}

void CheckpointFolder::retire(int64_t step) const {
  const fs::path retired = root_ / name_of(kRetired, step);
  std::error_code absent;
  remove_all(retired, absent);
  move_into_place(path_of(step), retired);
  sync_folder(root_);
}

void CheckpointFolder::retire_after(int64_t step) const {
  for (const int64_t other : steps()) {
    if (other > step) retire(other);
  }
}

void CheckpointFolder::retire_before(int64_t step) const {
  for (const int64_t other : steps()) {
    if (other < step) retire(other);
  }
}

void CheckpointFolder::retire_all_but_newest(int64_t count) const {
  const std::vector<int64_t> all = steps();
  for (int64_t index = 0; index < std::ssize(all) - count; ++index) retire(all[index]);
}

void CheckpointFolder::remove_retired() const { remove_kind(root_, kRetired); }

void CheckpointFolder::remove_drafts() const { remove_kind(root_, kDraft); }

}  // namespace tiercel
