#include "tiercel/engine/check/device_check.h"

#include <cmath>

#include "tiercel/backend/cpu/cpu_backend.h"
#include "tiercel/core/machine_cache.h"
#include "tiercel/engine/check/operation_check.h"
#include "tiercel/engine/check/tiny_run.h"

namespace tiercel {
namespace {

void note_differences(const char* what, const std::vector<double>& found,
                      const std::vector<double>& expected, double tolerance,
                      std::vector<std::string>& mismatches) {
  for (size_t step = 0; step < expected.size(); ++step) {
    if (std::abs(found[step] - expected[step]) <= tolerance * expected[step]) continue;
    mismatches.push_back(fmt::format("the {} is {} at step {}, but {} on the CPU", what,
                                     found[step], step + 1, expected[step]));
  }
}

void compare_training(Device& device, Backend& cpu, DType precision, Findings& findings) {
  const auto alone = make_single_process();
  const auto no_storage = open_chunk_store({});
  // A cramped device and updates on both sides, so that copies and events are tried too.
  const auto make_plan = [](const Planner& planner) {
    const Recipe recipe{.micro_batch_rows = 2, .host_updates_in_four = 2};
    const RecipePlacer placer(planner.programs(recipe));
    const int64_t smallest = placer.smallest_device_bytes();
    return Plan{recipe, placer.schedules({kGiB, 4 * smallest}, {.device_bytes = smallest / 2})};
  };
  const Settings settings = tiny_settings(precision);
  const TinyRun expected = train_tiny(settings, {cpu, nullptr, *no_storage, *alone}, make_plan);
  const bool exact = precision == DType::f32;
  const std::string subject = fmt::format("a tiny training run in {}", exact ? "fp32" : "bf16");
  TinyRun found;
  const auto train = [&] {
    found = train_tiny(settings, {cpu, &device, *no_storage, *alone}, make_plan);
  };
  if (!findings.attempt(subject, train)) return;

  std::vector<std::string> mismatches;
  note_differences("loss", found.losses, expected.losses, exact ? 1e-4 : 5e-3, mismatches);
  note_differences("gradient norm", found.gradient_norms, expected.gradient_norms,
                   exact ? 1e-3 : 3e-2, mismatches);
  findings.add(subject, mismatches);
}

}  // namespace

void check_device(Device& device) {
  const auto cpu = make_cpu_backend({});
  Findings findings(device);
  compare_operations(device, *cpu, findings);
  for (const DType precision : {DType::f32, DType::bf16}) {
    compare_training(device, *cpu, precision, findings);
  }
  findings.require_none();
}

void check_device_once(Device& device, const std::filesystem::path& cache_folder) {
  const std::string subject =
      fmt::format("Tiercel {} on {}", TIERCEL_VERSION, device.description());
  const MachineCacheFile record(cache_folder, kDeviceCheckCache, subject);
  if (record.read() == subject + '\n') return;
  check_device(device);
  record.update([&](const std::string& /*text*/) { return subject + '\n'; });
}

}  // namespace tiercel
