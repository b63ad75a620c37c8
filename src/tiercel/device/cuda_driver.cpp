#include "tiercel/device/cuda_driver.h"

#include <dlfcn.h>

#include <array>
#include <cstdlib>

#include "tiercel/core/error.h"

namespace tiercel {
namespace {

// From cuda.h, where they are part of the driver's stable binary interface.
constexpr int kErrorStubLibrary = 34;
constexpr int kErrorNoDevice = 100;
constexpr int kErrorNotFound = 500;
constexpr int kAttributeMajor = 75;
constexpr int kAttributeMinor = 76;

constexpr const char* kNoDriver = "this machine has no NVIDIA driver";

class Driver {
 public:
  /// Never unloaded: the driver starts threads.
  explicit Driver(const char* library) : library_(dlopen(library, RTLD_LAZY | RTLD_LOCAL)) {}

  explicit operator bool() const { return library_ != nullptr; }

  /// 0 on success.
  template <typename... Args>
  int call(const char* name, Args... args) const {
    void* function = dlsym(library_, name);
    if (function == nullptr) return kErrorNotFound;
    return reinterpret_cast<int (*)(Args...)>(function)(args...);
  }

 private:
  void* library_;
};

std::string explain(const Driver& driver, int status) {
  if (status == kErrorStubLibrary) return kNoDriver;
  if (status == 0 || status == kErrorNoDevice) {
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    if (visible == nullptr) return "NVIDIA's driver finds no GPU";
    return fmt::format("CUDA_VISIBLE_DEVICES=\"{}\" leaves no GPU", visible);
  }
  const char* words = nullptr;
  driver.call("cuGetErrorString", status, &words);
  return fmt::format("NVIDIA's driver does not start (error {}: {}). See what nvidia-smi says",
                     status, words == nullptr ? "unknown" : words);
}

GpuFacts describe(const Driver& driver, int index) {
  int device = 0;
  std::array<char, 256> name{};
  GpuFacts gpu;
  driver.call("cuDeviceGet", &device, index);
  driver.call("cuDeviceGetName", name.data(), static_cast<int>(name.size()) - 1, device);
  driver.call("cuDeviceGetAttribute", &gpu.major, kAttributeMajor, device);
  driver.call("cuDeviceGetAttribute", &gpu.minor, kAttributeMinor, device);
  gpu.name = name.data();
  return gpu;
}

}  // namespace

DriverFacts ask_cuda_driver(const char* library) {
  const Driver driver(library);
  if (!driver) return {.absence = kNoDriver};
  int count = 0;
  int status = driver.call("cuInit", 0U);
  if (status == 0) status = driver.call("cuDeviceGetCount", &count);
  if (status != 0 || count == 0) return {.absence = explain(driver, status)};

  DriverFacts facts;
  driver.call("cuDriverGetVersion", &facts.cuda_version);
  for (int index = 0; index < count; ++index) facts.gpus.push_back(describe(driver, index));
  return facts;
}

}  // namespace tiercel
