#include "tiercel/engine/train.h"

#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "support/expect_error.h"
#include "support/simulated_device.h"
#include "support/tiny_job.h"
#include "tiercel/core/units.h"
#include "tiercel/data/token_file.h"

namespace tiercel::testing {
namespace {

struct Recorder : Observer {
  RunPlan plan;
  std::vector<StepMetrics> steps;

  void planned(const RunPlan& given) override { plan = given; }
  void stepped(const StepMetrics& metrics) override { steps.push_back(metrics); }
};

class Train : public ::testing::Test {
 protected:
  Train() {
    setenv("TIERCEL_CACHE", (folder_.path() / "cache").c_str(),
           1);  // NOLINT(concurrency-mt-unsafe)
    std::ofstream(folder_.path() / "config.json")
        << R"({"model_type": "llama", "hidden_size": 128, "intermediate_size": 512,
               "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 999})";
    TokenFileWriter writer(options_.tokens);
    for (int32_t id = 0; id < 500; ++id) writer.append(std::array{id * 7 % 41});
    writer.end_document();
    writer.finish();
  }

  TempFolder folder_;
  TrainOptions options_{.model = folder_.path(),
                        .tokens = folder_.path() / "tokens",
                        .out = folder_.path() / "out",
                        .from_scratch = true,
                        .overwrite = true,
                        .steps = 3,
                        .seq_len = 16,
                        .batch_size = 2,
                        .threads = 1,
                        .device = DeviceChoice::cpu,
                        .micro_batch = 1};
  std::unique_ptr<Communicator> job_ = make_single_process();
  Recorder recorder_;
};

TEST_F(Train, TheSmallestDeviceBudgetGivesTheCpusModel) {
  train(options_, *job_, recorder_);
  const std::string expected = content_of(options_.out / "model.safetensors");

  const auto device = make_simulated_device();
  options_.device_memory_bytes = kMiB;
  std::string refusal;
  try {
    train(options_, *device, *job_, recorder_);
  } catch (const UserError& error) {
    refusal = error.what();
  }
  const size_t advice = refusal.rfind("--device-memory ");
  ASSERT_NE(advice, std::string::npos) << refusal;
  options_.device_memory_bytes = std::stoll(refusal.substr(advice + 16)) * kMiB;
  train(options_, *device, *job_, recorder_);

  EXPECT_TRUE(content_of(options_.out / "model.safetensors") == expected);
  const StatePlacement& optimizer = recorder_.plan.placement.at(2);
  EXPECT_GT(optimizer.memory_bytes, optimizer.device_bytes);
  EXPECT_LE(recorder_.plan.device_arena_bytes, 8 * kMiB);
}

TEST_F(Train, TheTraceIsJsonWithEveryPhase) {
  options_.trace = folder_.path() / "trace.json";
  options_.recompute = Recompute::all;
  train(options_, *make_simulated_device(), *job_, recorder_);
  std::set<std::string> categories;
  for (const auto& event : nlohmann::json::parse(content_of(options_.trace))) {
    categories.insert(event.value("cat", ""));
    EXPECT_GE(event.value("dur", 0.0), 0);
  }
  for (const char* name :
       {"load", "update", "forward", "recompute", "backward", "save", "upload"}) {
    EXPECT_TRUE(categories.contains(name)) << name;
  }
}

TEST_F(Train, AnInterruptedRunLeavesOnlyItsPlanMetricsAndCheckpoint) {
  options_.steps = 100000;
  struct : Recorder {
    // Once, since a second exception would end the run before it has saved.
    void progress(std::string_view /*phase*/, double /*fraction*/) override {
      if (!steps.empty() && !std::exchange(has_thrown, true)) throw RunError("interrupted");
    }
    bool has_thrown = false;
  } interrupter;
  EXPECT_TRUE(fails_with<RunError>(
      "interrupted", [&] { train(options_, *make_simulated_device(), *job_, interrupter); }));
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(options_.out)) {
    names.insert(entry.path().filename());
  }
  EXPECT_EQ(names, (std::set<std::string>{"checkpoints", "metrics.jsonl", "plan.json"}));
}

TEST_F(Train, AFailedRunLeavesTheOldModelItsMetrics) {
  train(options_, *job_, recorder_);
  const std::string before = content_of(options_.out / "metrics.jsonl");
  options_.optimizer = {.learning_rate = 1e30, .clip = 0};
  EXPECT_THROW(train(options_, *job_, recorder_), RunError);
  EXPECT_EQ(content_of(options_.out / "metrics.jsonl"), before);
}

TEST_F(Train, AnAbsurdGroupIsRefusedBeforeItIsPlanned) {
  options_.batch_size = options_.group = 1 << 20;
  options_.memory_bytes = 4 * kGiB;
  EXPECT_TRUE(fails_with<UserError>("smaller --group", [&] { train(options_, *job_, recorder_); }));
}

TEST_F(Train, ABudgetIsHeldToWhatIsFree) {
  options_.memory_bytes = int64_t{1} << 60;
  train(options_, *job_, recorder_);
  EXPECT_LT(recorder_.plan.memory_budget_bytes, int64_t{1} << 50);
}

TEST_F(Train, DivergenceStopsTheRunAndSavesNothing) {
  options_.optimizer = {.learning_rate = 1e30, .clip = 0};
  EXPECT_TRUE(fails_with<RunError>("diverged", [&] { train(options_, *job_, recorder_); }));
  EXPECT_FALSE(exists(options_.out / "model.safetensors"));
}

}  // namespace
}  // namespace tiercel::testing
