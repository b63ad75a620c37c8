#include "tiercel/model/weights/file_memory.h"

#include <algorithm>

#include "tiercel/model/tensors.h"
#include "tiercel/model/weights/transposing_window.h"

namespace tiercel {
namespace {

/// For its name and place, while a header or an index is parsed or written.
constexpr int64_t kBytesPerListedTensor = 1280;

}  // namespace

int64_t file_memory_bytes(const ModelConfig& config) {
  int64_t apart = 0;
  int64_t largest = 0;
  bool transposed = false;
  for (const TensorSpec& tensor : tensors_of(config)) {
    if (tensor.experts == 0) continue;
    if (!tensor.of_one_expert.empty()) apart += tensor.experts;
    // A module has two such tensors at most.
    largest =
        std::max(largest, 2 * tensor.shape.rows * std::max(tensor.shape.cols, config.lora.rank));
    transposed |= tensor.transposed || tensor.is_vector;
  }
  if (largest == 0) return 0;
  const auto window = [&](int64_t most) {
    return std::min(largest * size_of(DType::f32), most) + kWindowRowBytes;
  };
  const int64_t for_stacks = transposed ? window(kStackWindowBytes) : 0;
  const int64_t for_factors = window(kFactorWindowBytes);
  // The model is read, with the adapter that any may come with, and one of the two is written.
  return apart * kBytesPerListedTensor + for_stacks + for_factors +
         (config.lora ? for_factors : for_stacks);
}

}  // namespace tiercel
