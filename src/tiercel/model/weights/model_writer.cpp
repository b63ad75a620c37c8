#include <fcntl.h>
#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <limits>
#include <optional>
#include <set>
#include <tuple>
#include <utility>

#include "tiercel/core/folder.h"
#include "tiercel/model/lora.h"
#include "tiercel/model/weights/adapter_config.h"
#include "tiercel/model/weights/block_stream.h"
#include "tiercel/model/weights/centring.h"
#include "tiercel/model/weights/exported_config.h"
#include "tiercel/model/weights/safetensors.h"
#include "tiercel/model/weights/staging_folder.h"
#include "tiercel/model/weights/weights.h"

namespace tiercel {
namespace {

namespace fs = std::filesystem;

constexpr auto kTokenizerFiles = std::to_array<std::string_view>(
    {"tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json",
     "added_tokens.json", "vocab.json", "merges.txt", "tekken.json", "chat_template.jinja",
     "chat_template.json", "additional_chat_templates"});
constexpr std::string_view kConfigFile = "config.json";
constexpr std::string_view kGenerationFile = "generation_config.json";
constexpr const char* kShardPattern = "model-[0-9]*-of-[0-9]*.safetensors";

/// The names in `folder` that match a shell pattern.
std::set<std::string> names_like(const fs::path& folder, const char* pattern) {
  std::set<std::string> names;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    if (fnmatch(pattern, name.c_str(), 0) == 0) names.insert(name);
  }
  return names;
}

/// The files that `transformers` or peft would read as part of the model that `folder` holds.
std::set<std::string> files_of_model(const fs::path& folder, bool with_tokenizer) {
  std::set<std::string> names;
  if (with_tokenizer) {
    for (const std::string_view name : kTokenizerFiles) names.emplace(name);
  }
  if (!holds_model(folder)) return names;
  names.merge(names_like(folder, kShardPattern));
  for (const std::string_view name :
       {kConfigFile, kSingleFileName, kGenerationFile, kAdapterConfigName, kAdapterFileName}) {
    names.emplace(name);
  }
  try {
    for (const auto& [tensor, shard] : read_safetensors_index(folder / kIndexFileName)) {
      names.insert(shard);
    }
  } catch (const UserError&) {
    // An index that is absent or damaged names no more shards.
  }
  return names;
}

/// Cuts the tensors into runs of at most `shard_bytes`; a larger tensor is alone in its run.
std::vector<std::span<const StoredTensor>> cut_into_shards(std::span<const StoredTensor> tensors,
                                                           DType dtype, int64_t shard_bytes) {
  std::vector<std::span<const StoredTensor>> shards;
  while (!tensors.empty()) {
    size_t count = 1;
    for (int64_t values = tensors[0].size(); count < tensors.size(); ++count) {
      values += tensors[count].size();
      if (values * size_of(dtype) > shard_bytes) break;
    }
    shards.push_back(tensors.first(count));
    tensors = tensors.subspan(count);
  }
  return shards;
}

/// Finds a disk that is too small before any work is spent, where the file system can tell.
void reserve(const File& file, int64_t bytes, const fs::path& target, int64_t model_bytes) {
  std::error_code unknown;
  const bool fits = std::cmp_less_equal(bytes, fs::space(target, unknown).available) || unknown;
  if (fits && (fallocate(file.descriptor(), 0, 0, bytes) == 0 ||
               (errno != ENOSPC && errno != EDQUOT && errno != EFBIG))) {
    return;
  }
  throw UserError(
      "{} has no room for the model's {} ({}). Free some space, or choose another disk.",
      target.string(), format_bytes(model_bytes), system_message(fits ? errno : ENOSPC));
}

std::vector<TensorSpec> saved_tensors_of(const ModelConfig& config) {
  return config.lora ? trained_tensors_of(config) : tensors_of(config);
}

/// The adapter's folder if it has the file, and else the model's.
const fs::path& source_of(std::string_view file, const ModelFolderOptions& options) {
  const bool own = !options.adapter.empty() && fs::exists(options.adapter / file);
  return own ? options.adapter : options.source;
}

class FolderWriter final : public ModelWriter {
 public:
  FolderWriter(const ModelConfig& config, const ModelFolderOptions& options)
      : layout_(saved_tensors_of(config)),
        target_(options.target),
        values_(value_count(saved_tensors_of(config))),
        // peft reads no shards.
        shard_bytes_(config.lora ? std::numeric_limits<int64_t>::max() : options.shard_bytes),
        single_name_(config.lora ? kAdapterFileName : kSingleFileName),
        config_name_(config.lora ? kAdapterConfigName : kConfigFile) {
    std::error_code absent;
    replaces_source_ = fs::equivalent(options.source, options.target, absent) ||
                       fs::equivalent(options.adapter, options.target, absent);
    for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
      configs_[dtype] = config.lora ? exported_adapter_config(config, options.base)
                                    : exported_config(options.source, config, dtype);
    }
    for (const std::string_view name : kTokenizerFiles) {
      has_tokenizer_ |= add_copy(source_of("tokenizer.json", options), name);
    }
    add_copy(source_of(kGenerationFile, options), kGenerationFile);
    const std::map<std::string, Content> copies = companions_;
    for (const auto& [name, text] : options.files) companions_[name] = text_content(text);
    stage(options.dtype);
    for (const auto& [name, source] : copies) {
      if (options.files.contains(name)) continue;
      companions_[name] = kept_content(staging_->path() / name, source);
    }
  }

  void write(const TensorBlock& block, std::span<const float> values) override {
    TIERCEL_ASSERT(staging_.has_value());
    const StoredBlock stored = layout_.locate(block);
    const bool was_sound = std::exchange(is_sound_, false);
    if (!stream_.write(matrices_[stored.index], stored, values)) {
      const std::string& name = layout_.tensors()[stored.index].name;
      if (dtype_ == DType::f16 &&
          std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
        throw WeightOverflow(
            "cannot save tensor {}: it has a value beyond the range of fp16. Use --save-dtype "
            "bf16 or fp32.",
            name);
      }
      throw WeightNotFinite(
          "cannot save tensor {}: it holds a NaN or an infinity. Train with a lower --lr.", name);
    }
    is_sound_ = was_sound;
    unwritten_values_ -= std::ssize(values);
  }

  std::map<std::string, Content> companions() const override {
    std::map<std::string, Content> files = companions_;
    files.emplace(config_name_, text_content(configs_.at(dtype_)));
    return files;
  }

  bool is_intact() const override { return is_sound_ && lost_file().empty(); }

  void discard() override {
    // The folder may have been renamed, and the shards would then take up their room for ever.
    if (!has_moved_files_) {
      for (const auto& shard : shards_) std::ignore = ftruncate(shard->descriptor(), 0);
    }
    is_sound_ = has_moved_files_ = false;
    matrices_.clear();
    shards_.clear();
    staging_.reset();
  }

  void start_again(DType dtype) override {
    discard();
    stage(dtype);
  }

  StagingFolder& staging() override { return staging_.value(); }

  void commit() override {
    TIERCEL_ASSERT(staging_.has_value() && unwritten_values_ == 0);
    sync_staged_files();
    const fs::path& target = staging_->target();
    // A model that never saw the old one's canaries would seem to have kept them secret.
    if (holds_model(target) && (!replaces_source_ || exists(staging_->path() / kCanaryIdName))) {
      staging_->displace(kCanaryIdName);
      staging_->displace(kCanaryListName);
    }
    // Weights that lost their adapter, or a mixture of shards, would load without complaint.
    staging_->commit({.keys = {std::string(kConfigFile), std::string(kAdapterConfigName),
                               std::string(kIndexFileName)},
                      .removed = files_of_model(target, has_tokenizer_),
                      .in_place = replaces_source_});
    staging_.reset();
  }

 private:
  void stage(DType dtype) {
    dtype_ = dtype;
    unwritten_values_ = values_;
    staging_.emplace(target_);
    stage_shards();
    for (const auto& [name, content] : companions()) {
      make_folder((staging_->path() / name).parent_path());
      write_file(staging_->path() / name, content);
    }
    is_sound_ = true;
  }

  void stage_shards() {
    const int64_t model_bytes = values_ * size_of(dtype_);
    const auto shards = cut_into_shards(layout_.tensors(), dtype_, shard_bytes_);
    std::string weight_map;
    for (const std::span<const StoredTensor> tensors : shards) {
      const std::string name = shards.size() == 1 ? std::string(single_name_)
                                                  : fmt::format("model-{:05}-of-{:05}.safetensors",
                                                                shards_.size() + 1, shards.size());
      const auto file = std::make_shared<const File>(File::create(staging_->path() / name));
      shards_.push_back(file);
      const std::string header = safetensors_header(tensors, dtype_);
      int64_t offset = std::ssize(header);
      for (const StoredTensor& tensor : tensors) {
        matrices_.push_back({file, offset, dtype_, tensor.cols()});
        offset += tensor.size() * size_of(dtype_);
        weight_map +=
            fmt::format("{}    \"{}\": \"{}\"", weight_map.empty() ? "" : ",\n", tensor.name, name);
      }
      reserve(*file, offset, target_, model_bytes);
      file->append(header);
    }
    if (shards.size() == 1) return;
    staging_->write(kIndexFileName, fmt::format("{{\n  \"metadata\": {{\"total_size\": {}}},\n"
                                                "  \"weight_map\": {{\n{}\n  }}\n}}\n",
                                                model_bytes, weight_map));
  }

  /// Adds a file, or a folder of chat templates. Returns whether the source has it.
  bool add_copy(const fs::path& source, const fs::path& name) {
    if (!fs::exists(source / name)) return false;
    if (!fs::is_directory(source / name)) {
      companions_[name] = path_content(source / name);
      return true;
    }
    for (const std::string& file : names_like(source / name, "*.jinja")) {
      companions_[name / file] = path_content(source / name / file);
    }
    return true;
  }

  /// A staged file that someone has deleted or moved, or nothing.
  fs::path lost_file() const {
    for (const auto& shard : shards_) {
      if (!shard->is_still_named()) return shard->path();
    }
    std::vector<fs::path> names;
    for (const auto& [name, content] : companions()) names.emplace_back(name);
    if (shards_.size() > 1) names.emplace_back(kIndexFileName);
    for (const fs::path& name : names) {
      std::error_code absent;
      if (!exists(staging_->path() / name, absent)) return staging_->path() / name;
    }
    return {};
  }

  /// Ends the writing. A failed sync may lose bytes, so it is never just tried again.
  void sync_staged_files() {
    is_sound_ = false;
    for (const auto& shard : shards_) shard->sync();
    if (const fs::path lost = lost_file(); !lost.empty()) {
      throw RunError("{} is gone", lost.string());
    }
    has_moved_files_ = true;
  }

  FileLayout layout_;
  fs::path target_;
  int64_t values_;
  int64_t shard_bytes_;
  std::string_view single_name_;
  std::string_view config_name_;
  std::map<DType, std::string> configs_;
  std::map<std::string, Content> companions_;  ///< But for the configuration.

  DType dtype_ = DType::f32;
  std::optional<StagingFolder> staging_;  ///< Until the commit.
  std::vector<std::shared_ptr<const File>> shards_;
  std::vector<FileMatrix> matrices_;  ///< One for each tensor of the layout.
  BlockStream stream_;
  int64_t unwritten_values_ = 0;
  bool is_sound_ = false;
  bool has_moved_files_ = false;
  bool replaces_source_ = false;
  bool has_tokenizer_ = false;
};

}  // namespace

std::unique_ptr<ModelWriter> create_model_folder(const ModelConfig& config,
                                                 const ModelFolderOptions& options) {
  if (std::error_code absent;
      config.lora && fs::equivalent(options.source, options.target, absent)) {
    throw UserError("{} is the base model, which the adapter needs. Choose another --out.",
                    options.target.string());
  }
  return uncentring_writer(config, std::make_unique<FolderWriter>(config, options),
                           options.centring);
}

std::set<std::string> names_replaced_by_model(const fs::path& source, const fs::path& adapter,
                                              const fs::path& target) {
  const auto is_given = [&](std::string_view name) {
    std::error_code absent;
    return exists(source / name, absent) || (!adapter.empty() && exists(adapter / name, absent));
  };
  const bool with_tokenizer = std::ranges::any_of(kTokenizerFiles, is_given);
  std::set<std::string> names = files_of_model(target, with_tokenizer);
  // A chat template brings stop tokens.
  if (with_tokenizer || is_given(kGenerationFile)) names.emplace(kGenerationFile);
  if (holds_model(target))
    names.insert({std::string(kIndexFileName), std::string(kCanaryListName)});
  return names;
}

bool holds_model(const fs::path& folder) {
  const auto patterns = {"config.json",    "model.safetensors",  "model.safetensors.index.json",
                         kShardPattern,    "pytorch_model*.bin", "adapter_config.json",
                         "adapter_model.*"};
  return std::any_of(patterns.begin(), patterns.end(),
                     [&](const char* pattern) { return !names_like(folder, pattern).empty(); });
}

}  // namespace tiercel
