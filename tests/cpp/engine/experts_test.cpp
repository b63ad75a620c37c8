#include "tiercel/model/blocks/experts.h"

#include <gtest/gtest.h>

#include <cmath>

#include "support/scenario.h"
#include "tiercel/model/blocks/branch_sum.h"

namespace tiercel::testing {
namespace {

ExpertsConfig six_experts() {
  ExpertsConfig experts;
  experts.count = 6;
  experts.chosen = 2;
  experts.width = 11;
  experts.router.projection = {"router"};
  experts.gate = experts.up = {"gate_up"};
  experts.down = {"down"};
  return experts;
}

/// Between them, its layers have every setting of a mixture. With 500 values a tile has one or two
/// experts, and with 200 a part of one.
Settings mixtures(DType precision, int64_t tile_values) {
  LlamaParts parts = tiny_parts();
  parts.model.hidden = 22;
  parts.model.vocabulary = 61;
  parts.model.initializer_range = 0.2F;
  parts.model.tile_values = tile_values;
  parts.model.router_loss = 0.5;
  parts.mlp.width = 13;
  parts.attention.head_dim = 4;
  parts.attention.rotary.frequencies.resize(2);

  ExpertsConfig biased = six_experts();
  biased.router.projection.bias = biased.gate.bias = biased.up.bias = biased.down.bias = true;
  biased.clamping = {0.7F, 1.7F};
  ExpertsConfig grouped = six_experts();
  grouped.router.rule = {ScoreKind::sigmoid, true, 2.5F, 3, 2};
  grouped.router.selection_bias = "selection_bias";
  grouped.shared = parts.mlp;
  grouped.shared_gate = {"shared_gate"};
  ExpertsConfig normed = six_experts();
  normed.router.rule.renormalize = false;
  normed.router.expert_scales = "scales";
  normed.router.norm = parts.norm("router_norm");
  normed.norm = parts.norm("experts_norm");
  const BlockConfig norm_after{.norm_after = parts.norm("after")};
  BranchSumConfig sum;
  sum.branches = {parts.mlp_block.around(parts.mlp), norm_after.around(normed)};

  Settings settings = tiny_settings(precision, parts);
  const BlockConfig attention = parts.attention_block.around(parts.attention);
  settings.model.layers = {{{attention, parts.mlp_block.around(biased)}},
                           {{parts.mlp_block.around(grouped), attention}},
                           {{norm_after.around(sum)}}};
  settings.batches.row_length = 12;
  settings.batches.batch_rows = 5;
  return settings;
}

Settings with_adapters(Settings settings) {
  ModelConfig& model = settings.model;
  model.frozen = true;
  model.lora = {.rank = 3, .alpha = 5};
  for (const TensorSpec& tensor : tensors_of(model)) {
    if (tensor.adaptation == Adaptation::none || tensor.adaptation == Adaptation::token_rows)
      continue;
    model.lora.targets.emplace(tensor.id.layer, tensor.id.role);
  }
  return settings;
}

void expect_same_steps(const TinyRun& run, const TinyRun& expected) {
  for (size_t step = 0; step < expected.losses.size(); ++step) {
    EXPECT_NEAR(run.losses[step] / expected.losses[step], 1, 2e-5) << "step " << step;
    EXPECT_NEAR(run.gradient_norms[step] / expected.gradient_norms[step], 1, 1e-4)
        << "step " << step;
  }
}

TEST(Experts, GiveTheSameBitsHoweverTheyAreScheduled) {
  for (uint64_t seed = 0; seed < 6; ++seed) {
    Settings settings = mixtures(seed % 2 == 0 ? DType::bf16 : DType::f32, seed < 3 ? 500 : 200);
    if (seed == 2) settings = with_adapters(settings);
    const Batching batching{1, seed % 4 < 2 ? kWholeStep : 2};
    Scenario scenario = in_groups(Scenario::random(seed, seed % 3 == 0), batching);
    scenario.recipe.recomputed_layers = static_cast<int64_t>(seed % 4);
    const Scenario in_memory = in_groups({.on_device = scenario.on_device}, batching);
    EXPECT_TRUE(scenario.run(settings) == in_memory.run(settings)) << "seed " << seed;
  }
}

TEST(Experts, BalanceTheWholeStepHoweverItIsCutUp) {
  Settings settings = mixtures(DType::f32, 2000);
  const TinyRun whole = in_groups({}, {5}).run(settings);
  expect_same_steps(in_groups({}, {2}).run(settings), whole);
  expect_same_steps(in_groups({}, {1, 2}).run(settings), whole);
  expect_same_steps(in_groups({.on_device = true}, {2, 1}).run(settings), whole);
  settings.model.tile_values = 200;
  expect_same_steps(in_groups({}, {5}).run(settings), whole);
  settings.grid = {3, 2, 1, 1};
  expect_same_steps(run_on_grid(settings, {}).back(), whole);
  settings.grid = {1, 1, 2, 2};
  expect_same_steps(run_on_grid(settings, {}).back(), whole);
  expect_same_steps(run_on_grid(settings, in_groups({}, {1, 1})).back(), whole);

  settings.grid = {1, 1, 1, 1};
  settings.model.router_loss = 0;
  const double unbalanced = Scenario().run(settings).gradient_norms.front();
  EXPECT_GT(std::abs(unbalanced / whole.gradient_norms.front() - 1), 1e-3);
}

TEST(Experts, ThatStayInPlaceAgreeWithGatheredOnes) {
  Settings settings = mixtures(DType::f32, 500);
  const TinyRun alone = Scenario().run(settings);
  settings.model.experts_in_place = true;
  // The ranks have unequal numbers of rows, and one of the six has none.
  settings.grid = {1, 1, 3, 2};
  expect_same_steps(run_on_grid(settings, {}).back(), alone);
  settings.grid = {2, 2, 2, 1};
  expect_same_steps(run_on_grid(settings, in_groups({}, {1, 2})).back(), alone);

  settings = with_adapters(settings);
  settings.model.tile_values = 100;
  settings.grid = {1, 1, 1, 1};
  const TinyRun adapted = Scenario().run(settings);
  settings.grid = {1, 1, 2, 1};
  expect_same_steps(run_on_grid(settings, in_groups({}, {2})).back(), adapted);
}

TEST(Experts, ThatStayInPlaceGiveTheSameBitsHoweverTheyAreScheduled) {
  Settings settings = mixtures(DType::bf16, 500);
  settings.model.experts_in_place = true;
  settings.grid = {1, 1, 2, 1};
  for (uint64_t seed = 0; seed < 2; ++seed) {
    Scenario scenario = Scenario::random(seed, seed == 0);
    scenario.recipe.keep = Keep::projections;
    EXPECT_TRUE(run_on_grid(settings, scenario) ==
                run_on_grid(settings, {.on_device = scenario.on_device}))
        << "seed " << seed;
  }
}

TEST(Experts, NeedTheirStateOnlyOnceInAStepWithACensus) {
  Settings settings = mixtures(DType::bf16, 500);
  const auto bytes_written = [&] {
    int64_t bytes = 0;
    Scenario scenario = in_groups({.host_room = 1}, {1, 2});
    scenario.inspect = [&](Plan& plan) {
      for (const auto* parts : {&plan.schedules.step.preludes, &plan.schedules.step.parts}) {
        for (const auto& [schedule, runs] : *parts) {
          for (const Entry& write : schedule.queue(Queue::write)) {
            const ChunkKind kind = schedule.program->chunks()[write.chunk].kind;
            if (kind == ChunkKind::optimizer) bytes += runs * write.bytes;
          }
        }
      }
    };
    scenario.run(settings);
    return static_cast<double>(bytes);
  };
  settings.batches.steps = 1;
  const double with_census = bytes_written();
  settings.model.router_loss = 0;
  EXPECT_NEAR(with_census / bytes_written(), 1, 0.2);
}

TEST(Experts, HaveAdaptersThatAgreeOnAGrid) {
  Settings settings = with_adapters(mixtures(DType::f32, 500));
  const TinyRun alone = Scenario().run(settings);
  settings.grid = {2, 2, 2, 1};
  settings.model.tile_values = 100;  // Cuts the factors too.
  expect_same_steps(run_on_grid(settings, {}).back(), alone);
}

TEST(Experts, KeepTheirBitsWhenTheyAreEvaluatedBetweenSteps) {
  const Settings settings = mixtures(DType::bf16, 500);
  BatchOptions one_row = settings.batches;
  one_row.steps = one_row.batch_rows = 1;
  const std::unique_ptr<Batches> held_out = synthetic_batches(one_row);
  const TinyRun evaluated = in_groups({.held_out = held_out.get()}, {1, 2}).run(settings);
  EXPECT_EQ(evaluated.weights, in_groups({}, {1, 2}).run(settings).weights);
}

}  // namespace
}  // namespace tiercel::testing
