#include "tiercel/output/output_files.h"

#include <algorithm>
#include <fstream>
#include <iterator>

#include "tiercel/core/error.h"
#include "tiercel/model/weights/weights.h"
#include "tiercel/output/checkpoint_folder.h"

namespace tiercel {
namespace {

namespace fs = std::filesystem;

constexpr std::streamsize kComparedBytes = 2048;
constexpr std::string_view kMetricsOpening =
    R"({"step":*,"loss":*,"grad_norm":*,"lr":*,"tokens":*,"seconds":*,"predicted_seconds":)";
constexpr std::string_view kPlanOpening =
    "{\n  \"version\": *,\n  \"source\": *,\n  \"cluster\": *,\n  \"family\":";
constexpr std::string_view kRecordOpening =
    "{\"checksum\": *,\n \"format\": \"tiercel checkpoint\"";
constexpr std::string_view kTraceOpening =
    R"([{"ph":"M","name":"process_name","pid":*,"args":{"name":"rank )";

bool is_taken(const fs::path& path) {
  std::error_code absent;
  return exists(symlink_status(path, absent));
}

bool is_same_file(const fs::path& one, const fs::path& other) {
  std::error_code absent;
  return equivalent(one, other, absent);
}

fs::path resolved(const fs::path& path) {
  std::error_code unknown;
  return weakly_canonical(absolute(path, unknown), unknown);
}

bool lies_in(const fs::path& path, const fs::path& folder) {
  return (resolved(path) / "").native().starts_with((resolved(folder) / "").native());
}

bool opens_with(const fs::path& path, std::string_view opening) {
  if (std::error_code absent; !is_regular_file(path, absent)) return false;
  std::ifstream file(path, std::ios::binary);
  if (!file) return false;
  std::string start(kComparedBytes, '\0');
  file.read(start.data(), kComparedBytes);
  // A power cut can leave zeros in place of what was not synced.
  std::string_view rest(start.data(), start.find_last_not_of('\0') + 1);
  for (const char wanted : opening) {
    if (rest.empty()) break;
    if (wanted != '*' && wanted != rest.front()) return false;
    rest.remove_prefix(wanted == '*' ? std::min(rest.find_first_of(",}\n"), rest.size()) : 1);
  }
  return true;
}

bool has_same_bytes(const fs::path& one, const fs::path& other) {
  std::error_code absent;
  if (!is_regular_file(one, absent) || !is_regular_file(other, absent)) return false;
  std::ifstream first(one, std::ios::binary);
  std::ifstream second(other, std::ios::binary);
  using Bytes = std::istreambuf_iterator<char>;
  return first && second && std::equal(Bytes(first), Bytes(), Bytes(second), Bytes());
}

/// `use` gets the files of the model and the adapter, apart from a folder that is `out` itself.
template <typename Use>
void for_model_files(const ModelPaths& inputs, const fs::path& out, Use use) {
  for (const fs::path& folder : {inputs.model, inputs.adapter}) {
    if (folder.empty() || is_same_file(folder, out)) continue;
    for (const std::string& name : names_replaced_by_model(folder, {}, folder)) use(folder / name);
  }
}

UserError input_in_the_way(const fs::path& output, std::string_view option, const fs::path& input) {
  const std::string which = output == input ? "" : fmt::format("{} and so ", output.string());
  return UserError("this command would replace {}{}, which it reads. Choose another {}.", which,
                   input.string(), option);
}

void add_traces(const TrainOptions& options, int ranks, const std::vector<fs::path>& others,
                OutputFiles& outputs) {
  const CheckpointFolder checkpoints(options.out);
  const std::string& resumed = options.checkpoints.resume_from;
  OutputFiles traces;
  for (int rank = 0; rank < ranks; ++rank) {
    const fs::path path = trace_path(options.trace, rank);
    // Nothing is lost in a pipe or a terminal.
    if (std::error_code absent; is_other(status(path, absent))) continue;
    for (const fs::path& other : others) {
      if (resolved(path) != resolved(other)) continue;
      throw UserError("--trace cannot be {}, which the run writes itself. Name another file.",
                      other.string());
    }
    if (lies_in(path, checkpoints.root()) ||
        (!resumed.empty() && lies_in(path, checkpoints.named(resumed)))) {
      throw UserError("--trace cannot be {}, among checkpoints. Name another file.", path.string());
    }
    traces.add(path, "--trace", kTraceOpening);
    outputs.add(path, "--trace", kTraceOpening);
  }
  for_model_files(options.paths(), {}, [&](const fs::path& file) { traces.spare(file); });
}

}  // namespace

void OutputFiles::add(const fs::path& path, std::string option, std::string_view opening) {
  if (is_taken(path)) outputs_.push_back({path, std::move(option), !opens_with(path, opening)});
}

void OutputFiles::add_replaceable(const fs::path& path, std::string option) {
  if (is_taken(path)) outputs_.push_back({path, std::move(option), false, true});
}

void OutputFiles::add_model(const ModelPaths& inputs, const fs::path& out) {
  const bool in_place = is_same_file(inputs.model, out) || is_same_file(inputs.adapter, out);
  // Whether a whole model may go is `check_output`'s to say.
  const bool is_model = holds_model(out);
  for (const std::string& name : names_replaced_by_model(inputs.model, inputs.adapter, out)) {
    const fs::path path = out / name;
    if (!is_taken(path)) continue;
    // The save replaces a link and not what it leads to, so only links *to* `path` are at risk.
    std::error_code absent;
    const bool is_shared = is_symlink(path, absent) ||
                           (is_regular_file(path, absent) && hard_link_count(path, absent) > 1);
    for_model_files(inputs, out, [&](const fs::path& file) {
      if (resolved(file) != resolved(out) / name) return;
      throw input_in_the_way(path, "--out", file);
    });
    if (in_place || (is_model && is_shared)) continue;
    const bool is_copy = has_same_bytes(path, inputs.model / name) ||
                         (!inputs.adapter.empty() && has_same_bytes(path, inputs.adapter / name));
    outputs_.push_back({path, "--out", !is_model && !is_copy, !path.has_extension()});
  }
}

void OutputFiles::spare(const fs::path& input) const {
  for (const Output& output : outputs_) {
    if (is_same_file(output.path, input) ||
        (output.may_be_folder && is_taken(input) && lies_in(input, output.path))) {
      throw input_in_the_way(output.path, output.option, input);
    }
  }
}

void OutputFiles::require_replaceable(std::optional<bool> overwrite) const {
  for (const Output& output : outputs_) {
    if (std::error_code absent; !output.may_be_folder && is_directory(output.path, absent)) {
      throw UserError("{} is a folder, where a file is to go. Move it, or choose another {}.",
                      output.path.string(), output.option);
    }
    if (!output.is_users || overwrite.value_or(false)) continue;
    throw UserError(
        "{} would be replaced, and Tiercel did not write it. Move it{} choose another {}{}.",
        output.path.string(), overwrite ? "," : ", or", output.option,
        overwrite ? ", or give --overwrite" : "");
  }
}

fs::path trace_path(fs::path path, int rank) {
  if (rank > 0) path.replace_extension(fmt::format("rank{}{}", rank, path.extension().string()));
  return path;
}

std::optional<OutputFiles> outputs_of_run(const TrainOptions& options, int ranks) {
  const CheckpointOptions& wishes = options.checkpoints;
  if (wishes.resume && wishes.resume_from.empty() && !wishes.allow_changes &&
      holds_model(options.out) && is_taken(options.out / kRecordName) &&
      opens_with(options.out / kRecordName, kRecordOpening)) {
    return std::nullopt;
  }
  OutputFiles outputs;
  std::vector<fs::path> written;
  for (const auto& [name, opening] : {std::pair{kMetricsName, kMetricsOpening},
                                      {kPreviousMetricsName, kMetricsOpening},
                                      {kPlanName, kPlanOpening},
                                      {kRecordName, kRecordOpening}}) {
    outputs.add(written.emplace_back(options.out / name), "--out", opening);
  }
  outputs.add_model(options.paths(), options.out);
  const CheckpointFolder checkpoints(options.out);
  for (const int64_t step : checkpoints.steps()) {
    outputs.add_replaceable(checkpoints.path_of(step), "--out");
  }
  if (!options.trace.empty()) {
    for (const std::string& name : names_replaced_by_model(options.model, {}, options.model)) {
      written.push_back(options.out / name);
    }
    add_traces(options, ranks, written, outputs);
  }
  for (const fs::path& input :
       {options.model, options.adapter, options.tokens, options.eval_tokens}) {
    outputs.spare(input);
  }
  return outputs;
}

void check_output(const OutputOptions& output) {
  std::error_code unreadable;
  if (exists(output.out, unreadable) && !is_directory(output.out, unreadable)) {
    throw UserError("--out {} is a file. Name a folder instead.", output.out.string());
  }
  if (!output.overwrite && holds_model(output.out)) {
    throw UserError(
        "{} already holds a model. Choose another --out, or replace it with --overwrite.",
        output.out.string());
  }
}

void check_model_output(const ModelPaths& inputs, const OutputOptions& output) {
  check_output(output);
  OutputFiles outputs;
  outputs.add_model(inputs, output.out);
  outputs.require_replaceable(output.overwrite);
}

}  // namespace tiercel
