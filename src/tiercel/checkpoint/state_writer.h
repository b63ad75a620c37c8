#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "tiercel/checkpoint/state_file.h"
#include "tiercel/checkpoint/state_index.h"

namespace tiercel {

/// What a rank's state takes in a checkpoint, without the index.
int64_t stored_state_bytes(const std::vector<Parameter>& parameters, const ShardedState& state);
/// The most that writing or reading a checkpoint adds to a rank's resident memory.
int64_t checkpoint_overhead_bytes(const ShardedState& state);

/// Writes one rank's state file on a thread of its own, in the order in which a schedule hands the
/// chunks over. A file that cannot be written never fails the schedule: `finish` tells of it.
class StateWriter final : public StateSink {
 public:
  /// Throws if the file cannot be made, or the disk has no room for it.
  StateWriter(const std::filesystem::path& path, const std::vector<Parameter>& parameters,
              const ShardedState& state, std::string matmul_choices);
  ~StateWriter() override;

  void take(ChunkId chunk, ChunkReader read, Completion done) override;
  void cancel() override { cancelled_ = true; }

  /// After the schedule has run: waits until the file is synced, or throws why it is not.
  StateFileInfo finish();
  /// After `finish`: how long the writing took, without the waits for chunks.
  double busy_seconds() const { return busy_seconds_; }

 private:
  struct Handover {
    ChunkId chunk = 0;
    ChunkReader read;
    Completion done;
  };

  void serve();
  std::optional<Handover> next_handover();
  void close();
  /// Does nothing after the first failure.
  void attempt(const std::function<void()>& action);
  void write_chunk(const Handover& handover);
  void write_index();

  const std::vector<Parameter>& parameters_;
  const ShardedState& state_;
  std::string matmul_choices_;

  std::map<ChunkId, ParameterId> unwritten_;
  std::map<ParameterId, StoredShard> shards_;
  std::optional<StateFileWriter> file_;
  StateFileInfo info_;
  std::exception_ptr failure_;
  double busy_seconds_ = 0;

  std::atomic<bool> cancelled_ = false;
  std::mutex mutex_;  ///< Guards the next three.
  std::condition_variable changed_;
  std::deque<Handover> handovers_;
  bool closed_ = false;
  std::thread thread_;
};

}  // namespace tiercel
