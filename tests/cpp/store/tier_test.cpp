#include <algorithm>
#include <array>
#include <atomic>

#include "store/fixtures.h"

namespace tiercel::testing {
namespace {

using Tier = StoreTest;

TEST_F(Tier, ReturnsWhatWasWrittenOnAnySetOfPaths) {
  const std::vector<std::vector<std::string>> sets = {
      {folder("a")},
      {folder("a"), folder("b")},
      {folder("a,rate=2GB/s"), folder("b,rate=500MB/s,size=3MiB"), folder("c")},
      {folder("a,size=13MiB"), folder("b,size=11MiB")}};  // Just room for the largest chunks.
  for (size_t seed = 0; seed < sets.size(); ++seed) {
    open(sets[seed]);
    exercise(seed, 12, 3 * kMiB);
  }
  EXPECT_TRUE(warnings_.empty());
}

TEST_F(Tier, SpreadsEvenOneChunkByTheRates) {
  open({folder("a,rate=20MB/s"), folder("b,rate=10MB/s")});
  put(0, 6 * kMiB, 1);
  EXPECT_TRUE(holds(0, 6 * kMiB, 1));
  const std::vector<PathStatus> paths = store_->paths();
  EXPECT_EQ(paths[0].name, folder("a"));
  EXPECT_EQ(paths[0].bytes_written, 4 * kMiB);
  EXPECT_EQ(paths[1].bytes_written, 2 * kMiB);
  EXPECT_EQ(paths[1].bytes_read, 2 * kMiB);
}

TEST_F(Tier, ReadsOnlyTheWantedPartsOfADividedChunk) {
  constexpr int64_t kParts = 8;
  // Of several pieces, of whole pages, sharing pages with their neighbours, and within a page.
  for (const int64_t part_bytes :
       {5 * kMiB / 2, 3 * kPageBytes, 5 * kPageBytes / 2, int64_t{1536}}) {
    open({folder("a"), folder("b")});
    store_->divide(0, part_bytes);
    put(0, kParts * part_bytes, 1);
    const std::array wanted{Range{1, 2}.scaled(part_bytes), Range{6, 8}.scaled(part_bytes)};
    const Pages written = noise(kParts * part_bytes, 1);
    const Pages found(written.size());
    await([&](Completion done) { store_->read_runs(0, found.span(), wanted, std::move(done)); });
    int64_t pages = 0;
    for (const Range run : wanted) {
      EXPECT_TRUE(std::ranges::equal(found.span().subspan(run.begin, run.size()),
                                     written.span().subspan(run.begin, run.size())));
      pages += ceil_div(run.end, kPageBytes) - run.begin / kPageBytes;
    }
    EXPECT_EQ(store_->paths()[0].bytes_read + store_->paths()[1].bytes_read, pages * kPageBytes);
    EXPECT_TRUE(holds(0, written.size(), 1));
  }
}

TEST_F(Tier, SharesOutSmallChunksToo) {
  open({folder("a,rate=2MB/s"), folder("b,rate=1MB/s")});
  for (ChunkId chunk = 0; chunk < 6; ++chunk) put(chunk, 16 * kPageBytes, chunk);
  EXPECT_EQ(store_->paths()[0].bytes_written, 64 * kPageBytes);
  EXPECT_EQ(store_->paths()[1].bytes_written, 32 * kPageBytes);
}

TEST_F(Tier, MovesWritesAwayFromAPathThatSlows) {
  open({folder("a,rate=40MB/s"), folder("b,rate=20MB/s")});
  const double share_before = store_->paths()[0].share;
  faults(folder("a")).bytes_per_second = 2e6;
  for (int step = 0; step < 3; ++step) put(0, kMiB, step);
  EXPECT_LT(store_->paths()[0].share, share_before);
  EXPECT_TRUE(holds(0, kMiB, 2));
}

TEST_F(Tier, CountsFoldersOnOneDeviceAsOne) {
  open({folder("a")});
  const PathStatus alone = store_->paths()[0];
  open({folder("a"), folder("b")});
  for (const PathStatus& path : store_->paths()) {
    EXPECT_EQ(path.read_bytes_per_second, alone.read_bytes_per_second / 2);
    EXPECT_LT(path.capacity_bytes, alone.capacity_bytes * 0.75);
  }
}

TEST_F(Tier, DividesRateAndSizeAmongTheRanksOfAHost) {
  open({folder("a,rate=100MB/s,size=8MiB")}, 4);
  EXPECT_EQ(store_->paths()[0].write_bytes_per_second, 25e6);
  EXPECT_EQ(store_->paths()[0].capacity_bytes, 2 * kMiB);
}

TEST_F(Tier, RefusesToReserveMoreThanThePathsHold) {
  open({folder("a,size=4MiB"), folder("b,size=2MiB")});
  store_->reserve(6 * kMiB, 3);
  EXPECT_NEAR(store_->paths()[0].share, 2.0 / 3, 1e-9);
  EXPECT_TRUE(fails_with<UserError>(folder("b: 2.00 MiB"), [&] { store_->reserve(7 * kMiB, 3); }));
}

TEST_F(Tier, KeepsWithinSizeAndUsesDiscardedRoom) {
  open({folder("a,size=4MiB")});
  put(0, 3 * kMiB, 1);
  EXPECT_TRUE(fails_with<RunError>("no offload path", [&] { put(1, 2 * kMiB, 2); }));
  store_->discard(0);
  put(1, 4 * kMiB, 3);
  EXPECT_EQ(std::filesystem::file_size(chunks_file("a")), 4 * kMiB);
  EXPECT_TRUE(fails_with<RunError>("holds 0 bytes", [&] { holds(0, 3 * kMiB, 1); }));
}

TEST_F(Tier, ProbesWithoutCountingOrKeepingAnything) {
  open({folder("a"), folder("b,rate=1KB/s"), folder("c,rate=1GB/s")});
  faults(folder("c")).bytes_per_second = 10e6;
  store_->probe(Pages(8 * kMiB).span());
  const std::vector<PathStatus> paths = store_->paths();
  EXPECT_EQ(paths[0].bytes_read + paths[0].bytes_written, 0);
  EXPECT_EQ(paths[1].read_bytes_per_second, 1e3);
  EXPECT_LE(paths[2].read_bytes_per_second, 10e6);
  EXPECT_EQ(std::filesystem::file_size(chunks_file("a")), 0);
}

TEST_F(Tier, DropsAFullPathWithOneWarningAndStillReadsIt) {
  open({folder("a"), folder("b")});
  faults(folder("a")).writable_bytes = 3 * kMiB;
  put(100, 4 * kMiB, 1);
  exercise(1, 4, 3 * kMiB);
  EXPECT_TRUE(holds(100, 4 * kMiB, 1));
  ASSERT_EQ(warnings_.size(), 1);
  EXPECT_NE(warnings_[0].find(folder("a is dropped: the disk is full")), std::string::npos);
  const std::vector<PathStatus> paths = store_->paths();
  EXPECT_TRUE(paths[0].dropped);
  EXPECT_GE(paths[0].bytes_read, 2 * kMiB);
  EXPECT_EQ(paths[1].share, 1);
}

TEST_F(Tier, FailsTheWriteWhenTheLastPathFills) {
  open({folder("a")});
  faults(folder("a")).writable_bytes = 3 * kMiB;
  EXPECT_TRUE(fails_with<RunError>(folder("a: the disk is full"), [&] { put(0, 5 * kMiB, 1); }));
}

TEST_F(Tier, ReadsAgainAfterAPassingFault) {
  open({folder("a")});
  put(0, kMiB, 1);
  faults(folder("a")).failed_reads = 1;
  faults(folder("a")).corrupted_reads = 1;
  EXPECT_TRUE(holds(0, kMiB, 1));
  EXPECT_EQ(faults(folder("a")).corrupted_reads, 0);
}

TEST_F(Tier, NamesThePathThatKeepsReturningWrongBytes) {
  open({folder("a"), folder("b")});
  put(0, 4 * kMiB, 1);
  faults(folder("b")).corrupted_reads = 100;
  EXPECT_TRUE(fails_with<RunError>(folder("b: its checksum"), [&] { holds(0, 4 * kMiB, 1); }));
}

TEST_F(Tier, NeverReturnsAnOlderVersion) {
  open({folder("a")});
  put(0, kMiB, 1);
  faults(folder("a")).lost_writes = 1;
  put(0, kMiB, 2);
  EXPECT_TRUE(fails_with<RunError>("checksum", [&] { holds(0, kMiB, 2); }));
}

TEST_F(Tier, LetsACompletionUseTheStore) {
  open({folder("a")});
  const Pages content = noise(kMiB, 1);
  await([&](const Completion& done) {
    store_->write(0, content.span(), [&, done](const std::exception_ptr&) {
      store_->discard(0);
      store_->write(1, content.span(), done);
    });
  });
  EXPECT_TRUE(holds(1, kMiB, 1));
}

TEST_F(Tier, CancelsTransfersThatWouldTakeHours) {
  open({folder("a,rate=1KB/s")});
  const Pages content = noise(8 * kMiB, 1);
  std::atomic<int> failures = 0;
  for (ChunkId chunk = 0; chunk < 20; ++chunk) {
    store_->write(chunk, content.span(), [&](auto error) { failures += error != nullptr; });
  }
  store_->cancel();
  EXPECT_EQ(failures, 20);
  EXPECT_FALSE(store_->paths()[0].dropped);
}

}  // namespace
}  // namespace tiercel::testing
