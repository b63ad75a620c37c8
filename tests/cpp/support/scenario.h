#pragma once

#include <functional>
#include <random>

#include "support/model_parts.h"
#include "support/simulated_device.h"
#include "support/temp_folder.h"
#include "support/thread_job.h"
#include "tiercel/backend/cpu/cpu_backend.h"
#include "tiercel/engine/check/tiny_run.h"
#include "tiercel/model/lora.h"

namespace tiercel::testing {

/// One way to run the tiny training. The default keeps everything in host memory.
struct Scenario {
  Recipe recipe{.micro_batch_rows = 1};
  bool on_device = false;
  /// Each arena as a multiple of the smallest that works, before its windows are added.
  double host_room = 1000;
  double device_room = 1000;
  double window = 0;  ///< As a multiple of the smallest arena.
  Saving saving = Saving::traffic;
  uint64_t seed = 1;
  const Batches* held_out = nullptr;
  std::function<void(Plan&)> inspect = [](Plan& /*plan*/) {};

  /// Every choice that must not change the bits, at random. Ranks agree if their seeds do.
  static Scenario random(uint64_t seed, bool on_device) {
    std::mt19937 random(seed);
    const auto pick = [&](int count) { return static_cast<int64_t>(random() % count); };
    return {.recipe = {.micro_batch_rows = 1,
                       .recomputed_layers = pick(3),
                       .keep = pick(2) == 0 ? Keep::everything : Keep::projections,
                       .keep_logits = pick(2) == 0,
                       .overlap = pick(3) != 0,
                       .host_updates_in_four = pick(5),
                       .regathered_layers = pick(3)},
            .on_device = on_device,
            .host_room = 1 + 0.5 * static_cast<double>(pick(3) * pick(6)),
            .device_room = 1 + 0.5 * static_cast<double>(pick(3) * pick(8)),
            .window = 0.5 * static_cast<double>(pick(4)),
            .saving = pick(2) == 0 ? Saving::traffic : Saving::forward_traffic,
            .seed = seed};
  }

  RunSchedules schedules(const RecipePlacer& placer) const {
    const auto times = [](double factor, int64_t bytes) {
      return static_cast<int64_t>(factor * static_cast<double>(bytes));
    };
    const int64_t device = placer.smallest_device_bytes();
    // A window of uploads is read from the host at once, and fragments both arenas.
    Arenas arenas{.device_bytes = times(device_room + 4 * window, device)};
    const int64_t host = placer.smallest_host_bytes(arenas.device_bytes);
    arenas.host_bytes = times(host_room + 4 * window, host) + times(4 * window, device);
    return placer.schedules(arenas, {times(window, device), times(window, host), saving});
  }

  Plan plan(const Planner& planner) const {
    Plan result{recipe, schedules(RecipePlacer(planner.programs(recipe)))};
    inspect(result);
    return result;
  }

  template <typename Use>
  auto with_hardware(const Settings& settings, Communicator& job, Use use) const {
    const TempFolder folder;
    const auto store =
        open_chunk_store({.paths = {folder.path()}, .warn = [](const std::string&) {}});
    const auto cpu = make_cpu_backend({});
    const auto device = on_device ? make_simulated_device({.seed = seed}) : nullptr;
    job.form_grid(settings.grid);
    if (device) device->form_grid(job, {settings.grid, job.rank()});
    return use(Hardware{*cpu, device.get(), *store, job});
  }

  TinyRun run(const Settings& settings, Communicator& job) const {
    return with_hardware(settings, job, [&](const Hardware& hardware) {
      return train_tiny(
          settings, hardware, [this](const Planner& planner) { return plan(planner); }, held_out);
    });
  }

  TinyRun run(const Settings& settings) const { return run(settings, *make_single_process()); }
};

/// Between them, these take every branch of the layers and of the state's formats.
inline Settings varied_settings(uint64_t seed) {
  LlamaParts parts = tiny_parts();
  parts.model.hidden = 45;
  parts.model.tied_embeddings = seed % 2 == 0;
  parts.attention.head_dim = 8;
  parts.attention.heads = 6;
  parts.attention.kv_heads = 3;
  parts.attention.rotary.frequencies.resize(4);
  if (seed % 4 == 1) make_like_gpt2(parts);
  if (seed % 4 == 2) add_head_norms(parts);
  Settings settings = tiny_settings(seed % 3 == 2 ? DType::f32 : DType::bf16, parts);
  settings.batches.row_length = 24;
  settings.optimizer.moments = static_cast<MomentFormat>(seed / 2 % 3);
  return settings;
}

/// Freezes the model. Odd seeds adapt every projection, and even ones about half of them. Most
/// train some tokens' rows too.
inline Settings adapted_settings(uint64_t seed) {
  Settings settings = varied_settings(seed);
  ModelConfig& model = settings.model;
  model.frozen = true;
  model.lora = {.rank = static_cast<int64_t>(1 + seed * 3 % 7), .alpha = 5};
  std::mt19937 random(seed);
  for (const TensorSpec& matrix : adaptable_tensors_of(model, Adaptation::low_rank)) {
    if (seed % 2 == 1 || random() % 2 == 0) {
      model.lora.targets.emplace(matrix.id.layer, matrix.id.role);
    }
  }
  if (seed % 3 != 1) model.lora.tokens.embedding = {model.vocabulary - 1, 1, 2};
  if (seed % 3 == 2 && !model.tied_embeddings) model.lora.tokens.head = {2, 3};
  return settings;
}

inline Scenario in_groups(Scenario scenario, Batching batching) {
  scenario.recipe.micro_batch_rows = batching.micro_batch_rows;
  scenario.recipe.group = batching.group;
  return scenario;
}

inline std::vector<TinyRun> run_on_grid(const Settings& settings, const Scenario& scenario) {
  std::vector<TinyRun> runs(Grid{settings.grid}.ranks());
  run_thread_job(static_cast<int>(runs.size()),
                 [&](Communicator& job) { runs[job.rank()] = scenario.run(settings, job); });
  return runs;
}

}  // namespace tiercel::testing
