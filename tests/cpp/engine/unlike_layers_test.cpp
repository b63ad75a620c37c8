#include <gtest/gtest.h>

#include <array>
#include <cmath>

#include "support/scenario.h"
#include "tiercel/model/blocks/delta_net.h"
#include "tiercel/model/blocks/gated_convolution.h"
#include "tiercel/model/blocks/latent_attention.h"
#include "tiercel/model/blocks/layer_input_gate.h"

namespace tiercel::testing {
namespace {

/// Every layer differs from the others: in its blocks and their order, in where it has norms, in
/// its sizes and in its rotary table.
Settings unlike_layers(DType precision) {
  LlamaParts parts = tiny_parts();
  parts.model.hidden = 22;
  parts.model.vocabulary = 61;
  parts.model.initializer_range = 0.2F;
  parts.model.embedding.scale = 3;
  parts.model.head.scale = 0.4F;
  parts.mlp.width = 17;
  parts.attention.head_dim = 8;
  parts.attention.rotary.frequencies.resize(4);
  parts.set_mlp_biases(true);
  Settings settings = tiny_settings(precision, parts);

  AttentionConfig other = parts.attention;
  other.heads = other.kv_heads = 3;
  other.head_dim = 4;
  other.rotary.frequencies = {0.9F, 0.1F};
  AttentionConfig unrotated = parts.attention;
  unrotated.rotary.frequencies.clear();
  const BlockConfig between_norms{parts.norm("before"), parts.norm("after"), 0.7F};
  const BlockConfig norm_after{.norm_after = {{"last", NormKind::layer, 1e-5F}}};
  const BlockConfig only_scaled{.scale = 0.3F};
  settings.model.layers = {{{between_norms.around(parts.attention), norm_after.around(parts.mlp)}},
                           {{only_scaled.around(parts.mlp)}},
                           {{between_norms.around(parts.mlp), norm_after.around(other)}},
                           {{parts.attention_block.around(unrotated)}}};
  settings.batches.vocabulary = parts.model.vocabulary;
  settings.batches.row_length = 12;
  return settings;
}

DeltaNetConfig tiny_delta_net(const LlamaParts& parts) {
  DeltaNetConfig delta;
  delta.key_heads = 4;
  delta.value_heads = 8;
  delta.key_dim = 5;
  delta.value_dim = 3;
  delta.taps = 3;
  delta.query_key_value = delta.gate = delta.strength = delta.decay = {"in"};
  delta.norm = parts.norm("head_norm");
  return delta;
}

/// Its blocks reach past their neighbours: they have a state, share keys, stand side by side, or
/// take an input from the embedding.
Settings linked_layers(DType precision) {
  Settings settings = unlike_layers(precision);
  LlamaParts parts = tiny_parts();
  parts.mlp.width = 17;
  AttentionConfig giver = parts.attention;
  giver.head_dim = 8;
  giver.rotary.frequencies.resize(3);
  giver.cap = 2;
  giver.gate = giver.query;
  giver.query_norm = giver.key_norm = {{"head_norm", NormKind::rms, 1e-5F, 1}};
  giver.value = {};
  giver.value_norm_epsilon = 1e-5F;
  giver.sharing = AttentionConfig::Sharing::gives;
  AttentionConfig taker = giver;
  taker.sharing = AttentionConfig::Sharing::takes;
  taker.norms_span_heads = true;
  GatedConvolutionConfig convolution;
  convolution.channels = 13;
  convolution.taps = 2;
  convolution.convolution.bias = true;
  LayerInputGateConfig gate;
  gate.width = 7;

  const BlockConfig& block = parts.attention_block;
  const BlockConfig beside{.norm_before = block.norm_before, .beside_previous = true};
  ModelConfig& model = settings.model;
  model.head.cap = 3;
  model.embedding.layer_inputs = {.width = gate.width, .norm = parts.norm("input_norm")};
  model.layers = {{{block.around(giver), beside.around(parts.mlp)}},
                  {{block.around(tiny_delta_net(parts)), block.around(taker)}, "scale"},
                  {{block.around(taker), block.around(convolution)}}};
  for (LayerConfig& layer : model.layers) layer.blocks.push_back(block.around(gate));
  return settings;
}

/// Latent attention whose keys are wider than its values, narrower and as wide, and sinks.
Settings latent_layers(DType precision) {
  Settings settings = unlike_layers(precision);
  const LlamaParts parts = tiny_parts();
  LatentAttentionConfig wide_keys;
  wide_keys.heads = 4;
  wide_keys.query_rank = 9;
  wide_keys.latent_dim = 7;
  wide_keys.plain_dim = 3;
  wide_keys.rotary_dim = 4;
  wide_keys.value_dim = 5;
  wide_keys.scale = 0.6F;
  wide_keys.rotary.frequencies = {0.9F, 0.1F};
  wide_keys.adjacent_pairs = true;
  wide_keys.query_latent.bias = wide_keys.latent.bias = wide_keys.output.bias = true;
  wide_keys.query_norm = wide_keys.latent_norm = parts.norm("latent_norm");
  LatentAttentionConfig wide_values = wide_keys;
  wide_values.query_rank = 0;
  wide_values.value_dim = 10;
  wide_values.adjacent_pairs = false;
  LatentAttentionConfig unpadded = wide_keys;
  unpadded.value_dim = unpadded.key_dim();
  AttentionConfig with_sinks = parts.attention;
  with_sinks.head_dim = 8;
  with_sinks.rotary.frequencies.resize(4);
  with_sinks.window = 2;  // So few keys leave the sinks a large part of the gradient.
  with_sinks.sinks = "sinks";

  const BlockConfig& block = parts.attention_block;
  settings.model.layers = {{{block.around(with_sinks), block.around(wide_keys)}},
                           {{block.around(wide_values)}},
                           {{block.around(unpadded)}}};
  return settings;
}

using UnlikeLayers = ::testing::TestWithParam<Settings (*)(DType)>;
INSTANTIATE_TEST_SUITE_P(Models, UnlikeLayers,
                         ::testing::Values(unlike_layers, linked_layers, latent_layers),
                         [](const auto& info) {
                           return (std::array{"Plain", "Linked", "Latent"}.at(info.index));
                         });

// With so large an epsilon, AdamW moves against the gradient g by lr / epsilon times g. The loss
// then falls by that factor times |g|² only if g is the loss's true gradient.
TEST_P(UnlikeLayers, HaveTheGradientOfTheirLoss) {
  constexpr double kEpsilon = 1e6;
  constexpr double kStep = 1e-3;
  Settings settings = GetParam()(DType::f32);
  settings.batches.steps = settings.batches.batch_rows = 1;  // Held-out rows come one by one.
  settings.batches.row_length = 40;
  const std::unique_ptr<Batches> same_rows = synthetic_batches(settings.batches);
  const auto moved_by = [&](double step) {
    settings.optimizer = {.learning_rate = step * kEpsilon,
                          .schedule = LearningRateSchedule::constant,
                          .clip = 0,
                          .epsilon = kEpsilon};
    return Scenario{.held_out = same_rows.get()}.run(settings);
  };
  const TinyRun down = moved_by(kStep);
  ASSERT_NEAR(down.held_out_losses.front(), down.losses.front(), 1e-6);
  const auto central_difference = [&](double step) {
    return (moved_by(-step).held_out_losses.back() - moved_by(step).held_out_losses.back()) /
           (2 * step);
  };
  // Richardson's extrapolation, which cancels the error that goes with the square of the step.
  const double slope = (4 * central_difference(kStep) - central_difference(2 * kStep)) / 3;
  EXPECT_NEAR(slope / std::pow(down.gradient_norms.front(), 2), 1, 1e-3);
}

TEST_P(UnlikeLayers, GiveTheSameBitsHoweverTheyAreScheduled) {
  for (uint64_t seed = 0; seed < 6; ++seed) {
    const Settings settings = GetParam()(seed % 2 == 0 ? DType::bf16 : DType::f32);
    Scenario scenario = Scenario::random(seed, seed % 3 == 0);
    scenario.recipe.recomputed_layers = static_cast<int64_t>(seed % 5);
    EXPECT_TRUE(scenario.run(settings) == Scenario().run(settings)) << "seed " << seed;
  }
}

TEST_P(UnlikeLayers, AgreeOnAGrid) {
  Settings settings = GetParam()(DType::f32);
  const TinyRun alone = Scenario().run(settings);
  settings.grid = {3, 2, 1, 1};
  const TinyRun shared = run_on_grid(settings, {}).back();
  for (size_t step = 0; step < alone.losses.size(); ++step) {
    EXPECT_NEAR(shared.losses[step] / alone.losses[step], 1, 2e-5);
    EXPECT_NEAR(shared.gradient_norms[step] / alone.gradient_norms[step], 1, 1e-4);
  }
}

}  // namespace
}  // namespace tiercel::testing
