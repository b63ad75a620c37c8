#include "tiercel/plan/planner_inputs.h"

#include <cstdlib>
#include <string_view>

namespace tiercel {
namespace {

constexpr int64_t kAssumedSteps = 1000;

}  // namespace

JobShape shape_of(const Settings& settings, bool has_device) {
  return {settings.model,
          {settings.grid},
          settings.precision,
          settings.optimizer.moments,
          settings.batches.batch_rows,
          settings.batches.row_length,
          has_device,
          settings.fill};
}

Pins pins_of(const TrainOptions& options) {
  Pins pins{.micro_batch_rows = options.micro_batch, .group = options.group};
  if (options.recompute != Recompute::automatic) {
    pins.recompute = options.recompute == Recompute::all;
  }
  if (options.experts) pins.experts_in_place = options.experts == ExpertLayout::in_place;
  // The fixed recipes of other trainers, for the benchmarks to compare with.
  if (const char* recipe = std::getenv("TIERCEL_RECIPE")) {  // NOLINT(concurrency-mt-unsafe)
    pins.gathers_twice = std::string_view(recipe) == "shard";
    pins.offloads_state = std::string_view(recipe) == "offload";
  }
  return pins;
}

int64_t size_up_data(const TrainOptions& options, Settings& settings) {
  if (options.tokens.empty()) return options.steps.value_or(kAssumedSteps);
  const auto batches = open_batches(options.tokens, settings.batches, [](const std::string&) {});
  settings.fill = measure_fill(*batches, settings.batches);
  return batches->steps();
}

}  // namespace tiercel
