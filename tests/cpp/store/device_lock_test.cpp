#include "tiercel/store/tier/device_lock.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <thread>
#include <vector>

#include "tiercel/store/lease.h"

namespace tiercel {
namespace {

constexpr double kEndlessPatience = 3600;

class DeviceLockTest : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!DeviceLock::open(device_)) GTEST_SKIP() << "no shared memory";
  }

  const std::string device_ = new_scratch_name();
};

TEST_F(DeviceLockTest, AdmitsOneHolderAtATime) {
  const auto keep_alive = DeviceLock::open(device_);
  std::atomic<int> holders = 0;
  std::vector<std::jthread> users;
  for (int user = 0; user < 4; ++user) {
    users.emplace_back([&] {
      const auto lock = DeviceLock::open(device_, kEndlessPatience);
      for (int turn = 0; turn < 20; ++turn) {
        lock->acquire();
        EXPECT_EQ(++holders, 1);
        std::this_thread::sleep_for(std::chrono::microseconds(100));
        --holders;
        lock->release();
      }
    });
  }
}

TEST_F(DeviceLockTest, ServesAWaiterBeforeTheHolderAgainAndLeavesOtherDevicesFree) {
  const auto holder = DeviceLock::open(device_, kEndlessPatience);
  holder->acquire();
  DeviceLock::open(device_ + "other", kEndlessPatience)->acquire();
  EXPECT_FALSE(holder->should_yield());
  std::atomic<bool> served = false;
  const std::jthread waiter([&] {
    const auto lock = DeviceLock::open(device_, kEndlessPatience);
    lock->acquire();
    served = true;
  });
  while (!holder->should_yield()) std::this_thread::sleep_for(std::chrono::milliseconds(5));
  EXPECT_FALSE(served);
  holder->release();
  holder->acquire();
  EXPECT_TRUE(served);
}

TEST_F(DeviceLockTest, OutlivesAHolderThatIsKilledOrStopped) {
  for (const int signal : {SIGKILL, SIGSTOP}) {
    const auto lock = DeviceLock::open(device_, 0.05);
    const pid_t holder = fork();
    if (holder == 0) {
      lock->acquire();
      _exit(raise(signal));
    }
    int status = 0;
    waitpid(holder, &status, WUNTRACED);
    lock->acquire();
    lock->release();
    // The lost turn is behind them: nobody has to wait it out again.
    const auto next = DeviceLock::open(device_, kEndlessPatience);
    next->acquire();
    EXPECT_TRUE(next->held());
    if (WIFSTOPPED(status) && kill(holder, SIGKILL) == 0) waitpid(holder, nullptr, 0);
  }
}

}  // namespace
}  // namespace tiercel
