#include "tiercel/checkpoint/manifest.h"

#include <fmt/format.h>

#include <charconv>
#include <limits>
#include <nlohmann/json.hpp>

#include "tiercel/checkpoint/state_index.h"
#include "tiercel/core/file.h"
#include "tiercel/core/json_object.h"
#include "tiercel/store/checksum.h"

namespace tiercel {
namespace {

constexpr std::string_view kFormatName = "tiercel checkpoint";
constexpr int64_t kMostCount = int64_t{1} << 40;
constexpr int64_t kMostFileBytes = int64_t{1} << 44;
constexpr int64_t kMostChoicesBytes = 2 * kMiB;
constexpr int64_t kMostIndexBytes = 64 * kMiB;
constexpr int64_t kMostRanks = 1 << 15;
constexpr int64_t kMostBatchRows = 1 << 20;
constexpr int64_t kMostThreads = 1024;

std::string hexadecimal(uint64_t value) { return fmt::format("{:016x}", value); }

uint64_t read_checksum(const JsonObject& file) {
  const std::string text = file.text("checksum");
  uint64_t value = 0;
  std::from_chars(text.data(), text.data() + text.size(), value, 16);
  if (hexadecimal(value) != text) file.refuse("checksum", "but must be 16 hexadecimal digits.");
  return value;
}

GridShape read_grid(const JsonObject& layout) {
  const std::vector<int64_t> sizes = layout.sizes("grid");
  GridShape grid{};
  if (sizes.size() != grid.size()) layout.refuse("grid", "but must be four sizes.");
  int64_t ranks = 1;
  for (size_t axis = 0; axis < grid.size(); ++axis) {
    if (sizes[axis] < 1 || sizes[axis] > kMostRanks / ranks) {
      layout.refuse("grid", fmt::format("but must have from 1 to {} ranks.", kMostRanks));
    }
    ranks *= sizes[axis];
    grid[axis] = static_cast<int>(sizes[axis]);
  }
  return grid;
}

std::vector<StateFileInfo> read_states(const JsonObject& root, int ranks) {
  const JsonObject files = root.object("states");
  std::vector<StateFileInfo> states;
  if (files.keys().empty()) return states;
  for (int rank = 0; rank < ranks; ++rank) {
    const JsonObject file = files.object(state_file_name(rank));
    states.push_back({.data_bytes = file.integer("data_bytes", 0, kMostFileBytes),
                      .choices_bytes = file.integer("choices_bytes", 0, kMostChoicesBytes),
                      .index_bytes = file.integer("index_bytes", 0, kMostIndexBytes),
                      .checksum = read_checksum(file),
                      .threads = file.integer("threads", 1, kMostThreads)});
  }
  return states;
}

bool stays_inside(const std::string& name) {
  return !name.empty() && !name.starts_with('/') && name.find('\0') == std::string::npos &&
         ("/" + name + "/").find("/../") == std::string::npos;
}

std::vector<CompanionFile> read_companions(const JsonObject& files) {
  std::vector<CompanionFile> companions;
  for (const std::string& name : files.keys()) {
    if (!stays_inside(name)) files.refuse(name, "but is no file inside the checkpoint.");
    const JsonObject file = files.object(name);
    companions.push_back({name, file.integer("bytes", 0, kMostFileBytes), read_checksum(file)});
  }
  return companions;
}

Manifest read_fields(const JsonObject& root) {
  constexpr double kLargest = std::numeric_limits<double>::max();
  Manifest manifest;
  manifest.steps = root.integer("steps", 1, kMostCount);
  TrainingProgress& progress = manifest.progress;
  progress.step = root.integer("step", 0, manifest.steps);
  progress.updates = root.integer("updates", 0, progress.step);
  progress.skipped_in_a_row = root.integer("skipped_in_a_row", 0, progress.step);
  progress.loss = root.number("loss", -kLargest, kLargest);
  const JsonObject facts = root.object("settings");
  for (const std::string& name : facts.keys()) manifest.facts[name] = facts.text(name);
  if (root.has("options")) {
    const JsonObject kept = root.object("options");
    for (const std::string& name : kept.keys()) manifest.caller_options[name] = kept.text(name);
  }
  manifest.save_dtype = read_dtype(root, "save_dtype", {DType::f32, DType::bf16, DType::f16});
  manifest.save_dtype_is_inherited = root.flag("save_dtype_is_inherited", false);
  manifest.out_had_no_model = root.flag("out_had_no_model", false);
  manifest.batch_size = root.integer("batch_size", 1, kMostBatchRows);
  manifest.grid = read_grid(root);
  if (root.has("experts_in_place"))
    manifest.experts_in_place = root.flag("experts_in_place", false);
  manifest.micro_batch = root.integer("micro_batch", 1, kMostBatchRows);
  // A manifest that names no group is of a run whose steps were one group.
  const int64_t whole_step =
      ceil_div(Grid{manifest.grid}.batch_share(manifest.batch_size).size(), manifest.micro_batch);
  manifest.group = root.integer("group", 1, kMostBatchRows, whole_step);
  manifest.tile_values = root.integer("tile_values", 0, kMostCount);
  manifest.device = root.text("device");
  manifest.states = read_states(root, Grid{manifest.grid}.ranks());
  manifest.companions = read_companions(root.object("files"));
  return manifest;
}

void require_sane_size(int64_t bytes, const std::filesystem::path& path) {
  if (bytes <= kMaxJsonBytes) return;
  throw UserError("{} is {}, which is too large for a manifest.", path.string(),
                  format_bytes(bytes));
}

}  // namespace

std::string format_manifest(const Manifest& manifest) {
  using Json = nlohmann::ordered_json;
  const TrainingProgress& progress = manifest.progress;
  Json root{{"format", kFormatName},
            {"version", kCheckpointVersion},
            {"step", progress.step},
            {"steps", manifest.steps},
            {"updates", progress.updates},
            {"skipped_in_a_row", progress.skipped_in_a_row},
            {"loss", progress.loss},
            {"settings", manifest.facts},
            {"save_dtype", dtype_name(manifest.save_dtype)},
            {"batch_size", manifest.batch_size},
            {"grid", manifest.grid},
            {"micro_batch", manifest.micro_batch},
            {"group", manifest.group},
            {"tile_values", manifest.tile_values},
            {"device", manifest.device},
            {"states", Json::object()},
            {"files", Json::object()}};
  if (manifest.save_dtype_is_inherited) root["save_dtype_is_inherited"] = true;
  if (manifest.out_had_no_model) root["out_had_no_model"] = true;
  if (manifest.experts_in_place) root["experts_in_place"] = *manifest.experts_in_place;
  if (!manifest.caller_options.empty()) root["options"] = manifest.caller_options;
  for (int rank = 0; const StateFileInfo& file : manifest.states) {
    root["states"][state_file_name(rank++)] = {{"data_bytes", file.data_bytes},
                                               {"choices_bytes", file.choices_bytes},
                                               {"index_bytes", file.index_bytes},
                                               {"checksum", hexadecimal(file.checksum)},
                                               {"threads", file.threads}};
  }
  for (const CompanionFile& file : manifest.companions) {
    root["files"][file.name] = {{"bytes", file.bytes}, {"checksum", hexadecimal(file.checksum)}};
  }
  const std::string text = root.dump(1, ' ', false, Json::error_handler_t::replace) + '\n';
  return seal_manifest(std::string_view(text).substr(text.find('\n') + 1));
}

std::string seal_manifest(std::string_view body) {
  return fmt::format("{{\"checksum\": \"{:016x}\",\n{}", checksum(std::as_bytes(std::span(body))),
                     body);
}

Manifest parse_manifest(std::string_view bytes, const std::filesystem::path& path) {
  require_sane_size(std::ssize(bytes), path);
  if (seal_manifest(bytes.substr(bytes.find('\n') + 1)) != bytes) {
    throw UserError("{} does not match its checksum.", path.string());
  }
  const JsonObject root = JsonObject::parse(bytes, path);
  if (root.text("format") != kFormatName) root.refuse("format", "so this is no checkpoint.");
  if (const int64_t version = root.integer("version", 1, kMostCount);
      version != kCheckpointVersion) {
    throw UnknownCheckpointVersion(
        "{} has format version {}, and this release reads version {}. Use a newer Tiercel.",
        path.string(), version, kCheckpointVersion);
  }
  return read_fields(root);
}

Manifest read_manifest(const std::filesystem::path& path) {
  const File file = File::open(path);
  const int64_t size = file.size();
  require_sane_size(size, path);
  std::string bytes(size, '\0');
  file.read_at(0, std::as_writable_bytes(std::span(bytes)));
  return parse_manifest(bytes, path);
}

void write_manifest(const std::filesystem::path& path, const Manifest& manifest) {
  const File file = File::create(path);
  file.append(format_manifest(manifest));
  file.sync();
}

}  // namespace tiercel
