#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <string_view>

#include "support/scenario.h"
#include "tiercel/core/hash.h"
#include "tiercel/model/blocks/experts.h"
#include "tiercel/model/bounds.h"
#include "tiercel/passes/generation_programs.h"
#include "tiercel/passes/transfer_programs.h"
#include "tiercel/program/selection.h"

namespace tiercel::testing {
namespace {

struct MixtureShape {
  static constexpr int64_t kLayers = 2;
  static constexpr int64_t kExperts = 16;

  // In fp32, these fill whole pages, and a tile has 4 or 8 experts.
  int64_t hidden = 64;
  int64_t width = 32;
  int64_t tile_values = 16384;
  int64_t chosen = 2;
  int64_t adapter_rank = 0;
  DType precision = DType::f32;

  int64_t expert_bytes() const { return 3 * hidden * width * size_of(precision); }

  ModelConfig model() const {
    LlamaParts parts = tiny_parts();
    parts.model.hidden = hidden;
    parts.model.vocabulary = 37;
    parts.model.tile_values = tile_values;
    parts.attention.head_dim = 8;
    parts.attention.rotary.frequencies.resize(4);
    const auto experts = std::make_shared<ExpertsConfig>();
    experts->count = kExperts;
    experts->chosen = chosen;
    experts->width = width;
    experts->router.projection = {"mlp.gate"};
    experts->gate = experts->up = {"mlp.experts.gate_up_proj"};
    experts->down = {"mlp.experts.down_proj"};
    for (int64_t layer = 0; layer < kLayers; ++layer) {
      parts.add_layer();
      parts.model.layers.back().blocks.back().body = experts;
    }
    ModelConfig model = parts.model;
    model.frozen = true;
    if (adapter_rank == 0) return model;
    model.lora = {.rank = adapter_rank, .alpha = 5};
    for (const TensorSpec& matrix : tensors_of(model)) {
      if (matrix.experts > 0) model.lora.targets.emplace(matrix.id.layer, matrix.id.role);
    }
    return model;
  }
};

/// The programs of generation, for a model with random weights.
class Decoding {
 public:
  static constexpr int64_t kTokens = 4;

  struct Result {
    std::vector<float> logits;
    std::vector<int64_t> read_bytes;  ///< For each token.
  };

  Decoding(const MixtureShape& shape, int64_t sequences, const Scenario& scenario)
      : scenario_(scenario),
        settings_{.model = shape.model(), .grid = {1, 1, 1, 1}, .precision = shape.precision},
        decoder_(settings_.model, {settings_.grid}),
        state_(frozen(decoder_.parameters()), decoder_.grid(), shape.precision, {}, 0),
        job_{decoder_, state_, shape.precision, sequences, 1, scenario.on_device},
        ports_{.lengths = std::vector<int64_t>(sequences),
               .fill_prompt = [](int64_t /*sequence*/, const RowBuffers& /*row*/) {},
               .last_tokens = std::vector<int32_t>(sequences)},
        cache_(decoder_.cache(), shape.precision, kTokens, ports_.lengths,
               static_cast<ChunkId>(state_.chunks().size())),
        placer_({std::make_shared<Program>(make_load_program(job_, random_shard_, no_moments_)),
                 std::make_shared<Program>(make_decoding_program(job_, cache_, ports_)),
                 std::make_shared<Program>(job_.new_program(Lifetime::closing)),
                 {std::make_shared<Program>(make_prompt_program(job_, 1, cache_, ports_))}}) {}

  const RecipePlacer& placer() const { return placer_; }
  RunSchedules schedules() const { return scenario_.schedules(placer_); }

  /// Each sequence ends after its number of `tokens`.
  Result run(const std::vector<int64_t>& tokens) {
    return scenario_.with_hardware(settings_, *make_single_process(),
                                   [&](const Hardware& hardware) { return run(tokens, hardware); });
  }

 private:
  static std::vector<Parameter> frozen(std::vector<Parameter> parameters) {
    for (Parameter& parameter : parameters) parameter.frozen = true;
    return parameters;
  }

  Result run(const std::vector<int64_t>& tokens, const Hardware& hardware) {
    const auto ignore = [](double /*fraction*/) {};
    const RunSchedules all = schedules();
    const Workload workload = workload_of(settings_.model, settings_.precision, 1);
    hardware.cpu.reserve(workload);
    if (hardware.device != nullptr) hardware.device->backend().reserve(workload);
    divide_selected_chunks(all.step.program(), hardware.store);
    Executor executor(hardware, all.arenas, false);
    executor.run(all.load, ignore);
    std::ranges::fill(ports_.lengths, 0);
    executor.run(all.interludes[0], ignore);

    Result result;
    ports_.take_logits = [&](int64_t /*sequence*/, std::span<const float> logits) {
      result.logits.insert(result.logits.end(), logits.begin(), logits.end());
    };
    for (int64_t length = 1; length <= kTokens; ++length) {
      for (int64_t sequence = 0; sequence < std::ssize(tokens); ++sequence) {
        ports_.lengths[sequence] = length <= tokens[sequence] ? length : 0;
        ports_.last_tokens[sequence] = static_cast<int32_t>(length + 9 * sequence);
      }
      const int64_t before = hardware.store.paths()[0].bytes_read;
      executor.run(all.step.first(), ignore);
      result.read_bytes.push_back(hardware.store.paths()[0].bytes_read - before);
    }
    return result;
  }

  Scenario scenario_;
  Settings settings_;
  Decoder decoder_;
  ShardedState state_;
  TrainingJob job_;
  GenerationPorts ports_;
  SequenceCache cache_;
  ShardPort random_shard_ = [](ParameterId parameter, std::span<float> values) {
    for (size_t index = 0; index < values.size(); ++index) {
      values[index] = static_cast<float>(mix_bits(parameter, index) % 1001) / 1000 - 0.5F;
    }
  };
  MomentPort no_moments_;
  RecipePlacer placer_;
};

Scenario spilling_all(bool on_device) {
  return {.on_device = on_device, .host_room = 1, .device_room = 1};
}

TEST(ChosenExperts, GiveTheSameLogitsWhereverChunksLive) {
  // Experts that fill pages, that share pages and have adapters, and that are larger than a tile.
  const std::vector<MixtureShape> shapes{
      {},
      {.hidden = 45, .width = 37, .chosen = 3, .adapter_rank = 7, .precision = DType::bf16},
      {.hidden = 45, .width = 19, .tile_values = 1000, .chosen = 1}};
  const std::vector<int64_t> tokens{1, Decoding::kTokens, 3};
  for (uint64_t seed = 0; const MixtureShape& shape : shapes) {
    const std::vector<float> in_memory = Decoding(shape, 3, {}).run(tokens).logits;
    ASSERT_TRUE(std::ranges::all_of(in_memory, [](float logit) { return std::isfinite(logit); }));
    for (const bool on_device : {false, true}) {
      EXPECT_TRUE(Decoding(shape, 3, spilling_all(on_device)).run(tokens).logits == in_memory);
      for (const uint64_t end = seed + 3; seed < end; ++seed) {
        const Scenario scenario = Scenario::random(seed, on_device);
        EXPECT_TRUE(Decoding(shape, 3, scenario).run(tokens).logits == in_memory)
            << "seed " << seed;
      }
    }
  }
}

TEST(ChosenExperts, AloneAreReadAndThePlanKnowsHowMuchThatIs) {
  const MixtureShape one{.chosen = 1};
  const int64_t one_a_layer = MixtureShape::kLayers * one.expert_bytes();
  for (const bool on_device : {false, true}) {
    Decoding decoding(one, 1, spilling_all(on_device));
    const int64_t planned = decoding.schedules().step.traffic_bytes(Queue::read);
    EXPECT_EQ(decoding.run({Decoding::kTokens}).read_bytes,
              std::vector(Decoding::kTokens, planned));
    EXPECT_EQ(
        Decoding({.chosen = 3}, 1, spilling_all(on_device)).run({Decoding::kTokens}).read_bytes,
        std::vector(Decoding::kTokens, planned + 2 * one_a_layer));
  }
}

TEST(ChosenExperts, AreNotThoseOfSequencesThatHaveEnded) {
  const auto read_bytes = [](int64_t chosen) {
    return Decoding({.chosen = chosen}, 3, spilling_all(false))
        .run({1, Decoding::kTokens, 1})
        .read_bytes;
  };
  const std::vector<int64_t> of_one = read_bytes(1);
  const std::vector<int64_t> of_three = read_bytes(3);
  const int64_t two_a_layer = 2 * MixtureShape::kLayers * MixtureShape().expert_bytes();
  EXPECT_GT(of_three[0] - of_one[0], two_a_layer);
  for (int64_t token = 1; token < Decoding::kTokens; ++token) {
    EXPECT_EQ(of_three[token] - of_one[token], two_a_layer);
  }
}

TEST(ChosenExperts, AreTheFirstToSpillAndAreReadSideBySide) {
  const MixtureShape shape{.tile_values = 4096};
  const Decoding decoding(shape, 1, {});
  const int64_t window = 4 * shape.expert_bytes();
  const RunSchedules all = decoding.placer().schedules(
      {.host_bytes = decoding.schedules().arenas.host_bytes - window}, {.host_bytes = window});
  const Schedule& schedule = all.step.first();
  const std::vector<Entry>& reads = schedule.queue(Queue::read);
  ASSERT_GT(reads.size(), 4U);
  for (const Entry& read : reads) EXPECT_NE(schedule.selected_parts(read), nullptr);
  // The first waits for the routing, and those that fit in the window with it for nothing more.
  const Entry& awaited = schedule.queue(Queue::host).at(reads[0].after[index_of(Queue::host)] - 1);
  EXPECT_EQ(std::string_view(awaited.operation->work.name), "decide what to fetch");
  for (size_t next = 1; next < 4; ++next) EXPECT_EQ(reads[next].after, Frontier{});
}

TEST(ChosenExperts, StayUnknownToTheHostOfADeviceThatHoldsThemAll) {
  const auto downloads = [](double device_room) {
    const Decoding decoding({}, 1, {.on_device = true, .device_room = device_room});
    const RunSchedules all = decoding.schedules();
    const Schedule& schedule = all.step.first();
    const auto decisions =
        std::ranges::count_if(schedule.queue(Queue::host), [](const Entry& entry) {
          return std::string_view(entry.operation->work.name) == "decide what to fetch";
        });
    return std::pair<int64_t, int64_t>(decisions, std::ssize(schedule.queue(Queue::download)));
  };
  EXPECT_EQ(downloads(1000), (std::pair<int64_t, int64_t>(0, 1))) << "only the logits come down";
  EXPECT_EQ(downloads(1).first, MixtureShape::kLayers);
}

}  // namespace
}  // namespace tiercel::testing
