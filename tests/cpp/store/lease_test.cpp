#include "tiercel/store/lease.h"

#include <fstream>
#include <optional>

#include "store/fixtures.h"

namespace tiercel::testing {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kLongAgo = 10 * kLeaseSeconds;

class Lease : public StoreTest {
 protected:
  /// Makes what a run with this lease would have left.
  fs::path plant(const std::string& lease, int64_t age_seconds,
                 const std::string& name = new_scratch_name()) {
    fs::path scratch = root_.path() / "a" / name;
    fs::create_directories(scratch);
    std::ofstream(scratch / "chunks") << "bytes";
    std::ofstream(scratch / kLeaseName) << lease;
    fs::last_write_time(scratch / kLeaseName,
                        fs::last_write_time(scratch) - std::chrono::seconds(age_seconds));
    return scratch;
  }
};

TEST_F(Lease, OfADeadProcessOrPastItsTermLosesItsScratch) {
  std::string reused_id = own_lease();
  reused_id.insert(reused_id.find("started ") + 8, "1");
  const std::vector<fs::path> scratches = {plant(lease_of_ended_process(), 0), plant(reused_id, 0),
                                           plant(kLeaseOfAnotherHost, kLongAgo),
                                           plant("", kLongAgo)};
  open({folder("a")});
  for (const fs::path& scratch : scratches) EXPECT_FALSE(fs::exists(scratch)) << scratch;
}

TEST_F(Lease, ThatMayBeAliveOrIsNotOursKeepsItsScratch) {
  const fs::path linked = plant(lease_of_ended_process(), kLongAgo, "tiercel-scratch-backup");
  fs::create_directory_symlink(linked, root_.path() / "a" / new_scratch_name());
  const std::vector<fs::path> scratches = {linked,
                                           plant(own_lease(), kLongAgo),
                                           plant(kLeaseOfAnotherHost, 60),
                                           plant(kLeaseOfAnotherHost, -kLongAgo),
                                           plant("", 0),
                                           plant("tiercel-lease 2\n", kLongAgo),
                                           plant("tiercel-lease 1\nhost x\npid\n", kLongAgo)};
  open({folder("a")});
  for (const fs::path& scratch : scratches) EXPECT_TRUE(fs::exists(scratch / "chunks")) << scratch;
}

TEST_F(Lease, OfARunThatIsSuspendedOnAnotherHostLastsForDays) {
  std::string lease = own_lease();
  lease.insert(lease.find("host ") + 5, "another-");
  const fs::path suspended = plant(lease, 6 * 24 * 3600);
  const fs::path lost = plant(lease, 8 * 24 * 3600);
  open({folder("a")});
  EXPECT_TRUE(fs::exists(suspended / "chunks"));
  EXPECT_FALSE(fs::exists(lost));
  EXPECT_EQ(warnings_with(suspended.filename().string() + ". It is kept for 7 days"), 1);
}

TEST_F(Lease, OnTheHostsOwnDiskEndsWithItsLock) {
  open({folder("a")});
  const fs::path held = scratch_folders(folder("a")).at(0);
  std::string lease;
  std::getline(std::ifstream(held / kLeaseName), lease, '\0');
  if (!lease.ends_with("locked\n")) GTEST_SKIP() << "the temporary folder is on a shared disk";
  // As another container, or the host after a reboot, sees it.
  lease.insert(lease.find("host ") + 5, "another-");
  std::ofstream(held / kLeaseName) << lease;
  const fs::path released = plant(lease, 0);
  const std::unique_ptr<ChunkStore> holder = std::move(store_);
  open({folder("a")});
  EXPECT_TRUE(fs::exists(held / "chunks"));
  EXPECT_FALSE(fs::exists(released));
}

TEST_F(Lease, CoversOnlyTheFilesThatARunMakes) {
  const fs::path scratch = plant(lease_of_ended_process(), 0);
  std::ofstream(scratch / "notes") << "mine";
  open({folder("a")});
  EXPECT_FALSE(fs::exists(scratch / "chunks"));
  EXPECT_TRUE(fs::exists(scratch / "notes"));
}

TEST_F(Lease, KeepsRunsOnOnePathApart) {
  open({folder("a")});
  put(0, kMiB, 1);
  std::unique_ptr<ChunkStore> first = std::move(store_);
  open({folder("a")});
  put(0, kMiB, 2);
  EXPECT_TRUE(holds(0, kMiB, 2));
  store_ = std::move(first);
  EXPECT_TRUE(holds(0, kMiB, 1));
}

TEST_F(Lease, IsRenewedAgainAfterAFailure) {
  std::atomic<int> renewals = 0;
  std::optional<LeaseRenewal> renewal;
  await([&](const Completion& done) {
    renewal.emplace(
        [&, done] {
          if (++renewals == 2) done(nullptr);
          throw RunError("out of reach");
        },
        0.001);
  });
  EXPECT_GE(renewals, 2);
}

}  // namespace
}  // namespace tiercel::testing
