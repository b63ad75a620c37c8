#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>
#include <map>
#include <numeric>
#include <random>

#include "support/expect_error.h"
#include "support/scenario.h"
#include "support/thread_job.h"
#include "tiercel/core/hash.h"
#include "tiercel/engine/evaluation.h"
#include "tiercel/engine/generation.h"

// NOLINTBEGIN(concurrency-mt-unsafe): the environment changes only between runs.

namespace tiercel::testing {
namespace {

constexpr int64_t kRowLength = 40;

/// Whole sequences, one in a row.
class Sequences final : public Batches {
 public:
  explicit Sequences(std::vector<TokenIds> rows) : rows_(std::move(rows)) {}

  int64_t steps() const override { return std::ssize(rows_); }
  uint64_t fingerprint() const override { return 0; }
  TokenCounts count(int64_t step) const override {
    return {std::ssize(rows_[step]), std::ssize(rows_[step]) - 1};
  }
  void fill(int64_t step, Range /*rows*/, const RowBuffers& buffers) const override {
    const TokenIds& row = rows_[step];
    std::ranges::copy(row, buffers.ids.begin());
    std::iota(buffers.positions.begin(), buffers.positions.begin() + std::ssize(row), 0);
    std::copy(row.begin() + 1, row.end(), buffers.targets.begin());
  }

 private:
  std::vector<TokenIds> rows_;
};

class Inference : public ::testing::Test {
 protected:
  Inference() {
    setenv("TIERCEL_CACHE", (folder_.path() / "cache").c_str(), 1);
    std::ofstream(folder_.path() / "config.json")
        << R"({"model_type": "qwen3", "hidden_size": 48, "intermediate_size": 80, "head_dim": 8,
               "num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 3,
               "vocab_size": 203, "max_position_embeddings": 40, "initializer_range": 0.2,
               "use_sliding_window": true, "sliding_window": 6,
               "layer_types": ["sliding_attention", "full_attention"]})";
    std::mt19937 random(1);
    for (const int length : {9, 1, 17, 2, 33}) {
      for (int32_t& id : prompts_.emplace_back(length)) id = static_cast<int32_t>(random() % 203);
    }
  }
  ~Inference() override { unsetenv("TIERCEL_ARENA"); }

  InferenceSite site(Device* device = nullptr) { return {*job_, observer_, device}; }

  /// Each prompt followed by its continuation.
  Sequences joined(const std::vector<TokenIds>& continuations) const {
    std::vector<TokenIds> rows = prompts_;
    for (size_t i = 0; i < rows.size(); ++i) {
      rows[i].insert(rows[i].end(), continuations[i].begin(), continuations[i].end());
    }
    return Sequences(rows);
  }

  TempFolder folder_;
  InferenceOptions options_{.model = folder_.path(),
                            .from_scratch = true,
                            .batch_size = 3,
                            .precision = DType::f32,
                            .device = DeviceChoice::cpu,
                            .micro_batch = 2,
                            .resources = {.threads = 1}};
  std::vector<TokenIds> prompts_;
  std::unique_ptr<Communicator> job_ = make_single_process();
  Observer observer_;
};

TEST_F(Inference, GreedyTokensAreTheLikeliestOfOnePassWithoutACache) {
  const auto continuations = generate(options_, site(), {.max_tokens = 12}, prompts_);
  EXPECT_EQ(continuations.front().size(), 12U);
  EXPECT_EQ(continuations.back().size(), 7U) << "the model has 40 positions";

  std::map<bool, int> likeliest_by_generated;
  score_rows(options_, site(), kRowLength, joined(continuations), [&](const RowScores& scores) {
    for (int64_t token = 0; token < scores.tokens(); ++token) {
      if (!scores.has_target(token)) continue;
      const bool generated = token + 1 >= std::ssize(prompts_[scores.row()]);
      likeliest_by_generated[generated] += scores.is_likeliest(token) ? 1 : 0;
    }
  });
  EXPECT_EQ(likeliest_by_generated[true], 4 * 12 + 7);
  EXPECT_LT(likeliest_by_generated[false], 4);
}

TEST_F(Inference, ASequenceDoesNotDependOnItsCompany) {
  const auto unstopped = generate(options_, site(), {.max_tokens = 12}, prompts_);
  const GenerationOptions generation{.max_tokens = 12, .stop_ids = {unstopped[0][3]}};
  const auto together = generate(options_, site(), generation, prompts_);
  EXPECT_LE(together[0].size(), 4U);
  EXPECT_EQ(together[0].back(), unstopped[0][3]);
  options_.batch_size = 1;
  EXPECT_EQ(generate(options_, site(), generation, prompts_), together);
}

// The prompts start on both sides of 10 tokens, and all go past that at different times.
TEST_F(Inference, SequencesThatStartAnewDoNotDependOnTheirCompany) {
  std::ofstream(folder_.path() / "config.json")
      << R"({"model_type": "phi3", "hidden_size": 24, "intermediate_size": 40, "vocab_size": 203,
             "num_hidden_layers": 2, "num_attention_heads": 6, "pad_token_id": null,
             "initializer_range": 0.4, "original_max_position_embeddings": 10,
             "rope_scaling": {"type": "longrope", "short_factor": [1, 1], "long_factor": [5, 9]}})";
  const auto together = generate(options_, site(), {.max_tokens = 12}, prompts_);
  for (const TokenIds& continuation : together) EXPECT_EQ(continuation.size(), 12U);
  const auto device = make_simulated_device();
  EXPECT_EQ(generate(options_, site(device.get()), {.max_tokens = 12}, prompts_), together);
  const Sequences rows = joined(together);
  EXPECT_NEAR(score_rows(options_, site(device.get()), 45, rows, {}).loss,
              score_rows(options_, site(), 45, rows, {}).loss, 1e-5);
  options_.batch_size = 1;
  EXPECT_EQ(generate(options_, site(), {.max_tokens = 12}, prompts_), together);
}

TEST_F(Inference, SequencesThatEndLeaveTheExpertsOfOthersAlone) {
  std::ofstream(folder_.path() / "config.json")
      << R"({"model_type": "qwen3_moe", "hidden_size": 48, "moe_intermediate_size": 29,
             "num_experts": 11, "num_experts_per_tok": 2, "norm_topk_prob": true, "head_dim": 8,
             "num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 3,
             "vocab_size": 203, "initializer_range": 0.2})";
  prompts_.resize(3);
  options_.batch_size = 1;
  std::vector<TokenIds> alone = generate(options_, site(), {.max_tokens = 6}, prompts_);
  alone[0].resize(1);
  const GenerationOptions first_ends{
      .max_tokens = 6, .on_token = [](int64_t prompt, int32_t /*token*/) { return prompt > 0; }};
  options_.batch_size = 3;
  setenv("TIERCEL_ARENA", "smallest", 1);
  EXPECT_EQ(generate(options_, site(), first_ends, prompts_), alone);
}

TEST_F(Inference, LatentsAndSinksAreCachedAlikeInCompanyAndOnADevice) {
  const auto device = make_simulated_device();
  prompts_.resize(3);
  for (
      const char* own_settings :
      {R"("model_type": "deepseek_v3", "q_lora_rank": 7, "kv_lora_rank": 9, "v_head_dim": 5,
           "qk_nope_head_dim": 3, "qk_rope_head_dim": 4})",
       R"("model_type": "gpt_oss", "head_dim": 8, "sliding_window": 4, "num_local_experts": 4})"}) {
    std::ofstream(folder_.path() / "config.json")
        << R"({"hidden_size": 24, "intermediate_size": 10, "vocab_size": 203,
               "num_hidden_layers": 2, "num_attention_heads": 3, "num_key_value_heads": 3,
               "initializer_range": 0.4, )"
        << own_settings;
    options_.batch_size = 3;
    const auto together = generate(options_, site(device.get()), {.max_tokens = 6}, prompts_);
    options_.batch_size = 1;
    EXPECT_EQ(generate(options_, site(), {.max_tokens = 6}, prompts_), together) << own_settings;
  }
}

TEST_F(Inference, TheCallerCanEndASequence) {
  std::vector<TokenIds> streamed(prompts_.size());
  const auto on_token = [&](int64_t prompt, int32_t token) {
    streamed[prompt].push_back(token);
    return std::ssize(streamed[prompt]) <= prompt;
  };
  EXPECT_EQ(generate(options_, site(), {.on_token = on_token}, prompts_), streamed);
  for (size_t i = 0; i < streamed.size(); ++i) EXPECT_EQ(streamed[i].size(), i + 1);
}

TEST_F(Inference, OneTokenIsPromptEnoughForACacheOnStorage) {
  const std::vector<TokenIds> prompt{{7}};
  const auto in_memory = generate(options_, site(), {.max_tokens = 3}, prompt);
  setenv("TIERCEL_ARENA", "smallest", 1);
  EXPECT_EQ(generate(options_, site(), {.max_tokens = 3}, prompt), in_memory);
}

TEST_F(Inference, TheSameBitsWhereverChunksLive) {
  options_.precision = DType::bf16;
  prompts_.resize(2);
  const GenerationOptions generation{.max_tokens = 4, .sampling = {.temperature = 0.7}};
  const auto continuations = generate(options_, site(), generation, prompts_);
  const Sequences rows = joined(continuations);
  const double loss = score_rows(options_, site(), kRowLength, rows, {}).loss;
  setenv("TIERCEL_ARENA", "smallest", 1);
  const auto device = make_simulated_device();
  for (Device* where : {static_cast<Device*>(nullptr), device.get()}) {
    EXPECT_EQ(generate(options_, site(where), generation, prompts_), continuations);
    EXPECT_EQ(score_rows(options_, site(where), kRowLength, rows, {}).loss, loss);
  }
}

TEST_F(Inference, AnyGridGivesTheLossOfOneProcess) {
  const Sequences rows = joined(std::vector<TokenIds>(prompts_.size(), {5, 6}));
  const Evaluation alone = score_rows(options_, site(), kRowLength, rows, {});
  options_.batch_size = 4;
  for (const GridShape& grid : {GridShape{4, 1, 1, 1}, {1, 2, 2, 1}, {1, 1, 2, 2}}) {
    options_.grid = grid;
    run_thread_job(4, [&](Communicator& job) {
      const Evaluation shared = score_rows(options_, {job, observer_}, kRowLength, rows, {});
      EXPECT_NEAR(shared.loss / alone.loss, 1, 1e-6);
      EXPECT_EQ(shared.tokens, alone.tokens);
      EXPECT_EQ(shared.target_tokens, alone.target_tokens);
    });
  }
}

TEST_F(Inference, APromptThatCannotBeContinuedIsRefused) {
  const auto refuses = [&](const char* cause, const TokenIds& prompt) {
    return fails_with<UserError>(cause, [&] { generate(options_, site(), {}, {&prompt, 1}); });
  };
  EXPECT_TRUE(refuses("no tokens", {}));
  EXPECT_TRUE(refuses("limit of 40", TokenIds(40)));
  EXPECT_TRUE(refuses("token id 203", {203}));
}

TEST(HeldOut, LeavesTheTrainingsBitsAlone) {
  LlamaParts parts = tiny_parts();
  parts.attention.head_dim = 8;
  parts.attention.rotary.frequencies.resize(4);
  const Settings settings = tiny_settings(DType::bf16, parts);
  const TinyRun plain = Scenario().run(settings);
  BatchOptions rows = settings.batches;
  rows.batch_rows = 1;
  rows.steps = 5;
  const std::unique_ptr<Batches> held_out = synthetic_batches(rows);

  const TinyRun in_memory = Scenario{.held_out = held_out.get()}.run(settings);
  EXPECT_TRUE(in_memory.weights == plain.weights && in_memory.losses == plain.losses);
  EXPECT_LT(in_memory.held_out_losses.back(), in_memory.held_out_losses.front());
  for (uint64_t seed = 0; seed < 8; ++seed) {
    Scenario scenario = Scenario::random(seed, seed % 2 == 1);
    scenario.held_out = held_out.get();
    EXPECT_TRUE(scenario.run(settings) == in_memory) << "seed " << seed;
  }
}

TEST(HeldOut, LeavesAGridsBitsAlone) {
  Settings settings = tiny_settings(DType::bf16);
  settings.batches.steps = 2;
  BatchOptions rows = settings.batches;
  rows.batch_rows = 1;
  rows.steps = 3;  // Fewer than the parts of the batch, on the second grid.
  const std::unique_ptr<Batches> held_out = synthetic_batches(rows);
  const TinyRun alone = Scenario{.held_out = held_out.get()}.run(settings);
  for (const GridShape& grid : {GridShape{2, 2, 1, 1}, {1, 1, 2, 2}}) {
    settings.grid = grid;
    run_thread_job(4, [&](Communicator& job) {
      Scenario scenario = Scenario::random(grid[0], false);
      const TinyRun plain = scenario.run(settings, job);
      scenario.held_out = held_out.get();
      const TinyRun evaluated = scenario.run(settings, job);
      EXPECT_TRUE(evaluated.weights == plain.weights && evaluated.losses == plain.losses);
      EXPECT_NEAR(evaluated.held_out_losses.back() / alone.held_out_losses.back(), 1, 2e-3);
    });
  }
}

TEST(Sampler, DrawsWhatIsLeftByItsProbability) {
  const std::vector<float> logits{std::log(0.1F), std::log(0.4F), std::log(0.2F), std::log(0.3F)};
  const auto expect_shares = [&](const Sampling& sampling, const std::vector<double>& expected) {
    constexpr int kDraws = 20000;
    Sampler sampler(sampling);
    std::vector<double> shares(logits.size());
    for (int draw = 0; draw < kDraws; ++draw) {
      shares[sampler.choose(logits, mix_bits(draw))] += 1.0 / kDraws;
    }
    for (size_t id = 0; id < shares.size(); ++id) {
      EXPECT_NEAR(shares[id], expected[id], expected[id] == 0 ? 0 : 0.012) << "id " << id;
    }
  };
  expect_shares({}, {0, 1, 0, 0});
  expect_shares({.temperature = 1e-30}, {0, 1, 0, 0});
  expect_shares({.temperature = 1}, {0.1, 0.4, 0.2, 0.3});
  expect_shares({.temperature = 0.5}, {1.0 / 30, 16.0 / 30, 4.0 / 30, 9.0 / 30});
  expect_shares({.temperature = 1, .top_k = 2}, {0, 4.0 / 7, 0, 3.0 / 7});
  expect_shares({.temperature = 1, .top_p = 0.75}, {0, 4.0 / 9, 2.0 / 9, 3.0 / 9});
  // Of the three likeliest, two make up 0.78.
  expect_shares({.temperature = 1, .top_k = 3, .top_p = 0.75}, {0, 4.0 / 7, 0, 3.0 / 7});
}

}  // namespace
}  // namespace tiercel::testing

// NOLINTEND(concurrency-mt-unsafe)
