#include "tiercel/optim/offloaded/chunk_cache.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "support/expect_error.h"
#include "support/faulty_path.h"
#include "support/temp_folder.h"
#include "tiercel/store/tier/open_store.h"

namespace tiercel::testing {
namespace {

/// Three frames for ten chunks, each filled with the number of times that it was modified.
class ChunkCacheTest : public ::testing::Test {
 protected:
  static constexpr int kChunks = 10;
  static constexpr int64_t kChunkBytes = 2 * kPageBytes;

  ChunkCacheTest() { cache_.reserve(std::vector(kChunks, kChunkBytes)); }

  /// Checks each chunk's content, and returns the order of the visits.
  std::vector<ChunkId> sweep(ChunkCache::Access access,
                             std::vector<ChunkId> chunks = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9}) {
    std::vector<ChunkId> order;
    cache_.sweep(std::move(chunks), access, [&](ChunkId chunk, std::byte* bytes) {
      order.push_back(chunk);
      const auto content = [&] {
        return static_cast<std::byte>(versions_[chunk] * kChunks + chunk);
      };
      if (versions_[chunk] > 0) {
        EXPECT_EQ(std::count(bytes, bytes + kChunkBytes, content()), kChunkBytes) << chunk;
      }
      if (access == ChunkCache::Access::read) return;
      ++versions_[chunk];
      std::fill_n(bytes, kChunkBytes, content());
    });
    return order;
  }

  TempFolder folder_;
  Faults faults_;
  std::vector<int> versions_ = std::vector(kChunks, 0);
  ChunkCache cache_{3, kChunkBytes, [this] {
                      const auto wrap = [this](const std::string&, std::unique_ptr<Path> path) {
                        return std::make_unique<FaultyPath>(std::move(path), faults_);
                      };
                      return open_chunk_store({.paths = {folder_.path()}}, wrap);
                    }};
};

TEST_F(ChunkCacheTest, SweepsAlternateAndStartWithWhatIsInMemory) {
  EXPECT_EQ(sweep(ChunkCache::Access::modify), (std::vector{0, 1, 2, 3, 4, 5, 6, 7, 8, 9}));
  EXPECT_EQ(sweep(ChunkCache::Access::modify), (std::vector{9, 8, 7, 6, 5, 4, 3, 2, 1, 0}));
  EXPECT_EQ(cache_.paths()[0].bytes_written, 2 * 7 * kChunkBytes);
  EXPECT_EQ(cache_.paths()[0].bytes_read, 7 * kChunkBytes);
}

TEST_F(ChunkCacheTest, RandomSweepsKeepEveryChunkThroughFailedReads) {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    std::vector<ChunkId> chunks;
    for (ChunkId chunk = 0; chunk < kChunks; ++chunk) {
      if (random() % 3 > 0) chunks.push_back(chunk);
    }
    const auto access = random() % 3 > 0 ? ChunkCache::Access::modify : ChunkCache::Access::read;
    const bool failing = random() % 5 == 0;
    faults_.failed_reads = failing ? 1000 : 0;
    try {
      EXPECT_TRUE(std::ranges::is_permutation(sweep(access, chunks), chunks));
    } catch (const RunError&) {
      EXPECT_TRUE(failing);
    }
  }
}

TEST_F(ChunkCacheTest, AFullDiskLosesNothing) {
  sweep(ChunkCache::Access::modify);
  faults_.writable_bytes = 0;
  EXPECT_TRUE(fails_with<RunError>("the disk is full", [&] { sweep(ChunkCache::Access::read); }));
  EXPECT_EQ(sweep(ChunkCache::Access::read, {7, 8, 9}).size(), 3U);
}

}  // namespace
}  // namespace tiercel::testing
