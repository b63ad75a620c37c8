#include "tiercel/job/same_job.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>

#include "tiercel/comm/agreement.h"
#include "tiercel/core/hash.h"
#include "tiercel/job/option_words.h"
#include "tiercel/model/identity.h"
#include "tiercel/model/lora.h"
#include "tiercel/model/tensors.h"
#include "tiercel/model/weights/centring.h"

namespace tiercel {
namespace {

/// A few values of every tensor: enough to tell checkpoints apart without reading them whole.
std::string sample(const ModelConfig& model, WeightSource& weights) {
  uint64_t hash = 0;
  for (const TensorSpec& tensor : all_tensors_of(model)) {
    const TensorShape shape = tensor.shape;
    const TensorBlock corner{
        tensor.id, {0, std::min<int64_t>(shape.rows, 4)}, {0, std::min<int64_t>(shape.cols, 4)}};
    std::array<float, 16> values{};
    weights.read(corner, std::span(values).first(corner.rows.size() * corner.cols.size()));
    for (const float value : values) hash = mix_bits(hash, std::bit_cast<uint32_t>(value));
  }
  return std::to_string(hash);
}

template <typename... Values>
std::string text(Values... values) {
  return fmt::format("{}", fmt::join(std::array{values...}, ","));
}

template <typename Value, size_t Count>
std::string word(Value value, const Words<Value, Count>& words) {
  return std::string(word_for(words, value));
}

std::string flag(bool is_given) { return is_given ? "on" : "off"; }

std::string text_if_set(const std::optional<int64_t>& value) {
  return value ? text(*value) : "unset";
}

std::string save_interval(const CheckpointOptions& options) {
  if (options.every_steps || !options.every_seconds) return text_if_set(options.every_steps);
  return text(std::max(*options.every_seconds, 1e-3)) +
         's';  // A smaller one would have an exponent.
}

Fact fact_of_data(const CheckpointOptions& options, const Batches& batches) {
  Fact fact{"the data", text(batches.fingerprint())};
  if (!options.rereads_data) return fact;
  fact.on_resume = OnResume::by_request;
  fact.if_changed =
      "That run did not record its --columns, --mix, --train-on, --template-arg or --eval-data, "
      "and it began under other rules for reading records. It joined prompts and completions, as "
      "--chat-template none does, and it read a folder's test files, as naming each file does. "
      "Reasoning and context are now kept, and forbidden answers left out. With --allow-changes "
      "the run keeps its weights and moments, and goes on with the data as it is read today.";
  return fact;
}

}  // namespace

std::vector<Fact> facts_of(const TrainOptions& options, const Settings& settings,
                           WeightSource& weights, const Batches& batches) {
  constexpr OnResume kFree = OnResume::free;
  constexpr OnResume kKept = OnResume::kept;
  constexpr OnResume kByRequest = OnResume::by_request;
  const OptimizerSettings& optimizer = settings.optimizer;
  const std::optional<Goldfish>& goldfish = settings.batches.goldfish;
  const LoraConfig& lora = settings.model.lora;
  // A run that replaces its own input has changed those weights by the time it has finished.
  std::error_code absent;
  const bool in_place = equivalent(options.model, options.out, absent) ||
                        equivalent(options.adapter, options.out, absent);
  std::vector<Fact> facts{
      {"the model's configuration", describe(settings.model)},
      {"--from-scratch", flag(options.from_scratch)},
      {"--lora, --lora-alpha or --lora-targets",
       settings.model.lora ? describe(settings.model.lora) : "off"},
      {"the trained tokens", fmt::format("{}", fmt::join(options.lora.token_rows, ",")),
       OnResume::fixed, ""},
      {kCentringFact, format_centring(weights.centring()), OnResume::fixed, ""},
      {"--seed", text(options.seed)},
      // Random weights follow from the seed, though not to the bit on every machine.
      {"the model's weights", options.from_scratch ? "random" : sample(settings.model, weights),
       in_place ? kFree : OnResume::fixed},
      fact_of_data(options.checkpoints, batches),
      {"--grid", fmt::format("{}", fmt::join(settings.grid, ",")), kFree},
      {"--seq-len", text(settings.batches.row_length)},
      {"--batch-size", text(settings.batches.batch_rows)},
      {"--steps", text_if_set(options.steps), kByRequest},
      {"--epochs", text(settings.batches.epochs), kByRequest},
      {"--holdout", text(settings.batches.holdout)},
      {"--no-shuffle", flag(!options.shuffle)},
      {"--goldfish", goldfish ? text(goldfish->one_in) : "off", OnResume::fixed, "off"},
      {"--goldfish-context", text(goldfish.value_or(Goldfish{}).context)},
      {kGoldfishAnswersFact, flag(goldfish && goldfish->knows_answers), OnResume::fixed, "off"},
      {"--lr", text(optimizer.learning_rate.value_or(0)), kByRequest},
      {"--min-lr", text(optimizer.min_learning_rate), kByRequest},
      {"--warmup", text(optimizer.warmup_steps), kByRequest},
      {"--schedule", word(optimizer.schedule, kSchedules), kByRequest},
      {"--weight-decay", text(optimizer.weight_decay), kByRequest},
      {"--clip", text(optimizer.clip), kByRequest},
      {"--betas", text(optimizer.beta1, optimizer.beta2), kByRequest},
      {"--eps", text(optimizer.epsilon), kByRequest},
      {"--moments", word(optimizer.moments, kMomentFormats), kByRequest},
      {"--precision", word(settings.precision, kPrecisions), kByRequest},
      {"--lora", lora ? text(lora.rank) : "unset", kKept},
      {"--lora-alpha", lora ? text(lora.alpha) : "unset", kKept},
      {"--lora-targets",
       lora ? fmt::format("{}", fmt::join(target_names(settings.model), ",")) : "unset", kKept},
      {"--allow-truncation", flag(options.allow_truncation), kKept},
      {"--eval-every", text_if_set(options.eval_every), kKept},
      {"--save-every", save_interval(options.checkpoints), kKept},
      {"--keep-checkpoints", text(options.checkpoints.keep), kKept},
      {"--micro-batch", text(options.micro_batch.value_or(0)), kFree},
      {"--group", text(options.group.value_or(0)), kFree},
      {"--chunk-size", text(options.chunk_bytes.value_or(0)), kFree},
      {"whether --grid is given", flag(options.grid.has_value()), kFree},
      {"--recompute", text(static_cast<int>(options.recompute)), kFree},
      {"the number of --offload paths", text(options.offload.size()), kFree},
  };
  if (has_experts(settings.model)) {
    facts.push_back({"--router-loss", text(settings.model.router_loss), kByRequest});
    facts.push_back(
        {"--experts",
         std::string(options.experts ? word_for(kExpertLayouts, *options.experts) : "unset"),
         kFree});
  }
  return facts;
}

std::vector<Fact> facts_of(const InferenceOptions& options, const Settings& settings,
                           WeightSource& weights, const Batches& rows) {
  const LoraConfig& lora = settings.model.lora;
  return {
      {"the model's configuration", describe(settings.model)},
      {"the adapter", lora ? describe(lora) : "off"},
      {kCentringFact, format_centring(weights.centring())},
      {"--seed", text(options.seed)},
      {"the model's weights", options.from_scratch ? "random" : sample(settings.model, weights)},
      {"the data", text(rows.fingerprint())},
      {"--grid", fmt::format("{}", fmt::join(settings.grid, ","))},
      {"--seq-len", text(settings.batches.row_length)},
      {"--batch-size", text(settings.batches.batch_rows)},
      {"--holdout", text(settings.batches.holdout)},
      {"--precision", word(settings.precision, kPrecisions)},
      {"--micro-batch", text(options.micro_batch.value_or(0))},
      {"the number of --offload paths", text(options.resources.offload.size())},
  };
}

void require_same_facts(Communicator& job, const std::vector<Fact>& facts) {
  for (const Fact& fact : facts) {
    const std::vector<std::string> values = job.exchange(fact.value);
    for (size_t rank = 1; rank < values.size(); ++rank) {
      if (values[rank] == values[0]) continue;
      throw UserError(
          "ranks 0 and {} disagree on {}. Start every rank with the same command and the same "
          "files.",
          rank, fact.name);
    }
  }
}

}  // namespace tiercel
