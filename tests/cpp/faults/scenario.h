#pragma once

#include <array>
#include <string>
#include <string_view>

#include "faults/system_calls.h"
#include "tiercel/job/train_options.h"

// What a seed stands for: a run, a fault, and what Tiercel promises about it.

namespace tiercel::testing {

inline constexpr int64_t kForEver = INT64_MAX;

// Below the folder of a job.
inline constexpr const char* kOutDisk = "disk";
inline constexpr const char* kOut = "disk/out";
inline constexpr const char* kCheckpoints = "disk/out/checkpoints";
inline constexpr const char* kScratch = "scratch";

struct Variant {
  GridShape grid;
  MomentFormat moments;
  DType precision;
  int64_t keep;
  bool evaluates;
};

/// The last two have two ranks, and the middle two evaluate.
inline constexpr std::array<Variant, 4> kVariants{
    {{{1, 1, 1, 1}, MomentFormat::fp32, DType::bf16, 2, false},
     {{1, 1, 1, 1}, MomentFormat::int8, DType::bf16, 1, true},
     {{1, 1, 2, 1}, MomentFormat::bf16, DType::bf16, 2, true},
     {{2, 1, 1, 1}, MomentFormat::fp32, DType::f32, 2, false}}};

/// What `out` holds when the run starts.
enum class Start : uint8_t { nothing, third_step, own_model, own_sharded_model };

/// What happens at the call that a fault of the kind `event` or `s3_event` strikes.
enum class Event : uint8_t {
  none,
  signal,          ///< As in Python: an exception before the first step, and later a request.
  observer_error,  ///< The observer's next call throws.
  out_deleted,
  out_away,  ///< Its parent has another name for `Fault::seconds`.
  rank_stuck,
  rank_silent,
  credentials_expire,  ///< New ones come after `Fault::seconds`, unless the fault is for ever.
  s3_restart,
};

/// In the order in which a run goes through them.
enum class Stage : uint8_t { planning, loading, training, saving };

/// Beyond the bits of an undisturbed run, which every case must end with.
enum class Promise : uint8_t {
  none,
  carries_on,     ///< Once training has started, the run does not end early.
  loses_no_step,  ///< It stops within a step, and all that had ended are saved.
  tells_way_on,   ///< If it ends after training has started, its error says how to go on.
  times_out,      ///< It ends by a time limit of its own.
};

struct Scenario {
  std::string_view name;
  size_t variant = 0;
  Start start = Start::nothing;
  bool saves = true;
  bool spills = false;
  /// Its folder is relative to the job's, and its first call is yet to be chosen.
  Fault fault;
  Event event = Event::none;
  Stage first_stage = Stage::planning;  ///< Of those in which the fault may begin.
  Stage last_stage = Stage::saving;
  /// If given, a signal counts only when the run first sees it as it reports this phase.
  std::string_view phase;
  double stall_seconds = 0;  ///< For which the call takes longer that a signal arrives in.
  int victim = -1;           ///< The rank that gets a signal or stops, or -1 for all.
  bool flips_on_disk = false;
  Promise promise = Promise::none;
  double storage_timeout_seconds = 60;

  bool uses_s3() const { return fault.kind >= FaultKind::s3_error; }
  bool signals() const { return event == Event::signal || event == Event::observer_error; }
  bool stops_rank() const { return event == Event::rank_stuck || event == Event::rank_silent; }
  bool is_in_place() const { return start >= Start::own_model; }
};

/// The first seeds have one of each kind.
Scenario scenario_of(int seed);
int number_of_kinds();

}  // namespace tiercel::testing
