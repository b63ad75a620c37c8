#include "tiercel/engine/merge.h"

#include <algorithm>

#include "tiercel/core/stopwatch.h"
#include "tiercel/engine/model_source.h"
#include "tiercel/engine/run_files.h"
#include "tiercel/model/lora.h"

namespace tiercel {
namespace {

constexpr int64_t kBlockValues = int64_t{1} << 20;
constexpr double kProgressSeconds = 0.1;

}  // namespace

void write_model(const ModelConfig& config, WeightSource& weights, const ModelFolderOptions& folder,
                 std::string_view phase, Observer& observer) {
  const auto writer = create_model_folder(config, folder);
  const auto total = static_cast<double>(trained_parameter_count(config));
  int64_t done = 0;
  std::vector<float> values;
  Stopwatch watch;
  for (const TensorId tensor : trained_tensors_of(config)) {
    const TensorShape shape = shape_of(config, tensor);
    const int64_t rows = std::max<int64_t>(1, kBlockValues / shape.cols);
    for (int64_t row = 0; row < shape.rows; row += rows) {
      const TensorBlock block{tensor, {row, std::min(row + rows, shape.rows)}, {0, shape.cols}};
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

void merge_adapter(const TrainOptions& options, Observer& observer) {
  check_output(options);
  const ModelConfig config = read_model_config(options.model);
  const auto weights = open_model_weights(
      options, config, [&](const std::string& message) { observer.warning(message); });
  write_model(config, *weights, output_folder(options, *weights), "merging", observer);
}

}  // namespace tiercel
