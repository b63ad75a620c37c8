#include "tiercel/engine/merge.h"

#include <algorithm>
#include <fstream>
#include <iomanip>
#include <utility>

#include "tiercel/core/stopwatch.h"
#include "tiercel/job/model_source.h"
#include "tiercel/job/option_words.h"
#include "tiercel/model/families/model_config.h"
#include "tiercel/model/lora.h"
#include "tiercel/model/weights/file_memory.h"
#include "tiercel/model/weights/merge_rounding.h"
#include "tiercel/output/cut_off_saves.h"
#include "tiercel/output/output_files.h"
#include "tiercel/plan/budget/ram_files.h"

namespace tiercel {
namespace {

constexpr int64_t kBlockValues = int64_t{1} << 20;
constexpr int kMostIdBytes = 100;
constexpr double kProgressSeconds = 0.1;
/// Of the adapter's change. An error of this size holds a hundredth of the change's energy.
constexpr double kMostRoundingError = 0.1;

/// fp16 would be finer than bf16 at the same size, but `transformers` would then compute in it,
/// which overflows in some models.
DType dtype_that_keeps_adapter(const MergeOptions& options, const ModelConfig& config,
                               WeightSource& merged, Observer& observer) {
  const DType dtype = options.output.save_dtype.value_or(merged.dtype());
  if (dtype == DType::f32) return dtype;
  const double error =
      merge_rounding_error(config, *open_weights(options.paths.model, config), merged, dtype);
  const std::string effect =
      fmt::format("rounding to {} makes an error of {:.1f}% of the adapter's change",
                  word_for(kSaveDtypes, dtype), 100 * error);
  if (options.output.save_dtype) {
    if (error > kMostRoundingError)
      observer.warning(effect + ". --save-dtype fp32 keeps all of it");
    return dtype;
  }
  if (error <= kMostRoundingError) {
    observer.note(fmt::format("Saving in the base's dtype, since {}.", effect));
    return dtype;
  }
  observer.note(fmt::format("Saving in fp32, since {}. --save-dtype {} takes half the space.",
                            effect, word_for(kSaveDtypes, dtype)));
  return DType::f32;
}

}  // namespace

void keep_canary_id(const std::filesystem::path& source, ModelFolderOptions& folder) {
  if (std::string id; std::ifstream(source / kCanaryIdName) >> std::setw(kMostIdBytes) >> id) {
    folder.files.emplace(kCanaryIdName, id + '\n');
  }
}

void write_model(const ModelConfig& config, WeightSource& weights, const ModelFolderOptions& folder,
                 std::string_view phase, Observer& observer) {
  const auto writer = create_model_folder(config, folder);
  const auto total = static_cast<double>(trained_parameter_count(config));
  int64_t done = 0;
  std::vector<float> values;
  Stopwatch watch;
  for (const TensorSpec& tensor : trained_tensors_of(config)) {
    const TensorShape shape = tensor.shape;
    const int64_t rows = std::max<int64_t>(1, kBlockValues / shape.cols);
    for (int64_t row = 0; row < shape.rows; row += rows) {
      const TensorBlock block{tensor.id, {row, std::min(row + rows, shape.rows)}, {0, shape.cols}};
      values.resize(block.rows.size() * shape.cols);
      weights.read(block, values);
      writer->write(block, values);
      done += std::ssize(values);
      if (watch.seconds() < kProgressSeconds) continue;
      watch = {};
      observer.progress(phase, static_cast<double>(done) / total);
    }
  }
  writer->commit();
}

void merge_adapter(const MergeOptions& options, Observer& observer) {
  finish_saves(options.paths, options.output.out, options.output.overwrite,
               [&](const std::string& message) { observer.note(message); });
  check_model_output(options.paths, options.output);
  const ModelConfig config = read_model_config(options.paths.model);
  const auto weights = open_model_weights(
      options.paths, config, [&](const std::string& message) { observer.warning(message); });
  ModelFolderOptions folder = output_folder(options.paths, options.output, *weights);
  folder.dtype = dtype_that_keeps_adapter(options, config, *weights, observer);
  keep_canary_id(folder.adapter, folder);
  write_model(config, *weights, folder, "merging", observer);
}

LeastMemory least_for_merging(const MergeOptions& options) {
  const ModelConfig config = read_model_config(options.paths.model);
  RamFiles files = model_in_ram({.paths = options.paths}, options.output, config);
  return {files.bytes + file_memory_bytes(config), std::move(files.remedy)};
}

}  // namespace tiercel
