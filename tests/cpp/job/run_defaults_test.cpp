#include "tiercel/job/run_defaults.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <random>
#include <tuple>

#include "support/expect_error.h"
#include "support/tiny_job.h"
#include "tiercel/engine/run/run_files.h"
#include "tiercel/job/settings.h"
#include "tiercel/model/families/model_config.h"

namespace tiercel {
namespace {

DataSize like_records(int64_t records, int64_t tokens, int64_t targets) {
  return {records, records, records * tokens, records * targets, tokens};
}

/// The row length, the rows in a step, and the epochs.
std::array<int64_t, 3> default_shape(const DataSize& data) {
  const int64_t length = fitted_row_length(data, 1024);
  const int64_t rows = default_batch_rows(data, length);
  return {length, rows, default_epochs(data, length, rows)};
}

TEST(RunDefaults, GiveTheExamplesOfTheDocs) {
  using Shape = std::array<int64_t, 3>;
  EXPECT_EQ(default_shape(like_records(24, 50, 14)), (Shape{128, 1, 8}));
  EXPECT_EQ(default_shape(like_records(20, 200, 150)), (Shape{512, 1, 3}));
  EXPECT_EQ(default_shape(like_records(300, 200, 150)), (Shape{1024, 1, 1}));
  EXPECT_EQ(default_shape(like_records(10'000, 200, 150)), (Shape{1024, 8, 1}));
  EXPECT_EQ(default_shape(like_records(100'000, 200, 150)), (Shape{1024, 16, 1}));
  EXPECT_EQ(default_shape({1, 100'000, 102'400'000, 102'399'999, 102'400'000}),
            (Shape{1024, 128, 1}));
}

TEST(RunDefaults, MoreRecordsNeverGetSmallerStepsOrMoreEpochs) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 300; ++trial) {
    const int64_t tokens = std::uniform_int_distribution<int64_t>(2, 1024)(random);
    const int64_t targets = std::uniform_int_distribution<int64_t>(1, tokens - 1)(random);
    int64_t last_step_tokens = 0;
    int64_t last_epochs = 16;
    for (int64_t records = 1; records < 1'000'000'000; records *= 4) {
      const DataSize data = like_records(records, tokens, targets);
      const auto [length, rows, epochs] = default_shape(data);
      SCOPED_TRACE(fmt::format("{} records of {} with {} targets", records, tokens, targets));
      EXPECT_TRUE(length >= tokens && length % 128 == 0);
      EXPECT_TRUE(std::has_single_bit(static_cast<uint64_t>(rows)));
      EXPECT_GE(epochs * ceil_div(data.tokens, length), 16 * rows);
      EXPECT_GE(length * rows, last_step_tokens);
      EXPECT_TRUE(epochs >= 1 && epochs <= last_epochs);
      last_step_tokens = length * rows;
      last_epochs = epochs;
    }
    EXPECT_EQ(last_epochs, 1);
  }
}

/// A job with no option for its size or its rate, on chats of a prompt and an answer.
struct OpenJob : testing::TinyJob {
  using Chats = std::vector<std::pair<int64_t, int64_t>>;

  explicit OpenJob(const Chats& chats) {
    options = {.model = options.model, .tokens = options.tokens};
    write_chats(options.tokens, chats);
  }

  static void write_chats(const std::filesystem::path& file, const Chats& chats) {
    TokenFileWriter writer(file);
    for (const auto& [prompt, answer] : chats) {
      writer.append(std::vector<int32_t>(prompt, 1), std::vector<uint8_t>(prompt, 0));
      writer.append(std::vector<int32_t>(answer, 2));
      writer.end_document({.whole = true});
    }
    writer.finish();
  }

  auto chosen(int ranks = 1) const {
    const Settings settings = resolve_settings(options, ranks);
    return std::tuple(settings.batches.row_length, settings.batches.batch_rows,
                      settings.batches.epochs, *settings.optimizer.learning_rate,
                      settings.optimizer.warmup_steps);
  }
};

TEST(RunDefaults, CutNoChatIgnoreTheMachineAndCanBeGivenBack) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 30; ++trial) {
    std::uniform_int_distribution<int64_t> length(1, 2 << trial % 10);
    OpenJob::Chats chats(std::uniform_int_distribution(5, 200)(random));
    int64_t targets = 0;
    for (auto& chat : chats) {
      chat = {length(random), length(random)};
      targets += chat.second;
    }
    OpenJob job(chats);
    const Settings settings = resolve_settings(job.options, 1);
    const auto batches = open_batches(job.options.tokens, settings.batches, {});
    int64_t trained = 0;
    for (int64_t step = 0; step < batches->steps(); ++step) trained += batches->count(step).targets;
    EXPECT_EQ(trained, targets * std::llround(settings.batches.epochs));
    EXPECT_GE(batches->steps(), 16);
    EXPECT_EQ(settings.optimizer.warmup_steps,
              batches->steps() < 20 ? 0 : ceil_div(batches->steps(), 20));

    const auto alone = job.chosen();
    job.options.threads = 3;
    job.options.memory_bytes = 1 << 20;
    EXPECT_EQ(job.chosen(12), alone);

    TrainOptions& given = job.options;
    std::tie(given.seq_len, given.batch_size, given.epochs, given.optimizer.learning_rate,
             given.optimizer.warmup_steps) = alone;
    EXPECT_EQ(job.chosen(), alone);
  }
}

TEST(RunDefaults, AdaptToWhatIsGiven) {
  OpenJob job(OpenJob::Chats(24, {36, 14}));
  const TrainOptions open = job.options;
  EXPECT_EQ(job.chosen(), std::tuple(128, 1, 8.0, 5e-5, 5));
  job.options.batch_size = 4;  // Rows of the usual length, and still 16 steps.
  EXPECT_EQ(job.chosen(), std::tuple(1024, 4, 32.0, 6.6e-5, 0));
  job.options = open;
  job.options.seq_len = 50;
  EXPECT_EQ(job.chosen(), std::tuple(50, 2, 8.0, 5e-5, 5));
  job.options = open;
  job.options.steps = 200;
  EXPECT_EQ(job.chosen(), std::tuple(128, 1, 1.0, 5e-5, 10));
  job.options.optimizer.min_learning_rate = 2e-4;
  EXPECT_EQ(job.chosen(), std::tuple(128, 1, 1.0, 2e-4, 10));
  job.options.optimizer.learning_rate = 3e-4;
  EXPECT_EQ(job.chosen(), std::tuple(128, 1, 1.0, 3e-4, 0));
}

TEST(RunDefaults, RatesFallAsModelsGrowAndRiseWithTheStep) {
  OpenJob job(OpenJob::Chats(1, {1, 1}));
  const auto rates = [&](int width, int mlp, int layers, int64_t step_records) {
    std::ofstream(job.options.model / "config.json") << fmt::format(
        R"({{"model_type": "llama", "hidden_size": {}, "intermediate_size": {},
             "num_hidden_layers": {}, "num_attention_heads": 8, "vocab_size": 32000}})",
        width, mlp, layers);
    const ModelConfig model = read_model_config(job.options.model);
    const auto rate = [&](const TrainOptions& options) {
      return default_rate(options, model, like_records(100'000, 200, 150), step_records * 200);
    };
    return std::array{rate({}), rate({.lora = {.rank = 16}}), rate({.from_scratch = true})};
  };
  EXPECT_EQ(rates(512, 1536, 12, 2), (std::array{5e-5, 5e-4, 6e-4}));
  EXPECT_EQ(rates(512, 1536, 12, 5000), (std::array{1e-4, 5e-4, 6e-4}));
  EXPECT_EQ(rates(4096, 11008, 32, 8), (std::array{7.1e-6, 1.9e-4, 1.1e-4}));
  EXPECT_EQ(rates(4096, 11008, 32, 128), (std::array{1.4e-5, 1.9e-4, 1.1e-4}));
  EXPECT_EQ(rates(8192, 22016, 80, 128), (std::array{4.5e-6, 1.1e-4, 5.6e-5}));
}

TEST(RunDefaults, CountTheTrainingSideAndLeaveRoomForTheOther) {
  OpenJob job(OpenJob::Chats(40, {36, 14}));
  job.options.holdout = 0.4;
  EXPECT_EQ(resolve_settings(job.options, 1).chosen.data->targets, 24 * 14);
  job.options.holdout.reset();
  job.options.eval_tokens = job.path() / "held-out";
  for (const auto& [answer, row_length] : {std::pair{300, 384}, {1100, 1152}}) {
    OpenJob::write_chats(job.options.eval_tokens, {{10, answer}});
    EXPECT_EQ(std::get<0>(job.chosen()), row_length);
  }
}

TEST(RunDefaults, LoseNoTargetToTheModelsLimitUnlessAsked) {
  OpenJob::Chats chats(200, {36, 14});
  chats[6] = {2040, 9};
  OpenJob job(chats);
  const auto check = [&] { check_training_data(job.options, 1); };
  EXPECT_TRUE(testing::fails_with<UserError>(
      "record 7: it has 2049 tokens, and would lose the last 1 of its 9 targets", check));
  job.options.allow_truncation = true;
  EXPECT_NO_THROW(check());
  job.options.allow_truncation = false;
  job.options.seq_len = 2048;
  EXPECT_NO_THROW(check());
}

}  // namespace
}  // namespace tiercel
