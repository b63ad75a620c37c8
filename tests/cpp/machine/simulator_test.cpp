#include "tiercel/machine/simulator.h"

#include <gtest/gtest.h>

namespace tiercel {
namespace {

/// Schedules written by hand, on a machine whose rates make the sums easy.
class Simulator : public ::testing::Test {
 protected:
  Simulator() {
    program_->compute(
        {"work", 1e9}, [](Backend& /*backend*/, Tensor /*none*/) {}, in({}));
    const Value gigabyte = program_->temporary(DType::u8, 1, 1'000'000'000);
    program_->all_gather("gather", Axis::z, gigabyte);
    program_->all_reduce("sum", Axis::d, gigabyte);
  }

  /// Each takes a second by itself, once `count` entries of `other` have finished.
  void add(Queue queue, Queue other = Queue::host, int32_t count = 0) {
    Entry entry{.bytes = 1'000'000'000};
    for (const Operation& operation : program_->operations()) {
      if (operation.queue == queue) entry.operation = &operation;
    }
    entry.after[index_of(other)] = count;
    schedule_.queues[index_of(queue)].push_back(entry);
  }
  Simulation play() const { return simulate(schedule_, machine_); }

  std::shared_ptr<Program> program_ = std::make_shared<Program>(
      Lifetime::repeating, Grid{{1, 1, 2, 2}}, false, std::vector<Chunk>());
  Schedule schedule_{program_};
  Machine machine_{.host = {1e9}, .network = {.ranks_per_host = 4}};
};

TEST_F(Simulator, HidesATransferThatNothingWaitsFor) {
  add(Queue::read);
  add(Queue::read);
  add(Queue::host, Queue::read, 1);
  add(Queue::host);
  add(Queue::host, Queue::read, 2);
  const Simulation result = play();
  EXPECT_NEAR(result.seconds, 4, 1e-3);
  EXPECT_NEAR(result.storage_seconds(), 2, 1e-3);
  EXPECT_NEAR(result.critical_seconds[static_cast<size_t>(Resource::storage)], 1, 1e-3);
  EXPECT_EQ(result.bottleneck(), Resource::cpu);
}

TEST_F(Simulator, ReadsAndWritesShareTheMixedRate) {
  add(Queue::read);
  add(Queue::write);
  EXPECT_NEAR(play().seconds, 2, 1e-3);
  EXPECT_EQ(play().bottleneck(), Resource::storage);
  machine_.storage.rates.mixed_bytes_per_second = 1.6e9;
  EXPECT_NEAR(play().seconds, 1.25, 1e-3);
}

TEST_F(Simulator, TransfersTakeFromTheCores) {
  add(Queue::read);
  add(Queue::host);
  machine_.storage.host_seconds_per_byte = 3e-10;
  EXPECT_NEAR(play().seconds, 1.3, 1e-3);
}

TEST_F(Simulator, AxesThatCrossHostsShareTheNetwork) {
  add(Queue::z);
  add(Queue::d);
  EXPECT_NEAR(play().seconds, 1, 1e-3);
  machine_.network.ranks_per_host = 1;
  EXPECT_NEAR(play().seconds, 2, 1e-3);
  EXPECT_EQ(play().bottleneck(), Resource::network);
}

TEST_F(Simulator, ATimedOperationTakesItsTime) {
  add(Queue::host);
  machine_.host.slowness["work"] = 2;
  EXPECT_NEAR(play().seconds, 2, 1e-3);
  machine_.host.timed_seconds[signature_of(program_->operations().front())] = 5;
  EXPECT_NEAR(play().seconds, 5, 1e-3);
}

}  // namespace
}  // namespace tiercel
