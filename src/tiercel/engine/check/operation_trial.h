#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "tiercel/core/pages.h"
#include "tiercel/device/device.h"

namespace tiercel {

/// Maps a trial's tensors to the memory that an operation runs in.
struct Twins {
  const std::byte* host;
  std::byte* memory;

  Tensor operator()(Tensor tensor) const {
    if (tensor) tensor.data = memory + (static_cast<const std::byte*>(tensor.data) - host);
    return tensor;
  }
};

/// Tensors on the host, and room for their twins on a device. All that is not filled is NaN.
class Trial {
 public:
  explicit Trial(Device& device);

  /// Drops all tensors. If `ragged`, new ones are misaligned and have gaps between their rows.
  void start(bool ragged);
  Tensor blank(DType dtype, int64_t rows, int64_t cols);
  Tensor zeros(DType dtype, int64_t rows, int64_t cols);
  /// A row whose outcome is not compared.
  Tensor scratch(DType dtype, int64_t count);
  /// A real tensor of `value(row, col)`.
  Tensor filled(DType dtype, int64_t rows, int64_t cols,
                const std::function<float(int64_t, int64_t)>& value);
  /// Real values between -`reach` and `reach`.
  Tensor random(DType dtype, int64_t rows, int64_t cols, float reach = 2);
  /// An i32 row of `value(index)`.
  Tensor integers(int64_t count, const std::function<int64_t(int64_t)>& value);
  /// A number from 0 to below `limit`.
  int64_t draw(int64_t limit);

  /// Copies the tensors to the device, lets `work` add to `stream`, and fetches the outcome.
  void run_on_device(Stream stream, const std::function<void(Twins)>& work);
  Twins on_host() const { return {host_.data(), host_.data()}; }

  /// Describes each tensor of the outcome that is not the host's.
  /// A `tolerance` of 0 asks for the same bits. Another is a part of the tensor's largest value,
  /// and comes on top of one step of its dtype.
  std::vector<std::string> mismatches(double tolerance) const;

 private:
  Device& device_;
  Pages host_;
  Pages outcome_;
  std::shared_ptr<void> host_pin_;
  std::shared_ptr<void> outcome_pin_;
  std::shared_ptr<std::byte> memory_;
  std::vector<Tensor> tensors_;
  int64_t used_bytes_ = 0;
  bool ragged_ = false;
  uint64_t draws_ = 0;
};

/// Such as "3 x 5 bf16".
std::string describe_shape(Tensor tensor);

}  // namespace tiercel
