#include "faults/scenario.h"

#include <algorithm>
#include <random>
#include <vector>

#include "tiercel/core/interruption.h"

namespace tiercel::testing {
namespace {

/// Fills in a scenario, with the random choices that the kinds share.
class Draft : public Scenario {
 public:
  explicit Draft(int seed) : random_(seed) {
    variant = below(2) + (one_in(6) ? 2 : 0);  // Two ranks take three times as long.
    start = one_in(2) ? Start::third_step : Start::nothing;
    fault = {.folder = kOut, .seed = random_()};
  }

  size_t below(size_t count) { return random_() % count; }
  bool one_in(size_t count) { return below(count) == 0; }

  Draft& on_out(FaultKind kind) {
    fault.kind = kind;
    return *this;
  }
  Draft& on_scratch(FaultKind kind) {
    spills = true;
    fault.folder = kScratch;
    return on_out(kind);
  }
  Draft& on_a_disk(FaultKind kind) { return one_in(5) ? on_scratch(kind) : on_out(kind); }
  Draft& on_s3(FaultKind kind, Event then = Event::none) {
    variant = 0;
    start = Start::third_step;
    event = then;
    return on_scratch(kind);
  }
  Draft& at(const std::string& place, Event then) {
    fault.folder = place;
    event = then;
    return on_out(FaultKind::event);
  }

  Draft& on_two_ranks() {
    variant |= 2;
    victim = static_cast<int>(below(2));
    return *this;
  }
  /// Before the first step there is nothing to lose, and a run may refuse to start.
  Draft& from_first_step() {
    first_stage = Stage::training;
    return *this;
  }
  Draft& in(Stage stage) {
    first_stage = last_stage = stage;
    return *this;
  }

  Draft& for_a_few_calls() {
    fault.calls = 1 + static_cast<int64_t>(below(4));
    return *this;
  }
  Draft& for_a_while() {
    // S3's client gets over the shorter ones by itself.
    fault.seconds = (uses_s3() ? 0.016 : 0.002) * static_cast<double>(1 << below(7));
    return that(Promise::carries_on);
  }
  Draft& for_good() {
    fault.calls = kForEver;
    storage_timeout_seconds = 0.03;
    return that(Promise::tells_way_on);
  }
  Draft& that(Promise given) {
    promise = given;
    return *this;
  }

  /// These runs are over before they would report progress twice. So the call takes long enough
  /// for that, and the scratch gives a step calls to choose from.
  Draft& in_a_slow_call(Stage stage, Event then) {
    stall_seconds = 1.1 * std::chrono::duration<double>(kTimeBetweenPolls).count();
    spills = one_in(stage == Stage::training ? 2 : 4);
    return at("", then).in(stage);
  }

  /// One in three is an exception instead, as from a Python program's own handler.
  Draft& signal_in(Stage stage) {
    if (variant >= 2) victim = static_cast<int>(below(3)) - 1;
    return in_a_slow_call(stage, one_in(3) ? Event::observer_error : Event::signal)
        .that(Promise::loses_no_step);
  }

  /// Half of these runs have no checkpoint to fall back on.
  void kill_in_final_save(Start given) {
    start = given;
    saves = one_in(2);
    in(Stage::saving).on_out(one_in(2) ? FaultKind::kill : FaultKind::power_cut);
  }

 private:
  std::mt19937_64 random_;
};

struct Kind {
  std::string_view name;
  int share;  ///< Of a thousand cases. Those on S3 cost several times as much as the others.
  void (*fill)(Draft&);
};

using enum FaultKind;

const std::vector<Kind> kKinds{
    {"kill -9", 50, [](Draft& it) { it.on_a_disk(kill); }},
    {"power cut", 60, [](Draft& it) { it.on_a_disk(power_cut); }},
    {"dead rank", 20, [](Draft& it) { it.on_two_ranks().on_a_disk(dead_rank); }},
    {"I/O error", 60,
     [](Draft& it) { it.on_a_disk(io_error).for_a_few_calls().that(Promise::carries_on); }},
    {"short transfers", 25,
     [](Draft& it) { it.on_a_disk(short_transfers).for_good().that(Promise::carries_on); }},
    {"flipped bit", 38,
     [](Draft& it) {
       const bool is_resumed = it.start == Start::third_step;
       (is_resumed ? it.on_a_disk(flipped_bit) : it.on_scratch(flipped_bit)).for_a_few_calls();
       it.flips_on_disk = is_resumed && !it.one_in(3);
     }},
    {"scratch full for a while", 25,
     [](Draft& it) { it.on_scratch(full_disk).for_a_few_calls().for_a_while(); }},
    {"scratch full for good", 20, [](Draft& it) { it.on_scratch(full_disk).for_good(); }},
    {"scratch lost in the final save", 10,
     [](Draft& it) { it.on_scratch(io_error).in(Stage::saving).for_good(); }},
    {"--out full for a while", 70,
     [](Draft& it) { it.on_out(full_disk).for_a_few_calls().for_a_while(); }},
    {"--out full for good", 45, [](Draft& it) { it.on_out(full_disk).for_good(); }},
    {"--out deleted", 60,
     [](Draft& it) {
       it.at(kOut, Event::out_deleted).from_first_step().that(Promise::carries_on);
     }},
    {"--out away and back", 60,
     [](Draft& it) { it.at(kOut, Event::out_away).from_first_step().for_a_while(); }},
    {"signal while planning", 25, [](Draft& it) { it.signal_in(Stage::planning); }},
    {"exception while checking a checkpoint", 10,
     [](Draft& it) {
       it.start = Start::third_step;
       it.signal_in(Stage::planning).at(kCheckpoints, Event::observer_error).phase = "checking";
     }},
    {"signal while loading", 25, [](Draft& it) { it.signal_in(Stage::loading); }},
    {"signal in a step", 50, [](Draft& it) { it.signal_in(Stage::training); }},
    {"signal in a long step", 5,
     [](Draft& it) {
       it.signal_in(Stage::training).at(kScratch, Event::signal).spills = true;
       it.phase = "training";
       it.stall_seconds = 2.3;
     }},
    {"signal while evaluating", 25,
     [](Draft& it) {
       it.variant = it.one_in(8) ? 2 : 1;
       it.signal_in(Stage::training).at(kScratch, it.event).spills = true;
       it.phase = "evaluating";
     }},
    {"signal in a checkpoint", 40,
     [](Draft& it) {
       it.start = Start::nothing;
       it.signal_in(Stage::training).fault.folder = kCheckpoints;
       it.spills = it.one_in(4);
     }},
    {"signal in the final save", 40, [](Draft& it) { it.signal_in(Stage::saving); }},
    {"kill in the final save", 50, [](Draft& it) { it.kill_in_final_save(Start::nothing); }},
    {"kill in a save in place", 40, [](Draft& it) { it.kill_in_final_save(Start::own_model); }},
    {"kill in a save in place, over shards", 40,
     [](Draft& it) { it.kill_in_final_save(Start::own_sharded_model); }},
    {"rank that stops", 37,
     [](Draft& it) {
       const auto stage = static_cast<Stage>(it.below(4));
       it.in_a_slow_call(stage, it.one_in(2) ? Event::rank_stuck : Event::rank_silent);
       it.on_two_ranks().that(Promise::times_out).spills = it.one_in(6);
     }},
    {"S3 error", 8,
     [](Draft& it) { it.on_s3(s3_error).for_a_few_calls().that(Promise::carries_on); }},
    {"S3 time-out", 8,
     [](Draft& it) { it.on_s3(s3_time_out).for_a_few_calls().that(Promise::carries_on); }},
    {"S3 outage", 18,
     [](Draft& it) {
       it.on_s3(s3_outage).from_first_step();
       it.one_in(3) ? it.for_good() : it.for_a_while();
     }},
    {"S3 throttling", 18,
     [](Draft& it) { it.on_s3(s3_throttling).from_first_step().for_a_while(); }},
    {"credentials that expire", 16,
     [](Draft& it) {
       it.on_s3(s3_event, Event::credentials_expire).from_first_step();
       it.one_in(4) ? it.for_good() : it.for_a_while();
     }},
    {"S3 restart", 2,
     [](Draft& it) {
       it.on_s3(s3_event, Event::s3_restart).from_first_step().that(Promise::carries_on);
     }},
};

/// Each kind as often as its share says, and evenly spread.
std::vector<const Kind*> round_of_kinds() {
  std::vector<std::pair<double, const Kind*>> places;
  for (const Kind& kind : kKinds) {
    for (int count = 0; count < kind.share; ++count) {
      places.emplace_back(static_cast<double>(count) / kind.share, &kind);
    }
  }
  std::ranges::sort(places);
  std::vector<const Kind*> round;
  for (const auto& [place, kind] : places) round.push_back(kind);
  return round;
}

}  // namespace

Scenario scenario_of(int seed) {
  static const std::vector<const Kind*> round = round_of_kinds();
  const Kind& kind = *round[seed % round.size()];
  Draft draft(seed);
  draft.name = kind.name;
  kind.fill(draft);
  return static_cast<const Scenario&>(draft);
}

int number_of_kinds() { return static_cast<int>(kKinds.size()); }

}  // namespace tiercel::testing
