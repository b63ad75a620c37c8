#include "tiercel/checkpoint/state_writer.h"

#include <utility>

#include "tiercel/core/stopwatch.h"

namespace tiercel {

int64_t stored_state_bytes(const std::vector<Parameter>& parameters, const ShardedState& state) {
  int64_t bytes = 0;
  for (ParameterId id = 0; id < std::ssize(parameters); ++id) {
    if (state.shard(id).frozen()) continue;
    for (const StateArray array : kStateArrays) bytes += array_of(state.shard(id), array).bytes();
  }
  return bytes;
}

int64_t checkpoint_overhead_bytes(const ShardedState& state) {
  int64_t blocks = 0;
  for (const Chunk& chunk : state.chunks()) blocks += ceil_div(chunk.bytes, kCheckpointBlockBytes);
  // The buffers, one more for a small file, and the checksums.
  return int64_t{kCheckpointBuffers + 1} * kCheckpointBlockBytes +
         blocks * int64_t{sizeof(uint64_t)};
}

StateWriter::StateWriter(const std::filesystem::path& path,
                         const std::vector<Parameter>& parameters, const ShardedState& state,
                         std::string matmul_choices)
    : parameters_(parameters),
      state_(state),
      matmul_choices_(std::move(matmul_choices)),
      file_(std::in_place, path, stored_state_bytes(parameters, state)) {
  for (ParameterId id = 0; id < std::ssize(parameters); ++id) {
    const Shard& shard = state.shard(id);
    if (!shard.frozen()) unwritten_[shard.weights.chunk] = unwritten_[shard.optimizer.chunk] = id;
  }
  thread_ = std::thread([this] { serve(); });
}

StateWriter::~StateWriter() {
  cancel();
  close();
}

void StateWriter::take(ChunkId chunk, ChunkReader read, Completion done) {
  const std::scoped_lock lock(mutex_);
  handovers_.push_back({chunk, std::move(read), std::move(done)});
  changed_.notify_one();
}

StateFileInfo StateWriter::finish() {
  close();
  if (failure_) std::rethrow_exception(failure_);
  if (!unwritten_.empty()) throw RunError("its step ended before all the state was written");
  return info_;
}

void StateWriter::close() {
  {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    changed_.notify_one();
  }
  if (thread_.joinable()) thread_.join();
}

void StateWriter::serve() {
  while (const std::optional<Handover> handover = next_handover()) {
    attempt([&] { write_chunk(*handover); });
    handover->done(nullptr);
    if (unwritten_.empty()) attempt([&] { write_index(); });
  }
  file_.reset();
}

std::optional<StateWriter::Handover> StateWriter::next_handover() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return closed_ || !handovers_.empty(); });
  if (handovers_.empty()) return std::nullopt;
  Handover handover = std::move(handovers_.front());
  handovers_.pop_front();
  return handover;
}

void StateWriter::attempt(const std::function<void()>& action) {
  if (failure_) return;
  const Stopwatch watch;
  try {
    if (cancelled_) throw RunError("the run is ending");
    action();
  } catch (...) {
    failure_ = std::current_exception();
  }
  busy_seconds_ += watch.seconds();
}

void StateWriter::write_chunk(const Handover& handover) {
  const ParameterId id = unwritten_.at(handover.chunk);
  for (const StateArray array : kStateArrays) {
    const Value value = array_of(state_.shard(id), array);
    if (value.chunk != handover.chunk) continue;
    shards_[id].arrays[static_cast<size_t>(array)] = {value.dtype, file_->bytes()};
    file_->append(Range{0, value.bytes()}.shifted(value.offset_bytes), handover.read);
  }
  unwritten_.erase(handover.chunk);
}

void StateWriter::write_index() {
  info_.data_bytes = file_->bytes();
  info_.choices_bytes = std::ssize(matmul_choices_);
  file_->append(matmul_choices_);
  for (auto [id, stored] : shards_) {
    const Shard& shard = state_.shard(id);
    stored.values = shard.weights.size();
    stored.blocks = blocks_of(parameters_[id], shard, {0, stored.values});
    file_->append(format_stored_shard(stored));
  }
  info_.index_bytes = file_->bytes() - info_.data_bytes - info_.choices_bytes;
  info_.checksum = file_->finish();
}

}  // namespace tiercel
