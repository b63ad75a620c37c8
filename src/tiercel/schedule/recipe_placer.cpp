#include "tiercel/schedule/recipe_placer.h"

#include <algorithm>
#include <utility>

#include "tiercel/machine/simulator.h"

namespace tiercel {
namespace {

/// Hidden transfers are not free: they wear the disk, and leave less slack for a slow moment.
constexpr double kHiddenStorageWeight = 0.05;
constexpr double kHiddenCopyWeight = 0.01;
constexpr double kSecondsPerMissingByte = 1;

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

int64_t RecipePlacer::smallest_device_bytes() const {
  return device_usage_ ? smallest_arena_bytes(*device_usage_) : 0;
}

int64_t RecipePlacer::smallest_host_bytes(int64_t device_bytes) const {
  return smallest_arena_bytes(host_usage(place_on_device(device_bytes, 0).value()));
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

StepCost RecipePlacer::cost(const Arenas& arenas, const Windows& windows,
                            const Machine& machine) const {
  const std::optional<RunPlacement> device =
      place_on_device(arenas.device_bytes, windows.device_bytes);
  if (!device) return {};
  const RunUsage usage = host_usage(*device);
  const std::optional<RunPlacement> host =
      fit(usage, arenas.host_bytes, windows.host_bytes, windows.saving);
  if (!host) return {};
  const StepSchedules step = make_step_schedules(programs_.step, host->step, device->step);
  const auto moved = [&](Queue in, Queue out) {
    return static_cast<double>(step.traffic_bytes(in) + step.traffic_bytes(out));
  };
  const double stored = moved(Queue::read, Queue::write);
  const int64_t missing = stored <= static_cast<double>(machine.storage.capacity_bytes)
                              ? 0
                              : Footprint(usage.step, host->step).total_storage_bytes() -
                                    machine.storage.capacity_bytes;
  const double seconds = simulate(step, machine).seconds;
  return {seconds,
          seconds + kHiddenStorageWeight * stored / machine.storage.rates.mixed_bytes_per_second +
              kHiddenCopyWeight * moved(Queue::upload, Queue::download) /
                  machine.copied_bytes_per_second +
              kSecondsPerMissingByte * static_cast<double>(std::max<int64_t>(missing, 0)),
          step.traffic_bytes(Queue::write)};
}

RecipePlacer::Choice RecipePlacer::choose_windows(const Arenas& arenas,
                                                  const Machine& machine) const {
  Choice best{.cost_seconds = cost(arenas, {}, machine).weighted_seconds};
  const auto widen = [&](int64_t Windows::*window, int64_t arena_bytes) {
    Windows windows = best.windows;
    for (const int64_t bytes : window_sizes(arena_bytes)) {
      if (bytes == 0) continue;
      windows.*window = bytes;
      const double seconds = cost(arenas, windows, machine).weighted_seconds;
      if (seconds < best.cost_seconds) best = {windows, seconds};
    }
  };
  widen(&Windows::device_bytes, arenas.device_bytes);
  widen(&Windows::host_bytes, arenas.host_bytes);
  return best;
}

RunSchedules RecipePlacer::schedules(const Arenas& arenas, const Windows& windows) const {
  const RunPlacement device = place_on_device(arenas.device_bytes, windows.device_bytes).value();
  const RunUsage usage = host_usage(device);
  const RunPlacement host =
      fit(usage, arenas.host_bytes, windows.host_bytes, windows.saving).value();
  std::vector<Schedule> interludes;
  for (size_t i = 0; i < programs_.interludes.size(); ++i) {
    interludes.push_back(
        make_schedule(programs_.interludes[i], host.interludes[i], device.interludes[i]));
  }
  return {.load = make_schedule(programs_.load, host.load, device.load),
          .step = make_step_schedules(programs_.step, host.step, device.step),
          .save = make_schedule(programs_.save, host.save, device.save),
          .checkpointed_group = make_schedule(programs_.step, host.step, device.step, true,
                                              {.last = programs_.step->groups() == 1}),
          .checkpointed_save = make_schedule(programs_.save, host.save, device.save, true),
          .interludes = std::move(interludes),
          .arenas = {host.arena_bytes(), device.arena_bytes()},
          .host = Footprint(usage.step, host.step),
          .device = device_usage_ ? Footprint(device_usage_->step, device.step) : Footprint(),
          .host_curve = memory_curve(usage.step, host.step),
          .device_curve =
              device_usage_ ? memory_curve(device_usage_->step, device.step) : MemoryCurve()};
}

}  // namespace tiercel
