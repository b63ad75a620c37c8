#include "tiercel/machine/operation_timing.h"

#include <algorithm>
#include <functional>
#include <map>
#include <string_view>

#include "tiercel/core/activity.h"
#include "tiercel/core/interruption.h"
#include "tiercel/core/pages.h"
#include "tiercel/core/stopwatch.h"
#include "tiercel/core/units.h"
#include "tiercel/machine/probes.h"

namespace tiercel {
namespace {

constexpr double kLongestOperationSeconds = 0.5;
constexpr double kLongestRoundSeconds = 3;
constexpr double kLongOperationSeconds = 0.02;
constexpr double kLikeFactor = 1.25;
/// The first round warms up, or tunes a GPU's matmuls, and is not counted. Others follow while this
/// lasts.
constexpr double kAmpleSeconds = 1.5;
constexpr int kMostRounds = 7;
constexpr int64_t kLargestDeviceScratchBytes = 2 * kGiB;
/// Each wait for a device takes longer than a small kernel, so several share one.
constexpr int kDeviceRepeats = 8;

struct Sample {
  const Operation* operation = nullptr;
  double modelled_seconds = 0;
  double weight = 0;  ///< The modelled seconds of all its like in a step.
  std::vector<double> seconds;
};

Tensor as_row(std::byte* start, int64_t bytes) {
  return Tensor::dense(start, DType::f32, 1, bytes / size_of(DType::f32));
}

/// How far an operation reaches into each of its chunks, in whole pages. A tile of experts has the
/// rows of all experts as operands, and is timed on as many as are its own.
std::map<ChunkId, int64_t> reached_bytes(const Operation& operation) {
  std::map<ChunkId, int64_t> sizes;
  for (const Operand& operand : operation.operands) {
    const Value& value = operand.value;
    if (!value) continue;
    const int64_t values =
        std::max<int64_t>(value.expected_rows() - 1, 0) * value.stride + value.cols;
    const int64_t end = round_up(value.offset_bytes + values * size_of(value.dtype), kPageBytes);
    sizes[value.chunk] = std::max(sizes[value.chunk], end);
  }
  return sizes;
}

int64_t total_bytes(const Operation& operation) {
  int64_t bytes = 0;
  for (const auto& [chunk, size] : reached_bytes(operation)) bytes += size;
  return bytes;
}

/// Gives each operation fresh addresses from a ring, so that state is as cold as in a step.
class Workbench {
 public:
  Workbench(const Program& step, RowPattern rows, Backend& backend, std::span<std::byte> ring,
            Device* device)
      : step_(step), rows_(rows), backend_(backend), ring_(ring), device_(device) {
    backend_.zero(as_row(ring_.data(), std::ssize(ring_)));
    wait();
  }

  double seconds(const Operation& operation) {
    check_interruption();
    note_progress();
    const std::vector<Tensor> tensors = lay_out(operation);
    wait();
    const int repeats = device_ != nullptr ? kDeviceRepeats : 1;
    const Stopwatch watch;
    for (int run = 0; run < repeats; ++run) operation.task(backend_, tensors);
    wait();
    return watch.seconds() / repeats;
  }

 private:
  std::vector<Tensor> lay_out(const Operation& operation) {
    if (next_ + total_bytes(operation) > std::ssize(ring_)) next_ = 0;
    const std::map<ChunkId, int64_t> sizes = reached_bytes(operation);
    std::map<ChunkId, std::byte*> starts;
    std::vector<Tensor> tensors;
    for (const auto& [value, access] : operation.operands) {
      if (value && !starts.contains(value.chunk)) {
        const int64_t bytes = sizes.at(value.chunk);
        starts[value.chunk] = ring_.data() + next_;
        next_ += bytes;
        // An activation has mostly just been written.
        if (step_.chunks()[value.chunk].kind == ChunkKind::activations &&
            access != Access::overwrite) {
          backend_.zero(as_row(starts[value.chunk], bytes));
        }
      }
      tensors.push_back(value ? value.at(starts[value.chunk]) : Tensor{});
      if (value) tensors.back().rows = value.expected_rows();
    }
    for (const Tensor& tensor : tensors) {
      if (!tensor || tensor.dtype != DType::i32) continue;
      write(typical_indices(operation.work.name, tensors, tensor, rows_), tensor);
    }
    return tensors;
  }

  void write(const std::vector<int32_t>& indices, Tensor target) {
    if (device_ == nullptr) {
      std::ranges::copy(indices, target.row<int32_t>(0));
      return;
    }
    wait();
    device_->upload(std::as_bytes(std::span(indices)), static_cast<std::byte*>(target.data));
    wait_for(*device_, Stream::upload);
  }

  void wait() {
    if (device_ != nullptr) wait_for(*device_, Stream::compute);
  }

  const Program& step_;
  RowPattern rows_;
  Backend& backend_;
  std::span<std::byte> ring_;
  Device* device_;
  int64_t next_ = 0;
};

/// Tiles of experts differ by one expert, and those that are not timed follow the one that is.
bool is_long_and_like(const Sample& sample, const Sample& other) {
  const auto [shorter, longer] = std::minmax(sample.modelled_seconds, other.modelled_seconds);
  const std::string_view name = sample.operation->work.name;
  return name.starts_with("expert") && name == other.operation->work.name &&
         shorter > kLongOperationSeconds && longer < kLikeFactor * shorter;
}

/// What is still to be timed on a queue, and has room in a ring: the weightiest first.
std::vector<Sample> untimed_samples(const Program& step, Queue queue, const Processor& processor,
                                    int64_t ring_bytes) {
  std::map<uint64_t, Sample> by_signature;
  for (const Operation& operation : step.operations()) {
    if (operation.queue != queue) continue;
    Sample& sample = by_signature[signature_of(operation)];
    if (sample.operation == nullptr) sample = {&operation, processor.modelled_seconds(operation)};
    sample.weight += sample.modelled_seconds;
  }
  std::vector<Sample> samples;
  for (const auto& [signature, sample] : by_signature) {
    if (sample.modelled_seconds <= kLongestOperationSeconds &&
        total_bytes(*sample.operation) <= ring_bytes &&
        std::ranges::none_of(samples, std::bind_front(is_long_and_like, sample))) {
      samples.push_back(sample);
    }
  }
  std::ranges::stable_sort(samples, std::greater(), &Sample::weight);
  double round_seconds = 0;
  std::erase_if(samples, [&](const Sample& sample) {
    return processor.timed_seconds.contains(signature_of(*sample.operation)) ||
           (round_seconds += sample.modelled_seconds) > kLongestRoundSeconds;
  });
  return samples;
}

/// Takes the samples in turns, so that a passing disturbance reaches few runs of each.
void time_samples(std::vector<Sample> samples, Workbench bench, Processor& processor) {
  const auto run_round = [&] {
    for (Sample& sample : samples) sample.seconds.push_back(bench.seconds(*sample.operation));
  };
  const Stopwatch warming;
  run_round();
  // A CPU's round that takes this long is of operations that need no warming up.
  if (samples.front().operation->queue == Queue::device || warming.seconds() < kAmpleSeconds) {
    for (Sample& sample : samples) sample.seconds.clear();
    const Stopwatch watch;
    for (int round = 0; round < kMostRounds && watch.seconds() < kAmpleSeconds; ++round)
      run_round();
  }
  for (const Sample& sample : samples) {
    processor.timed_seconds[signature_of(*sample.operation)] = median(sample.seconds);
  }
}

void derive_slowness(const Program& step, Queue queue, Processor& processor) {
  std::map<std::string_view, std::pair<double, double>> timed_and_modelled;
  for (const Operation& operation : step.operations()) {
    const auto timed = processor.timed_seconds.find(signature_of(operation));
    if (operation.queue != queue || timed == processor.timed_seconds.end()) continue;
    auto& [timed_sum, modelled_sum] = timed_and_modelled[operation.work.name];
    timed_sum += timed->second;
    modelled_sum += processor.modelled_seconds(operation);
  }
  for (const auto& [name, sums] : timed_and_modelled) {
    processor.slowness[std::string(name)] = sums.first / sums.second;
  }
}

}  // namespace

bool time_operations(const Program& step, RowPattern rows, const Hardware& hardware,
                     std::span<std::byte> scratch, int64_t device_bytes, Machine& machine) {
  bool any = false;
  if (auto samples = untimed_samples(step, Queue::host, machine.host, std::ssize(scratch));
      !samples.empty()) {
    time_samples(std::move(samples), {step, rows, hardware.cpu, scratch, nullptr}, machine.host);
    any = true;
  }
  const int64_t bytes = std::min(device_bytes, kLargestDeviceScratchBytes);
  if (auto samples = untimed_samples(step, Queue::device, machine.device, bytes);
      !samples.empty()) {
    const std::shared_ptr<std::byte> memory = hardware.device->allocate(bytes);
    const std::span ring(memory.get(), static_cast<size_t>(bytes));
    time_samples(std::move(samples),
                 {step, rows, hardware.device->backend(), ring, hardware.device}, machine.device);
    any = true;
  }
  return any;
}

void derive_slowness(const Program& step, Machine& machine) {
  derive_slowness(step, Queue::host, machine.host);
  derive_slowness(step, Queue::device, machine.device);
}

}  // namespace tiercel
