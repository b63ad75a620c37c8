#pragma once

#include <memory>

#include "tiercel/store/chunk_store.h"
#include "tiercel/store/tier/placement.h"

namespace tiercel {

/// The store over paths that are already open.
std::unique_ptr<ChunkStore> make_tier(Members members, Warn warn, double timeout_seconds);

}  // namespace tiercel
