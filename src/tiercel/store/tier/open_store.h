#pragma once

#include <functional>
#include <memory>
#include <string>

#include "tiercel/store/chunk_store.h"
#include "tiercel/store/path.h"

namespace tiercel {

/// Puts something in front of the path with the given name: faults in a test, say.
using PathWrapper =
    std::function<std::unique_ptr<Path>(const std::string& name, std::unique_ptr<Path> path)>;

std::unique_ptr<ChunkStore> open_chunk_store(const StoreOptions& options, const PathWrapper& wrap);

}  // namespace tiercel
