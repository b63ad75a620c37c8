#include "tiercel/job/run_defaults.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "tiercel/data/batches.h"
#include "tiercel/data/token_file.h"
#include "tiercel/model/tensors.h"

namespace tiercel {
namespace {

constexpr double kMostStepExamples = 128;
/// Data with a quarter of these targets gets two passes, with a ninth three, and so on.
constexpr double kOnePassTargets = 20'000;
constexpr double kMostPasses = 10;
constexpr int64_t kFewestSteps = 16;

/// The rates were measured on a model of this size and steps of up to this many examples.
constexpr double kMeasuredParameters = 135e6;
constexpr double kMeasuredStepExamples = 8;
constexpr double kFineTuningRate = 5e-5;
constexpr double kAdapterRate = 5e-4;
/// GPT-3's smallest model has this rate and width.
constexpr double kPreTrainingRate = 6e-4;
constexpr double kPreTrainingWidth = 768;

/// More data gets both larger steps and more of them.
int64_t wanted_step_tokens(const DataSize& data) {
  if (data.examples == 0) return 1;
  const auto examples = static_cast<double>(data.examples);
  const double in_a_step = std::min(std::sqrt(examples) / 2, kMostStepExamples);
  return std::llround(in_a_step * static_cast<double>(data.tokens) / examples);
}

/// The gradient of more examples is less noisy, and bears a higher rate: at most twice as high.
double gain_of_large_steps(const DataSize& data, int64_t step_tokens) {
  if (data.examples == 0) return 1;
  const double share =
      std::min(static_cast<double>(step_tokens) / static_cast<double>(data.tokens), 1.0);
  const double in_a_step = std::clamp(share * static_cast<double>(data.examples),
                                      kMeasuredStepExamples, kMostStepExamples);
  return std::pow(in_a_step / kMeasuredStepExamples, 0.25);
}

/// So that what is printed can be typed in again.
double with_two_digits(double rate) {
  const double scale = std::pow(10.0, 1 - std::floor(std::log10(rate)));
  return std::round(rate * scale) / scale;
}

}  // namespace

int64_t usual_row_length(const std::filesystem::path& token_file, const ModelConfig& model) {
  const int64_t unstretched = model.unstretched_positions;
  const bool suffices =
      unstretched > 0 &&
      (token_file.empty() ||
       static_cast<int64_t>(TokenFile(token_file).header().longest_whole) <= unstretched);
  return default_row_length(token_file, suffices ? unstretched : model.max_positions);
}

int64_t fitted_row_length(const DataSize& data, int64_t usual_length) {
  const int64_t needed = std::max(data.longest, wanted_step_tokens(data));
  return std::min(round_up(needed, kRowLengthMultiple), usual_length);
}

int64_t default_batch_rows(const DataSize& data, int64_t row_length) {
  // A power of two divides evenly among most numbers of ranks.
  const int64_t rows = std::max<int64_t>(wanted_step_tokens(data) / row_length, 1);
  return static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(rows)));
}

int64_t default_epochs(const DataSize& data, int64_t row_length, int64_t batch_rows) {
  if (data.targets == 0) return 1;
  const double passes = std::sqrt(kOnePassTargets / static_cast<double>(data.targets));
  const int64_t fewest_rows = ceil_div(data.tokens, row_length);
  return std::max<int64_t>(std::llround(std::min(passes, kMostPasses)),
                           ceil_div(kFewestSteps * batch_rows, fewest_rows));
}

double default_rate(const TrainOptions& options, const ModelConfig& model, const DataSize& data,
                    int64_t step_tokens) {
  if (options.from_scratch && !options.lora.rank) {
    const double width = std::max(static_cast<double>(model.hidden) / kPreTrainingWidth, 1.0);
    return with_two_digits(kPreTrainingRate / width);
  }
  const double size =
      std::max(static_cast<double>(active_parameter_count(model)) / kMeasuredParameters, 1.0);
  if (options.lora.rank) return with_two_digits(kAdapterRate / std::pow(size, 0.25));
  return with_two_digits(kFineTuningRate / std::sqrt(size) *
                         gain_of_large_steps(data, step_tokens));
}

double default_warmup_share(int64_t steps) {
  return static_cast<double>(steps) * kWarmupShare < 1 ? 0 : kWarmupShare;
}

}  // namespace tiercel
