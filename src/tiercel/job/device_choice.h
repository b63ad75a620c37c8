#pragma once

#include <memory>
#include <string>

#include "tiercel/device/device.h"
#include "tiercel/job/observer.h"
#include "tiercel/job/shared_options.h"

namespace tiercel {

/// Whether a run computes on a GPU, and what to tell the user of that.
struct DeviceVerdict {
  bool use_gpu = false;
  std::string description;
};

/// Throws a UserError if a GPU is asked for, or is there, and cannot be used: falling back to a
/// processor a hundred times slower is nothing to do in silence.
DeviceVerdict choose_device(DeviceChoice choice);

struct OpenedDevice {
  std::unique_ptr<Device> gpu;  ///< Null on the CPU.
  std::string description;
};

/// Opens this rank's GPU, if the choice and the machine give it one. All ranks call it.
OpenedDevice open_device(DeviceChoice choice, const Resources& resources, Communicator& job,
                         Observer& observer);

/// Tells the user if the system has refused to pin some of the run's memory. All ranks call it.
void warn_if_unpinned(const Device& device, Communicator& job, Observer& observer);

}  // namespace tiercel
