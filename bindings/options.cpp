#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <map>
#include <tuple>

#include "bindings.h"
#include "tiercel/job/train_options.h"

namespace tiercel::bindings {
namespace {

/// Python has already checked each value's type, and each name among its choices.
class OptionReader {
 public:
  explicit OptionReader(nb::dict values) : values_(std::move(values)) {}

  template <typename Value>
  void operator()(const char* option, Value& value) const {
    if (values_.contains(option)) value = nb::cast<Value>(values_[option]);
  }

  template <typename Value>
  void operator()(const char* option, Value& value,
                  const std::map<std::string, Value>& choices) const {
    if (values_.contains(option)) value = choices.at(nb::cast<std::string>(values_[option]));
  }

 private:
  nb::dict values_;
};

OptimizerSettings read_optimizer(const OptionReader& read) {
  OptimizerSettings settings;
  read("lr", settings.learning_rate);
  read("min_lr", settings.min_learning_rate);
  read("schedule", settings.schedule,
       {{"cosine", LearningRateSchedule::cosine},
        {"linear", LearningRateSchedule::linear},
        {"constant", LearningRateSchedule::constant}});
  read("weight_decay", settings.weight_decay);
  read("clip", settings.clip);
  std::pair betas{settings.beta1, settings.beta2};
  read("betas", betas);
  std::tie(settings.beta1, settings.beta2) = betas;
  read("eps", settings.epsilon);
  read("moments", settings.moments,
       {{"fp32", MomentFormat::fp32}, {"bf16", MomentFormat::bf16}, {"int8", MomentFormat::int8}});
  return settings;
}

void read_warmup(const OptionReader& read, TrainOptions& options) {
  std::optional<std::variant<int64_t, double>> warmup;
  read("warmup", warmup);
  if (!warmup) return;
  const bool in_steps = warmup->index() == 0;
  options.optimizer.warmup_steps = in_steps ? std::get<int64_t>(*warmup) : 0;
  options.warmup_share = in_steps ? 0 : std::get<double>(*warmup);
}

CheckpointOptions read_checkpoints(const OptionReader& read) {
  CheckpointOptions options;
  std::optional<std::variant<int64_t, double>> every;
  read("save_every", every);
  if (every && every->index() == 0) options.every_steps = std::get<int64_t>(*every);
  if (every && every->index() == 1) options.every_seconds = std::get<double>(*every);
  read("keep_checkpoints", options.keep);
  read("resume", options.resume);
  read("resume_from", options.resume_from);
  read("allow_changes", options.allow_changes);
  read("take_stored_options", options.take_stored_options);
  read("caller_options", options.caller_options);
  read("rereads_data", options.rereads_data);
  read("threads_are_default", options.threads_are_default);
  std::optional<double> deadline;
  read("deadline", deadline);
  if (deadline) {
    options.deadline = std::chrono::system_clock::time_point(
        std::chrono::round<std::chrono::milliseconds>(std::chrono::duration<double>(*deadline)));
  }
  return options;
}

}  // namespace

TrainOptions read_train_options(const nb::dict& values) {
  const OptionReader read(values);
  TrainOptions options;
  read("model", options.model);
  read("tokens", options.tokens);
  read("out", options.out);
  read("eval_tokens", options.eval_tokens);
  read("holdout", options.holdout);
  read("eval_every", options.eval_every);
  read("from_scratch", options.from_scratch);
  read("overwrite", options.overwrite);
  read("model_files", options.model_files);
  read("save_dtype", options.save_dtype,
       {{"fp32", DType::f32}, {"bf16", DType::bf16}, {"fp16", DType::f16}});

  read("steps", options.steps);
  read("epochs", options.epochs);
  read("seq_len", options.seq_len);
  read("batch_size", options.batch_size);
  bool no_shuffle = false;
  read("no_shuffle", no_shuffle);
  options.shuffle = !no_shuffle;
  read("seed", options.seed);
  read("allow_truncation", options.allow_truncation);
  read("goldfish", options.goldfish);
  read("goldfish_context", options.goldfish_context);

  read("adapter", options.adapter);
  read("lora", options.lora.rank);
  read("lora_alpha", options.lora.alpha);
  read("lora_targets", options.lora.targets);
  read("token_rows", options.lora.token_rows);
  read("base_name", options.lora.base_name);

  options.optimizer = read_optimizer(read);
  read_warmup(read, options);
  read("precision", options.precision, {{"bf16", DType::bf16}, {"fp32", DType::f32}});

  read("memory", options.memory_bytes);
  read("outside_bytes", options.outside_bytes);
  int64_t ram_file_bytes = 0;
  read("ram_file_bytes", ram_file_bytes);
  options.outside_bytes += ram_file_bytes;
  read("offload", options.offload);
  read("storage_timeout", options.storage_timeout_seconds);
  read("threads", options.threads);
  read("device", options.device,
       {{"auto", DeviceChoice::automatic},
        {"cpu", DeviceChoice::cpu},
        {"cuda", DeviceChoice::cuda}});
  read("device_memory", options.device_memory_bytes);
  read("grid", options.grid);
  read("micro_batch", options.micro_batch);
  read("group", options.group);
  read("chunk_size", options.chunk_bytes);
  read("recompute", options.recompute,
       {{"auto", Recompute::automatic}, {"none", Recompute::none}, {"all", Recompute::all}});
  read("trace", options.trace);
  options.checkpoints = read_checkpoints(read);
  return options;
}

}  // namespace tiercel::bindings
