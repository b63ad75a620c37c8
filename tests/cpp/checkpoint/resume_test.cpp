#include <cmath>

#include "checkpoint/resumed_runs.h"
#include "support/simulated_device.h"
#include "tiercel/checkpoint/resumption.h"
#include "tiercel/checkpoint/stored_options.h"
#include "tiercel/engine/export.h"
#include "tiercel/model/families/model_config.h"
#include "tiercel/model/weights/weights.h"

namespace tiercel::testing {
namespace {

namespace fs = std::filesystem;

using Resume = ResumedRuns;

/// The largest difference between the weights of two models.
float distance(const fs::path& one, const fs::path& other) {
  const ModelConfig config = read_model_config(one);
  const auto first = open_weights(one, config, {});
  const auto second = open_weights(other, config, {});
  float largest = 0;
  for (const TensorSpec& tensor : tensors_of(config)) {
    const auto [rows, cols] = tensor.shape;
    std::vector<float> a(rows * cols);
    std::vector<float> b(a.size());
    first->read(tensor.whole(), a);
    second->read(tensor.whole(), b);
    for (size_t i = 0; i < a.size(); ++i) largest = std::max(largest, std::abs(a[i] - b[i]));
  }
  return largest;
}

TEST_F(Resume, InTheMiddleOfTheSecondEpochGivesTheSameBits) {
  options.steps.reset();
  options.epochs = 2.5;
  for (const MomentFormat format : {MomentFormat::fp32, MomentFormat::bf16, MomentFormat::int8}) {
    options.optimizer.moments = format;
    options.out += "+";
    const Listener paused = run(options, 5);
    EXPECT_EQ(paused.end.stop_request, SIGTERM);
    EXPECT_TRUE(paused.heard("Stopped after step 5 of 9")) << paused.said;
    EXPECT_FALSE(holds_model(options.out));

    const Listener resumed = resume();
    EXPECT_EQ(resumed.first_step, 5);
    EXPECT_FALSE(resumed.heard("rounding"));
    expect_same_as(undisturbed());
  }
}

TEST_F(Resume, TakesEveryOptionThatIsNotGiven) {
  options.model = undisturbed();
  fs::rename(options.model, path() / "base");
  const TrainOptions bare{.model = path() / "base",
                          .tokens = options.tokens,
                          .out = options.out,
                          .device = DeviceChoice::cpu,
                          .checkpoints = {.resume = true}};
  options.model = bare.model;
  options.from_scratch = options.shuffle = false;
  options.save_dtype = DType::f16;
  options.steps.reset();
  options.epochs = 2.25;
  options.seed = ~uint64_t{0};
  options.lora = {.rank = 3, .alpha = 1.5, .targets = {"q_proj", "down_proj"}};
  options.lora.token_rows = {4, 9};
  options.optimizer = {.learning_rate = 0.1 / 3,
                       .min_learning_rate = 1e-5,
                       .warmup_steps = 3,
                       .schedule = LearningRateSchedule::linear,
                       .weight_decay = 0.2,
                       .clip = 0.01,
                       .beta1 = 0.7,
                       .beta2 = 0.8,
                       .epsilon = 1e-5,
                       .moments = MomentFormat::bf16};
  options.precision = DType::f32;
  options.checkpoints = {.every_steps = 2, .keep = 9, .caller_options = {{"own", "value"}}};
  options.holdout = 0.2;
  options.eval_every = 3;
  options.goldfish = 4;
  options.goldfish_context = 2;
  run(options, 1, 2);

  const OptionTexts stored = find_stored_run(bare).value().options;
  TrainOptions completed = bare;
  EXPECT_EQ(take_options(stored, completed), stored) << "A fact is stored and never read back.";
  check_training(bare, 2);
  const Listener resumed = run(bare, -1, 2);
  EXPECT_TRUE(resumed.heard("--lora 3") && resumed.steps.at(1).evaluation) << resumed.said;
  EXPECT_EQ(checkpoints().steps().at(2), 4);
  expect_same_as(undisturbed(2));
  EXPECT_EQ(find_stored_run(bare).value().manifest.caller_options.at("own"), "value");
  EXPECT_TRUE(run(bare).end.had_finished);

  TrainOptions longer = bare;
  longer.steps = resumed.end.step + 1;
  longer.checkpoints.allow_changes = true;
  EXPECT_EQ(run(longer).steps.size(), 1U);
}

TEST_F(Resume, OnADeviceGivesTheSameBits) {
  options.optimizer.moments = MomentFormat::int8;
  options.checkpoints = {.every_steps = 1, .resume = true};
  options.optimizer.warmup_steps = 0;
  options.steps = 3;
  options.batch_size = options.micro_batch = 1;
  const fs::path expected = undisturbed();
  for (const bool spills : {false, true}) {
    if (spills) setenv("TIERCEL_ARENA", "smallest", 1);  // NOLINT(concurrency-mt-unsafe)
    options.out += "+";
    for (const auto& [from, stop] : {std::pair{"", 2}, std::pair{"1", -1}}) {
      options.checkpoints.resume_from = from;
      Listener listener;
      listener.stop_after = stop;
      train(options, *make_simulated_device({.memory_bytes = 524 << 20}), *make_single_process(),
            listener);
    }
    unsetenv("TIERCEL_ARENA");  // NOLINT(concurrency-mt-unsafe)
    expect_same_as(expected);
  }
}

TEST_F(Resume, TakesTheSavedGridAndMicroBatch) {
  options.grid = {1, 2, 1, 2};
  options.micro_batch = 1;
  options.optimizer.moments = MomentFormat::int8;
  const fs::path expected = undisturbed(4);
  run(options, 3, 4);
  options.grid.reset();
  options.micro_batch.reset();
  options.batch_size.reset();
  EXPECT_EQ(resume(4).plan.grid, (GridShape{1, 2, 1, 2}));
  expect_same_as(expected);
}

TEST_F(Resume, PlansAnewWhereTheSavedMicroBatchNoLongerFits) {
  options.micro_batch = 3;
  run(options, 1);
  options.micro_batch.reset();
  options.checkpoints.resume = true;
  Listener listener;
  const auto alone = make_single_process();
  Resumption resumption(options, nullptr, *alone, listener);
  Steps tried;
  resumption.attempt([&](const TrainOptions& pinned) {
    resumption.compare({}, 8);
    tried.push_back(pinned.micro_batch.value_or(0));
    if (pinned.micro_batch) throw UserError("too little memory");
  });
  EXPECT_EQ(tried, (Steps{3, 0}));
}

TEST_F(Resume, OnOtherGridsAgreesToRounding) {
  options.precision = DType::f32;
  const fs::path expected = undisturbed();
  options.checkpoints.resume = true;
  int64_t stop = 2;
  for (const GridShape& grid : {GridShape{3, 1, 1, 1}, GridShape{2, 2, 1, 1}, GridShape{1, 1, 3, 1},
                                GridShape{1, 1, 1, 1}}) {
    options.grid = grid;
    EXPECT_EQ(run(options, stop, Grid{grid}.ranks()).heard("agrees to rounding"), stop > 2);
    stop += 2;
  }
  // One step moves a weight by 1e-2.
  EXPECT_LT(distance(options.out, expected), 1e-4);
  EXPECT_EQ(figures_in(options.out).size(), 8U);
}

TEST_F(Resume, SmallMomentsMoveToOtherBlocksAndFormats) {
  options.precision = DType::f32;
  const fs::path exact = undisturbed();
  options.checkpoints = {.resume = true, .allow_changes = true};
  run(options, 5);
  options.optimizer.moments = MomentFormat::int8;
  run(options, 6, 2);
  run(options, 7, 3);
  options.optimizer.moments = MomentFormat::bf16;
  resume();
  // The last three steps move a weight by up to 8e-3.
  EXPECT_LT(distance(options.out, exact), 2e-3);
}

TEST_F(Resume, RanksNeedNoSharedFolder) {
  options.checkpoints = {.every_steps = 1, .resume = true};
  run(options, 4, 3, false);
  const fs::path elsewhere = CheckpointFolder(options.out.string() + "-elsewhere").path_of(4);
  EXPECT_TRUE(exists(elsewhere / "state-00002.bin"));
  EXPECT_EQ(run(options, -1, 3, false).first_step, 4);
  EXPECT_FALSE(exists(elsewhere));
  expect_same_as(undisturbed(3));
}

TEST_F(Resume, AnAdapterContinuesAndExports) {
  options.model = undisturbed();
  fs::rename(options.model, path() / "base");
  options.model = path() / "base";
  options.from_scratch = false;
  options.lora = {.rank = 3, .targets = {"q_proj", "down_proj"}, .token_rows = {5, 1, 2}};
  run(options, 3, 2);
  resume(2);
  expect_same_as(undisturbed(2));

  Listener listener;
  export_checkpoint({.checkpoint = options.out, .output = {.out = path() / "exported"}}, listener);
  EXPECT_TRUE(model_in(path() / "exported") == model_in(options.out));
  EXPECT_EQ(content_of(path() / "exported/adapter_config.json"),
            content_of(options.out / "adapter_config.json"));
}

TEST_F(Resume, AnExportIsTheModelOfThatStep) {
  options.optimizer.schedule = LearningRateSchedule::constant;
  options.grid = {2, 1, 2, 1};
  options.checkpoints = {.every_steps = 3, .keep = 5};
  run(options, -1, 4);
  EXPECT_EQ(checkpoints().steps(), (Steps{3, 6, 8}));
  options.steps = 3;
  const fs::path expected = undisturbed(4);
  fs::remove_all(options.model);

  Listener listener;
  const fs::path out = path() / "exported";
  EXPECT_EQ(
      export_checkpoint({.checkpoint = checkpoints().path_of(3), .output = {.out = out}}, listener),
      3);
  for (const char* name : {"model.safetensors", "config.json", "tokenizer.json"}) {
    EXPECT_TRUE(content_of(out / name) == content_of(expected / name)) << name;
  }
}

TEST_F(Resume, AFinishedRunIsLeftAlone) {
  EXPECT_EQ(resume().first_step, 0);
  EXPECT_FALSE(exists(checkpoints().root()));
  const auto written = last_write_time(options.out / "model.safetensors");
  const Listener again = resume();
  EXPECT_TRUE(again.end.had_finished && again.end.step == 8 && again.first_step == -1);
  EXPECT_EQ(last_write_time(options.out / "model.safetensors"), written);

  options.steps = 9;
  EXPECT_TRUE(fails_with<UserError>("--steps (was 8, is 9)", [&] { resume(); }));
  options.checkpoints.allow_changes = true;
  EXPECT_TRUE(fails_with<UserError>("left no checkpoint", [&] { resume(); }));
  fs::remove(options.out / kRecordName);
  EXPECT_TRUE(fails_with<UserError>("already holds a model", [&] { resume(); }));
}

TEST_F(Resume, AFinishedRunCanBeMadeLonger) {
  options.optimizer.schedule = LearningRateSchedule::constant;
  options.checkpoints.every_steps = 100;
  run(options);
  options.steps = 10;
  options.checkpoints.allow_changes = true;
  EXPECT_EQ(resume().first_step, 8);
  expect_same_as(undisturbed());
}

TEST_F(Resume, ChangesAreNamed) {
  run(options, 3);
  const std::vector<std::string> before = figures_in(options.out);
  EXPECT_TRUE(fails_with<UserError>("Continue that with --resume", [&] { run(options); }));
  options.checkpoints.resume = true;
  const auto refused = [&](std::string_view words,
                           const std::function<void(TrainOptions&)>& change) {
    TrainOptions changed = options;
    change(changed);
    return fails_with<UserError>(words, [&] { run(changed); });
  };
  EXPECT_TRUE(refused("--lr (was 0.01, is 0.5), --clip (was 1, is 0). Give", [](TrainOptions& o) {
    o.optimizer.learning_rate = 0.5;
    o.optimizer.clip = 0;
  }));
  options.checkpoints.allow_changes = true;
  write_records(path() / "fewer", [](int32_t record) { return record > 0; });
  EXPECT_TRUE(refused("the data", [&](TrainOptions& o) { o.tokens = path() / "fewer"; }));
  EXPECT_TRUE(refused("--seed (was 0, is 1)", [](TrainOptions& o) { o.seed = 1; }));
  EXPECT_TRUE(refused("--batch-size", [](TrainOptions& o) { o.batch_size = 2; }));
  EXPECT_TRUE(refused("past that", [](TrainOptions& o) { o.steps = 2; }));
  EXPECT_TRUE(refused("the model's weights", [&](TrainOptions& o) {
    o.model = undisturbed();
    o.from_scratch = false;
    o.checkpoints.take_stored_options = false;
  }));
  EXPECT_EQ(figures_in(options.out), before);

  options.optimizer = {.learning_rate = 0.003, .schedule = LearningRateSchedule::constant};
  EXPECT_EQ(resume().steps.front().lr, 0.003);
}

TEST_F(Resume, AnEarlierCheckpointReplacesTheLaterOnes) {
  options.checkpoints = {.every_steps = 2, .keep = 9};
  run(options, 7);
  options.checkpoints.resume_from = "3";
  EXPECT_TRUE(
      fails_with<UserError>("one of the steps 2, 4, 6, 7", [&] { check_training(options, 1); }));
  options.checkpoints.resume_from = "2";
  run(options, 3);
  EXPECT_EQ(checkpoints().steps(), (Steps{2, 3}));

  options.checkpoints.resume_from = checkpoints().path_of(3);
  options.out += "-branch";
  EXPECT_EQ(run(options).first_step, 3);
  expect_same_as(undisturbed());
}

TEST_F(Resume, DamageToAnyFileIsReportedAndTheOneBeforeIsUsed) {
  options.checkpoints.every_steps = 2;
  run(options, 5, 2);
  const fs::path newest = checkpoints().path_of(5);
  int files = 0;
  for (const auto& entry : fs::recursive_directory_iterator(newest)) {
    if (entry.is_directory()) continue;
    const std::string whole = content_of(entry);
    for (const bool cut : {false, true}) {
      cut ? resize_file(entry, whole.size() - 1) : flip_bit(entry, whole.size() * 8 - 20 - files++);
      Listener listener;
      EXPECT_EQ(export_checkpoint(
                    {.checkpoint = options.out, .output = {.out = path() / "x", .overwrite = true}},
                    listener),
                4);
      EXPECT_TRUE(listener.heard(entry.path().string())) << listener.said;
      std::ofstream(entry.path()) << whole;
    }
  }
  EXPECT_EQ(files, 6);

  flip_bit(newest / "state-00001.bin", 12345);
  flip_bit(checkpoints().path_of(4) / "state-00000.bin", 99);
  EXPECT_TRUE(fails_with<UserError>("There is none before it", [&] { resume(2); }));
  flip_bit(checkpoints().path_of(4) / "state-00000.bin", 99);
  const Listener resumed = resume(2);
  EXPECT_TRUE(resumed.first_step == 4 && resumed.heard("step-000005 is damaged"));
  expect_same_as(undisturbed(2));
}

TEST_F(Resume, ALaterFormatIsNotTakenForDamage) {
  options.checkpoints.every_steps = 1;
  run(options, 2);
  const fs::path manifest = checkpoints().path_of(2) / kManifestName;
  std::ofstream(manifest) << seal_manifest(R"("format": "tiercel checkpoint", "version": 2})");
  EXPECT_TRUE(fails_with<UserError>("Use a newer Tiercel", [&] { resume(); }));
}

}  // namespace
}  // namespace tiercel::testing
