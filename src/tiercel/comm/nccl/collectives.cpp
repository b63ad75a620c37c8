#include "tiercel/comm/nccl/collectives.h"

#include <algorithm>
#include <atomic>

#include "tiercel/comm/nccl/ordered_sum.h"

namespace tiercel::cuda {
namespace {

/// For each peer: enough that NCCL takes the channels and the protocol of large transfers.
constexpr int64_t kWarmUpValues = int64_t{1} << 19;

bool has_happened(cudaEvent_t event) {
  const cudaError_t status = cudaEventQuery(event);
  cudaGetLastError();  // Or "not ready" would be blamed on the next launch.
  if (status != cudaErrorNotReady) check(status, "finish a transfer between GPUs");
  return status == cudaSuccess;
}

/// The events around a collective on its stream.
struct Marks {
  OwnedEvent start;
  OwnedEvent end;
  std::atomic<bool> is_launched = false;  ///< Until then, `end` would seem to have happened.
};

Watchdog::Phase phase_of(int gpu, const Marks& marks) {
  using enum Watchdog::Phase;
  use_gpu(gpu);
  if (marks.is_launched && has_happened(marks.end.get())) return finished;
  return has_happened(marks.start.get()) ? running : queued;
}

/// Returns `job` if no two of its ranks have the same GPU.
Communicator& on_distinct_gpus(Communicator& job, int gpu) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, gpu), "describe the GPU");
  std::vector<std::string> ids =
      job.exchange({properties.uuid.bytes, sizeof properties.uuid.bytes});
  std::ranges::sort(ids);
  if (std::ranges::adjacent_find(ids) == ids.end()) return job;
  throw UserError(
      "each rank needs a GPU of its own, but two ranks have the same one. Start fewer ranks on "
      "each host, or let them see more GPUs");
}

}  // namespace

Collectives::Collectives(Communicator& job, const Grid& grid, int gpu, cudaStream_t stream,
                         double timeout_seconds)
    : grid_(grid),
      gpu_(gpu),
      links_(connect_nccl(on_distinct_gpus(job, gpu), grid, gpu, timeout_seconds)),
      watchdog_(*links_, timeout_seconds,
                [&job, timeout_seconds] { return job.has_advanced_within(timeout_seconds); }) {
  for (const Axis axis : kAxes) {
    if (grid.size(axis) > 1) warm_up(axis, stream);
  }
}

void Collectives::warm_up(Axis axis, cudaStream_t stream) {
  const int ranks = grid_.size(axis);
  const int64_t bytes = 2 * ranks * kWarmUpValues * size_of(DType::f32);
  const std::shared_ptr<std::byte> memory = allocate_on(gpu_, bytes);
  check(cudaMemsetAsync(memory.get(), 0, bytes, stream), "clear memory");
  const Tensor parts = Tensor::dense(memory.get(), DType::f32, int64_t{2} * ranks, kWarmUpValues);
  const Tensor all = parts.slice_rows({0, ranks});
  const Tensor rest = parts.slice_rows({ranks, parts.rows});
  launch({CollectiveKind::all_gather, axis, rest.slice_rows({0, 1}), all, {}, "a first gather"},
         stream);
  launch({CollectiveKind::all_reduce, axis, {}, all, rest, "a first sum"}, stream);
  finish(stream);
  if (const std::exception_ptr error = failure()) std::rethrow_exception(error);
}

void Collectives::launch(const Collective& collective, cudaStream_t stream) {
  if (collective.output.size() == 0) return;
  try {
    // Kernels of two communicators that start in different orders on two GPUs can deadlock.
    if (latest_ && !links_->orders_axes()) {
      check(cudaStreamWaitEvent(stream, latest_.get(), 0), "order transfers");
    }
    // It is watched from before its launch, since one of its parts may block behind another.
    const auto marks = std::make_shared<Marks>();
    marks->start = mark(stream);
    marks->end = make_event();
    watchdog_.watch(fmt::format("\"{}\" on axis {}", collective.label, name_of(collective.axis)),
                    [gpu = gpu_, marks] { return phase_of(gpu, *marks); });
    transfer(collective, stream);
    check(cudaEventRecord(marks->end.get(), stream), "record an event");
    marks->is_launched = true;
    latest_ = {marks, marks->end.get()};
  } catch (const RunError&) {
    watchdog_.fail(std::current_exception());
    std::rethrow_exception(failure());
  }
}

void Collectives::interrupt() {
  watchdog_.fail(std::make_exception_ptr(RunError("the transfers between GPUs were cancelled")));
}

void Collectives::transfer(const Collective& collective, cudaStream_t stream) {
  const Axis axis = collective.axis;
  if (collective.kind == CollectiveKind::all_gather) {
    TIERCEL_ASSERT(collective.input.dtype == collective.output.dtype &&
                   collective.input.size() * grid_.size(axis) == collective.output.size());
    return links_->all_gather(axis, collective.input, collective.output, stream);
  }
  const ExchangePlan plan = plan_reduction(collective, grid_.size(axis), grid_.index(axis));
  links_->trade(axis, plan.scatter, stream);
  launch_ordered_sum(stream, plan.sum);
  if (!plan.gather.empty()) links_->trade(axis, plan.gather, stream);
}

}  // namespace tiercel::cuda
