#include "tiercel/model/weights/merge_rounding.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "tiercel/core/interruption.h"
#include "tiercel/model/lora.h"
#include "tiercel/model/weights/conversion.h"

namespace tiercel {
namespace {

constexpr int64_t kSampledRows = 16;

}  // namespace

double merge_rounding_error(const ModelConfig& config, WeightSource& base, WeightSource& merged,
                            DType dtype) {
  double change = 0;
  double error = 0;
  // The few rows of trained tokens change by far more, and would hide the loss of all the rest.
  for (const TensorSpec& tensor : adaptable_matrices_of(config)) {
    check_interruption();
    const TensorShape shape = tensor.shape;
    std::vector<float> before(shape.cols);
    std::vector<float> after(shape.cols);
    std::vector<float> rounded(shape.cols);
    std::vector<std::byte> stored(shape.cols * size_of(dtype));
    const int64_t stride = std::max<int64_t>(1, shape.rows / kSampledRows);
    for (int64_t row = 0; row < shape.rows; row += stride) {
      const TensorBlock block{tensor.id, {row, row + 1}, {0, shape.cols}};
      base.read(block, before);
      merged.read(block, after);
      if (before == after) continue;
      encode_values(dtype, after, stored.data());
      decode_values(dtype, stored.data(), rounded);
      for (int64_t col = 0; col < shape.cols; ++col) {
        change += static_cast<double>(stride) * std::pow(after[col] - before[col], 2);
        error += static_cast<double>(stride) * std::pow(after[col] - rounded[col], 2);
      }
    }
  }
  return change > 0 ? std::sqrt(error / change) : 0;
}

}  // namespace tiercel
