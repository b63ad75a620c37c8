#include "tiercel/checkpoint/run_logs.h"

#include <utility>

#include "tiercel/checkpoint/state_file.h"
#include "tiercel/core/folder.h"
#include "tiercel/model/weights/staging_folder.h"
#include "tiercel/model/weights/weights.h"
#include "tiercel/output/failure.h"

namespace tiercel {

RunPlan as_published(RunPlan plan, const std::filesystem::path& out) {
  for (PlannedPath& path : plan.paths) path.name = published_path_name(path.name, out);
  return plan;
}

RunLogs::RunLogs(OutputSite& site, std::string plan_json, Observer& observer)
    : site_(site),
      observer_(observer),
      metrics_(site.path(), [&observer](const std::string& text) { observer.warning(text); }),
      plan_json_(std::move(plan_json)),
      may_write_plan_(!holds_model(site.path())) {}

void RunLogs::continue_from(const Checkpoint& checkpoint) {
  for (const CompanionFile& file : checkpoint.manifest.companions) {
    if (file.name != kMetricsName) continue;
    try {
      read_companion(checkpoint.folder, file, [&](std::string_view text) {
        metrics_.add_text(text);
        write_and_sync();
      });
    } catch (const std::runtime_error&) {
      metrics_.discard();  // The next run would take garbled lines for a file of the user's.
      throw;
    }
  }
}

void RunLogs::add(const StepMetrics& metrics) { metrics_.add(metrics); }

void RunLogs::join_save(StagingFolder& staging) const {
  staging.write(kPlanName, plan_json_);
  staging.displace(kPreviousMetricsName);
}

void RunLogs::commit() {
  metrics_.commit();
  may_write_plan_ = has_written_plan_ = true;  // It came with the model.
  write_and_sync();
}

std::string RunLogs::catch_up(bool syncs) {
  std::string failure = failure_of([&] { site_.restore(); });
  if (failure.empty()) {
    const std::string plan_failure = failure_of([&] { write_plan(); });
    failure = failure_of([&] {
      metrics_.write();
      if (syncs) metrics_.sync();
    });
    if (failure.empty()) failure = plan_failure;
  }
  if (!std::exchange(is_lagging_, !failure.empty()) && is_lagging_) {
    observer_.warning(
        fmt::format("{} The run goes on, and brings metrics.jsonl and plan.json up to date later.",
                    as_sentence(failure)));
  }
  return failure;
}

void RunLogs::write_plan() {
  const std::filesystem::path path = site_.path() / kPlanName;
  if (!may_write_plan_ || (has_written_plan_ && exists(path))) return;
  const std::filesystem::path draft = site_.path() / ".plan.json";
  try {
    write_file(draft, text_content(plan_json_));
    move_into_place(draft, path);
  } catch (const std::runtime_error&) {
    std::error_code absent;
    remove(draft, absent);
    throw;
  }
  has_written_plan_ = true;
}

}  // namespace tiercel
