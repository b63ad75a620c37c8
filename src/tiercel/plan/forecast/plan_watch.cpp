#include "tiercel/plan/forecast/plan_watch.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

#include "tiercel/machine/probes.h"
#include "tiercel/machine/simulator.h"

namespace tiercel {
namespace {

constexpr size_t kRecentSteps = 5;
constexpr double kFarFactor = 1.5;
/// Less than this is a hiccup of the machine's, however short the steps.
constexpr double kLeastDriftSeconds = 0.1;
constexpr size_t kHost = index_of(Queue::host);

double seconds_between(Clock::time_point start, Clock::time_point end) {
  return std::chrono::duration<double>(end - start).count();
}

}  // namespace

PlanWatch::PlanWatch(const Plan& plan, Profile& profile) : plan_(plan), profile_(profile) {
  sums_.host_seconds.resize(plan.schedules.step.last().queue(Queue::host).size());
}

PlanWatch::~PlanWatch() {
  try {
    if (steps_ > 0) profile_.learn(plan_.schedules.step.last(), average());
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the cache can do without.
  }
}

std::optional<std::string> PlanWatch::add(const Timeline& timeline, double seconds) {
  // The first step has no update and touches fresh memory, and a checkpoint is not in the plan.
  if (!std::exchange(warmed_up_, true) || profile_.is_brief() ||
      !timeline[index_of(Queue::checkpoint)].empty() ||
      timeline[kHost].size() != sums_.host_seconds.size()) {
    return std::nullopt;
  }
  for (size_t i = 0; i < timeline[kHost].size(); ++i) {
    sums_.host_seconds[i] += seconds_between(timeline[kHost][i].start, timeline[kHost][i].end);
  }
  std::vector<Span> transfers;
  const Clock::time_point origin = timeline[kHost].front().start;
  for (const Queue queue : {Queue::read, Queue::write}) {
    for (const auto& [start, end] : timeline[index_of(queue)]) {
      transfers.push_back({seconds_between(origin, start), seconds_between(origin, end)});
    }
  }
  sums_.storage_seconds += covered_seconds(std::move(transfers));
  // Now and then, since a long run may end by being killed.
  if (++steps_ >= 16 && std::has_single_bit(static_cast<uint64_t>(steps_))) {
    profile_.learn(plan_.schedules.step.last(), average());
  }

  if (recent_seconds_.size() == kRecentSteps) recent_seconds_.erase(recent_seconds_.begin());
  recent_seconds_.push_back(seconds);
  if (warned_ || recent_seconds_.size() < kRecentSteps) return std::nullopt;
  const double typical = median(recent_seconds_);
  const double longer = std::max(typical, plan_.step_seconds);
  const double shorter = std::min(typical, plan_.step_seconds);
  warned_ = longer > kFarFactor * shorter && longer - shorter > kLeastDriftSeconds;
  return warned_ ? std::optional(explain(typical)) : std::nullopt;
}

ObservedStep PlanWatch::average() const {
  ObservedStep mean = sums_;
  for (double& seconds : mean.host_seconds) seconds /= static_cast<double>(steps_);
  mean.storage_seconds /= static_cast<double>(steps_);
  return mean;
}

std::string PlanWatch::explain(double seconds) const {
  const Simulation expected = simulate(plan_.schedules.step.last(), profile_.machine());
  const ObservedStep seen = average();
  std::string text = fmt::format(
      "steps take {:.3g} s, and the plan predicted {:.3g} s. {} CPU computes for {:.3g} s where "
      "{:.3g} s were predicted",
      seconds, plan_.step_seconds,
      plan_.schedules.step.program().groups() > 1 ? "In a step's last group, the" : "The",
      std::reduce(seen.host_seconds.begin(), seen.host_seconds.end()),
      covered_seconds(expected.spans[kHost]));
  if (seen.storage_seconds > 0) {
    text += fmt::format(", and storage works for {:.3g} s where {:.3g} s were",
                        seen.storage_seconds, expected.storage_seconds());
  }
  if (seconds > plan_.step_seconds) text += ". Other programs may be using the machine";
  return text + ". The next run will plan with the rates of this one";
}

}  // namespace tiercel
