#include "tiercel/checkpoint/stored_options.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <any>
#include <charconv>
#include <nlohmann/json.hpp>
#include <sstream>

#include "tiercel/checkpoint/finder.h"
#include "tiercel/comm/agreement.h"
#include "tiercel/core/json_object.h"
#include "tiercel/job/kept_options.h"
#include "tiercel/model/weights/adapter_config.h"
#include "tiercel/output/failure.h"

namespace tiercel {
namespace {

namespace fs = std::filesystem;

/// Stored like an option, though no command line gives it.
constexpr const char* kTokenRows = "lora.token_rows";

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
    options[kTokenRows] = rows->second;
  }
  if (const DType dtype = run.manifest.save_dtype; !run.manifest.save_dtype_is_inherited) {
    options["--save-dtype"] = word_for(kSaveDtypes, dtype);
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

bool parse_option(const std::string& text, bool& flag) {
  flag = text == "on";
  return flag || text == "off";
}

/// Steps, or seconds as in "30s".
bool parse_option(const std::string& text, std::variant<int64_t, double>& length) {
  if (!text.ends_with('s')) return parse_option(text, length.emplace<int64_t>());
  return parse_option(text.substr(0, text.size() - 1), length.emplace<double>());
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

bool parse_option(const std::string& text, std::pair<double, double>& pair) {
  std::vector<double> both;
  if (!parse_option(text, both) || both.size() != 2) return false;
  pair = {both[0], both[1]};
  return true;
}

template <typename Value>
bool parse_option(const std::string& text, std::optional<Value>& value) {
  return parse_option(text, value.emplace());
}

/// Gives each kept option that still has its default the value that is stored for it.
class OptionTaker {
 public:
  explicit OptionTaker(OptionTexts stored) : stored_(std::move(stored)) {
    const auto note = [&](const char* name, const auto& field, const auto&... /*words*/) {
      defaults_[name] = field;
    };
    TrainOptions unset;
    visit_kept_options(unset, note);
  }

  template <typename Field>
  void operator()(const char* name, Field& field) {
    if (!is_default(name, field)) return;
    take(flag_of(name), [&](const std::string& text) { return parse_option(text, field); });
  }

  template <typename Field, typename Value, size_t Count>
  void operator()(const char* name, Field& field, const Words<Value, Count>& words) {
    if (!is_default(name, field)) return;
    take(flag_of(name), [&](const std::string& text) {
      const std::optional<Value> value = meaning_of(words, text);
      if (value) field = *value;
      return value.has_value();
    });
  }

  template <typename Parse>
  void take(const std::string& flag, Parse parse) {
    const auto found = stored_.find(flag);
    if (found == stored_.end()) return;
    if (!parse(found->second)) {
      throw UserError("the run to resume has {} {}, which cannot be read. Give that option.", flag,
                      printable(found->second));
    }
    taken.insert(*found);
  }

  OptionTexts taken;

 private:
  static std::string flag_of(std::string name) {
    std::ranges::replace(name, '_', '-');
    return "--" + name;
  }

  template <typename Field>
  bool is_default(const char* name, const Field& field) const {
    return field == std::any_cast<const Field&>(defaults_.at(name));
  }

  OptionTexts stored_;
  std::map<std::string, std::any> defaults_;
};

/// Leaves out what would contradict the options that are given.
OptionTexts left_open(OptionTexts stored, const TrainOptions& options) {
  if (options.steps) stored.erase("--epochs");
  if (options.epochs) stored.erase("--steps");
  if (!options.eval_tokens.empty()) {
    stored.erase("--holdout");
  } else if (!options.holdout && !stored.contains("--holdout")) {
    stored.erase("--eval-every");
  }
  return stored;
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
  OptionTaker taker(left_open(stored, options));
  visit_kept_options(options, taker);
  if (std::vector<int64_t>& rows = options.lora.token_rows; rows.empty()) {
    taker.take(kTokenRows, [&](const std::string& text) { return parse_option(text, rows); });
  }
  return taker.taken;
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
