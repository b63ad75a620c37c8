#include <algorithm>
#include <cstring>
#include <functional>

#include "tiercel/comm/agreement.h"
#include "tiercel/core/await.h"
#include "tiercel/core/stopwatch.h"
#include "tiercel/core/units.h"
#include "tiercel/machine/probes.h"

namespace tiercel {
namespace {

constexpr int64_t kLargestScratchBytes = 64 * kMiB;
constexpr int64_t kFirstWholeValues = 32 * 1024;
/// Buffers grow until a collective takes this long, so a slow link is measured on few bytes.
constexpr double kLongEnoughSeconds = 0.004;
constexpr int kRuns = 4;

/// Runs a collective to its end.
using Runner = std::function<void(const Collective&)>;

class LinkProbe {
 public:
  LinkProbe(Communicator& job, std::span<std::byte> scratch, Runner run)
      : job_(job),
        all_(Tensor::dense(scratch.data(), DType::bf16, 1, std::ssize(scratch) / 2)),
        run_(std::move(run)) {}

  Link measure(const Grid& grid, Axis axis) {
    axis_ = axis;
    ranks_ = grid.size(axis);
    return measure_link(ranks_, all_.cols / (2 * ranks_),
                        std::bind_front(&LinkProbe::seconds, this));
  }

 private:
  /// On the slowest rank, with `part` values for each.
  double seconds(CollectiveKind kind, int64_t part) {
    const Tensor whole = all_.slice_cols({0, part * ranks_});
    const Tensor own = all_.slice_cols({whole.cols, whole.cols + part});
    const Tensor others = all_.slice_cols({whole.cols + part, 2 * whole.cols});
    const char* label = "measure the network";
    const Collective collective = kind == CollectiveKind::all_gather
                                      ? Collective{kind, axis_, own, whole, {}, label}
                                      : Collective{kind, axis_, whole, own, others, label};
    run_(collective);
    std::vector<double> times;
    for (int run = 0; run < kRuns; ++run) {
      const Stopwatch watch;
      run_(collective);
      times.push_back(watch.seconds());
    }
    return std::ranges::max(from_all_ranks(job_, median(times)));
  }

  Communicator& job_;
  Tensor all_;
  Runner run_;
  Axis axis_ = Axis::x;
  int64_t ranks_ = 1;
};

/// All ranks must send the same size, whatever memory each has.
int64_t common_bytes(Communicator& job, int64_t bytes) {
  return std::ranges::min(from_all_ranks(job, std::min(bytes, kLargestScratchBytes)));
}

LinkProbe probe_over_mpi(Communicator& job, std::span<std::byte> scratch) {
  scratch = scratch.first(common_bytes(job, std::ssize(scratch)));
  std::memset(scratch.data(), 0, scratch.size());
  return {job, scratch, [&job](const Collective& collective) {
            await_completion([&](Completion done) { job.start(collective, std::move(done)); });
          }};
}

int ranks_per_host(Communicator& job) {
  return std::ranges::min(from_all_ranks(job, static_cast<int>(job.host_ranks().size())));
}

}  // namespace

Link measure_link(int64_t ranks, int64_t most, const CollectiveTimer& seconds) {
  Link link{.latency_seconds = seconds(CollectiveKind::all_gather, 2)};
  int64_t part = std::min(ceil_div(kFirstWholeValues, ranks), most);
  double gathering = seconds(CollectiveKind::all_gather, part);
  while (gathering < kLongEnoughSeconds && part < most) {
    part = std::min(8 * part, most);
    gathering = seconds(CollectiveKind::all_gather, part);
  }
  const Stopwatch watch;
  const double used_before = process_seconds();
  const double reducing = seconds(CollectiveKind::reduce_scatter, part);
  link.host_load = std::min(1.0, (process_seconds() - used_before) / watch.seconds());
  const auto rate = [&](double time) {
    return static_cast<double>(part * size_of(DType::bf16) * (ranks - 1)) /
           std::max(time - link.latency_seconds, time / 2);
  };
  link.gathered_bytes_per_second = rate(gathering);
  link.reduced_bytes_per_second = rate(reducing);
  return link;
}

void measure_axes(const Hardware& hardware, const Grid& grid, std::span<std::byte> scratch,
                  int64_t device_bytes, Network& network) {
  if (grid.ranks() == 1) return;
  network.ranks_per_host = ranks_per_host(hardware.job);
  const auto measure_each = [&](LinkProbe probe) {
    for (const Axis axis : kAxes) {
      if (grid.size(axis) == 1) continue;
      Link& link = network.groups[RankGroup::on(grid, axis)] = probe.measure(grid, axis);
      if (hardware.device != nullptr) link.host_load = 0;
    }
  };
  if (hardware.device == nullptr) return measure_each(probe_over_mpi(hardware.job, scratch));
  Device& device = *hardware.device;
  const int64_t bytes = common_bytes(hardware.job, device_bytes);
  const std::shared_ptr<std::byte> memory = device.allocate(bytes);
  device.backend().zero(Tensor::dense(memory.get(), DType::f32, 1, bytes / 4));
  wait_for(device, Stream::compute);
  measure_each({hardware.job,
                {memory.get(), static_cast<size_t>(bytes)},
                [&device](const Collective& collective) {
                  device.collective(collective);
                  wait_for(device, stream_of(collective.axis));
                }});
}

void measure_groups(Communicator& job, std::span<std::byte> scratch, Network& network) {
  network.ranks_per_host = ranks_per_host(job);
  LinkProbe probe = probe_over_mpi(job, scratch);
  const int ranks = job.ranks();
  for (int stride = 1; stride <= network.ranks_per_host; ++stride) {
    for (int size = 2; stride * size <= ranks; ++size) {
      if (ranks % (stride * size) != 0) continue;
      const Grid grid{{stride, size, 1, ranks / (stride * size)}, job.rank()};
      job.form_grid(grid.shape);
      const Link link = network.groups[{stride, size}] = probe.measure(grid, Axis::y);
      const bool crosses = network.crosses_hosts({stride, size});
      if (stride == 1) (crosses ? network.between_hosts : network.within_host) = link;
      if (stride * size > network.ranks_per_host) break;
    }
  }
}

}  // namespace tiercel
