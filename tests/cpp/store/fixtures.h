#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "support/expect_error.h"
#include "support/faulty_path.h"
#include "support/temp_folder.h"
#include "tiercel/core/pages.h"
#include "tiercel/core/units.h"
#include "tiercel/store/chunk_store.h"

namespace tiercel::testing {

/// Bytes that differ with the seed and at every offset.
Pages noise(int64_t bytes, uint64_t seed);

/// Starts an operation, waits for it, and throws what it ended with.
void await(const std::function<void(Completion)>& start);

/// Repeats `step` until `condition` holds. False if that takes a minute.
bool comes_true(
    const std::function<bool()>& condition, const std::function<void()>& step = [] {});

/// The scratch folders inside an offload folder.
std::vector<std::filesystem::path> scratch_folders(const std::filesystem::path& folder);

inline constexpr const char* kLeaseOfAnotherHost =
    "tiercel-lease 1\nhost far away/1/pid:[1]\npid 1\nstarted 1\nseconds 900\n";

/// The lease of a process of this host that has exited.
std::string lease_of_ended_process();

/// Sets environment variables for as long as it lives.
class ScopedVariables {
 public:
  using Values = std::map<std::string, std::string>;

  explicit ScopedVariables(const Values& values);
  ~ScopedVariables();

 private:
  std::map<std::string, std::optional<std::string>> before_;
};

/// A store whose every path is behind a FaultyPath, with transfers that wait.
class StoreTest : public ::testing::Test {
 protected:
  void open(std::vector<std::string> paths, int host_ranks = 1);
  std::string folder(const std::string& name) const { return root_.path() / name; }
  Faults& faults(const std::string& path) { return faults_[path]; }
  /// The file in which the open store keeps its chunks under `folder(name)`.
  std::filesystem::path chunks_file(const std::string& name) const;

  void put(ChunkId chunk, int64_t bytes, uint64_t seed);
  /// Whether the chunk reads back as `put` wrote it.
  bool holds(ChunkId chunk, int64_t bytes, uint64_t seed);
  /// Writes, rewrites, discards and checks chunks of random sizes, many at once.
  void exercise(uint64_t seed, int rounds, int64_t largest_bytes);

  /// How many warnings so far hold `fragment`.
  int warnings_with(const std::string& fragment);

  double timeout_seconds_ = 0;  ///< For `open`.
  TempFolder root_;
  std::map<std::string, Faults> faults_;
  std::mutex warnings_mutex_;
  std::vector<std::string> warnings_;
  std::unique_ptr<ChunkStore> store_;
};

}  // namespace tiercel::testing
