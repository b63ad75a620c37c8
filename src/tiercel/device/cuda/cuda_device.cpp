#include <dlfcn.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <optional>

#include "tiercel/backend/cuda/cuda_backend.h"
#include "tiercel/comm/nccl/collectives.h"
#include "tiercel/comm/nccl/ordered_sum.h"
#include "tiercel/core/units.h"
#include "tiercel/device/cuda/host_memory.h"
#include "tiercel/device/cuda/notifier.h"
#include "tiercel/device/cuda_module.h"

namespace tiercel::cuda {
namespace {

// Both are allowances, not measurements.
/// The runtime cannot tell a new context's memory from that of other processes.
constexpr int64_t kMostContextBytes = 768 * kMiB;
/// The libraries page their kernels in at first use, and cuDNN runs a compiler.
constexpr int64_t kHostOverheadBytes = 1536 * kMiB;

struct MemoryState {
  int64_t free = 0;
  int64_t total = 0;
};

MemoryState memory_of(int gpu) {
  use_gpu(gpu);
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "measure the GPU's memory");
  return {static_cast<int64_t>(free), static_cast<int64_t>(total)};
}

/// When this module was built or installed, so that a new one is checked afresh.
int64_t module_stamp() {
  Dl_info module{};
  struct stat status {};
  const bool found = dladdr(reinterpret_cast<void*>(&module_stamp), &module) != 0 &&
                     stat(module.dli_fname, &status) == 0;
  return found ? status.st_mtime : 0;
}

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(const CudaOptions& options)
      : options_(options), at_start_(memory_of(options.gpu)) {
    // Collectives are urgent because the other ranks wait for them.
    for (size_t index = 0; index < kStreamCount; ++index) {
      streams_[index] = make_stream(static_cast<Stream>(index) >= Stream::x);
    }
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, options.gpu), "describe the GPU");
    backend_.emplace(
        properties, use(Stream::compute), [this](int64_t bytes) { return allocate(bytes); },
        options.tuning_folder);
  }

  ~CudaDevice() override { cancel(); }

  std::string description() const override {
    int driver = 0;
    check(cudaDriverGetVersion(&driver), "tell the driver's version");
    return fmt::format("{}, {}, CUDA {}.{} on a driver for {}.{}, module {:x}",
                       backend_->description(), describe_nccl(), CUDART_VERSION / 1000,
                       CUDART_VERSION / 10 % 100, driver / 1000, driver / 10 % 100, module_stamp());
  }

  Backend& backend() override {
    use_gpu(options_.gpu);
    return *backend_;
  }

  int64_t used_bytes() const override {
    // Memory that another process gives back must not hide ours.
    return std::min(at_start_.total - at_start_.free, kMostContextBytes) +
           std::max(at_start_.free - free_bytes(), allocated_bytes_->load());
  }
  int64_t free_bytes() const override { return memory_of(options_.gpu).free; }
  int64_t foreign_bytes() const override {
    return std::max<int64_t>(
        0, at_start_.total - free_bytes() - allocated_bytes_->load() - kMostContextBytes);
  }
  int64_t host_overhead_bytes() const override { return kHostOverheadBytes; }

  std::shared_ptr<std::byte> allocate(int64_t bytes) override {
    std::shared_ptr<std::byte> memory = allocate_on(options_.gpu, bytes);
    *allocated_bytes_ += bytes;
    return {memory.get(), [memory, bytes, total = allocated_bytes_](std::byte*) mutable {
              memory.reset();
              *total -= bytes;
            }};
  }

  std::shared_ptr<void> pin(std::span<std::byte> host) override { return host_memory_->pin(host); }
  int64_t unpinned_bytes() const override { return host_memory_->refused_bytes(); }

  void upload(std::span<const std::byte> host, std::byte* device) override {
    host_memory_->upload(host, device, use(Stream::upload));
  }

  void download(const std::byte* device, std::span<std::byte> host) override {
    host_memory_->download(device, host, use(Stream::download));
  }

  void form_grid(Communicator& job, const Grid& grid) override {
    cancel();
    collectives_.reset();
    grid_ = grid;
    if (grid.ranks() == 1) return;
    collectives_.emplace(job, grid, options_.gpu, use(Stream::x),
                         options_.collective_timeout_seconds);
  }

  void collective(const Collective& collective) override {
    cudaStream_t stream = use(stream_of(collective.axis));
    if (grid_.size(collective.axis) > 1) return collectives_.value().launch(collective, stream);
    launch_ordered_sum(stream, plan_reduction(collective, 1, 0).sum);  // A copy.
  }

  void record(Stream stream, int32_t event) override {
    cudaStream_t queue = use(stream);
    check(cudaEventRecord(event_numbered(event), queue), "record an event");
  }

  void wait(Stream stream, int32_t event) override {
    cudaStream_t queue = use(stream);
    check(cudaStreamWaitEvent(queue, event_numbered(event), 0), "wait for an event");
  }

  void notify(Stream stream, Completion done) override {
    std::optional<Notifier>& notifier = notifiers_[static_cast<size_t>(stream)];
    if (!notifier) notifier.emplace();
    notifier->add(sleeper(stream), std::move(done));
  }

  void interrupt() override {
    if (collectives_) collectives_->interrupt();
  }

  void cancel() override {
    cudaSetDevice(options_.gpu);
    if (collectives_) collectives_->cancel();
    // A failed device has no work left either.
    for (const OwnedStream& stream : streams_) cudaStreamSynchronize(stream.get());
    for (std::optional<Notifier>& notifier : notifiers_) {
      if (notifier) notifier->drain();
    }
  }

 private:
  /// Also makes the GPU this thread's own.
  cudaStream_t use(Stream stream) const {
    use_gpu(options_.gpu);
    return streams_[static_cast<size_t>(stream)].get();
  }

  cudaEvent_t event_numbered(int32_t number) {
    TIERCEL_ASSERT(number >= 0);
    if (number >= std::ssize(events_)) events_.resize(number + 1);
    if (!events_[number]) events_[number] = make_event();
    return events_[number].get();
  }

  /// What another thread calls to sleep through the stream's work so far. It throws any failure.
  std::function<void()> sleeper(Stream stream) const {
    try {
      return [this, event = std::shared_ptr<CUevent_st>(mark(use(stream), kSleepingEvent))] {
        use_gpu(options_.gpu);
        check(cudaEventSynchronize(event.get()), "finish its work");
        if (!collectives_) return;
        if (const std::exception_ptr error = collectives_->failure()) std::rethrow_exception(error);
      };
    } catch (const RunError&) {
      return [error = std::current_exception()] { std::rethrow_exception(error); };
    }
  }

  CudaOptions options_;
  MemoryState at_start_;
  /// Shared, since memory may outlive the device.
  std::shared_ptr<std::atomic<int64_t>> allocated_bytes_ = std::make_shared<std::atomic<int64_t>>();
  std::shared_ptr<HostMemory> host_memory_ = std::make_shared<HostMemory>(options_.gpu);
  std::array<OwnedStream, kStreamCount> streams_;
  std::vector<OwnedEvent> events_;
  std::optional<CudaBackend> backend_;
  Grid grid_;
  std::optional<Collectives> collectives_;
  std::array<std::optional<Notifier>, kStreamCount> notifiers_;
};

std::unique_ptr<Device> open_device(const CudaOptions& options) {
  return std::make_unique<CudaDevice>(options);
}

}  // namespace
}  // namespace tiercel::cuda

extern "C" [[gnu::visibility("default")]] const tiercel::CudaModule* tiercel_cuda_module_v1() {
  static constexpr tiercel::CudaModule kModule{CUDART_VERSION, tiercel::cuda::open_device};
  return &kModule;
}
