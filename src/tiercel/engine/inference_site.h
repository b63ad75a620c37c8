#pragma once

#include "tiercel/comm/communicator.h"
#include "tiercel/job/observer.h"

namespace tiercel {

class Device;

/// Where a model is used, and who hears of it. Without a `device`, the options choose one.
struct InferenceSite {
  Communicator& job;
  Observer& observer;
  Device* device = nullptr;
};

}  // namespace tiercel
