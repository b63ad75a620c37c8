#include <gtest/gtest.h>

#include "cuda_kernels/emulated_backend.h"
#include "support/simulated_device.h"
#include "tiercel/backend/cpu/cpu_backend.h"
#include "tiercel/engine/check/operation_check.h"
#include "tiercel/engine/check/tiny_run.h"
#include "tiercel/model/lora.h"

namespace tiercel::testing {
namespace {

// Unlike the conformance suite, the check also has aligned tensors without gaps.
TEST(SelfCheck, AcceptsTheKernels) {
  const auto device = make_simulated_device({.backend = make_emulated_backend()});
  EXPECT_NO_THROW(check_operations(*device, *make_cpu_backend({})));
}

TEST(Adapters, TrainAsOnTheCpu) {
  LlamaParts parts = tiny_parts();
  parts.model.hidden = parts.mlp.width = 24;
  parts.attention.heads = parts.attention.kv_heads = 1;
  Settings settings = tiny_settings(DType::bf16, parts);
  settings.batches = {.row_length = 8, .batch_rows = 1, .vocabulary = 19, .steps = 2};
  ModelConfig& model = settings.model;
  model.layers.resize(1);
  model.vocabulary = 19;
  model.frozen = true;
  model.lora = {.rank = 3, .alpha = 50};
  model.lora.targets = choose_targets(model, std::vector<std::string>{"all-linear"});

  const auto train_on = [&](Device* device) {
    const auto cpu = make_cpu_backend({});
    const auto no_storage = open_chunk_store({});
    const auto alone = make_single_process();
    return train_tiny(settings, {*cpu, device, *no_storage, *alone}, [](const Planner& planner) {
      return Plan{Recipe{}, RecipePlacer(planner.programs({})).schedules({kGiB, kGiB}, {})};
    });
  };
  const TinyRun expected = train_on(nullptr);
  const TinyRun found = train_on(make_simulated_device({.backend = make_emulated_backend()}).get());
  EXPECT_NEAR(found.losses.back() / expected.losses.back(), 1, 5e-3);
  EXPECT_NEAR(found.gradient_norms.back() / expected.gradient_norms.back(), 1, 3e-2);
}

}  // namespace
}  // namespace tiercel::testing
