#include "cuda/mirror.h"

#include <algorithm>
#include <future>
#include <vector>

#include "support/forwarding_backend.h"

namespace tiercel::testing {
namespace {

constexpr int64_t kDeviceAlignment = 256;

using Operands = std::vector<Tensor*>;

/// Host bytes that some operands cover, and their copy.
struct Region {
  std::byte* begin = nullptr;
  std::byte* end = nullptr;
  Operands operands;
  std::shared_ptr<std::byte> memory;

  std::byte* copy() const {
    return memory.get() + reinterpret_cast<uintptr_t>(begin) % kDeviceAlignment;
  }
};

std::vector<Region> regions_of(Operands operands) {
  std::ranges::sort(operands, {}, &Tensor::data);
  std::vector<Region> regions;
  for (Tensor* tensor : operands) {
    auto* begin = static_cast<std::byte*>(tensor->data);
    const int64_t values = (tensor->rows - 1) * tensor->stride + tensor->cols;
    if (regions.empty() || regions.back().end <= begin) regions.push_back({begin, begin});
    regions.back().end = std::max(regions.back().end, begin + values * size_of(tensor->dtype));
    regions.back().operands.push_back(tensor);
  }
  return regions;
}

class Mirror final : public ForwardingBackend {
 public:
  explicit Mirror(const std::shared_ptr<Device>& device)
      : ForwardingBackend({device, &device->backend()}), device_(device) {}

 private:
  void forward(const BackendCall& call) override {
    std::vector<Region> regions = regions_of(call.tensors);
    for (Region& region : regions) move_to_device(region);
    finish(*device_, Stream::upload);
    call.run();
    finish(*device_, Stream::compute);
    for (const Region& region : regions)
      device_->download(region.copy(), {region.begin, region.end});
    finish(*device_, Stream::download);
  }

  void move_to_device(Region& region) {
    region.memory = device_->allocate(region.end - region.begin + kDeviceAlignment);
    device_->upload({region.begin, region.end}, region.copy());
    for (Tensor* tensor : region.operands) {
      tensor->data = region.copy() + (static_cast<std::byte*>(tensor->data) - region.begin);
    }
  }

  std::shared_ptr<Device> device_;
};

}  // namespace

void finish(Device& device, Stream stream) {
  const auto outcome = std::make_shared<std::promise<std::exception_ptr>>();
  device.notify(stream, [outcome](const std::exception_ptr& error) { outcome->set_value(error); });
  if (const std::exception_ptr error = outcome->get_future().get()) std::rethrow_exception(error);
}

std::unique_ptr<Backend> mirror(const std::shared_ptr<Device>& device) {
  return device ? std::make_unique<Mirror>(device) : nullptr;
}

}  // namespace tiercel::testing
