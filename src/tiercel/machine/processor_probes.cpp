#include <algorithm>
#include <cmath>
#include <ctime>
#include <functional>
#include <limits>

#include "tiercel/core/await.h"
#include "tiercel/core/stopwatch.h"
#include "tiercel/core/units.h"
#include "tiercel/machine/probes.h"

namespace tiercel {
namespace {

constexpr int64_t kLargestDeviceProbeBytes = 256 * kMiB;

/// The shortest of a few runs, the first of which warms things up.
template <typename Action>
double best_seconds(Action action) {
  double best = std::numeric_limits<double>::infinity();
  for (int run = 0; run < 3; ++run) {
    const Stopwatch watch;
    action();
    best = std::min(best, watch.seconds());
  }
  return best;
}

Processor measure_processor(Backend& backend, DType precision, std::span<std::byte> scratch,
                            int64_t largest_side, const std::function<void()>& wait) {
  const Tensor all = Tensor::dense(scratch.data(), DType::f32, 1, std::ssize(scratch) / 4);
  const int64_t half = all.cols / 2;
  backend.zero(all);
  const double copy_seconds = best_seconds([&] {
    backend.copy(all.slice_cols({0, half}), all.slice_cols({half, 2 * half}));
    wait();
  });
  int64_t side = largest_side;
  while (3 * side * side > all.cols) side /= 2;
  const auto square = [&](int64_t index) {
    return Tensor::dense(all.row<float>(0) + index * side * side, precision, side, side);
  };
  const double matmul_seconds = best_seconds([&] {
    backend.matmul({.a = square(0), .b = square(1), .c = square(2), .transpose_b = true});
    wait();
  });
  return {2 * std::pow(side, 3) / matmul_seconds,
          static_cast<double>(scratch.size()) / copy_seconds};
}

}  // namespace

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values.at((values.size() - 1) / 2) + values.at(values.size() / 2)) / 2;
}

double process_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

void wait_for(Device& device, Stream stream) {
  await_completion([&](Completion done) { device.notify(stream, std::move(done)); });
}

Processor measure_host(Backend& cpu, DType precision, std::span<std::byte> scratch) {
  return measure_processor(cpu, precision, scratch, 1024, [] {});
}

void measure_device(Device& device, DType precision, std::span<std::byte> scratch,
                    int64_t device_bytes, Machine& machine) {
  const int64_t bytes = std::min(device_bytes, kLargestDeviceProbeBytes);
  const std::shared_ptr<std::byte> memory = device.allocate(bytes);
  machine.device =
      measure_processor(device.backend(), precision, {memory.get(), static_cast<size_t>(bytes)},
                        4096, [&] { wait_for(device, Stream::compute); });
  const std::shared_ptr<void> pinned = device.pin(scratch);
  scratch = scratch.first(std::min(std::ssize(scratch), bytes));
  machine.copied_bytes_per_second = static_cast<double>(scratch.size()) / best_seconds([&] {
                                      device.upload(scratch, memory.get());
                                      wait_for(device, Stream::upload);
                                    });
}

}  // namespace tiercel
