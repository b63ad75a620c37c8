#pragma once

#include <string>

#include "tiercel/checkpoint/finder.h"
#include "tiercel/output/metrics_log.h"
#include "tiercel/output/output_site.h"

namespace tiercel {

class StagingFolder;

/// The plan with its paths as plan.json gives them.
RunPlan as_published(RunPlan plan, const std::filesystem::path& out);

/// The first rank's metrics.jsonl and plan.json. Trouble with them is one warning, and each later
/// call tries to catch up.
class RunLogs {
 public:
  RunLogs(OutputSite& site, std::string plan_json, Observer& observer);

  /// Takes the lines of the steps that a checkpoint holds. Throws if those are damaged.
  void continue_from(const Checkpoint& checkpoint);
  void add(const StepMetrics& metrics);
  /// With the lines that the file still lacks.
  Content metrics() { return metrics_.content(); }

  bool is_lagging() const { return is_lagging_; }
  /// Both return why the files lag, or nothing.
  std::string write() { return catch_up(false); }
  std::string write_and_sync() { return catch_up(true); }

  /// Has the plan and the metrics become the folder's together with the model.
  void join_save(StagingFolder& staging) const;
  /// Says that the run's model is saved.
  void commit();

 private:
  std::string catch_up(bool syncs);
  void write_plan();

  OutputSite& site_;
  Observer& observer_;
  MetricsLog metrics_;
  std::string plan_json_;
  /// Until it is replaced, an older model keeps the plan that it was trained by.
  bool may_write_plan_;
  bool has_written_plan_ = false;
  bool is_lagging_ = false;
};

}  // namespace tiercel
