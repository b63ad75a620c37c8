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
  // Any model may come with an adapter. The others are the writer's and the base model's.
  const int64_t windows = 1 + (transposed || config.lora ? 1 : 0) + (transposed ? 1 : 0);
  const int64_t window = std::min(largest * size_of(DType::f32), kWindowBytes) + kWindowRowBytes;
  return apart * kBytesPerListedTensor + windows * window;
}

}  // namespace tiercel
