#include "tiercel/optim/offloaded/chunk_cache.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "tiercel/core/interruption.h"

namespace tiercel {
namespace {

/// The store may wait for an hour for a path that is away.
void await_transfer(std::future<void>& transfer) {
  while (transfer.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready) {
    check_interruption();
  }
  transfer.get();
}

}  // namespace

ChunkCache::ChunkCache(int64_t most_frames, int64_t frame_bytes, OpenStore open)
    : most_frames_(most_frames), frame_bytes_(frame_bytes), open_(std::move(open)) {
  TIERCEL_ASSERT(most_frames >= 1 && frame_bytes % kPageBytes == 0);
}

ChunkStore& ChunkCache::store() {
  if (!store_) store_ = open_();
  return *store_;
}

std::vector<PathStatus> ChunkCache::paths() const {
  return store_ ? store_->paths() : std::vector<PathStatus>();
}

void ChunkCache::reserve(std::vector<int64_t> sizes) {
  const int64_t chunks = std::ssize(sizes);
  if (chunks > most_frames_) {
    store().reserve(std::reduce(sizes.begin(), sizes.end()), chunks);
  }
  while (std::ssize(frames_) < std::min(chunks, most_frames_)) {
    frames_.push_back({.memory = Pages(frame_bytes_)});
  }
  stored_bytes_.resize(std::max(stored_bytes_.size(), sizes.size()));
  sizes_ = std::move(sizes);
}

void ChunkCache::forget() {
  for (Frame& frame : frames_) {
    frame.chunk.reset();
    frame.dirty = false;
  }
  for (ChunkId chunk = 0; store_ && chunk < std::ssize(stored_bytes_); ++chunk) {
    store_->discard(chunk);
  }
  stored_bytes_.assign(sizes_.size(), 0);
}

void ChunkCache::sweep(std::vector<ChunkId> chunks, Access access, const Visit& visit) {
  std::vector<Frame*> frame_of(sizes_.size());
  std::vector<Frame*> spare;  // The empty ones first, which cost no write.
  for (Frame& frame : frames_) {
    if (frame.chunk) {
      frame_of[*frame.chunk] = &frame;
    } else {
      spare.push_back(&frame);
    }
  }
  if (std::exchange(descending_, !descending_)) std::ranges::reverse(chunks);
  std::deque<Frame*> ahead;
  std::deque<ChunkId> missing;
  for (const ChunkId chunk : chunks) {
    if (Frame* const frame = std::exchange(frame_of.at(chunk), nullptr)) {
      ahead.push_back(frame);
    } else {
      missing.push_back(chunk);
    }
  }
  for (Frame* const unwanted : frame_of) {
    if (unwanted != nullptr) spare.push_back(unwanted);
  }

  const auto reuse = [&](Frame& frame) {
    if (missing.empty()) return;
    replace(frame, missing.front());
    missing.pop_front();
    ahead.push_back(&frame);
  };
  try {
    for (Frame* const frame : spare) reuse(*frame);
    while (!ahead.empty()) {
      Frame& frame = *ahead.front();
      ahead.pop_front();
      if (frame.ready.valid()) await_transfer(frame.ready);
      frame.dirty = frame.dirty || access == Access::modify;
      visit(*frame.chunk, frame.memory.data());
      reuse(frame);
    }
  } catch (...) {
    abandon_transfers();
    throw;
  }
}

void ChunkCache::replace(Frame& frame, ChunkId chunk) {
  const auto promise = std::make_shared<std::promise<void>>();
  frame.ready = promise->get_future();
  const Completion done = [promise](const std::exception_ptr& error) {
    error ? promise->set_exception(error) : promise->set_value();
  };
  if (!frame.dirty) return fill(frame, chunk, done);

  const ChunkId leaving = *frame.chunk;
  store().write(leaving, frame.memory.span().first(sizes_[leaving]),
                [this, &frame, leaving, chunk, done](const std::exception_ptr& error) {
                  if (error) return done(error);
                  stored_bytes_[leaving] = sizes_[leaving];
                  frame.dirty = false;
                  fill(frame, chunk, done);
                });
}

void ChunkCache::fill(Frame& frame, ChunkId chunk, const Completion& done) {
  frame.chunk.reset();
  const auto filled = [&frame, chunk, done](const std::exception_ptr& error) {
    if (!error) frame.chunk = chunk;
    done(error);
  };
  if (stored_bytes_[chunk] == 0) return filled(nullptr);
  store_->read(chunk, frame.memory.span().first(stored_bytes_[chunk]), filled);
}

void ChunkCache::abandon_transfers() {
  if (store_) store_->cancel();
  for (Frame& frame : frames_) frame.ready = {};
}

}  // namespace tiercel
