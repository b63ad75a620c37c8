// Each case is a tiny run in a process of its own, with a fault at a random moment. It is resumed
// until it ends, and must then have the bits and the metrics of an undisturbed run.
// TIERCEL_FAULT_CASES says how many there are, and TIERCEL_FAULT_SEED which is the first.

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <csignal>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <random>
#include <set>
#include <thread>

#include "faults/attempt.h"
#include "model/model_folder.h"
#include "support/tiny_job.h"
#include "tiercel/output/checkpoint_folder.h"

namespace tiercel::testing {
namespace {

namespace fs = std::filesystem;

constexpr int kMostMisses = 60;
constexpr int kMostFailures = 30;
constexpr const char* kModel = R"("model_type": "llama", "hidden_size": 16, "vocab_size": 97,
    "intermediate_size": 21, "num_hidden_layers": 1, "num_attention_heads": 2)";

const char* variable(const char* name) {
  return std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
}

int number_in(const char* name, int fallback) {
  return variable(name) != nullptr ? std::stoi(variable(name)) : fallback;
}

int failures_so_far() {
  return ::testing::UnitTest::GetInstance()->current_test_info()->result()->total_part_count();
}

/// Kinds that can strike the same calls share the runs that count those.
FaultKind kind_that_counts_alike(FaultKind kind) {
  using enum FaultKind;
  if (kind == power_cut || kind == dead_rank || kind == io_error) return kill;
  return std::min(kind, s3_error);
}

/// The files that a loader would read.
std::map<std::string, std::string> model_in(const fs::path& folder) {
  std::map<std::string, std::string> files;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("model") || name == "config.json" || name == "tokenizer.json") {
      files[name] = content_of(entry);
    }
  }
  return files;
}

/// Apart from whole checkpoints, and from leases, which a killed run may leave empty.
std::set<std::string> files_below(const fs::path& folder) {
  std::set<std::string> names;
  std::error_code absent;
  for (const auto& entry : fs::recursive_directory_iterator(folder, absent)) {
    const std::string name = entry.path().lexically_relative(folder);
    if (entry.is_directory() || name.starts_with("checkpoints/step-")) continue;
    if (!name.ends_with("/lease")) names.insert(name);
  }
  return names;
}

/// The held-out loss after each step that has one.
std::map<int64_t, double> evaluations_in(const fs::path& out) {
  std::map<int64_t, double> losses;
  std::ifstream file(out / "metrics.jsonl");
  for (std::string line; std::getline(file, line);) {
    const nlohmann::json metrics = nlohmann::json::parse(line, nullptr, false);
    if (metrics.contains("initial_eval_loss")) losses[0] = metrics["initial_eval_loss"];
    if (metrics.contains("eval_loss")) losses[metrics["step"]] = metrics["eval_loss"];
  }
  return losses;
}

class Faults : public ::testing::Test, protected TinyJob {
 protected:
  Faults()
      : trail_(*static_cast<Trail*>(mmap(nullptr, sizeof(Trail), PROT_READ | PROT_WRITE,
                                         MAP_SHARED | MAP_ANONYMOUS, -1, 0))) {
    options.out = path() / kOut;
    options.steps = 5;
    options.micro_batch = 4;
    options.chunk_bytes = 1 << 20;
    write_text(options.model / "config.json", fmt::format("{{{}}}", kModel));
    write_records(path() / "held-out", [](int32_t record) { return record < 3; });
    const ModelFolder source(kModel);
    copy(options.model / "tokenizer.json", source.path());
    source.stage({.target = input_model(Start::own_model)})->commit();
    source.stage({.target = input_model(Start::own_sharded_model), .shard_bytes = 3000})->commit();
  }
  ~Faults() override { munmap(&trail_, sizeof(Trail)); }

  /// Returns how the run got over the fault.
  const char* run_case(const Scenario& given) {
    scenario_ = given;
    choose_options();
    bool ended = attempt_until_struck();
    check_attempt();
    check_promise(ended);
    const std::set<int64_t> unevaluated = evaluations_given_up();
    const char* outcome = trail_.paused ? "paused" : "carried on";
    if (!ended || trail_.lost_model) {
      outcome = "resumed";
      resume_to_the_end();
    }
    check_result(unevaluated);
    return outcome;
  }

 private:
  fs::path input_model(Start start) const {
    return path() / (start == Start::own_model ? "single" : "sharded");
  }
  std::string error() const { return trail_.error.data(); }
  bool says(std::string_view words) const { return error().find(words) != std::string::npos; }
  /// The same run with no fault.
  Scenario calm() const { return {.spills = scenario_.spills}; }

  /// Returns whether the run came to its end.
  bool attempt(const TrainOptions& given, const Scenario& scenario, int64_t stop_after = -1) {
    const int status = attempt_run(given, scenario, path(), trail_, stop_after);
    const bool is_orderly =
        WIFEXITED(status) ? WEXITSTATUS(status) <= 1 : WTERMSIG(status) == SIGKILL;
    EXPECT_TRUE(is_orderly && !says("a bug in Tiercel")) << "status " << status << ": " << error();
    return status == 0 && !trail_.stopped;
  }

  /// Threads make the calls vary, and a case counts only if its fault has really struck.
  bool attempt_until_struck() {
    std::mt19937_64 random(scenario_.fault.seed);
    if (scenario_.flips_on_disk) {
      prepare();
      flip_bit_in_newest_checkpoint(random);
      const bool ended = attempt(run_, calm());
      EXPECT_TRUE(!ended || trail_.saw_damage);
      return ended;
    }
    const int64_t moments = count_moments();
    for (int misses = 0; misses < kMostMisses; ++misses) {
      scenario_.fault.first_call = static_cast<int64_t>(random() % (moments + 1));
      if (scenario_.event == Event::s3_restart && misses > 0) await_server();
      prepare();
      const bool ended = attempt(run_, scenario_);
      if (scenario_.event == Event::none ? trail_.counts.struck > 0
                                         : trail_.event_took_effect.load()) {
        return ended;
      }
      // On a busy machine, the short time limits may end a job before its rank stops.
      EXPECT_TRUE(ended || scenario_.stops_rank() || !scenario_.phase.empty()) << error();
    }
    ADD_FAILURE() << "nothing was struck: " << error();
    return false;
  }

  void choose_options() {
    const Variant& variant = kVariants[scenario_.variant];
    run_ = options;
    run_.grid = variant.grid;
    run_.optimizer.moments = variant.moments;
    run_.precision = variant.precision;
    if (variant.evaluates) {
      run_.eval_tokens = path() / "held-out";
      run_.eval_every = 2;
    }
    run_.checkpoints = {.every_steps = 0};
    run_.from_scratch = !scenario_.is_in_place();
    if (scenario_.is_in_place()) run_.model = input_model(scenario_.start);
    expected_ =
        path() / fmt::format("undisturbed-{}-{}", scenario_.variant, run_.model.stem().string());
    if (!exists(expected_)) {
      TrainOptions plain = run_;
      plain.out = expected_;
      EXPECT_TRUE(attempt(plain, {})) << error();
    }

    run_.checkpoints = {
        .every_steps = scenario_.saves ? 2 : 0, .keep = variant.keep, .resume = true};
    if (scenario_.start == Start::third_step && !exists(paused())) {
      TrainOptions first = run_;
      first.out = paused();
      attempt(first, {}, 3);
      EXPECT_EQ(trail_.saved_step, 3) << error();
    }
    run_.storage_timeout_seconds = scenario_.storage_timeout_seconds;
    run_.overwrite = scenario_.is_in_place();
    if (scenario_.is_in_place()) run_.model = run_.out;
    // With a rate it takes no turns at the disk, in which other tests would wait for its faults.
    if (scenario_.spills) run_.offload = {(path() / kScratch).string() + ",rate=100GB/s"};
    if (scenario_.uses_s3()) {
      run_.offload.front() += ",size=160KiB";  // Three quarters of what the run needs.
      run_.offload.push_back(fmt::format("{}/faults", variable("TIERCEL_TEST_S3")));
    }
  }

  fs::path paused() const { return expected_.string() + "-paused"; }

  void prepare() {
    remove_all(run_.out);
    remove_all(path() / kScratch);
    create_directories(run_.out);
    promised_step_ = scenario_.start == Start::third_step ? 3 : 0;
    if (scenario_.start == Start::nothing) return;
    const fs::path source = scenario_.is_in_place() ? input_model(scenario_.start) : paused();
    copy(source, run_.out, fs::copy_options::recursive);
  }

  /// A run that nothing strikes counts the moments to choose from.
  int64_t count_moments() {
    const Scenario& it = scenario_;
    int64_t& moments = moments_[fmt::format(
        "{} {} {} {} {} {} {} {}", static_cast<int>(kind_that_counts_alike(it.fault.kind)),
        it.variant, static_cast<int>(it.start), it.saves, it.spills, it.fault.folder,
        static_cast<int>(it.first_stage), static_cast<int>(it.last_stage))];
    if (moments == 0) {
      Scenario harmless = it;
      harmless.fault.first_call = kForEver;
      TrainOptions patient = run_;
      patient.storage_timeout_seconds = harmless.storage_timeout_seconds = 60;
      prepare();
      EXPECT_TRUE(attempt(patient, harmless)) << error();
      moments = trail_.counts.could_strike;
    }
    return moments;
  }

  void flip_bit_in_newest_checkpoint(std::mt19937_64& random) const {
    const CheckpointFolder checkpoints(run_.out);
    std::vector<fs::path> files;
    for (const auto& entry :
         fs::recursive_directory_iterator(checkpoints.path_of(checkpoints.steps().back()))) {
      if (entry.is_regular_file()) files.push_back(entry);
    }
    std::ranges::sort(files);
    flip_bit(files[random() % files.size()], random());
  }

  /// What must hold whenever a process has ended.
  void check_attempt() {
    if (exists(run_.out / "config.json")) {
      const auto model = model_in(run_.out);
      EXPECT_TRUE(model == model_in(expected_) ||
                  (scenario_.is_in_place() && model == model_in(input_model(scenario_.start))));
    }
    const FaultKind kind = scenario_.fault.kind;
    if (kind != FaultKind::flipped_bit && kind != FaultKind::io_error) {
      EXPECT_FALSE(trail_.saw_damage);
      EXPECT_TRUE(trail_.first_step < 0 || trail_.first_step >= promised_step_)
          << "it went on from step " << trail_.first_step << ", not " << promised_step_;
    }
    if (trail_.first_step >= 0) promised_step_ = trail_.first_step;
    promised_step_ = std::max<int64_t>(promised_step_, trail_.saved_step);
    if (trail_.lost_model) promised_step_ = 0;
  }

  void check_promise(bool ended) {
    const bool had_started = trail_.first_step >= 0;
    switch (scenario_.promise) {
      case Promise::none:
        break;
      case Promise::carries_on:
        EXPECT_TRUE(ended || (!had_started && scenario_.fault.kind != FaultKind::short_transfers))
            << error();
        break;
      case Promise::loses_no_step:
        EXPECT_LE(trail_.steps_after_signal, 1);
        EXPECT_TRUE(says("interrupted") || (!trail_.failed && scenario_.event == Event::signal))
            << error();
        promised_step_ = std::max<int64_t>(promised_step_, trail_.last_step);
        break;
      case Promise::tells_way_on:
        EXPECT_TRUE(ended || !had_started || says("--resume")) << error();
        break;
      case Promise::times_out:
        EXPECT_TRUE(says(fmt::format("Rank {} has made no progress", scenario_.victim)) ||
                    says(fmt::format("rank {} has given no sign of life", scenario_.victim)))
            << error();
        break;
    }
  }

  /// A signal, or storage that is lost, cuts the evaluation short that is under way or comes next.
  std::set<int64_t> evaluations_given_up() const {
    if (!scenario_.signals() && !(trail_.failed && scenario_.spills)) return {};
    if (trail_.last_step == 1) return {0};
    return {trail_.last_step};
  }

  void check_result(const std::set<int64_t>& unevaluated) {
    ASSERT_TRUE(exists(run_.out));
    EXPECT_TRUE(model_in(run_.out) == model_in(expected_));
    EXPECT_EQ(figures_in(run_.out), figures_in(expected_));
    const auto evaluations = evaluations_in(run_.out);
    auto wanted = evaluations_in(expected_);
    for (const int64_t step : unevaluated) {
      if (!evaluations.contains(step)) wanted.erase(step);
    }
    EXPECT_EQ(evaluations, wanted);
    check_for_leftovers();
    if (scenario_.event == Event::s3_restart) await_server();
  }

  void check_for_leftovers() const {
    // These may strike the very removal.
    if (scenario_.fault.kind == FaultKind::io_error || scenario_.event == Event::out_away) return;
    // Scratch whose lease was lost stays for days, in case its run lives on another host.
    if (scenario_.fault.kind == FaultKind::power_cut) remove_all(run_.out / "scratch");
    EXPECT_EQ(files_below(run_.out), files_below(expected_));
    // A run that finds nothing left to do opens no offload path.
    if (trail_.first_step < 0) return;
    EXPECT_EQ(files_below(path() / kScratch), std::set<std::string>());
  }

  void resume_to_the_end() {
    TrainOptions again = run_;
    again.storage_timeout_seconds = Scenario{}.storage_timeout_seconds;
    // Spilling takes most of the time, and the runs that start after the third step try it.
    if (!attempt(again, {})) {
      ASSERT_TRUE(scenario_.fault.kind == FaultKind::flipped_bit && says("none before it"))
          << error();
      again.checkpoints.resume = false;  // As the message advises.
      again.overwrite = true;
      ASSERT_TRUE(attempt(again, {})) << error();
    }
    check_attempt();
  }

  /// A run may have ended without it, and the next would refuse to start.
  void await_server() {
    for (int tries = 0; prepare(), !attempt(run_, {}); ++tries) {
      ASSERT_LT(tries, 100) << error();
      std::this_thread::sleep_for(std::chrono::milliseconds(300));
    }
  }

  Trail& trail_;
  Scenario scenario_;
  TrainOptions run_;
  fs::path expected_;
  int64_t promised_step_ = 0;  ///< The last that a run has said is saved, or had to save.
  std::map<std::string, int64_t> moments_;
};

TEST_F(Faults, EveryCaseEndsInTheBitsOfAnUndisturbedRun) {
  const int first = number_in("TIERCEL_FAULT_SEED", 0);
  const int end = first + number_in("TIERCEL_FAULT_CASES", number_of_kinds());
  for (int seed = first, failed = 0; seed < end && failed < kMostFailures; ++seed) {
    const Scenario scenario = scenario_of(seed);
    if (scenario.uses_s3() && variable("TIERCEL_TEST_S3") == nullptr) continue;
    const bool needs_minio = scenario.fault.kind == FaultKind::s3_event;
    if (needs_minio && variable("TIERCEL_TEST_S3_KEEPER") == nullptr) continue;
    const std::string name = fmt::format("TIERCEL_FAULT_SEED={}: {}", seed, scenario.name);
    SCOPED_TRACE(name);
    const int failures_before = failures_so_far();
    const char* outcome = run_case(scenario);
    if (failures_so_far() > failures_before) {
      outcome = "FAILED";
      ++failed;
    }
    std::cout << name << ": " << outcome << '\n' << std::flush;
  }
}

}  // namespace
}  // namespace tiercel::testing
