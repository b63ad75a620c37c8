// Each case is a tiny run in a process of its own, with a fault at a random moment. It is resumed
// until it ends, and must then have the bits and the metrics of an undisturbed run.
// TIERCEL_FAULT_CASES says how many there are, and TIERCEL_FAULT_SEED which is the first.

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <map>
#include <random>
#include <thread>

#include "faults/system_calls.h"
#include "support/thread_job.h"
#include "support/tiny_job.h"
#include "tiercel/engine/checkpoint/folder.h"

namespace tiercel::testing {
namespace {

namespace fs = std::filesystem;

constexpr int kDefaultCases = 40;
constexpr int kHangSeconds = 300;
constexpr int64_t kForEver = INT64_MAX;

constexpr std::array kKindNames{"none",      "kill -9",     "power cut",       "dead rank",
                                "full disk", "I/O error",   "short transfers", "flipped bit",
                                "S3 error",  "S3 time-out", "S3 restart"};

const char* variable(const char* name) {
  return std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
}

int number_in(const char* name, int fallback) {
  return variable(name) != nullptr ? std::stoi(variable(name)) : fallback;
}

/// S3 takes seconds and the others milliseconds, so it gets nine cases in a hundred.
FaultKind kind_of(int seed) {
  const int place = seed % 100;
  if (place == 35) return FaultKind::s3_restart;
  if (place % 25 == 23) return FaultKind::s3_error;
  if (place % 25 == 24) return FaultKind::s3_time_out;
  return static_cast<FaultKind>(1 + seed % 7);
}

/// What an attempt leaves for the test, however it ends.
struct Trail {
  FaultCounts counts;
  std::atomic<int64_t> first_step = -1;
  std::atomic<int64_t> saved_step = 0;
  std::atomic<bool> saw_damage = false;
  std::array<char, 1000> error{};
};

class Witness : public Observer {
 public:
  Witness(Trail& trail, int64_t stop_after) : trail_(trail), stop_after_(stop_after) {}

  void warning(const std::string& message) override {
    if (message.find("is damaged") != std::string::npos) trail_.saw_damage = true;
  }
  void started(int64_t step) override { trail_.first_step = step; }
  void saved(int64_t step, const std::string& /*folder*/) override { trail_.saved_step = step; }
  void stepped(const StepMetrics& metrics) override { step_ = metrics.step; }
  int stop_request() override { return step_ == stop_after_ ? SIGTERM : 0; }

 private:
  Trail& trail_;
  int64_t stop_after_;
  int64_t step_ = 0;
};

struct Variant {
  GridShape grid;
  MomentFormat moments;
  DType precision;
  int64_t keep;
};

constexpr std::array<Variant, 4> kVariants{{{{1, 1, 1, 1}, MomentFormat::fp32, DType::bf16, 2},
                                            {{1, 1, 1, 1}, MomentFormat::int8, DType::bf16, 1},
                                            {{1, 1, 2, 1}, MomentFormat::bf16, DType::bf16, 2},
                                            {{2, 1, 1, 1}, MomentFormat::fp32, DType::f32, 2}}};

class Faults : public ::testing::Test, protected TinyJob {
 protected:
  Faults()
      : trail_(static_cast<Trail*>(mmap(nullptr, sizeof(Trail), PROT_READ | PROT_WRITE,
                                        MAP_SHARED | MAP_ANONYMOUS, -1, 0))) {
    options.steps = 5;
    options.micro_batch = 4;
    options.chunk_bytes = 1 << 20;
    options.storage_timeout_seconds = 0.05;
    std::ofstream(options.model / "config.json")
        << R"({"model_type": "llama", "hidden_size": 16, "intermediate_size": 21,
               "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 97})";
  }
  ~Faults() override { munmap(trail_, sizeof(Trail)); }

  /// Returns whether the run came to its end.
  bool attempt(const TrainOptions& given, const Fault& fault, int64_t stop_after = -1) {
    new (trail_) Trail;
    const pid_t child = fork();
    if (child == 0) run_child(given, fault, stop_after);
    int status = 0;
    waitpid(child, &status, 0);
    const bool is_orderly =
        WIFEXITED(status) ? WEXITSTATUS(status) <= 1 : WTERMSIG(status) == SIGKILL;
    EXPECT_TRUE(is_orderly) << "status " << status << ": " << trail_->error.data();
    return status == 0;
  }

  [[noreturn]] void run_child(const TrainOptions& given, const Fault& fault, int64_t stop_after) {
    alarm(kHangSeconds);
    if (!given.offload.empty()) setenv("TIERCEL_ARENA", "smallest", 1);  // NOLINT
    inject(fault, given.out.string() + "/", trail_->counts);
    const int ranks = Grid{given.grid.value()}.ranks();
    const auto rank_main = [&](Communicator& job) {
      try {
        Witness witness(*trail_, stop_after);
        train(given, job, witness);
      } catch (const std::exception& error) {
        std::string_view(error.what()).copy(trail_->error.data(), trail_->error.size() - 1);
        _exit(dynamic_cast<const std::runtime_error*>(&error) != nullptr ? 1 : 2);
      }
    };
    // A rank that gives up its collectives ends the job, as it does under a launcher.
    run_thread_job(ranks, rank_main, [ranks] {
      if (ranks > 1) _exit(1);
    });
    if (fault.kind == FaultKind::power_cut && fault.first_call != kForEver) cut_power();
    _exit(0);
  }

  void choose_variant(size_t index) {
    options.grid = kVariants[index].grid;
    options.optimizer.moments = kVariants[index].moments;
    options.precision = kVariants[index].precision;
    options.offload.clear();
    options.checkpoints = {.every_steps = 0};
    expected_ = path() / fmt::format("undisturbed-{}", index);
    TrainOptions plain = options;
    plain.out = expected_;
    if (!exists(expected_)) {
      ASSERT_TRUE(attempt(plain, {})) << trail_->error.data();
    }
    options.checkpoints = {.every_steps = 2, .keep = kVariants[index].keep, .resume = true};
  }

  /// An empty folder, or that of a run that was stopped after its third step.
  void prepare(bool is_resumed) {
    remove_all(options.out);
    create_directory(options.out);
    promised_step_ = 0;
    if (!is_resumed) return;
    const fs::path paused = expected_.string() + "-paused";
    if (!exists(paused)) {
      TrainOptions first = options;
      first.out = paused;
      first.offload.clear();
      ASSERT_TRUE(attempt(first, {}, 3));
    }
    copy(paused, options.out, fs::copy_options::recursive);
    promised_step_ = 3;
  }

  Fault choose_fault(FaultKind kind, size_t variant, bool is_resumed, std::mt19937_64& random) {
    Fault fault{.kind = kind, .folder = options.out, .first_call = kForEver, .seed = random()};
    const bool strikes_scratch =
        random() % 4 == 0 || (kind == FaultKind::flipped_bit && !is_resumed);
    if (strikes_scratch || kind >= FaultKind::s3_error) options.offload = {path() / "scratch"};
    if (strikes_scratch) fault.folder = path() / "scratch";
    if (kind >= FaultKind::s3_error) {
      options.offload.push_back(fmt::format("{}/faults,size=32KiB", variable("TIERCEL_TEST_S3")));
    }
    // A run that nothing strikes counts the moments to choose from.
    int64_t& moments = moments_[{std::min(kind, FaultKind::s3_error), variant, is_resumed,
                                 strikes_scratch && kind < FaultKind::s3_error}];
    if (moments == 0) {
      prepare(is_resumed);
      EXPECT_TRUE(attempt(options, fault)) << trail_->error.data();
      moments = trail_->counts.could_strike;
    }
    fault.first_call = static_cast<int64_t>(random() % (moments + 1));
    if (kind == FaultKind::short_transfers || (kind == FaultKind::full_disk && random() % 2 == 0)) {
      fault.calls = kForEver;
    } else if (kind != FaultKind::s3_restart && kind > FaultKind::dead_rank) {
      fault.calls = 1 + static_cast<int64_t>(random() % 4);
    }
    return fault;
  }

  void flip_bit_in_newest_checkpoint(std::mt19937_64& random) const {
    const CheckpointFolder checkpoints(options.out);
    std::vector<fs::path> files;
    for (const auto& entry :
         fs::recursive_directory_iterator(checkpoints.path_of(checkpoints.steps().back()))) {
      if (entry.is_regular_file()) files.push_back(entry);
    }
    std::ranges::sort(files);
    flip_bit(files[random() % files.size()], random());
  }

  void expect_whole_model() const {
    for (const char* name : {"config.json", "model.safetensors", "tokenizer.json"}) {
      EXPECT_TRUE(content_of(options.out / name) == content_of(expected_ / name)) << name;
    }
  }

  /// What must hold whenever a process has ended.
  void check_attempt(FaultKind kind) {
    if (exists(options.out / "config.json")) expect_whole_model();
    const bool spoils_reads = kind == FaultKind::flipped_bit || kind == FaultKind::io_error;
    if (!spoils_reads) {
      EXPECT_FALSE(trail_->saw_damage);
      EXPECT_TRUE(trail_->first_step < 0 || trail_->first_step >= promised_step_);
    }
    if (trail_->first_step >= 0) promised_step_ = trail_->first_step;
    promised_step_ = std::max<int64_t>(promised_step_, trail_->saved_step);
  }

  void resume_to_the_end(FaultKind kind) {
    TrainOptions again = options;
    for (int tries = 1; !attempt(again, {}); ++tries) {
      const std::string_view error = trail_->error.data();
      if (kind == FaultKind::flipped_bit && error.find("none before it") != std::string::npos) {
        again.checkpoints.resume = false;  // As the message advises.
        again.overwrite = true;
      } else {
        ASSERT_TRUE(kind == FaultKind::s3_restart && tries < 60) << error;
        std::this_thread::sleep_for(std::chrono::milliseconds(500));
      }
    }
    check_attempt(kind);
  }

  /// Returns whether the run carried on by itself.
  bool run_case(int seed) {
    std::mt19937_64 random(seed);
    const FaultKind kind = kind_of(seed);
    size_t variant = random() % kVariants.size();
    if (kind == FaultKind::dead_rank) variant |= 2;
    if (kind >= FaultKind::s3_error) variant = 0;
    choose_variant(variant);
    const bool is_resumed = random() % 2 == 0 && kind < FaultKind::s3_error;
    Fault fault = choose_fault(kind, variant, is_resumed, random);
    const bool flips_on_disk = kind == FaultKind::flipped_bit && is_resumed && random() % 3 != 0;

    bool ended = false;
    // Threads make the number of calls vary, and a case counts only if its fault strikes.
    for (bool struck = false; !struck; fault.first_call = fault.first_call * 3 / 4) {
      prepare(is_resumed);
      if (flips_on_disk) flip_bit_in_newest_checkpoint(random);
      ended = attempt(options, flips_on_disk ? Fault{} : fault);
      struck = flips_on_disk || trail_->counts.struck > 0;
      if (!struck && fault.first_call == 0) return ADD_FAILURE() << "nothing was struck", false;
    }
    EXPECT_TRUE(ended || kind != FaultKind::short_transfers) << trail_->error.data();
    EXPECT_TRUE(!ended || !flips_on_disk || trail_->saw_damage);
    check_attempt(kind);
    if (!ended || kind == FaultKind::s3_restart) resume_to_the_end(kind);
    expect_whole_model();
    EXPECT_EQ(figures_in(options.out), figures_in(expected_));
    return ended;
  }

 private:
  Trail* trail_;
  fs::path expected_;
  int64_t promised_step_ = 0;  ///< The last that a run has said is saved.
  std::map<std::tuple<FaultKind, size_t, bool, bool>, int64_t> moments_;
};

TEST_F(Faults, EveryCaseEndsInTheBitsOfAnUndisturbedRun) {
  const int first = number_in("TIERCEL_FAULT_SEED", 0);
  for (int seed = first; seed < first + number_in("TIERCEL_FAULT_CASES", kDefaultCases); ++seed) {
    const FaultKind kind = kind_of(seed);
    if (kind >= FaultKind::s3_error && variable("TIERCEL_TEST_S3") == nullptr) continue;
    if (kind == FaultKind::s3_restart && variable("TIERCEL_TEST_S3_KEEPER") == nullptr) continue;
    const std::string name =
        fmt::format("TIERCEL_FAULT_SEED={}: {}", seed, kKindNames[static_cast<size_t>(kind)]);
    SCOPED_TRACE(name);
    const bool carried_on = run_case(seed);
    if (HasFailure()) return;
    std::cout << name << (carried_on ? ", carried on" : ", resumed") << '\n' << std::flush;
  }
}

}  // namespace
}  // namespace tiercel::testing
