#pragma once

#include <map>
#include <memory>
#include <string>

#include "support/faulty_path.h"
#include "tiercel/core/pages.h"
#include "tiercel/store/chunk_store.h"

namespace tiercel {

struct Workload {
  int chunks = 16;
  int64_t chunk_bytes = 8 << 20;
  int window = 4;  ///< The chunks in flight at once.
};

/// A training step with no arithmetic: each chunk is read and then written back.
class Replay {
 public:
  /// Opens and probes a store, and writes every chunk once.
  Replay(const StoreOptions& options, Workload workload);

  /// Returns the megabytes read and written per second.
  double step();
  /// Slows a path down without telling the store.
  void slow_down(const std::string& path, double bytes_per_second) {
    faults_.at(path).bytes_per_second = bytes_per_second;
  }

 private:
  void pass(bool read_first);

  Workload workload_;
  Pages buffers_;
  std::map<std::string, testing::Faults> faults_;
  std::unique_ptr<ChunkStore> store_;
};

}  // namespace tiercel
