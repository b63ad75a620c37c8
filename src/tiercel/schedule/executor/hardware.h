#pragma once

#include "tiercel/backend/backend.h"
#include "tiercel/comm/communicator.h"
#include "tiercel/device/device.h"
#include "tiercel/store/chunk_store.h"

namespace tiercel {

/// What one rank runs on.
struct Hardware {
  Backend& cpu;
  Device* device = nullptr;
  ChunkStore& store;
  Communicator& job;
};

}  // namespace tiercel
