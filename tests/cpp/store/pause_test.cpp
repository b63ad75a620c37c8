#include <atomic>
#include <future>

#include "store/fixtures.h"

namespace tiercel::testing {
namespace {

class StoragePause : public StoreTest {
 protected:
  StoragePause() { timeout_seconds_ = 3600; }

  /// Runs `work`, and calls `mend` once the store has paused.
  void pause_during(const std::function<void()>& work, const std::function<void()>& mend) {
    std::future<void> working = std::async(std::launch::async, work);
    EXPECT_TRUE(comes_true([&] { return store_->is_paused(); }));
    mend();
    working.get();
    EXPECT_FALSE(store_->is_paused());
  }
};

TEST_F(StoragePause, OutlastsAFullDisk) {
  open({folder("a,size=8MiB")});
  faults(folder("a")).writable_bytes = 3 * kMiB;
  // The chunk fills the path, so no failed piece may keep its place.
  pause_during([&] { put(0, 8 * kMiB, 1); },
               [&] { faults(folder("a")).writable_bytes = INT64_MAX; });
  EXPECT_TRUE(holds(0, 8 * kMiB, 1));
  EXPECT_EQ(warnings_with(folder("a: the disk is full). The run pauses")), 1);
  EXPECT_EQ(warnings_with("the run goes on"), 1);
  EXPECT_FALSE(store_->paths()[0].dropped);
}

TEST_F(StoragePause, WaitsForTheLargePathWhenTheSmallOneIsFull) {
  open({folder("a"), folder("b,size=1MiB")});
  faults(folder("a")).writable_bytes = 0;
  pause_during([&] { put(0, 4 * kMiB, 1); },
               [&] { faults(folder("a")).writable_bytes = INT64_MAX; });
  EXPECT_TRUE(holds(0, 4 * kMiB, 1));
}

TEST_F(StoragePause, OutlastsAPathThatIsAway) {
  open({folder("a"), folder("b")});
  put(0, 6 * kMiB, 1);
  faults(folder("b")).failed_reads = INT32_MAX;
  pause_during([&] { EXPECT_TRUE(holds(0, 6 * kMiB, 1)); },
               [&] { faults(folder("b")).failed_reads = 0; });
  EXPECT_EQ(warnings_with(folder("b: the disk does not answer. The run pauses")), 1);
}

TEST_F(StoragePause, KeepsEveryChunkThroughOutagesThatComeAndGo) {
  open({folder("a,size=13MiB"), folder("b,rate=2GB/s,size=11MiB")});
  std::atomic<bool> is_over = false;
  std::thread weather([&, &a = faults(folder("a")), &b = faults(folder("b"))] {
    for (int turn = 0; !is_over; ++turn) {
      Faults& struck = turn % 3 == 0 ? a : b;
      const bool fails = turn % 5 < 2;
      struck.writable_bytes = fails ? kMiB : INT64_MAX;
      struck.failed_reads = fails ? 20 : 0;
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  });
  EXPECT_NO_THROW(exercise(7, 12, 2 * kMiB));
  is_over = true;
  weather.join();
}

TEST_F(StoragePause, EndsAtTheTimeOutAndGivesOnlyANewOutageNewTime) {
  timeout_seconds_ = 0.05;
  open({folder("a")});
  put(0, kMiB, 1);
  const auto times_out = [&] {
    return fails_with<RunError>("not answer. That lasted for all of --storage-timeout",
                                [&] { holds(0, kMiB, 1); });
  };
  faults(folder("a")).failed_reads = INT32_MAX;
  EXPECT_TRUE(times_out());
  EXPECT_TRUE(times_out());
  EXPECT_EQ(warnings_with("The run pauses"), 1);
  faults(folder("a")).failed_reads = 0;
  EXPECT_TRUE(holds(0, kMiB, 1));
  faults(folder("a")).failed_reads = INT32_MAX;
  EXPECT_TRUE(times_out());
  EXPECT_EQ(warnings_with("The run pauses"), 2);
}

TEST_F(StoragePause, IsCancelled) {
  open({folder("a")});
  put(0, kMiB, 1);
  faults(folder("a")).writable_bytes = 0;
  faults(folder("a")).failed_reads = INT32_MAX;
  const auto cancel = [&] { store_->cancel(); };
  pause_during([&] { EXPECT_THROW(put(1, kMiB, 2), RunError); }, cancel);
  pause_during([&] { EXPECT_THROW(holds(0, kMiB, 1), RunError); }, cancel);
  faults(folder("a")).writable_bytes = INT64_MAX;
  faults(folder("a")).failed_reads = 0;
  put(1, kMiB, 2);
  EXPECT_TRUE(holds(0, kMiB, 1));
}

TEST_F(StoragePause, IsNotForWhatWaitingCannotMend) {
  open({folder("a,size=2MiB")});
  put(0, kMiB, 1);
  EXPECT_TRUE(fails_with<RunError>("Raise size=", [&] { put(1, 2 * kMiB, 2); }));
  faults(folder("a")).corrupted_reads = 3;
  EXPECT_TRUE(fails_with<RunError>("checksum", [&] { holds(0, kMiB, 1); }));
  std::filesystem::resize_file(chunks_file("a"), 0);
  EXPECT_TRUE(fails_with<RunError>("cut short", [&] { holds(0, kMiB, 1); }));
  EXPECT_TRUE(warnings_.empty());
}

TEST_F(StoragePause, GivesADroppedPathItsShareBack) {
  timeout_seconds_ = 1;
  open({folder("a"), folder("b")});
  faults(folder("a")).writable_bytes = 0;
  put(0, kMiB, 1);
  EXPECT_TRUE(store_->paths()[0].dropped);
  faults(folder("a")).writable_bytes = INT64_MAX;
  EXPECT_TRUE(
      comes_true([&] { return store_->paths()[0].bytes_written > 0; }, [&] { put(1, kMiB, 2); }));
  EXPECT_EQ(store_->paths()[0].share, 0.5);
  EXPECT_TRUE(holds(1, kMiB, 2));
  EXPECT_EQ(warnings_with(folder("a works again")), 1);
  EXPECT_EQ(warnings_with("pauses"), 0);
}

}  // namespace
}  // namespace tiercel::testing
