#include "tiercel/checkpoint/stored_options.h"

#include <fmt/ranges.h>

#include <charconv>
#include <nlohmann/json.hpp>
#include <sstream>

#include "tiercel/checkpoint/finder.h"
#include "tiercel/comm/agreement.h"
#include "tiercel/model/json_object.h"
#include "tiercel/model/weights/adapter_config.h"
#include "tiercel/output/failure.h"

namespace tiercel {
namespace {

namespace fs = std::filesystem;

std::optional<StoredRun> read_run(const fs::path& manifest, const fs::path& source,
                                  const fs::path& model_files) {
  StoredRun run{source, model_files};
  if (!failure_of([&] { run.manifest = read_manifest(manifest); }).empty()) return std::nullopt;
  return run;
}

std::optional<StoredRun> run_of_checkpoint(const fs::path& folder) {
  return read_run(folder / kManifestName, folder, folder / kModelFilesName);
}

std::optional<StoredRun> newest_run(const fs::path& out) {
  if (holds_model(out)) {
    if (auto run = read_run(out / kRecordName, out / kRecordName, out)) return run;
  }
  const CheckpointFolder folder(out);
  for (std::vector<int64_t> steps = folder.steps(); !steps.empty(); steps.pop_back()) {
    if (auto run = run_of_checkpoint(folder.path_of(steps.back()))) return run;
  }
  return std::nullopt;
}

/// For a manifest that describes its adapter only for comparing.
void add_adapter(const fs::path& folder, OptionTexts& options) {
  const LoraConfig lora = read_adapter_config(folder).lora;
  const auto targets = JsonObject::read(folder / kAdapterConfigName).texts("target_modules");
  options["--lora"] = fmt::format("{}", lora.rank);
  options["--lora-alpha"] = fmt::format("{}", lora.alpha);
  options["--lora-targets"] = fmt::format("{}", fmt::join(targets, ","));
}

OptionTexts options_of(const StoredRun& run) {
  const std::map<std::string, std::string>& facts = run.manifest.facts;
  OptionTexts options;
  for (const auto& [name, value] : facts) {
    const bool is_one_option = name.starts_with("--") && name.find(' ') == std::string::npos;
    if (is_one_option && value != "unset") options[name] = value;
  }
  const auto erase_if_it_is = [&](const std::string& name, std::string_view value) {
    if (options.contains(name) && options[name] == value) options.erase(name);
  };
  erase_if_it_is("--holdout", "0");
  erase_if_it_is("--goldfish", "off");
  if (!options.contains("--goldfish")) options.erase("--goldfish-context");
  if (options.contains("--steps")) options.erase("--epochs");
  if (const auto rows = facts.find("the trained tokens");
      rows != facts.end() && !rows->second.empty()) {
    options["lora.token_rows"] = rows->second;
  }
  if (const DType dtype = run.manifest.save_dtype; !run.manifest.save_dtype_is_inherited) {
    options["--save-dtype"] = dtype == DType::f32 ? "fp32" : dtype == DType::f16 ? "fp16" : "bf16";
  }
  // A run that does not say has passed that check already.
  options.emplace("--allow-truncation", "on");
  const auto adapter = facts.find("--lora, --lora-alpha or --lora-targets");
  if (adapter != facts.end() && adapter->second != "off" && !facts.contains("--lora")) {
    failure_of([&] { add_adapter(run.model_files, options); });
  }
  return options;
}

template <typename Number>
requires std::is_arithmetic_v<Number>
bool parse_option(const std::string& text, Number& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size();
}

bool parse_option(const std::string& text, std::string& word) {
  word = text;
  return true;
}

template <typename Item>
bool parse_option(const std::string& text, std::vector<Item>& items) {
  std::istringstream stream(text);
  for (std::string item; std::getline(stream, item, ',');) {
    if (!parse_option(item, items.emplace_back())) return false;
  }
  return true;
}

template <typename Value>
bool parse_option(const std::string& text, std::optional<Value>& value) {
  return parse_option(text, value.emplace());
}

class OptionTaker {
 public:
  explicit OptionTaker(const OptionTexts& stored) : stored_(stored) {}

  template <typename Parse>
  void with(const std::string& name, bool is_open, Parse parse) {
    const auto found = stored_.find(name);
    if (!is_open || found == stored_.end()) return;
    if (!parse(found->second)) {
      throw UserError("the run to resume has {} {}, which cannot be read. Give that option.", name,
                      printable(found->second));
    }
    taken.insert(*found);
  }

  template <typename Value>
  void operator()(const std::string& name, Value& field, const Value& unset = {}) {
    with(name, field == unset, [&](const std::string& text) { return parse_option(text, field); });
  }

  template <typename Field>
  void choice(const std::string& name, Field& field, const Field& unset,
              const std::map<std::string, Field>& words) {
    with(name, field == unset, [&](const std::string& text) {
      if (words.contains(text)) field = words.at(text);
      return words.contains(text);
    });
  }

  void flag(const std::string& name, bool& field, bool when_on = true) {
    choice(name, field, !when_on, {{"on", when_on}, {"off", !when_on}});
  }

  OptionTexts taken;

 private:
  const OptionTexts& stored_;
};

void take_optimizer(OptionTaker& take, TrainOptions& options) {
  const OptimizerSettings unset;
  OptimizerSettings& own = options.optimizer;
  take("--lr", own.learning_rate);
  take("--min-lr", own.min_learning_rate, unset.min_learning_rate);
  if (!options.warmup_share) take("--warmup", own.warmup_steps, unset.warmup_steps);
  take.choice("--schedule", own.schedule, unset.schedule,
              {{"cosine", LearningRateSchedule::cosine},
               {"linear", LearningRateSchedule::linear},
               {"constant", LearningRateSchedule::constant}});
  take("--weight-decay", own.weight_decay, unset.weight_decay);
  take("--clip", own.clip, unset.clip);
  take.with("--betas", own.beta1 == unset.beta1 && own.beta2 == unset.beta2,
            [&](const std::string& text) {
              std::vector<double> betas;
              if (!parse_option(text, betas) || betas.size() != 2) return false;
              own.beta1 = betas[0];
              own.beta2 = betas[1];
              return true;
            });
  take("--eps", own.epsilon, unset.epsilon);
  take.choice(
      "--moments", own.moments, unset.moments,
      {{"fp32", MomentFormat::fp32}, {"bf16", MomentFormat::bf16}, {"int8", MomentFormat::int8}});
}

void take_saving(OptionTaker& take, TrainOptions& options) {
  CheckpointOptions& own = options.checkpoints;
  take.with("--save-every", !own.every_steps && !own.every_seconds, [&](const std::string& text) {
    return text.ends_with('s') ? parse_option(text.substr(0, text.size() - 1), own.every_seconds)
                               : parse_option(text, own.every_steps);
  });
  take("--keep-checkpoints", own.keep, CheckpointOptions{}.keep);
  take.choice("--save-dtype", options.save_dtype, {},
              {{"fp32", DType::f32}, {"bf16", DType::bf16}, {"fp16", DType::f16}});
}

}  // namespace

std::optional<StoredRun> find_stored_run(const TrainOptions& options) {
  std::optional<StoredRun> run;
  if (!options.checkpoints.resume_from.empty()) {
    run = run_of_checkpoint(CheckpointFolder(options.out).named(options.checkpoints.resume_from));
  } else if (options.checkpoints.resume) {
    run = newest_run(options.out);
  }
  if (run) run->options = options_of(*run);
  return run;
}

OptionTexts take_options(const OptionTexts& stored, TrainOptions& options) {
  OptionTaker take(stored);
  take.flag("--from-scratch", options.from_scratch);
  if (!options.steps && !options.epochs) {
    take("--steps", options.steps);
    take("--epochs", options.epochs);
  }
  take("--seq-len", options.seq_len);
  take("--batch-size", options.batch_size);
  take.flag("--no-shuffle", options.shuffle, false);
  take("--seed", options.seed);
  take.flag("--allow-truncation", options.allow_truncation);
  take("--lora", options.lora.rank);
  take("--lora-alpha", options.lora.alpha);
  take("--lora-targets", options.lora.targets);
  take("lora.token_rows", options.lora.token_rows);
  take.choice("--precision", options.precision, TrainOptions{}.precision,
              {{"bf16", DType::bf16}, {"fp32", DType::f32}});
  if (options.eval_tokens.empty()) take("--holdout", options.holdout);
  if (options.holdout || !options.eval_tokens.empty()) take("--eval-every", options.eval_every);
  take("--goldfish", options.goldfish);
  take("--goldfish-context", options.goldfish_context);
  take_optimizer(take, options);
  take_saving(take, options);
  return take.taken;
}

TrainOptions with_stored_options(TrainOptions options, Communicator& job, Observer& observer) {
  const bool looks = job.rank() == 0 && options.checkpoints.take_stored_options;
  const std::optional<StoredRun> run = looks ? find_stored_run(options) : std::nullopt;
  const nlohmann::json own = run ? run->options : OptionTexts();
  const OptionTexts stored = nlohmann::json::parse(job.exchange(own.dump()).front());
  OptionTexts taken;
  refuse_together(job, [&] { taken = take_options(stored, options); });
  if (!run) return options;

  options.checkpoints.caller_options.insert(run->manifest.caller_options.begin(),
                                            run->manifest.caller_options.end());
  std::string list;
  for (const auto& [name, value] : taken) {
    if (value != "off") list += ' ' + name + (value == "on" ? "" : ' ' + printable(value));
  }
  if (!list.empty()) observer.note(fmt::format("Taken from {}:{}", run->source.string(), list));
  return options;
}

}  // namespace tiercel
