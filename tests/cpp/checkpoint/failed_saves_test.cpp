// What a run does while its --out is full, broken or gone.

#include <sched.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "checkpoint/resumed_runs.h"
#include "support/scenario.h"
#include "tiercel/model/ends.h"
#include "tiercel/model/families/model_config.h"
#include "tiercel/model/weights/weights.h"
#include "tiercel/output/output_claim.h"

namespace tiercel::testing {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPauses = "The run pauses";

/// Acts on the files after certain steps, and when the run says that it pauses.
struct Meddler : Listener {
  std::map<int64_t, std::function<void()>> after_step;
  std::function<void()> at_start = [] {};
  std::function<void()> in_pause = [] {};

  void started(int64_t step) override {
    Listener::started(step);
    at_start();
  }
  void stepped(const StepMetrics& metrics) override {
    Listener::stepped(metrics);
    if (after_step.contains(metrics.step)) after_step[metrics.step]();
  }
  void warning(const std::string& message) override {
    Listener::warning(message);
    if (message.find(kPauses) != std::string::npos) in_pause();
  }
  int times_heard(std::string_view words) const {
    int count = 0;
    for (size_t at = said.find(words); at != std::string::npos; at = said.find(words, at + 1)) {
      ++count;
    }
    return count;
  }
};

class FailedSaves : public ResumedRuns {
 protected:
  FailedSaves() {
    // Only a run that is to give up waits so long, and those tests shorten it.
    options.storage_timeout_seconds = 60;
  }
  ~FailedSaves() override { unsetenv("TIERCEL_ARENA"); }  // NOLINT(concurrency-mt-unsafe)

  static void keep_state_on_storage() { setenv("TIERCEL_ARENA", "smallest", 1); }  // NOLINT

  /// Returns the first rank's error, or nothing.
  std::string meddle(int ranks = 1) {
    std::string error;
    run_thread_job(ranks, [&](Communicator& job) {
      Observer silent;
      try {
        train(options, job, job.rank() == 0 ? meddler : silent);
      } catch (const RunError& failure) {
        if (job.rank() == 0) error = failure.what();
      }
    });
    return error;
  }

  /// Once the run has started, since it would refuse to otherwise.
  void block_checkpoints() {
    meddler.at_start = [this] {
      remove_all(checkpoints().root());
      std::ofstream(checkpoints().root()) << "no folder";
    };
  }

  /// The staged model is lost, and no other can be begun.
  void block_model() const {
    remove_all(staging());
    std::ofstream(staging()) << "no folder";
  }
  fs::path staging() const { return options.out / ".tiercel-partial"; }

  void expect_whole_output(int ranks = 1) {
    const fs::path expected = undisturbed(ranks);
    expect_same_as(expected);
    for (const char* name : {"config.json", "tokenizer.json"}) {
      EXPECT_EQ(content_of(options.out / name), content_of(expected / name));
    }
    EXPECT_TRUE(nlohmann::json::accept(content_of(options.out / "plan.json")));
    EXPECT_TRUE(exists(options.out / kRecordName));
  }

  /// Its final norm starts with `weight`.
  void start_from_model(DType dtype, float weight) {
    const ModelConfig config = read_model_config(options.model);
    const auto weights = random_weights(config, 0);
    const auto writer = create_model_folder(config, {options.model, path() / "input", dtype});
    for (const TensorSpec& tensor : tensors_of(config)) {
      const auto [rows, cols] = tensor.shape;
      std::vector<float> values(rows * cols);
      weights->read(tensor.whole(), values);
      if (tensor.id == final_norm()) values[0] = weight;
      writer->write(tensor.whole(), values);
    }
    writer->commit();
    options.model = path() / "input";
    options.from_scratch = false;
  }

  /// AdamW's first step moves each weight by the rate.
  void overflow_fp16_in_training() {
    options.steps = 1;
    options.optimizer = {.learning_rate = 1e5, .schedule = LearningRateSchedule::constant};
  }

  /// Runs `test` in a process with mounts of its own, with `out` on a small disk.
  void on_small_disk(const std::function<void()>& test) {
    constexpr int kMayNotMount = 77;
    create_directory(disk());
    options.out = disk() / "out";
    std::fflush(nullptr);
    const pid_t child = fork();
    if (child == 0) {
      if (unshare(CLONE_NEWNS) != 0 ||
          mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0 ||
          mount("tmpfs", disk().c_str(), "tmpfs", 0, "size=4m") != 0) {
        _exit(kMayNotMount);
      }
      try {
        test();
      } catch (const std::exception& error) {
        ADD_FAILURE() << error.what();
      }
      std::fflush(nullptr);
      _exit(HasFailure() ? 1 : 0);
    }
    int status = 0;
    waitpid(child, &status, 0);
    if (WIFEXITED(status) && WEXITSTATUS(status) == kMayNotMount) GTEST_SKIP() << "cannot mount";
    EXPECT_EQ(status, 0);
  }
  fs::path disk() const { return path() / "disk"; }
  void fill_disk() const {
    std::ofstream filler(disk() / "filler", std::ios::app);
    while (filler << std::string(4096, 'x') << std::flush) continue;
  }
  void free_disk() const { remove(disk() / "filler"); }

  Meddler meddler;
};

TEST_F(FailedSaves, ACheckpointIsWaitedForAndChangesNoBit) {
  keep_state_on_storage();
  for (const int ranks : {1, 2}) {
    options.out = path() / fmt::format("out-{}", ranks);
    options.micro_batch = options.group = 1;
    options.checkpoints = {.every_steps = 3, .keep = 9};
    meddler = {};
    block_checkpoints();
    meddler.in_pause = [&] { remove(checkpoints().root()); };
    EXPECT_EQ(meddle(ranks), "");
    EXPECT_EQ(meddler.times_heard(kPauses), 1) << meddler.said;
    EXPECT_EQ(checkpoints().steps(), (Steps{4, 6, 8}));
    expect_whole_output(ranks);

    options.checkpoints.resume_from = checkpoints().path_of(4);
    options.out += "-again";
    run(options, -1, ranks);
    expect_same_as(path() / "undisturbed");
  }
}

TEST_F(FailedSaves, OnceTheTimeIsOverTrainingGoesOnWithoutMorePauses) {
  options.storage_timeout_seconds = 0.05;
  options.checkpoints.every_steps = 1;
  block_checkpoints();
  meddler.after_step[6] = [&] { remove(checkpoints().root()); };
  EXPECT_EQ(meddle(), "");
  EXPECT_EQ(meddler.times_heard(kPauses), 1) << meddler.said;
  EXPECT_EQ(meddler.times_heard("a checkpoint could not be saved"), 1);
  EXPECT_EQ(checkpoints().steps(), (Steps{7, 8}));
  expect_whole_output();
}

TEST_F(FailedSaves, AStopWaitsButNotPastTheDeadline) {
  block_checkpoints();
  options.checkpoints.deadline = std::chrono::system_clock::now();
  EXPECT_TRUE(fails_with<RunError>("could not save it",
                                   [&] { train(options, *make_single_process(), meddler); }));
  EXPECT_FALSE(meddler.heard(kPauses));

  options.checkpoints.deadline.reset();
  remove(checkpoints().root());
  meddler = {};
  block_checkpoints();
  meddler.stop_after = 2;
  meddler.in_pause = [&] { remove(checkpoints().root()); };
  EXPECT_EQ(meddle(), "");
  EXPECT_EQ(checkpoints().steps(), Steps{2});
  resume();
  expect_whole_output();
}

TEST_F(FailedSaves, TheModelIsWrittenAgainFromTheState) {
  keep_state_on_storage();
  options.offload = {path() / "scratch"};
  for (const int ranks : {1, 2}) {
    options.out = path() / fmt::format("out-{}", ranks);
    meddler = {};
    // Only the renaming fails, after every weight has been written.
    meddler.after_step[8] = [&] { create_directories(options.out / "model.safetensors/taken"); };
    meddler.in_pause = [&] { remove_all(options.out / "model.safetensors"); };
    EXPECT_EQ(meddle(ranks), "");
    expect_whole_output(ranks);
  }
}

TEST_F(FailedSaves, AWriteThatFailsInTheMiddleOfTheModelCostsNoState) {
  const auto old_handler = std::signal(SIGXFSZ, SIG_IGN);
  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  meddler.after_step[8] = [&] {
    const rlimit low{20'000, limit.rlim_max};
    setrlimit(RLIMIT_FSIZE, &low);
  };
  meddler.in_pause = [&] { setrlimit(RLIMIT_FSIZE, &limit); };
  EXPECT_EQ(meddle(2), "");
  setrlimit(RLIMIT_FSIZE, &limit);
  std::signal(SIGXFSZ, old_handler);
  EXPECT_TRUE(meddler.heard("model.safetensors: File too large")) << meddler.said;
  expect_whole_output(2);
}

TEST_F(FailedSaves, AModelThatCannotBeSavedLeavesACheckpointEvenInARunWithout) {
  keep_state_on_storage();
  options.storage_timeout_seconds = 0.05;
  options.checkpoints.every_steps = 0;
  meddler.after_step[8] = [&] { block_model(); };
  const std::string error = meddle(2);
  EXPECT_NE(error.find("Step 8 is saved. To continue, run the same command with --resume."),
            std::string::npos)
      << error;
  remove(staging());
  EXPECT_TRUE(resume(2).steps.empty());
  expect_whole_output(2);
}

TEST_F(FailedSaves, AStopEndsTheWaitForTheModelWithACheckpoint) {
  meddler.after_step[8] = [&] { block_model(); };
  meddler.in_pause = [&] { meddler.stop_after = 8; };
  EXPECT_NE(meddle().find("Step 8 is saved"), std::string::npos);
  EXPECT_EQ(checkpoints().steps(), Steps{8});
}

TEST_F(FailedSaves, AnInheritedFp16ThatOverflowsBecomesBf16AlsoAfterAResume) {
  start_from_model(DType::f16, 1);
  overflow_fp16_in_training();
  options.checkpoints.every_steps = 1;
  EXPECT_TRUE(run(options).heard("saved in bf16"));
  options.checkpoints.resume_from = checkpoints().path_of(1);
  options.out += "-again";
  EXPECT_TRUE(run(options).heard("saved in bf16"));
  options.save_dtype = DType::bf16;
  expect_whole_output();
}

TEST_F(FailedSaves, AChosenFp16ThatOverflowsLeavesACheckpointOnEveryHost) {
  overflow_fp16_in_training();
  options.save_dtype = DType::f16;
  options.checkpoints.every_steps = 0;
  EXPECT_TRUE(
      fails_with<RunError>("--resume --save-dtype bf16", [&] { run(options, -1, 2, false); }));
  EXPECT_FALSE(holds_model(options.out));
  options.save_dtype = DType::bf16;
  options.checkpoints.resume = true;
  EXPECT_TRUE(run(options, -1, 2, false).steps.empty());
  expect_whole_output(2);
}

TEST_F(FailedSaves, StartingWeightsBeyondFp16AreRefusedBeforeTraining) {
  start_from_model(DType::f32, -70'000);
  options.save_dtype = DType::f16;
  EXPECT_TRUE(fails_with<UserError>("magnitude 70000", [&] { run(options, -1, 2); }));
}

TEST_F(FailedSaves, ADeletedOrRenamedOutIsMadeAgain) {
  keep_state_on_storage();
  const fs::path moved = path() / "moved";
  options.checkpoints = {.every_steps = 2, .keep = 9};
  options.grid = {1, 1, 2, 1};
  const fs::path expected = undisturbed(2);
  meddler.after_step[3] = [&] {
    fs::rename(options.out, moved);
    fs::rename(options.model, path() / "moved-model");
  };
  meddler.after_step[4] = [&] {
    EXPECT_TRUE(fails_with<UserError>("another run", [&] { require_unclaimed(options.out); }));
  };
  meddler.after_step[8] = [&] { remove_all(options.out); };
  EXPECT_EQ(meddle(2), "");
  EXPECT_FALSE(meddler.heard(kPauses)) << meddler.said;
  EXPECT_EQ(file_size(moved / ".tiercel-partial/model.safetensors"), 0U);
  EXPECT_EQ(checkpoints().steps(), Steps{8});
  EXPECT_EQ(content_of(checkpoints().path_of(8) / "model/tokenizer.json"),
            content_of(expected / "tokenizer.json"));
  fs::rename(path() / "moved-model", options.model);
  expect_whole_output(2);
}

TEST_F(FailedSaves, AnAdaptersCheckpointsOutlastTheFilesOfItsBase) {
  start_from_model(DType::f32, 1);
  options.lora.rank = 2;
  options.checkpoints.every_steps = 4;
  const std::string config = content_of(options.model / "config.json");
  const std::string tokenizer = content_of(options.model / "tokenizer.json");
  meddler.after_step[1] = [&] {
    std::ofstream(options.model / "config.json") << "{}";
    remove(options.model / "tokenizer.json");
  };
  EXPECT_EQ(meddle(), "");
  EXPECT_EQ(content_of(checkpoints().path_of(8) / "model/config.json"), config);
  EXPECT_EQ(content_of(options.out / "tokenizer.json"), tokenizer);
}

TEST_F(FailedSaves, ALostCheckpointIsReplacedAtOnce) {
  options.checkpoints = {.every_steps = 4, .keep = 9};
  meddler.after_step[5] = [&] { remove_all(checkpoints().root()); };
  EXPECT_EQ(meddle(), "");
  EXPECT_EQ(checkpoints().steps(), (Steps{6, 8}));
}

TEST_F(FailedSaves, TheFolderAroundOutIsWaitedForAndMadeOnlyInTheEnd) {
  const fs::path runs = path() / "runs";
  options.out = runs / "out";
  meddler.after_step[2] = [&] { fs::rename(runs, path() / "away"); };
  meddler.in_pause = [&] {
    EXPECT_FALSE(exists(runs));
    fs::rename(path() / "away", runs);
  };
  EXPECT_EQ(meddle(), "");
  EXPECT_EQ(meddler.times_heard("up to date later"), 1) << meddler.said;
  expect_whole_output();

  remove_all(runs);
  options.storage_timeout_seconds = 0.05;
  meddler.in_pause = [] {};
  EXPECT_EQ(meddle(), "");
  expect_whole_output();
}

TEST_F(FailedSaves, TheModelOfAnotherRunInTheSamePlaceIsLeftAlone) {
  options.storage_timeout_seconds = 0.05;
  TrainOptions other = options;
  other.steps = 2;
  meddler.after_step[3] = [&] {
    remove_all(options.out);
    run(other);
  };
  EXPECT_NE(meddle().find("another run has left its model"), std::string::npos);
  options = other;
  expect_whole_output();
}

TEST_F(FailedSaves, TheMetricsCatchUpAfterAFullDisk) {
  on_small_disk([&] {
    options.steps = 40;
    options.checkpoints.every_steps = 0;
    meddler.after_step[2] = [&] { fill_disk(); };
    meddler.after_step[30] = [&] {
      EXPECT_LT(figures_in(options.out).size(), 30U);
      EXPECT_TRUE(content_of(options.out / "metrics.jsonl").ends_with("}\n"));
      free_disk();
    };
    meddler.after_step[31] = [&] { EXPECT_EQ(figures_in(options.out).size(), 31U); };
    // The model has its room reserved.
    meddler.after_step[32] = [&] { fill_disk(); };
    EXPECT_EQ(meddle(), "");
    EXPECT_FALSE(meddler.heard(kPauses)) << meddler.said;
    EXPECT_LE(meddler.times_heard("up to date later"), 2);
    expect_whole_output();
  });
}

TEST_F(FailedSaves, OlderCheckpointsGoWhenTheDiskStaysFull) {
  on_small_disk([&] {
    options.storage_timeout_seconds = 0.05;
    options.checkpoints = {.every_steps = 1, .keep = 9};
    meddler.stop_after = 5;
    meddler.after_step[5] = [&] { fill_disk(); };
    EXPECT_EQ(meddle(), "");
    EXPECT_TRUE(meddler.heard("before step 4 are removed")) << meddler.said;
    EXPECT_EQ(checkpoints().steps(), (Steps{4, 5}));
    free_disk();
    resume();
    expect_whole_output();
  });
}

TEST_F(FailedSaves, NothingIsWrittenBeneathAMountThatIsAway) {
  on_small_disk([&] {
    options.out = disk();
    options.checkpoints.every_steps = 4;
    meddler.after_step[2] = [&] { ASSERT_EQ(umount2(disk().c_str(), MNT_DETACH), 0); };
    meddler.in_pause = [&] {
      EXPECT_TRUE(is_empty(disk()));
      ASSERT_EQ(mount("tmpfs", disk().c_str(), "tmpfs", 0, "size=4m"), 0);
    };
    EXPECT_EQ(meddle(), "");
    EXPECT_TRUE(meddler.heard("no longer mounted")) << meddler.said;
    EXPECT_EQ(checkpoints().steps(), (Steps{5, 8}));
    expect_whole_output();
  });
}

TEST_F(FailedSaves, PublishedFilesDoNotNameTheDefaultScratchsPlace) {
  keep_state_on_storage();
  run(options);
  for (const char* name : {"metrics.jsonl", "plan.json"}) {
    const std::string text = content_of(options.out / name);
    EXPECT_NE(text.find("\"scratch\""), std::string::npos) << name;
    EXPECT_EQ(text.find(path().string()), std::string::npos) << name;
  }
}

/// The last weights of a run that saves twice after every step.
std::vector<float> train_with_saves(const Settings& settings, const Scenario& scenario) {
  const TempFolder folder;
  const auto store =
      open_chunk_store({.paths = {folder.path()}, .warn = [](const std::string&) {}});
  const auto cpu = make_cpu_backend({});
  const auto job = make_single_process();
  const auto device = scenario.on_device ? make_simulated_device({.seed = scenario.seed}) : nullptr;
  job->form_grid(settings.grid);
  if (device) device->form_grid(*job, {settings.grid, 0});
  RankTrainer trainer(settings, {*cpu, device.get(), *store, *job}, {});
  cpu->reserve(trainer.workload());
  if (device) device->backend().reserve(trainer.workload());
  trainer.adopt(scenario.plan(trainer.planner()), nullptr);
  const auto ignore = [](double /*fraction*/) {};
  trainer.load(*random_weights(settings.model, settings.batches.seed), ignore);

  const auto save = [&] {
    std::vector<float> weights;
    trainer.save(
        [&](ParameterId /*parameter*/, std::span<float> master) {
          weights.insert(weights.end(), master.begin(), master.end());
        },
        ignore);
    return weights;
  };
  const auto batches = synthetic_batches(settings.batches);
  std::vector<float> weights;
  for (int64_t step = 0; step < batches->steps(); ++step) {
    trainer.step(*batches, step, ignore);
    weights = save();
    EXPECT_TRUE(save() == weights);
  }
  return weights;
}

TEST(SavingBetweenSteps, ChangesNoBitWhereverChunksLive) {
  Settings settings = tiny_settings(DType::bf16);
  settings.batches.row_length = 12;
  const std::vector<float> expected = Scenario().run(settings).weights;
  for (uint64_t seed = 0; seed < 8; ++seed) {
    EXPECT_TRUE(train_with_saves(settings, Scenario::random(seed, seed % 2 == 1)) == expected)
        << seed;
  }
}

}  // namespace
}  // namespace tiercel::testing
