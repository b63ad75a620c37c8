#include "tiercel/schedule/recipe_placer.h"

#include <algorithm>
#include <utility>

#include "tiercel/core/host.h"

namespace tiercel {
namespace {

/// Whether a step fetches anything besides the inputs that the host writes for a device.
bool spills(const Usage& usage, const std::optional<RunPlacement>& run) {
  return !run || std::ranges::any_of(run->step.stays, [&](const Stay& stay) {
    return stay.fetched && usage.chunks[stay.chunk].used_below.empty();
  });
}

}  // namespace

RecipePlacer::RecipePlacer(RunPrograms programs) : programs_(std::move(programs)) {
  if (!programs_.step->has_device()) return;
  device_usage_ = {Usage::on_device(*programs_.load), Usage::on_device(*programs_.step),
                   Usage::on_device(*programs_.save)};
  for (const auto& interlude : programs_.interludes) {
    device_usage_->interludes.push_back(Usage::on_device(*interlude));
  }
}

std::optional<RunPlacement> RecipePlacer::place_on_device(int64_t arena_bytes,
                                                          int64_t window_bytes) const {
  if (!device_usage_)
    return RunPlacement{.interludes = std::vector<Placement>(programs_.interludes.size())};
  return fit(*device_usage_, arena_bytes, window_bytes, Saving::traffic);
}

RunUsage RecipePlacer::host_usage(const RunPlacement& device) const {
  RunUsage usage{
      Usage::on_host(*programs_.load, device.load.transfers()),
      Usage::on_host(*programs_.step, device.step.transfers(programs_.step->groups() > 1)),
      Usage::on_host(*programs_.save, device.save.transfers())};
  for (size_t i = 0; i < programs_.interludes.size(); ++i) {
    usage.interludes.push_back(
        Usage::on_host(*programs_.interludes[i], device.interludes[i].transfers()));
  }
  return usage;
}

size_t RecipePlacer::first_prelude() const {
  return programs_.interludes.size() - programs_.prelude_runs.size();
}

StepSchedules RecipePlacer::step_schedules(const RunPlacement& host,
                                           const RunPlacement& device) const {
  StepSchedules step =
      make_step_schedules(programs_.step, host.step, device.step, programs_.prelude_runs.empty());
  for (size_t i = first_prelude(); i < programs_.interludes.size(); ++i) {
    step.preludes.push_back(
        {make_schedule(programs_.interludes[i], host.interludes[i], device.interludes[i]),
         programs_.prelude_runs[i - first_prelude()]});
  }
  return step;
}

int64_t RecipePlacer::smallest_device_bytes() const {
  return device_usage_ ? smallest_arena_bytes(*device_usage_) : 0;
}

int64_t RecipePlacer::smallest_host_bytes(int64_t device_bytes) const {
  return smallest_arena_bytes(host_usage(place_on_device(device_bytes, 0).value()));
}

Arenas RecipePlacer::smallest_arenas() const {
  const RunPlacement device =
      device_usage_ ? smallest_placement(*device_usage_) : place_on_device(0, 0).value();
  return {smallest_arena_bytes(host_usage(device)), device.arena_bytes()};
}

int64_t RecipePlacer::working_set_bytes() const {
  if (device_usage_) return tiercel::working_set_bytes(device_usage_->step);
  return tiercel::working_set_bytes(Usage::on_host(*programs_.step));
}

bool RecipePlacer::stays_resident(const Arenas& arenas) const {
  const std::optional<RunPlacement> device = place_on_device(arenas.device_bytes, 0);
  if (!device || (device_usage_ && spills(device_usage_->step, device))) return false;
  const RunUsage usage = host_usage(*device);
  return !spills(usage.step, fit(usage, arenas.host_bytes, 0, Saving::traffic));
}

std::optional<PlacedStep> RecipePlacer::place_step(const Arenas& arenas,
                                                   const Windows& windows) const {
  const std::optional<RunPlacement> device =
      place_on_device(arenas.device_bytes, windows.device_bytes);
  if (!device) return std::nullopt;
  RunUsage usage = host_usage(*device);
  std::optional<RunPlacement> host =
      fit(usage, arenas.host_bytes, windows.host_bytes, windows.saving);
  if (!host) return std::nullopt;
  return PlacedStep{step_schedules(*host, *device), std::move(usage.step), std::move(host->step)};
}

std::optional<RunSchedules> RecipePlacer::place_run(const Arenas& arenas,
                                                    const Windows& windows) && {
  const std::optional<RunPlacement> device =
      place_on_device(arenas.device_bytes, windows.device_bytes);
  if (!device) return std::nullopt;
  RunSchedules run = begin_run(*device);
  device_usage_.reset();
  return_free_memory();
  return complete_run(std::move(run), *device, arenas, windows);
}

RunSchedules RecipePlacer::schedules(const Arenas& arenas, const Windows& windows) const {
  const RunPlacement device = place_on_device(arenas.device_bytes, windows.device_bytes).value();
  return complete_run(begin_run(device), device, arenas, windows).value();
}

RunSchedules RecipePlacer::begin_run(const RunPlacement& device) const {
  if (!device_usage_) return {};
  return {.device = Footprint(device_usage_->step, device.step),
          .device_curve = memory_curve(device_usage_->step, device.step)};
}

std::optional<RunSchedules> RecipePlacer::complete_run(RunSchedules run, const RunPlacement& device,
                                                       const Arenas& arenas,
                                                       const Windows& windows) const {
  RunUsage usage = host_usage(device);
  const std::optional<RunPlacement> lower =
      fit(usage, arenas.host_bytes, windows.host_bytes, windows.saving);
  if (!lower) return std::nullopt;
  const RunPlacement& host = *lower;
  run.arenas = {host.arena_bytes(), device.arena_bytes()};
  run.host = Footprint(usage.step, host.step);
  run.host_curve = memory_curve(usage.step, host.step);
  usage = {};  // The schedules of a long step need its memory.
  return_free_memory();
  run.load = make_schedule(programs_.load, host.load, device.load);
  run.step = step_schedules(host, device);
  run.save = make_schedule(programs_.save, host.save, device.save);
  for (size_t i = 0; i < first_prelude(); ++i) {
    run.interludes.push_back(
        make_schedule(programs_.interludes[i], host.interludes[i], device.interludes[i]));
  }
  if (!programs_.takes_checkpoints) return run;
  run.checkpointed_group = make_schedule(programs_.step, host.step, device.step, true,
                                         {.last = programs_.step->groups() == 1});
  run.checkpointed_save = make_schedule(programs_.save, host.save, device.save, true);
  return run;
}

}  // namespace tiercel
