#include "support/simulated_device.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <future>
#include <map>
#include <vector>

#include "support/forwarding_backend.h"
#include "support/work_queue.h"
#include "tiercel/backend/cpu/cpu_backend.h"
#include "tiercel/core/await.h"
#include "tiercel/core/hash.h"
#include "tiercel/core/pages.h"

namespace tiercel::testing {
namespace {

constexpr int kPoison = 0xFF;

/// Callers get addresses in a mapping that nobody may touch. The bytes lie elsewhere.
struct Allocation {
  Pages addresses;
  Pages bytes;

  explicit Allocation(int64_t size) : addresses(size), bytes(size) {
    mprotect(addresses.data(), size, PROT_NONE);
    std::memset(bytes.data(), kPoison, size);
  }
};

class SimulatedDevice final : public Device {
 public:
  explicit SimulatedDevice(const SimulatedDeviceOptions& options)
      : capacity_bytes_(options.memory_bytes),
        backend_(*this, options.backend ? options.backend : make_cpu_backend({})) {
    for (size_t stream = 0; stream < kStreamCount; ++stream) {
      streams_.push_back(std::make_unique<WorkQueue>(mix_bits(options.seed, stream)));
    }
  }

  std::string description() const override { return "a simulated device"; }
  Backend& backend() override { return backend_; }
  int64_t host_overhead_bytes() const override { return 0; }
  int64_t free_bytes() const override { return capacity_bytes_ - used_bytes(); }
  int64_t used_bytes() const override {
    int64_t total = 0;
    for (const auto& weak : allocations_) {
      if (const auto allocation = weak.lock()) total += allocation->bytes.size();
    }
    return total;
  }

  std::shared_ptr<std::byte> allocate(int64_t bytes) override {
    if (bytes > free_bytes()) throw RunError("the simulated device is out of memory");
    const auto allocation = std::make_shared<Allocation>(bytes);
    allocations_.push_back(allocation);
    return {allocation, allocation->addresses.data()};
  }
  std::shared_ptr<void> pin(std::span<std::byte> /*host*/) override { return nullptr; }

  void upload(std::span<const std::byte> host, std::byte* device) override {
    copy(Stream::upload, host.data(), real(device, std::ssize(host)), host.size());
  }
  void download(const std::byte* device, std::span<std::byte> host) override {
    copy(Stream::download, real(device, std::ssize(host)), host.data(), host.size());
  }

  void form_grid(Communicator& job, const Grid& /*grid*/) override { job_ = &job; }
  void collective(const Collective& collective) override {
    Collective on_host = collective;
    for (Tensor* tensor : {&on_host.input, &on_host.output, &on_host.scratch}) translate(*tensor);
    // Like NCCL at its worst: ranks that add collectives in different orders deadlock.
    const std::shared_future<void> before = std::exchange(last_collective_, {});
    enqueue(stream_of(collective.axis), [this, on_host, before] {
      if (before.valid()) before.wait();
      await_completion([&](Completion done) { job_->start(on_host, std::move(done)); });
    });
    last_collective_ = mark(stream_of(collective.axis));
  }

  void record(Stream stream, int32_t event) override { events_[event] = mark(stream); }
  void wait(Stream stream, int32_t event) override {
    queue(stream).push([reached = events_.at(event)] { reached.wait(); });
  }
  void notify(Stream stream, Completion done) override {
    queue(stream).push([this, done = std::move(done)] { done(error()); });
  }
  void cancel() override {
    for (size_t stream = 0; stream < kStreamCount; ++stream)
      mark(static_cast<Stream>(stream)).wait();
  }

 private:
  /// Puts each call in the queue of the compute stream, with the addresses where the bytes lie.
  class QueuedBackend final : public ForwardingBackend {
   public:
    QueuedBackend(SimulatedDevice& device, std::shared_ptr<Backend> inner)
        : ForwardingBackend(std::move(inner)), device_(device) {}

    int64_t workspace_bytes(const Workload& /*workload*/) const override { return 0; }
    void reserve(const Workload& workload) override {
      device_.enqueue(Stream::compute, [this, workload] { ForwardingBackend::reserve(workload); });
    }

   private:
    void forward(const BackendCall& call) override {
      for (Tensor* tensor : call.tensors) device_.translate(*tensor);
      device_.enqueue(Stream::compute, call.run);
    }

    SimulatedDevice& device_;
  };

  WorkQueue& queue(Stream stream) { return *streams_[static_cast<size_t>(stream)]; }

  std::shared_future<void> mark(Stream stream) {
    const auto promise = std::make_shared<std::promise<void>>();
    std::shared_future<void> reached = promise->get_future();
    queue(stream).push([promise] { promise->set_value(); });
    return reached;
  }

  void enqueue(Stream stream, std::function<void()> task) {
    queue(stream).push([this, task = std::move(task)] {
      try {
        if (!error()) task();
      } catch (...) {
        const std::scoped_lock lock(error_mutex_);
        error_ = std::current_exception();
      }
    });
  }

  std::exception_ptr error() {
    const std::scoped_lock lock(error_mutex_);
    return error_;
  }

  void copy(Stream stream, const std::byte* source, std::byte* target, size_t bytes) {
    enqueue(stream, [this, stream, source, target, bytes] {
      std::memset(target, kPoison, bytes);
      queue(stream).dawdle();
      std::memcpy(target, source, bytes);
    });
  }

  std::byte* real(const void* address, int64_t bytes) const {
    for (const auto& weak : allocations_) {
      const auto allocation = weak.lock();
      if (!allocation) continue;
      const auto offset = reinterpret_cast<intptr_t>(address) -
                          reinterpret_cast<intptr_t>(allocation->addresses.data());
      if (offset >= 0 && offset + bytes <= allocation->bytes.size())
        return allocation->bytes.data() + offset;
    }
    throw RunError("the simulated device was given memory that is not its own");
  }

  void translate(Tensor& tensor) const {
    if (!tensor) return;
    tensor.data = real(tensor.data,
                       ((tensor.rows - 1) * tensor.stride + tensor.cols) * size_of(tensor.dtype));
  }

  int64_t capacity_bytes_;
  QueuedBackend backend_;
  Communicator* job_ = nullptr;
  std::vector<std::weak_ptr<Allocation>> allocations_;
  std::map<int32_t, std::shared_future<void>> events_;
  std::shared_future<void> last_collective_;
  std::mutex error_mutex_;
  std::exception_ptr error_;
  std::vector<std::unique_ptr<WorkQueue>> streams_;
};

}  // namespace

std::unique_ptr<Device> make_simulated_device(const SimulatedDeviceOptions& options) {
  return std::make_unique<SimulatedDevice>(options);
}

}  // namespace tiercel::testing
