#include "tiercel/engine/check/checked_device.h"

#include "tiercel/comm/agreement.h"
#include "tiercel/core/machine_cache.h"
#include "tiercel/device/cuda_loader.h"
#include "tiercel/engine/check/device_check.h"
#include "tiercel/engine/check/operation_check.h"

namespace tiercel {
namespace {

template <typename Check>
void require_pass(Communicator& job, const Device& device, Check check) {
  refuse_together(job, [&] {
    try {
      check();
    } catch (const CheckFailure& mismatch) {
      throw UserError(
          "{} failed its self-check, so Tiercel will not train on it. Try another driver or GPU, "
          "or give --device cpu.\n{}",
          device.description(), mismatch.what());
    }
  });
}

}  // namespace

std::string gpu_check_failure() {
  try {
    check_device(*open_cuda_device(0, 1, {}));
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return {};
}

void prepare_device(Device& device, Communicator& job, const Grid& grid) {
  require_pass(job, device, [&] { check_device_once(device, cache_folder()); });
  device.form_grid(job, grid);
  require_pass(job, device, [&] { check_collectives(device, grid); });
}

}  // namespace tiercel
