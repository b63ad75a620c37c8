#include "tiercel/plan/search/search_space.h"

#include <algorithm>
#include "tiercel/plan/search/step_cost.h"

namespace tiercel {

SearchSpace::SearchSpace(const TrainingJob& job, const Pins& pins, const Batching& batching)
    : layers_(std::ssize(job.decoder.config().layers)), batching_(batching) {
  const std::vector<int> quarters{0, 1, 2, 3, 4};
  const Grid& grid = job.decoder.grid();
  levels_.fill({0});
  levels_[kHostWindow] = {0, 1, 2, 3};
  levels_[kSaving] = {static_cast<int>(Saving::traffic), static_cast<int>(Saving::forward_traffic)};
  if (pins.offloads_state) levels_[kSaving] = {static_cast<int>(Saving::activation_traffic)};
  if (job.has_device) {
    levels_[kDeviceWindow] = {0, 1, 2, 3};
    levels_[kHostUpdateQuarters] = quarters;
  }
  if (job.has_device || grid.ranks() > 1) levels_[kForgoesOverlap] = {0, 1};
  if (grid.size(Axis::z) > 1) {
    levels_[kRegatheredQuarters] = pins.gathers_twice ? std::vector{4} : quarters;
  }
  if (!pins.recompute.has_value()) {
    levels_[kRecomputedQuarters] = quarters;
    levels_[kKeepsProjections] = levels_[kRecomputesLogits] = {0, 1};
  } else if (*pins.recompute) {
    levels_[kRecomputedQuarters] = {4};
    levels_[kRecomputesLogits] = {1};
  }
}

Setting SearchSpace::fastest() const { return nearest({}); }

Setting SearchSpace::prefetching() const {
  Setting setting{};
  setting[kHostWindow] = setting[kDeviceWindow] = 2;
  return nearest(setting);
}

Setting SearchSpace::frugal() const {
  Setting setting = prefetching();
  setting[kRecomputedQuarters] = setting[kRegatheredQuarters] = 4;
  setting[kRecomputesLogits] = 1;
  return nearest(setting);
}

Setting SearchSpace::leanest() const {
  // Whatever is kept can spill, so only chunks in flight need more than the operation at hand.
  Setting setting{};
  setting[kForgoesOverlap] = 1;
  return nearest(setting);
}

Setting SearchSpace::nearest(const Setting& setting) const {
  Setting result = setting;
  for (size_t knob = 0; knob < kKnobCount; ++knob) {
    if (std::ranges::count(levels_[knob], result[knob]) == 0) result[knob] = levels_[knob].front();
  }
  return result;
}

std::vector<Setting> SearchSpace::all() const {
  std::vector<Setting> settings{{}};
  for (size_t knob = kKnobCount; knob-- > 0;) {
    std::vector<Setting> longer;
    for (Setting setting : settings) {
      for (const int level : levels_[knob]) {
        setting[knob] = level;
        longer.push_back(setting);
      }
    }
    settings = std::move(longer);
  }
  return settings;
}

Recipe SearchSpace::recipe(const Setting& setting) const {
  return {.micro_batch_rows = batching_.micro_batch_rows,
          .group = batching_.group,
          .recomputed_layers = ceil_div(layers_ * setting[kRecomputedQuarters], 4),
          .keep = setting[kKeepsProjections] == 1 ? Keep::projections : Keep::everything,
          .keep_logits = setting[kRecomputesLogits] == 0,
          .overlap = setting[kForgoesOverlap] == 0,
          .host_updates_in_four = setting[kHostUpdateQuarters],
          .regathered_layers = ceil_div(layers_ * setting[kRegatheredQuarters], 4)};
}

Windows SearchSpace::windows(const Setting& setting, const Arenas& arenas) {
  return {window_sizes(arenas.device_bytes).at(setting[kDeviceWindow]),
          window_sizes(arenas.host_bytes).at(setting[kHostWindow]),
          static_cast<Saving>(setting[kSaving])};
}

}  // namespace tiercel
