#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <tuple>
#include <utility>

#include "tiercel/core/folder.h"
#include "tiercel/core/interruption.h"
#include "tiercel/model/lora.h"
#include "tiercel/model/weights/adapter_config.h"
#include "tiercel/model/weights/block_stream.h"
#include "tiercel/model/weights/carried_tensors.h"
#include "tiercel/model/weights/centring.h"
#include "tiercel/model/weights/exported_config.h"
#include "tiercel/model/weights/folder_contents.h"
#include "tiercel/model/weights/shard_files.h"
#include "tiercel/model/weights/staging_folder.h"
#include "tiercel/model/weights/weights.h"

namespace tiercel {
namespace {

namespace fs = std::filesystem;

std::vector<TensorSpec> saved_tensors_of(const ModelConfig& config) {
  return config.lora ? trained_tensors_of(config) : tensors_of(config);
}

void copy_into(const SafetensorsEntry& place, const Content& content) {
  constexpr int64_t kRunBytes = kWeightStreamBytes / 8;
  std::vector<std::byte> run;
  for (int64_t offset = 0; offset < content.bytes; offset += kRunBytes) {
    check_interruption();
    run.resize(std::min(kRunBytes, content.bytes - offset));
    content.read(offset, run);
    place.file->write_at(place.bytes.begin + offset, run);
  }
}

/// Does not hold the file open itself, which would keep the room of a discarded shard.
Content while_open(const SafetensorsEntry& place) {
  return {place.bytes.size(), [shard = std::weak_ptr(place.file), first = place.bytes.begin](
                                  int64_t offset, std::span<std::byte> into) {
            const auto file = shard.lock();
            if (!file) throw RunError("the staged model is gone");
            file->read_at(first + offset, into);
          }};
}

class FolderWriter final : public ModelWriter {
 public:
  FolderWriter(const ModelConfig& config, const ModelFolderOptions& options)
      : model_(config),
        values_(value_count(saved_tensors_of(config))),
        // peft reads no shards.
        shard_options_{options.target, config.lora ? kAdapterFileName : kSingleFileName,
                       config.lora ? std::numeric_limits<int64_t>::max() : options.shard_bytes},
        config_name_(config.lora ? kAdapterConfigName : kConfigFileName),
        carried_(config.lora ? nullptr : options.carried) {
    TIERCEL_ASSERT(!config.wrapper || config.lora || carried_);
    names_ = carried_ ? carried_->names : usual_names(config);
    layout_ = FileLayout(saved_tensors_of(config), names_.one_by_one && !config.lora);
    if (carried_) {
      for (const auto& [name, entry] : carried_->tensors)
        carried_bytes_.push_back(content_of(entry));
    }
    std::error_code absent;
    replaces_source_ = fs::equivalent(options.source, options.target, absent) ||
                       fs::equivalent(options.adapter, options.target, absent);
    for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
      configs_[dtype] = config.lora ? exported_adapter_config(config, options.base)
                                    : exported_config(options.source, config, dtype);
    }
    const CopiedFiles copies = find_copied_files(config, options);
    has_tokenizer_ = copies.has_tokenizer;
    has_processor_ = copies.has_processor;
    files_ = copies.files;
    for (const auto& [name, text] : options.files) files_[name] = text_content(text);
    stage(options.dtype);
    // The staged copies outlast their sources.
    for (const auto& [name, source] : copies.files) {
      if (options.files.contains(name)) continue;
      files_[name] = kept_content(staging_->path() / name, source);
    }
    for (size_t index = 0; index < carried_bytes_.size(); ++index) {
      carried_bytes_[index] = with_spare(while_open(shards_.places[layout_.size() + index]),
                                         std::move(carried_bytes_[index]));
    }
  }

  void write(const TensorBlock& block, std::span<const float> values) override {
    TIERCEL_ASSERT(staging_.has_value());
    const bool was_sound = std::exchange(is_sound_, false);
    std::span rest = values;
    for (const StoredPlace& place : layout_.locate(block)) {
      write_place(place, rest.first(place.size()));
      rest = rest.subspan(place.size());
    }
    is_sound_ = was_sound;
    unwritten_values_ -= std::ssize(values);
  }

  std::map<std::string, Content> companions() const override {
    std::map<std::string, Content> files = files_beside_weights();
    if (carried_) files.emplace(kCarriedFileName, carried_file(*carried_, carried_bytes_));
    return files;
  }

  bool is_intact() const override { return is_sound_ && lost_file().empty(); }

  void discard() override {
    // The folder may have been renamed, and the shards would then take up their room for ever.
    if (!has_moved_files_) {
      for (const auto& shard : shards_.files) std::ignore = ftruncate(shard->descriptor(), 0);
    }
    is_sound_ = has_moved_files_ = false;
    stream_ = {};
    shards_ = {};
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
    staging_->commit({.keys = {std::string(kConfigFileName), std::string(kAdapterConfigName),
                               std::string(kIndexFileName)},
                      .removed = files_of_model(target, has_tokenizer_, has_processor_),
                      .in_place = replaces_source_});
    staging_.reset();
  }

 private:
  DType dtype_of(const StoredTensor& tensor) const {
    return carried_ && carried_->wide_vectors.contains(tensor.name) ? DType::f32 : dtype_;
  }

  std::string saved_name(const StoredTensor& tensor) const {
    return model_.lora ? tensor.name : names_.of(tensor.name, model_);
  }

  void write_place(const StoredPlace& place, std::span<const float> values) {
    const StoredTensor tensor = layout_[place.index];
    const SafetensorsEntry& room = shards_.places[place.index];
    const FileMatrix matrix{room.file, room.bytes.begin, dtype_of(tensor), tensor.cols(),
                            tensor.transposition};
    if (stream_.write(matrix, place.parts, values)) return;
    if (dtype_ == DType::f16 &&
        std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
      throw WeightOverflow(
          "cannot save tensor {}: it has a value beyond the range of fp16. Use --save-dtype "
          "bf16 or fp32.",
          saved_name(tensor));
    }
    throw WeightNotFinite(
        "cannot save tensor {}: it holds a NaN or an infinity. Train with a lower --lr.",
        saved_name(tensor));
  }

  std::map<std::string, Content> files_beside_weights() const {
    std::map<std::string, Content> files = files_;
    files.emplace(config_name_, text_content(configs_.at(dtype_)));
    return files;
  }

  void stage(DType dtype) {
    dtype_ = dtype;
    unwritten_values_ = values_;
    staging_.emplace(shard_options_.target);
    stage_shards();
    for (const auto& [name, content] : files_beside_weights()) {
      make_folder((staging_->path() / name).parent_path());
      write_file(staging_->path() / name, content);
    }
    is_sound_ = true;
  }

  /// With the carried tensors in them already.
  void stage_shards() {
    std::vector<ListedTensor> tensors;
    tensors.reserve(layout_.size() + carried_bytes_.size());
    for (size_t index = 0; index < layout_.size(); ++index) {
      const StoredTensor tensor = layout_[index];
      tensors.push_back(listed({&tensor, 1}, dtype_of(tensor)).front());
      tensors.back().name = saved_name(tensor);
    }
    if (carried_) std::ranges::move(listed(carried_->tensors), std::back_inserter(tensors));
    shards_ = stage_shard_files(*staging_, tensors, shard_options_);
    for (size_t index = 0; index < carried_bytes_.size(); ++index) {
      copy_into(shards_.places[layout_.size() + index], carried_bytes_[index]);
    }
  }

  /// A staged file that someone has deleted or moved, or nothing.
  fs::path lost_file() const {
    for (const auto& shard : shards_.files) {
      if (!shard->is_still_named()) return shard->path();
    }
    std::vector<fs::path> names;
    for (const auto& [name, content] : files_beside_weights()) names.emplace_back(name);
    if (shards_.files.size() > 1) names.emplace_back(kIndexFileName);
    for (const fs::path& name : names) {
      std::error_code absent;
      if (!exists(staging_->path() / name, absent)) return staging_->path() / name;
    }
    return {};
  }

  /// Ends the writing. A failed sync may lose bytes, so it is never just tried again.
  void sync_staged_files() {
    is_sound_ = false;
    stream_.flush();
    for (const auto& shard : shards_.files) shard->sync();
    if (const fs::path lost = lost_file(); !lost.empty()) {
      throw RunError("{} is gone", lost.string());
    }
    has_moved_files_ = true;
  }

  ModelConfig model_;
  StoredNames names_;
  FileLayout layout_;
  int64_t values_;
  ShardOptions shard_options_;
  std::string_view config_name_;
  std::map<DType, std::string> configs_;
  std::map<std::string, Content> files_;  ///< But for the weights and the configuration.
  std::shared_ptr<const CarriedTensors> carried_;
  std::vector<Content> carried_bytes_;

  DType dtype_ = DType::f32;
  std::optional<StagingFolder> staging_;  ///< Until the commit.
  ShardFiles shards_;                     ///< Has the layout's tensors, and then the carried ones.
  BlockStream stream_;
  int64_t unwritten_values_ = 0;
  bool is_sound_ = false;
  bool has_moved_files_ = false;
  bool replaces_source_ = false;
  bool has_tokenizer_ = false;
  bool has_processor_ = false;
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

}  // namespace tiercel
