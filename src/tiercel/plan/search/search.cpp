#include "tiercel/plan/search/search.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "tiercel/comm/agreement.h"
#include "tiercel/machine/simulator.h"

namespace tiercel {
namespace {

/// Writing a program takes about this part of the time that placing it does.
constexpr int64_t kWritingsPerPlacement = 4;
/// While descending, a recipe that cannot win by this factor is not worth placing.
constexpr double kWorthwhileGain = 1.005;
/// Those that change the most come first, in case the effort runs out.
constexpr std::array<Knob, kKnobCount> kKnobsInTurn{
    kRecomputedQuarters, kHostUpdateQuarters, kHostWindow, kDeviceWindow,
    kRegatheredQuarters, kKeepsProjections,   kSaving,     kRecomputesLogits,
    kForgoesOverlap};

Setting recipe_part(Setting setting) {
  std::fill(setting.begin(), setting.begin() + kRecomputedQuarters, 0);
  return setting;
}

class Searcher {
 public:
  explicit Searcher(const SearchProblem& problem) : problem_(problem), space_(problem.space) {}

  Found run(const Setting& start, const Effort& effort) {
    best_.setting = start;
    consider(start);
    consider(space_.frugal());
    for (const Setting& fallback : {space_.fastest(), space_.leanest()}) {
      if (!std::isfinite(best_.cost.weighted_seconds)) consider(fallback);
    }
    if (!std::isfinite(best_.cost.weighted_seconds)) return best_;
    descend(effort.descending, false);
    while (descend(effort.descending, true)) {
    }
    if (spent_ >= effort.exhausting) return best_;
    least_gain_ = 1;
    for (const Setting& setting : space_.all()) {
      if (spent_ < effort.exhausting) consider(setting);
    }
    return best_;
  }

 private:
  /// Turns each knob down and up, through all its levels or only while that pays. Returns whether
  /// anything did.
  bool descend(int64_t effort, bool all_levels) {
    const Setting before = best_.setting;
    for (const Knob knob : kKnobsInTurn) {
      const Setting centre = best_.setting;
      for (const int direction : {-1, 1}) {
        Setting setting = centre;
        while (spent_ < effort && (all_levels || setting == best_.setting) &&
               std::ranges::count(space_.levels(knob), setting[knob] += direction) > 0) {
          consider(setting);
        }
      }
    }
    return best_.setting != before;
  }

  void consider(const Setting& setting) {
    const Setting recipe = recipe_part(setting);
    if (!bounds_.contains(recipe)) write(recipe);
    if (least_gain_ * bounds_[recipe] >= best_.cost.weighted_seconds) return;
    if (!tried_.insert(setting).second) return;
    if (recipe != written_) write(recipe);
    if (!placer_) placer_.emplace(programs_);
    StepCost cost = problem_.cost(*placer_, setting);
    cost.seconds = slowest(cost.seconds);
    cost.busy_seconds = slowest(cost.busy_seconds);
    cost.weighted_seconds = slowest(cost.weighted_seconds);
    spent_ += operations_;
    if (cost.weighted_seconds < best_.cost.weighted_seconds) best_ = {setting, cost};
  }

  void write(const Setting& recipe) {
    placer_.reset();
    programs_ = {};
    programs_ = problem_.programs(space_.recipe(recipe));
    written_ = recipe;
    bounds_[recipe] = slowest(least_seconds(*programs_.step, problem_.machine));
    const int64_t tiers = programs_.step->has_device() ? 2 : 1;
    operations_ = slowest(tiers * std::ssize(programs_.step->operations()));
    spent_ += operations_ / kWritingsPerPlacement;
  }

  template <typename Number>
  Number slowest(Number own) const {
    return std::ranges::max(from_all_ranks(problem_.ranks, own));
  }

  const SearchProblem& problem_;
  const SearchSpace& space_;
  Found best_;
  std::set<Setting> tried_;
  std::map<Setting, double> bounds_;  ///< By recipe: no placement of it costs less.
  int64_t spent_ = 0;
  double least_gain_ = kWorthwhileGain;

  Setting written_{};  ///< The recipe of the next three.
  RunPrograms programs_;
  std::optional<RecipePlacer> placer_;
  int64_t operations_ = 0;
};

}  // namespace

Found search(const SearchProblem& problem, const Setting& start, const Effort& effort) {
  return Searcher(problem).run(start, effort);
}

}  // namespace tiercel
