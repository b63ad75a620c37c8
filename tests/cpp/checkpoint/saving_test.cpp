#include <random>

#include "checkpoint/resumed_runs.h"
#include "tiercel/backend/cpu/cpu_backend.h"
#include "tiercel/checkpoint/pacing.h"
#include "tiercel/checkpoint/room.h"
#include "tiercel/checkpoint/state_file.h"
#include "tiercel/model/ends.h"
#include "tiercel/model/families/model_config.h"
#include "tiercel/model/weights/weights.h"

namespace tiercel::testing {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

using Checkpoints = ResumedRuns;

TEST_F(Checkpoints, KeepsTheNewestAndChangesNothing) {
  options.checkpoints = {.every_seconds = 1e-9, .keep = 3};
  create_directories(checkpoints().root() / "step-000001-mine");
  run(options);
  EXPECT_EQ(checkpoints().steps(), (Steps{6, 7, 8}));
  EXPECT_EQ(std::distance(fs::directory_iterator(checkpoints().root()), {}), 4);
  expect_same_as(undisturbed());

  options.overwrite = true;
  options.checkpoints = {};
  run(options, 1);
  EXPECT_EQ(checkpoints().steps(), Steps{1});
  EXPECT_EQ(resume().first_step, 1);
}

TEST_F(Checkpoints, ADeadlineStopsAllRanksAtACheckpoint) {
  options.checkpoints.deadline = std::chrono::system_clock::now() + 1s;
  const Listener stopped = run(options, -1, 2);
  EXPECT_TRUE(stopped.end.out_of_time && stopped.end.step == 1);
  options.checkpoints.deadline = std::chrono::system_clock::now() + 1h;
  EXPECT_FALSE(resume(2).end.is_paused());
  expect_same_as(undisturbed(2));
}

TEST_F(Checkpoints, TwoRunsCannotShareAFolder) {
  struct Rival : Listener {
    TrainOptions options;
    void stepped(const StepMetrics& metrics) override {
      Listener::stepped(metrics);
      EXPECT_TRUE(fails_with<UserError>("another run", [&] { check_training(options, 1); }));
      EXPECT_TRUE(fails_with<UserError>("another run",
                                        [&] { train(options, *make_single_process(), *this); }));
    }
  } rival;
  options.checkpoints.every_steps = 1;
  rival.options = options;
  rival.options.overwrite = true;
  train(options, *make_single_process(), rival);
  expect_same_as(undisturbed());
}

TEST_F(Checkpoints, AStepThatIsNotFiniteLeavesNoTrace) {
  // In bf16, the rare token's row has an infinity.
  const ModelConfig config = read_model_config(options.model);
  const auto weights = random_weights(config, 0);
  const auto writer = create_model_folder(config, {options.model, path() / "wild", DType::f32});
  for (const TensorSpec& tensor : tensors_of(config)) {
    const auto [rows, cols] = tensor.shape;
    std::vector<float> values(rows * cols);
    weights->read(tensor.whole(), values);
    if (tensor.id == token_table()) values[kRareToken * cols] = 3.4e38F;
    writer->write(tensor.whole(), values);
  }
  writer->commit();
  options.model = path() / "wild";
  options.from_scratch = options.shuffle = false;
  options.batch_size = 2;
  options.steps = 6;
  options.optimizer = {.learning_rate = 1e-2, .schedule = LearningRateSchedule::constant};
  options.checkpoints = {.every_steps = 2, .keep = 9};

  const Listener first = run(options, 4);
  EXPECT_TRUE(first.steps.at(2).skipped && first.heard("step 3 is skipped")) << first.said;
  EXPECT_EQ(checkpoints().steps(), (Steps{3, 4}));
  resume();

  write_records(options.tokens, [](int32_t record) { return record / 2 != 2; });
  options.steps = 5;
  EXPECT_TRUE(model_in(undisturbed()) == model_in(options.out));
}

TEST_F(Checkpoints, AStreakOfThemStopsTheRunAndKeepsTheGoodCheckpoint) {
  options.steps = 100;
  run(options, 2);
  options.optimizer = {.learning_rate = 1e30, .clip = 0};
  options.checkpoints = {.every_steps = 1, .keep = 1, .allow_changes = true};
  EXPECT_TRUE(fails_with<RunError>("diverged at step 4: at step 13", [&] { resume(); }));
  EXPECT_EQ(checkpoints().steps(), Steps{2});
  EXPECT_FALSE(holds_model(options.out));
}

TEST_F(Checkpoints, RoomIsNeededForOneMoreThanAreKept) {
  const CheckpointFolder here(path());
  const auto free = static_cast<int64_t>(fs::space(path()).available);
  RoomNeeds needs{.checkpoint_bytes = free / 5 * 2, .saves = 9, .keep = 2};
  RunPlan plan;
  Listener listener;
  const auto check = [&] { require_room(here, needs, plan, listener); };
  EXPECT_TRUE(fails_with<UserError>("needs it for 3 of", check));
  needs.keep = 1;
  check();
  plan.placement = {{.storage_bytes = free}};
  plan.paths = {{.name = path(), .share = 1}};
  EXPECT_TRUE(fails_with<UserError>("--keep-checkpoints", check));
  needs.saves = 0;
  check();
  EXPECT_TRUE(listener.heard("if this run is stopped early"));
}

TEST(SavePacing, PlansForTheDefaultOnlyInALongRun) {
  EXPECT_EQ(SavePacing({}).expected_saves(0, 100, 1), 0);
  EXPECT_EQ(SavePacing({}).expected_saves(0, 100, 60), 4);
  EXPECT_EQ(SavePacing({.every_steps = 10}).expected_saves(15, 40, 1), 3);
}

TEST(SavePacing, LeavesTimeForTheSave) {
  SavePacing pacing({.deadline = std::chrono::system_clock::now() + 1h});
  pacing.expect_save_to_take(600);
  EXPECT_FALSE(pacing.is_late());
  pacing.expect_save_to_take(1800);
  EXPECT_TRUE(pacing.is_late());
}

TEST(StateFile, GivesBackAnyRunOfBytesAndNoticesAnyFlip) {
  const TempFolder folder;
  std::mt19937_64 random(1);
  for (const int64_t size : {int64_t{1}, 2 * kMiB, 4 * kMiB + 77}) {
    std::string content(size, '\0');
    for (char& letter : content) letter = static_cast<char>(random());
    const fs::path path = folder.path() / "state-00000.bin";
    StateFileWriter writer(path, size);
    for (std::string_view rest = content; !rest.empty();) {
      const std::string_view piece = rest.substr(0, random() % (2 * kMiB));
      writer.append(piece);
      rest.remove_prefix(piece.size());
    }
    const StateFileInfo info{.data_bytes = size, .checksum = writer.finish()};
    const auto verify = [&] { StateFileReader(folder.path(), {info}).verify(0, [](double) {}); };
    verify();
    StateFileReader reader(folder.path(), {info});
    for (int round = 0; round < 8; ++round) {
      const auto offset = static_cast<int64_t>(random() % size);
      const auto count = static_cast<int64_t>(random() % (size - offset)) + 1;
      EXPECT_TRUE(reader.read_text(0, offset, count) == content.substr(offset, count));
    }
    flip_bit(path, random());
    EXPECT_TRUE(fails_with<RunError>("checksum", verify));
  }
}

TEST(Manifest, AbsurdSizesAreRefusedWithoutBeingAllocated) {
  const TempFolder folder;
  Manifest manifest{.steps = 1, .states = {{.data_bytes = int64_t{1} << 60}}};
  const auto reread = [&] { return parse_manifest(format_manifest(manifest), "manifest"); };
  EXPECT_TRUE(fails_with<UserError>("data_bytes", reread));
  manifest.states = {{.data_bytes = int64_t{1} << 43}};
  std::ofstream(folder.path() / "state-00000.bin") << "short";
  EXPECT_TRUE(fails_with<RunError>("has 5 bytes", [&] {
    StateFileReader(folder.path(), reread().states).verify(0, [](double) {});
  }));
  manifest.companions = {{"../outside"}};
  EXPECT_TRUE(fails_with<UserError>("no file inside", reread));
  manifest.grid = {1 << 30, 1 << 30, 1 << 30, 1};
  EXPECT_TRUE(fails_with<UserError>("grid", reread));
}

}  // namespace
}  // namespace tiercel::testing
