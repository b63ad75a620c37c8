#include "tiercel/job/settings.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tiercel/job/model_source.h"
#include "tiercel/job/run_defaults.h"
#include "tiercel/model/bounds.h"
#include "tiercel/model/parts/parameters.h"
#include "tiercel/model/tensors.h"

namespace tiercel {
namespace {

constexpr int64_t kMostSteps = 1'000'000'000;
constexpr int64_t kMostBatchRows = 1 << 20;
constexpr int kMostThreads = 1024;

template <typename Number>
void require(bool holds, const char* option, Number value, std::string_view rule) {
  if (!holds) throw UserError("{} cannot be {}. It must be {}.", option, value, rule);
}

template <typename Number>
void require_count(const char* option, const std::optional<Number>& value, int64_t most) {
  if (value)
    require(*value >= 1 && *value <= most, option, *value, fmt::format("from 1 to {}", most));
}

void require_not_negative(const char* option, double value) {
  require(std::isfinite(value) && value >= 0, option, value, "0 or more");
}

void check_optimizer(const TrainOptions& options) {
  const OptimizerSettings& settings = options.optimizer;
  require_not_negative("--min-lr", settings.min_learning_rate);
  const double rate = settings.learning_rate.value_or(settings.min_learning_rate);
  require_not_negative("--lr", rate);
  require(settings.min_learning_rate <= rate, "--min-lr", settings.min_learning_rate,
          fmt::format("from 0 to --lr, which is {}", rate));
  require(settings.warmup_steps >= 0, "--warmup", settings.warmup_steps, "0 or more");
  const double share = options.warmup_share.value_or(0);
  require(share >= 0 && share < 1, "--warmup", share, "whole steps, or a share below 1");
  require_not_negative("--weight-decay", settings.weight_decay);
  require_not_negative("--clip", settings.clip);
  for (const double beta : {settings.beta1, settings.beta2}) {
    require(beta >= 0 && beta < 1, "each of --betas", beta, "at least 0 and below 1");
  }
  // With none, a weight whose gradient is zero would be updated by 0 / 0.
  require(std::isfinite(settings.epsilon) && settings.epsilon >= 1e-30, "--eps", settings.epsilon,
          "at least 1e-30");
}

/// One pass over the rows. Those of the default length also hold the records of `more_tokens`.
BatchOptions resolve_rows(const RowOptions& rows, const ModelConfig& model,
                          const std::filesystem::path& more_tokens = {}) {
  const double holdout = rows.holdout.value_or(0);
  require(holdout >= 0 && holdout < 1, "--holdout", holdout, "a share below 1, such as 0.05");
  const int64_t row_length = rows.seq_len ? *rows.seq_len
                                          : std::max(usual_row_length(rows.tokens, model),
                                                     usual_row_length(more_tokens, model));
  require(row_length >= 2 && row_length <= model.max_positions, "--seq-len", row_length,
          fmt::format("from 2 to this model's limit of {}", model.max_positions));
  return {.row_length = row_length,
          .vocabulary = model.vocabulary,
          .holdout = holdout,
          .allow_truncation = rows.allow_truncation,
          .length_is_default = !rows.seq_len};
}

int64_t resolve_batch_rows(std::optional<int64_t> batch_size, int ranks) {
  require_count("--batch-size", batch_size, kMostBatchRows);
  return batch_size.value_or(std::max<int64_t>(kUsualBatchRows, ranks));
}

BatchOptions resolve_batches(const TrainOptions& options, const ModelConfig& model, int ranks) {
  if (options.steps && options.epochs) {
    throw UserError("--steps and --epochs both say how long to train. Give just one of them.");
  }
  require_count("--steps", options.steps, kMostSteps);
  const double epochs = options.epochs.value_or(1);
  require(epochs > 0 && epochs <= kMostSteps, "--epochs", epochs,
          fmt::format("above 0 and at most {}", kMostSteps));
  require_count("--eval-every", options.eval_every, kMostSteps);
  BatchOptions batches = resolve_rows(options.rows(), model, options.eval_tokens);
  batches.batch_rows = resolve_batch_rows(options.batch_size, ranks);
  batches.steps = options.steps;
  batches.epochs = epochs;
  batches.shuffle = options.shuffle;
  batches.seed = options.seed;
  batches.goldfish = resolve_goldfish(options.goldfish, options.goldfish_context);
  if (batches.goldfish) batches.goldfish->knows_answers = options.goldfish_knows_answers;
  return batches;
}

int largest_divisor(int number, int64_t limit) {
  int divisor = static_cast<int>(std::min<int64_t>(number, limit));
  while (number % divisor != 0) --divisor;
  return divisor;
}

/// Splits the batch as far as it goes, since that sends no activations, and then the layers.
/// Z sends no more than D while memory lasts, and needs less of it. It also takes any ranks that
/// are left over, which get no rows.
GridShape default_grid(const ModelConfig& model, int64_t batch_rows, int ranks) {
  const int z = largest_divisor(ranks, batch_rows);
  const int x = largest_divisor(ranks / z, most_parts(model, Axis::x));
  const int y = largest_divisor(ranks / z / x, most_parts(model, Axis::y));
  return {x, y, ranks / x / y, 1};
}

void check_grid(const GridShape& shape, const ModelConfig& model, int ranks) {
  const std::string name = fmt::format("--grid {}", fmt::join(shape, ","));
  double product = 1;
  for (const int size : shape) product *= std::max(size, 0);
  if (product != ranks) {
    throw UserError(
        "{} needs {} ranks, but the job has {}. Give four sizes that multiply to {}, or change "
        "--ranks.",
        name, product, ranks, ranks);
  }
  const Grid grid{shape};
  for (const Axis axis : {Axis::x, Axis::y}) {
    if (grid.size(axis) > most_parts(model, axis)) {
      throw UserError("{}: this model splits into at most {} parts on {}. Move ranks to Z or D.",
                      name, most_parts(model, axis), name_of(axis));
    }
  }
}

void check_work_sizes(std::optional<int> threads, std::optional<int64_t> micro_batch) {
  require_count("--threads", threads, kMostThreads);
  require_count("--micro-batch", micro_batch, kMostBatchRows);
}

void resolve_router_loss(std::optional<double> weight, Settings& settings) {
  const bool has_routers = has_experts(settings.model);
  settings.chosen.router_loss = has_routers && !weight;
  if (!weight) return;
  require(std::isfinite(*weight) && *weight >= 0, "--router-loss", *weight,
          "0 or more, such as 0.001");
  if (*weight > 0 && !has_routers) {
    throw UserError(
        "--router-loss balances the load of experts, and this {} model has none. Leave it out.",
        settings.model.family);
  }
  settings.model.router_loss = *weight;
}

/// All but the grid, and what follows from the amount of data.
Settings checked_settings(const TrainOptions& options, int ranks) {
  check_work_sizes(options.threads, options.micro_batch);
  require_count("--group", options.group, kMostBatchRows);
  Settings settings{.model = resolve_trained_model(options), .optimizer = options.optimizer};
  settings.precision = options.precision.value_or(settings.model.precision);
  check_optimizer(options);
  resolve_router_loss(options.router_loss, settings);
  if (options.chunk_bytes) {
    settings.model.tile_values = ceil_div(*options.chunk_bytes, size_of(settings.precision));
  }
  settings.batches = resolve_batches(options, settings.model, ranks);
  return settings;
}

void follow_data(const TrainOptions& options, Settings& settings) {
  BatchOptions& batches = settings.batches;
  ChosenDefaults& chosen = settings.chosen;
  DataSize& data = chosen.data.emplace(measure_data(options.tokens, batches));
  chosen.row_length = !options.seq_len;
  chosen.batch_rows = !options.batch_size;
  chosen.epochs = !options.epochs && !options.steps;
  // A given number of rows means rows of the usual length.
  if (chosen.row_length && chosen.batch_rows) {
    if (!options.eval_tokens.empty()) {
      const DataSize held_out =
          measure_data(options.eval_tokens, {.row_length = batches.row_length});
      data.longest = std::max(data.longest, held_out.longest);
    }
    batches.row_length = fitted_row_length(data, batches.row_length);
  }
  if (chosen.batch_rows) batches.batch_rows = default_batch_rows(data, batches.row_length);
  if (chosen.epochs) {
    batches.epochs =
        static_cast<double>(default_epochs(data, batches.row_length, batches.batch_rows));
  }
}

void resolve_rate(const TrainOptions& options, Settings& settings) {
  OptimizerSettings& optimizer = settings.optimizer;
  settings.chosen.rate = !optimizer.learning_rate;
  if (!settings.chosen.rate) return;
  const double rate =
      default_rate(options, settings.model, settings.chosen.data.value_or(DataSize{}),
                   settings.batches.batch_rows * settings.batches.row_length);
  optimizer.learning_rate = std::max(rate, optimizer.min_learning_rate);
}

void resolve_warmup(const TrainOptions& options, Settings& settings) {
  int64_t& warmup = settings.optimizer.warmup_steps;
  if (warmup > 0 || (options.tokens.empty() && !options.steps)) return;
  // A rate that the user gives applies from the first step, as it does in other trainers.
  settings.chosen.warmup = settings.chosen.rate && !options.warmup_share;
  if (!settings.chosen.warmup && options.warmup_share.value_or(0) == 0) return;
  const int64_t steps =
      options.steps ? *options.steps : open_batches(options.tokens, settings.batches, {})->steps();
  const double share = options.warmup_share.value_or(default_warmup_share(steps));
  warmup = std::llround(std::ceil(share * static_cast<double>(steps)));
}

void resolve_grid(const std::optional<GridShape>& given, int ranks, Settings& settings) {
  const int64_t batch_rows = settings.batches.batch_rows;
  settings.grid = given.value_or(default_grid(settings.model, batch_rows, ranks));
  check_grid(settings.grid, settings.model, ranks);
}

void resolve_experts(const TrainOptions& options, Settings& settings) {
  if (!options.experts) return;
  const int64_t experts = experts_in_a_layer(settings.model);
  if (experts == 0) {
    throw UserError(
        "--experts says where experts are held, and this {} model has none. Leave it out.",
        settings.model.family);
  }
  if (options.experts == ExpertLayout::gathered) return;
  settings.model.experts_in_place = true;
  const GridShape grid = with_z_dividing(settings.grid, experts);
  if (grid != settings.grid && (options.grid || Grid{grid}.size(Axis::z) == 1)) {
    throw UserError(
        "--experts in-place gives each rank of Z equally many experts, and Z = {} does not divide "
        "this model's {}. Choose --ranks and --grid so that it does, or leave --experts out.",
        Grid{settings.grid}.size(Axis::z), experts);
  }
  settings.grid = grid;
}

}  // namespace

Settings resolve_settings(const TrainOptions& options, int ranks) {
  Settings settings = checked_settings(options, ranks);
  if (!options.tokens.empty()) follow_data(options, settings);
  resolve_rate(options, settings);
  resolve_warmup(options, settings);
  resolve_grid(options.grid, ranks, settings);
  resolve_experts(options, settings);
  return settings;
}

GridShape with_z_dividing(GridShape grid, int64_t experts) {
  const auto [x, y, z, d] = grid;
  const auto common = static_cast<int>(std::gcd(experts, z));
  return {x, y, common, z / common * d};
}

Settings resolve_inference_settings(const InferenceOptions& options, const RowOptions& rows,
                                    int ranks) {
  check_work_sizes(options.resources.threads, options.micro_batch);
  Settings settings{.model = resolve_model(options.paths())};
  settings.precision = options.precision.value_or(settings.model.precision);
  settings.batches = resolve_rows(rows, settings.model);
  settings.batches.batch_rows = resolve_batch_rows(options.batch_size, ranks);
  settings.batches.seed = options.seed;
  resolve_grid(options.grid, ranks, settings);
  return settings;
}

}  // namespace tiercel
