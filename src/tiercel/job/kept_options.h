#pragma once

#include <cstdint>
#include <optional>
#include <tuple>
#include <utility>
#include <variant>

#include "tiercel/job/option_words.h"
#include "tiercel/job/train_options.h"

// A visitor of options is called as `visit(name, field)`, or as `visit(name, field, words)` for a
// choice, and may change the field. The name is Python's keyword, and with dashes the flag.

namespace tiercel {

/// A number of steps, or else a share of the run or a time.
using StepsOrReal = std::optional<std::variant<int64_t, double>>;

template <typename Visit>
void visit_no_shuffle(TrainOptions& options, Visit& visit) {
  bool no_shuffle = !options.shuffle;
  visit("no_shuffle", no_shuffle);
  options.shuffle = !no_shuffle;
}

template <typename Visit>
void visit_betas(OptimizerSettings& optimizer, Visit& visit) {
  std::pair betas{optimizer.beta1, optimizer.beta2};
  visit("betas", betas);
  std::tie(optimizer.beta1, optimizer.beta2) = betas;
}

template <typename Visit>
void visit_warmup(TrainOptions& options, Visit& visit) {
  int64_t& steps = options.optimizer.warmup_steps;
  StepsOrReal before;
  if (options.warmup_share) before = *options.warmup_share;
  if (steps != 0) before = steps;
  StepsOrReal warmup = before;
  visit("warmup", warmup);
  if (!warmup || warmup == before) return;
  const bool in_steps = warmup->index() == 0;
  steps = in_steps ? std::get<int64_t>(*warmup) : 0;
  options.warmup_share = in_steps ? 0 : std::get<double>(*warmup);
}

template <typename Visit>
void visit_save_every(CheckpointOptions& options, Visit& visit) {
  StepsOrReal every;
  if (options.every_seconds) every = *options.every_seconds;
  if (options.every_steps) every = *options.every_steps;
  visit("save_every", every);
  if (every && every->index() == 0) options.every_steps = std::get<int64_t>(*every);
  if (every && every->index() == 1) options.every_seconds = std::get<double>(*every);
}

/// The options that a resumed run takes from its checkpoint. That may come from a stranger, so none
/// of them may name a place.
template <typename Visit>
void visit_kept_options(TrainOptions& options, Visit& visit) {
  visit("from_scratch", options.from_scratch);
  visit("save_dtype", options.save_dtype, kSaveDtypes);
  visit("precision", options.precision, kPrecisions);
  visit("steps", options.steps);
  visit("epochs", options.epochs);
  visit("seq_len", options.seq_len);
  visit("batch_size", options.batch_size);
  visit_no_shuffle(options, visit);
  visit("seed", options.seed);
  visit("allow_truncation", options.allow_truncation);
  visit("holdout", options.holdout);
  visit("eval_every", options.eval_every);
  visit("goldfish", options.goldfish);
  visit("goldfish_context", options.goldfish_context);
  visit("router_loss", options.router_loss);

  visit("lora", options.lora.rank);
  visit("lora_alpha", options.lora.alpha);
  visit("lora_targets", options.lora.targets);

  OptimizerSettings& optimizer = options.optimizer;
  visit("lr", optimizer.learning_rate);
  visit("min_lr", optimizer.min_learning_rate);
  visit_warmup(options, visit);
  visit("schedule", optimizer.schedule, kSchedules);
  visit("weight_decay", optimizer.weight_decay);
  visit("clip", optimizer.clip);
  visit_betas(optimizer, visit);
  visit("eps", optimizer.epsilon);
  visit("moments", optimizer.moments, kMomentFormats);

  visit_save_every(options.checkpoints, visit);
  visit("keep_checkpoints", options.checkpoints.keep);
}

}  // namespace tiercel
