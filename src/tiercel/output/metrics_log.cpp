#include "tiercel/output/metrics_log.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <tuple>
#include <utility>

#include "tiercel/core/folder.h"
#include "tiercel/model/weights/save_journal.h"
#include "tiercel/model/weights/weights.h"
#include "tiercel/output/checkpoint_folder.h"
#include "tiercel/output/failure.h"

namespace tiercel {
namespace {

constexpr int64_t kMostUnsyncedBytes = int64_t{64} * 1024;

std::string to_json_line(const StepMetrics& metrics, const std::filesystem::path& out) {
  using Json = nlohmann::ordered_json;
  Json line{{"step", metrics.step},
            {"loss", metrics.loss},
            {"grad_norm", metrics.grad_norm},
            {"lr", metrics.lr},
            {"tokens", metrics.tokens},
            {"seconds", metrics.seconds},
            {"predicted_seconds", metrics.predicted_seconds},
            {"bytes_read", metrics.bytes_read},
            {"bytes_written", metrics.bytes_written},
            {"paths", Json::object()}};
  for (const PathTraffic& path : metrics.paths) {
    line["paths"][published_path_name(path.name, out)] = {{"bytes_read", path.bytes_read},
                                                          {"bytes_written", path.bytes_written}};
  }
  for (const Axis axis : kAxes) {
    line["bytes_sent"][std::string(1, name_of(axis))] =
        metrics.bytes_sent[static_cast<size_t>(axis)];
  }
  if (metrics.routers) {
    line["router_loss"] = metrics.routers->loss;
    line["busiest_expert"] = metrics.routers->busiest;
    line["unused_experts"] = metrics.routers->unused;
  }
  if (metrics.skipped) line["skipped"] = true;
  if (metrics.initial_evaluation) line["initial_eval_loss"] = metrics.initial_evaluation->loss;
  if (metrics.evaluation) {
    line["eval_loss"] = metrics.evaluation->loss;
    line["eval_seconds"] = metrics.evaluation->seconds;
  }
  // A folder's name need not be UTF-8.
  return line.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace

std::string published_path_name(const std::string& name, const std::filesystem::path& out) {
  return std::filesystem::path(name) / "" == out / "scratch/" ? "scratch" : name;
}

MetricsLog::MetricsLog(const std::filesystem::path& folder, Warn warn)
    : path_(folder / "metrics.jsonl"),
      set_aside_(folder / kPreviousMetricsName),
      warn_(std::move(warn)),
      must_set_aside_(holds_model(folder)) {}

MetricsLog::~MetricsLog() {
  std::error_code absent;
  if (!has_recorded_save(path_.parent_path())) rename(set_aside_, path_, absent);
}

void MetricsLog::add(const StepMetrics& metrics) {
  tail_ += to_json_line(metrics, path_.parent_path());
}

Content MetricsLog::content() {
  find_synced_lines();
  return {synced_bytes_ + std::ssize(tail_), [this](int64_t offset, std::span<std::byte> into) {
            const int64_t synced = std::clamp<int64_t>(synced_bytes_ - offset, 0, std::ssize(into));
            if (synced > 0) file_->read_at(offset, into.first(synced));
            if (synced == std::ssize(into)) return;
            std::memcpy(&into[synced], &tail_[offset + synced - synced_bytes_],
                        into.size() - synced);
          }};
}

/// The open file has them even if it was deleted. If its file system was mounted anew, or the file
/// was emptied, only its name may still lead to them.
void MetricsLog::find_synced_lines() {
  const auto has_them = [&] {
    int64_t bytes = -1;
    failure_of([&] { bytes = file_->size(); });
    return bytes >= synced_bytes_;
  };
  if (synced_bytes_ == 0 || has_them()) return;
  is_writable_ = false;
  failure_of([&] { file_ = File::open(path_); });
  if (has_them()) return;
  synced_bytes_ = 0;
  warn_(fmt::format("the earlier lines of {} are lost, and it goes on without them.",
                    path_.string()));
}

void MetricsLog::replace_file() {
  namespace fs = std::filesystem;
  // After a killed run, the model's metrics are aside already.
  if (must_set_aside_ && !exists(set_aside_) && exists(path_)) move_into_place(path_, set_aside_);
  must_set_aside_ = false;
  Content synced = content();
  synced.bytes = synced_bytes_;
  // The lines may come from the file that is replaced. Its room is free only once it is closed.
  fs::remove(path_);
  is_writable_ = false;
  try {
    file_ = write_file(path_, synced);
  } catch (const std::runtime_error&) {
    std::error_code absent;
    fs::remove(path_, absent);
    throw;
  }
  is_writable_ = true;
  written_tail_bytes_ = 0;
}

void MetricsLog::write() {
  if (!is_writable_ || !file_->is_still_named() ||
      file_->size() < synced_bytes_ + written_tail_bytes_) {
    replace_file();
  }
  const int64_t end = synced_bytes_ + written_tail_bytes_;
  try {
    file_->write_at(end, std::as_bytes(std::span(tail_).subspan(written_tail_bytes_)));
  } catch (const RunError&) {
    std::ignore = ftruncate(file_->descriptor(), end);
    throw;
  }
  written_tail_bytes_ = std::ssize(tail_);
  if (written_tail_bytes_ > kMostUnsyncedBytes) sync();
}

void MetricsLog::sync() {
  // A failed sync may lose bytes, so those are written again.
  const int64_t bytes = std::exchange(written_tail_bytes_, 0);
  file_->sync();
  synced_bytes_ += bytes;
  tail_ = tail_.substr(bytes);
}

void MetricsLog::discard() {
  std::error_code absent;
  if (std::exchange(is_writable_, false)) remove(path_, absent);
}

void MetricsLog::commit() {
  must_set_aside_ = false;
  std::error_code absent;
  remove(set_aside_, absent);
}

}  // namespace tiercel
