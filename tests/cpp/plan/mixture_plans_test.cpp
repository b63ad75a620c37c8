#include <gtest/gtest.h>

#include "support/small_job.h"
#include "tiercel/core/units.h"
#include "tiercel/model/blocks/experts.h"
#include "tiercel/plan/search/batching_choice.h"

namespace tiercel::testing {
namespace {

/// Each token chooses 8 experts that are half as wide as the model.
JobShape mixture_shape(int layers, int64_t hidden, int64_t experts, int64_t rows) {
  LlamaParts parts = llama_parts(layers, hidden);
  ExpertsConfig body;
  body.count = experts;
  body.chosen = 8;
  body.width = hidden / 2;
  JobShape shape{.model = parts.finish(), .batch_rows = rows, .row_length = 2048};
  for (LayerConfig& layer : shape.model.layers) layer.blocks.back() = parts.mlp_block.around(body);
  return shape;
}

class MixturePlans : public ::testing::Test {
 protected:
  Plan plan(double router_loss, const Pins& pins) {
    JobShape shape = mixture_shape(2, 512, 32, 12);
    shape.model.router_loss = router_loss;
    PaperJob paper(shape);
    const Planner planner(paper.job(), pins, paper.ports(), *alone_);
    const Batching usual = planner.batching_by_size(arenas_);
    const std::optional<Batching> resident = resident_batching(planner, usual, arenas_);
    return planner.plan(resident ? *resident : fastest_batching(planner, usual, arenas_, machine_),
                        arenas_, machine_, std::nullopt);
  }

  Arenas arenas_{64 * kGiB};
  Machine machine_;
  std::unique_ptr<Communicator> alone_ = make_single_process();
};

TEST_F(MixturePlans, TheCensusOfSeveralGroupsCostsAForwardPass) {
  const auto slowdown = [&](int64_t group) {
    return plan(0.01, {.group = group}).step_seconds / plan(0, {.group = group}).step_seconds;
  };
  EXPECT_NEAR(slowdown(12), 1, 0.01);
  EXPECT_NEAR(slowdown(3), 1.3, 0.05);
}

TEST_F(MixturePlans, TheRoutersLossMakesAStepOneGroupIfThatFits) {
  EXPECT_EQ(plan(0, {}).recipe.group, 1);
  EXPECT_EQ(plan(0.01, {}).recipe.group, 12);
}

TEST_F(MixturePlans, TilesOfExpertsTogetherTouchEachRowOnce) {
  const auto seconds = [&](int64_t tile_values) {
    JobShape shape = mixture_shape(1, 512, 32, 1);
    shape.model.tile_values = tile_values;
    PaperJob paper(shape);
    const Program step = paper.step({});
    double sum = 0;
    for (const Operation& operation : step.operations()) {
      if (operation.work.name == std::string_view("expert weight gradient")) {
        sum += machine_.host.modelled_seconds(operation);
      }
    }
    return sum;
  };
  EXPECT_NEAR(seconds(1 << 18) / seconds(1 << 30), 1, 0.01);
}

TEST_F(MixturePlans, HugeStacksOfExpertsTakeFewChunksAndLittleMemory) {
  PaperJob paper(mixture_shape(32, 2048, 128, 1));  // 26 billion parameters.
  EXPECT_LT(paper.job().decoder.parameters().size(), 1000);
  const Planner planner(paper.job(), {}, paper.ports(), *alone_);
  EXPECT_LT(planner.smallest_host_bytes(0), kGiB);
}

}  // namespace
}  // namespace tiercel::testing
