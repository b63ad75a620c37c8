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

/// Gives each operation fresh addresses from a ring, so that state is as cold as in a step.
class Workbench {
 public:
  Workbench(const Program& step, RowPattern rows, Backend& backend, std::span<std::byte> ring,
            Device* device)
      : step_(step), rows_(rows), backend_(backend), ring_(ring), device_(device) {
    backend_.zero(as_row(ring_.data(), std::ssize(ring_)));
    wait();
  }

  bool has_room_for(const Operation& operation) const {
    return bytes_of(operation) <= std::ssize(ring_);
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
  int64_t bytes_of(ChunkId chunk) const {
    return round_up(step_.chunks()[chunk].bytes, kPageBytes);
  }

  int64_t bytes_of(const Operation& operation) const {
    std::map<ChunkId, int64_t> sizes;
    for (const Operand& operand : operation.operands) {
      if (operand.value) sizes[operand.value.chunk] = bytes_of(operand.value.chunk);
    }
    int64_t bytes = 0;
    for (const auto& [chunk, size] : sizes) bytes += size;
    return bytes;
  }

  std::vector<Tensor> lay_out(const Operation& operation) {
    if (next_ + bytes_of(operation) > std::ssize(ring_)) next_ = 0;
    std::map<ChunkId, std::byte*> starts;
    std::vector<Tensor> tensors;
    for (const auto& [value, access] : operation.operands) {
      if (value && !starts.contains(value.chunk)) {
        starts[value.chunk] = ring_.data() + next_;
        next_ += bytes_of(value.chunk);
        // An activation has mostly just been written.
        if (step_.chunks()[value.chunk].kind == ChunkKind::activations &&
            access != Access::overwrite) {
          backend_.zero(as_row(starts[value.chunk], bytes_of(value.chunk)));
        }
      }
      tensors.push_back(value ? value.at(starts[value.chunk]) : Tensor{});
      if (value && value.dtype == DType::i32) write_positions(tensors.back());
    }
    return tensors;
  }

  /// Those of documents of one length. They are valid as ids and as targets too.
  void write_positions(Tensor target) {
    std::vector<int32_t> positions(target.size());
    for (int64_t i = 0; i < target.size(); ++i)
      positions[i] = static_cast<int32_t>(i % rows_.length % rows_.document_length);
    if (device_ == nullptr) {
      std::ranges::copy(positions, target.row<int32_t>(0));
      return;
    }
    wait();
    device_->upload(std::as_bytes(std::span(positions)), static_cast<std::byte*>(target.data));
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

/// What is still to be timed on a queue, the weightiest first.
std::vector<Sample> untimed_samples(const Program& step, Queue queue, const Processor& processor) {
  std::map<uint64_t, Sample> by_signature;
  for (const Operation& operation : step.operations()) {
    if (operation.queue != queue) continue;
    const uint64_t signature = signature_of(operation);
    if (processor.timed_seconds.contains(signature)) continue;
    Sample& sample = by_signature[signature];
    if (sample.operation == nullptr) sample = {&operation, processor.modelled_seconds(operation)};
    sample.weight += sample.modelled_seconds;
  }
  std::vector<Sample> samples;
  for (const auto& [signature, sample] : by_signature) {
    if (sample.modelled_seconds <= kLongestOperationSeconds) samples.push_back(sample);
  }
  std::ranges::stable_sort(samples, std::greater(), &Sample::weight);
  return samples;
}

/// Takes the samples in turns, so that a passing disturbance reaches few runs of each.
bool time_samples(std::vector<Sample> samples, Workbench bench, Processor& processor) {
  double round_seconds = 0;
  std::erase_if(samples, [&](const Sample& sample) {
    return !bench.has_room_for(*sample.operation) ||
           (round_seconds += sample.modelled_seconds) > kLongestRoundSeconds;
  });
  for (const Sample& sample : samples) bench.seconds(*sample.operation);
  const Stopwatch watch;
  for (int round = 0; round < kMostRounds && watch.seconds() < kAmpleSeconds; ++round) {
    for (Sample& sample : samples) sample.seconds.push_back(bench.seconds(*sample.operation));
  }
  for (const Sample& sample : samples) {
    processor.timed_seconds[signature_of(*sample.operation)] = median(sample.seconds);
  }
  return !samples.empty();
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
  if (auto samples = untimed_samples(step, Queue::host, machine.host); !samples.empty()) {
    any = time_samples(std::move(samples), {step, rows, hardware.cpu, scratch, nullptr},
                       machine.host);
  }
  if (auto samples = untimed_samples(step, Queue::device, machine.device); !samples.empty()) {
    const int64_t bytes = std::min(device_bytes, kLargestDeviceScratchBytes);
    const std::shared_ptr<std::byte> memory = hardware.device->allocate(bytes);
    const std::span ring(memory.get(), static_cast<size_t>(bytes));
    any |= time_samples(std::move(samples),
                        {step, rows, hardware.device->backend(), ring, hardware.device},
                        machine.device);
  }
  return any;
}

void derive_slowness(const Program& step, Machine& machine) {
  derive_slowness(step, Queue::host, machine.host);
  derive_slowness(step, Queue::device, machine.device);
}

}  // namespace tiercel
