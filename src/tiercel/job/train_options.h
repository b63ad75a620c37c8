#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tiercel/comm/grid.h"
#include "tiercel/core/dtype.h"
#include "tiercel/core/outage.h"
#include "tiercel/job/checkpoint_options.h"
#include "tiercel/job/shared_options.h"
#include "tiercel/optim/settings.h"

namespace tiercel {

enum class Recompute : uint8_t { automatic, none, all };
enum class ExpertLayout : uint8_t { gathered, in_place };

inline constexpr const char* kDefaultLoraTargets = "all-linear";

/// Low-rank adapters, trained in place of the model's own weights.
struct LoraOptions {
  std::optional<int64_t> rank;       ///< Unset, all weights are trained.
  std::optional<double> alpha;       ///< Twice the rank if unset.
  std::vector<std::string> targets;  ///< As peft's `target_modules`; empty is the default.
  std::filesystem::path base_name;   ///< What the adapter calls its base, if not `model`.
  /// Ids whose rows of the embedding and the head are trained too, as `choose_token_rows` gives.
  std::vector<int64_t> token_rows;
};

/// One training run. Whatever is unset is chosen from the data, the model and the machine.
struct TrainOptions {
  std::filesystem::path model;   ///< A Hugging Face folder.
  std::filesystem::path tokens;  ///< A token file.
  std::filesystem::path out;
  bool from_scratch = false;
  bool overwrite = false;  ///< Replace a model that `out` already holds.
  std::optional<DType> save_dtype;
  /// Texts by file name, such as a chat template, that `out` gets in place of those of `model`.
  std::map<std::string, std::string> model_files;

  std::optional<int64_t> steps;
  std::optional<double> epochs;
  std::optional<int64_t> seq_len;
  std::optional<int64_t> batch_size;
  bool shuffle = true;
  uint64_t seed = kDefaultSeed;
  bool allow_truncation = false;

  /// A peft folder for `model`. With `lora` it is trained further, and otherwise it is merged.
  std::filesystem::path adapter;
  LoraOptions lora;

  OptimizerSettings optimizer;
  std::optional<DType> precision;  ///< bf16 or f32. If unset, bf16 for a model that bears it.

  std::optional<int64_t> memory_bytes;  ///< For all ranks on a host together.
  int64_t outside_bytes = 0;         ///< What the launcher's processes on this host take of that.
  std::vector<std::string> offload;  ///< As in StoreOptions; empty is a folder in `out`.
  std::optional<int> threads;        ///< For each rank.
  DeviceChoice device = kDefaultDevice;
  std::optional<int64_t> device_memory_bytes;  ///< For each GPU.
  std::optional<GridShape> grid;
  std::optional<ExpertLayout> experts;
  std::optional<int64_t> micro_batch;
  std::optional<int64_t> group;        ///< The micro-batches that pass the layers together.
  std::optional<int64_t> chunk_bytes;  ///< The most in a tile of weights.
  Recompute recompute = Recompute::automatic;

  std::filesystem::path trace;  ///< Empty for none.
  CheckpointOptions checkpoints;

  /// Held-out data is a token file, or a share of `tokens` that is then not trained on. Its loss is
  /// measured before the first step, after the last, and after every `eval_every`.
  std::filesystem::path eval_tokens;
  std::optional<double> holdout;
  std::optional<int64_t> eval_every;

  std::optional<int64_t> goldfish;  ///< One in so many targets is left out of the training loss.
  std::optional<int64_t> goldfish_context;
  bool goldfish_knows_answers = true;  ///< A checkpoint sets its own.

  /// The weight of the experts' load-balancing loss. Unset, it is as config.json asks.
  std::optional<double> router_loss;

  /// Of the run's steps, where `optimizer.warmup_steps` is 0. A share of 0 asks for no warm-up.
  std::optional<double> warmup_share;

  /// The columns of the token table that are held without their mean. A checkpoint sets its own.
  std::optional<std::map<int64_t, float>> centring;

  /// How long the run waits for a full disk or a lost store to come back.
  double storage_timeout_seconds = kDefaultStorageTimeoutSeconds;

  ModelPaths paths() const { return {model, adapter}; }
  WeightOptions weights() const { return {paths(), from_scratch, seed, precision, centring}; }
  RowOptions rows() const { return {tokens, seq_len, holdout, allow_truncation}; }
  OutputOptions output() const { return {out, overwrite, save_dtype}; }
  Resources resources() const {
    return {memory_bytes, outside_bytes,       offload,
            threads,      device_memory_bytes, storage_timeout_seconds};
  }
};

}  // namespace tiercel
