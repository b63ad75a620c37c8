#include "tiercel/core/machine_cache.h"

#include <gtest/gtest.h>

#include <fstream>
#include <thread>
#include <vector>

#include "support/temp_folder.h"

namespace tiercel::testing {
namespace {

bool add_mark(const MachineCacheFile& file) {
  return file.update([](const std::string& text) { return text + "x"; });
}

/// Choices on file change rounding, so a new version has to find them. Version 0.1 wrote these.
TEST(MachineCache, FilesKeepTheirNames) {
  const TempFolder folder;
  for (const auto& [kind, name] : {std::pair{kProfileCache, "profile-v2-cafa0d36a071691c.json"},
                                   {kMatmulCache, "matmul-v1-cafa0d36a071691c.txt"},
                                   {kDeviceCheckCache, "checked-v1-cafa0d36a071691c.txt"}}) {
    std::ofstream(folder.path() / name) << name;
    EXPECT_EQ(MachineCacheFile(folder.path(), kind, "machine").read(), name);
    EXPECT_EQ(MachineCacheFile(folder.path(), kind, "another").read(), "");
  }
}

TEST(MachineCache, RacingWritersLoseNoChange) {
  const TempFolder folder;
  const MachineCacheFile file(folder.path() / "new", kProfileCache, "machine");
  std::vector<std::jthread> writers;
  for (int writer = 0; writer < 4; ++writer) {
    writers.emplace_back([&] {
      for (int change = 0; change < 10; ++change) EXPECT_TRUE(add_mark(file));
    });
  }
  writers.clear();
  EXPECT_EQ(file.read(), std::string(40, 'x'));
}

TEST(MachineCache, OnlySomeKindsAreKeptWithoutALock) {
  const TempFolder folder;
  create_directory(folder.path() / "profile-v2-cafa0d36a071691c.json.lock");
  create_directory(folder.path() / "matmul-v1-cafa0d36a071691c.txt.lock");
  EXPECT_TRUE(add_mark({folder.path(), kProfileCache, "machine"}));
  EXPECT_FALSE(add_mark({folder.path(), kMatmulCache, "machine"}));
}

TEST(MachineCache, AnUnusableFolderKeepsNothing) {
  const TempFolder folder;
  std::ofstream(folder.path() / "file") << "not a folder";
  for (const std::filesystem::path& place : {folder.path() / "file", std::filesystem::path()}) {
    const MachineCacheFile file(place, kProfileCache, "machine");
    EXPECT_FALSE(add_mark(file));
    EXPECT_EQ(file.read(), "");
  }
}

}  // namespace
}  // namespace tiercel::testing
