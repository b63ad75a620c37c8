#include "tiercel/plan/search/module_grid.h"

#include <gtest/gtest.h>

#include "tiercel/core/units.h"

namespace tiercel {
namespace {

constexpr int64_t kModuleWidth = 512;

/// Four layers of attention and an MLP.
ModuleJob module_job(int64_t rows, int64_t row_length, int64_t heads = 8) {
  ModuleJob job{.batch_rows = rows, .row_length = row_length, .memory_bytes = kGiB};
  const int64_t width = kModuleWidth;
  for (int layer = 0; layer < 4; ++layer) {
    job.layers.push_back({LinearRole::opening, width, {width, width, width}});
    job.layers.push_back({LinearRole::closing, width, {width}, heads});
    job.layers.push_back({LinearRole::opening, width, {4 * width}});
    job.layers.push_back({LinearRole::closing, 4 * width, {width}});
  }
  return job;
}

Machine hosts_of(int ranks) {
  return {
      .network = {.ranks_per_host = ranks, .within_host = {2e8, 2e8}, .between_hosts = {1e7, 1e7}}};
}

TEST(ModuleGrid, SplitsLayersForFewTokensAndTheBatchForMany) {
  EXPECT_EQ(choose_module_grid(module_job(2, 8), 2, hosts_of(2)), (GridShape{2, 1, 1, 1}));
  const GridShape many = choose_module_grid(module_job(2, 8192), 2, hosts_of(2));
  EXPECT_EQ(many[2] * many[3], 2);
}

TEST(ModuleGrid, SplitsTheBatchIfMostWorkStaysWhole) {
  ModuleJob job = module_job(2, 64);
  EXPECT_EQ(choose_module_grid(job, 2, hosts_of(2))[0], 2);
  job.layers.push_back({LinearRole::whole, kModuleWidth, {1'000'000}});
  EXPECT_EQ(choose_module_grid(job, 2, hosts_of(2)), (GridShape{1, 1, 2, 1}));
}

TEST(ModuleGrid, CopiesTheStateOnlyWhereItFits) {
  ModuleJob job = module_job(64, 1024);
  EXPECT_GT(choose_module_grid(job, 8, hosts_of(4))[3], 1);
  job.memory_bytes = 64 * kMiB;
  EXPECT_EQ(choose_module_grid(job, 8, hosts_of(4))[3], 1);
}

/// One block of experts, of which a token chooses two.
ModuleJob experts_job(int64_t rows, int64_t row_length, int64_t experts) {
  return {.layers = {{LinearRole::opening, kModuleWidth, {kModuleWidth}, 0, true, experts, 2},
                     {LinearRole::closing, kModuleWidth / 2, {kModuleWidth}, 0, true, experts, 2}},
          .batch_rows = rows,
          .row_length = row_length,
          .memory_bytes = 8 * kGiB};
}

TEST(ModuleGrid, CountsTheWeightsOfAllExperts) {
  const GridShape few = choose_module_grid(experts_job(2, 2048, 2), 2, hosts_of(2));
  EXPECT_EQ(few[2] * few[3], 2);
  EXPECT_EQ(choose_module_grid(experts_job(2, 2048, 128), 2, hosts_of(2))[0], 2);

  ModuleJob job = experts_job(64, 16384, 128);
  EXPECT_GT(choose_module_grid(job, 8, hosts_of(4))[3], 1);
  job.memory_bytes = 256 * kMiB;
  EXPECT_EQ(choose_module_grid(job, 8, hosts_of(4))[3], 1);
}

TEST(ModuleGrid, CountsTheWorkOfTheChosenExperts) {
  const Program step = module_step(experts_job(1, 8, 128), {{1, 1, 1, 1}});
  double flops = 0;
  for (const Operation& operation : step.operations()) flops += operation.work.flops;
  EXPECT_EQ(flops, 6.0 * 8 * 2 * 1.5 * kModuleWidth * kModuleWidth);
}

TEST(ModuleGrid, SplitsNeitherHeadsNorRows) {
  for (int ranks = 1; ranks <= 12; ++ranks) {
    const Grid grid{choose_module_grid(module_job(3, 8, 2), ranks, hosts_of(ranks))};
    EXPECT_EQ(grid.ranks(), ranks);
    EXPECT_LE(grid.size(Axis::x), 2);
    EXPECT_LE(grid.size(Axis::z) * grid.size(Axis::d), 3);
  }
}

TEST(ModuleGrid, ABlockSumsOnceAPassOnX) {
  const Program step = module_step(module_job(1, 8), {{2, 1, 1, 1}});
  EXPECT_EQ(std::ranges::count(step.operations(), Queue::x, &Operation::queue), 8 * 2);
}

}  // namespace
}  // namespace tiercel
