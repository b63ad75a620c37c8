#include "tiercel/job/device_choice.h"

#include <algorithm>
#include <utility>

#include "tiercel/comm/agreement.h"
#include "tiercel/core/machine_cache.h"
#include "tiercel/core/units.h"
#include "tiercel/device/cuda_loader.h"

namespace tiercel {

DeviceVerdict choose_device(DeviceChoice choice) {
  if (choice == DeviceChoice::cpu) return {false, "CPU"};
  const CudaStatus cuda = probe_cuda();
  if (cuda.usable) return {true, cuda.gpu_name};
  if (choice == DeviceChoice::cuda || cuda.gpu_present) {
    throw UserError("cannot train on a GPU: {}. To train on the CPU, give --device cpu.",
                    cuda.reason);
  }
  return {false, fmt::format("CPU, because {}", cuda.reason)};
}

OpenedDevice open_device(DeviceChoice choice, const Resources& resources, Communicator& job,
                         Observer& observer) {
  DeviceVerdict verdict;
  refuse_together(job, [&] { verdict = choose_device(choice); });
  if (on_any_rank(job, verdict.use_gpu) && on_any_rank(job, !verdict.use_gpu)) {
    throw UserError("only some of the ranks have a GPU. Give each one, or give --device cpu.");
  }
  std::unique_ptr<Device> gpu;
  refuse_together(job, [&] {
    if (!verdict.use_gpu) return;
    const std::vector<int> neighbours = job.host_ranks();
    const auto place = std::ranges::find(neighbours, job.rank()) - neighbours.begin();
    gpu = open_cuda_device(static_cast<int>(place), static_cast<int>(neighbours.size()),
                           cache_folder());
  });
  if (!gpu && resources.device_memory_bytes && job.rank() == 0) {
    observer.warning("--device-memory has no effect, because this run uses no GPU");
  }
  return {std::move(gpu), verdict.description};
}

void warn_if_unpinned(const Device& device, Communicator& job, Observer& observer) {
  const int64_t bytes = std::ranges::max(from_all_ranks(job, device.unpinned_bytes()));
  if (bytes == 0 || job.rank() != 0) return;
  observer.warning(fmt::format(
      "the system refused to pin {} of host memory, as WSL 2 and some containers do. Its copies to "
      "and from the GPU go through a small buffer, which is slower but gives the same result",
      format_bytes(bytes)));
}

}  // namespace tiercel
