#include "replay.h"

#include <future>
#include <vector>

#include "tiercel/core/stopwatch.h"
#include "tiercel/store/tier/open_store.h"

namespace tiercel {

Replay::Replay(const StoreOptions& options, Workload workload)
    : workload_(workload), buffers_(workload.window * workload.chunk_bytes) {
  store_ = open_chunk_store(options, [this](const std::string& name, std::unique_ptr<Path> path) {
    return std::make_unique<testing::FaultyPath>(std::move(path), faults_[name]);
  });
  store_->probe(buffers_.span());
  store_->reserve(workload.chunks * workload.chunk_bytes, workload.chunks);
  pass(/*read_first=*/false);
}

double Replay::step() {
  const Stopwatch stopwatch;
  pass(/*read_first=*/true);
  return 2e-6 * static_cast<double>(workload_.chunks * workload_.chunk_bytes) / stopwatch.seconds();
}

/// Buffers are taken in a fixed order, as a schedule takes them.
void Replay::pass(bool read_first) {
  std::vector<std::future<void>> written;
  for (ChunkId chunk = 0; chunk < workload_.chunks; ++chunk) {
    if (chunk >= workload_.window) written[chunk - workload_.window].wait();
    const std::span<std::byte> buffer = buffers_.span().subspan(
        chunk % workload_.window * workload_.chunk_bytes, workload_.chunk_bytes);
    const auto outcome = std::make_shared<std::promise<void>>();
    written.push_back(outcome->get_future());
    const Completion finish = [outcome](const std::exception_ptr& error) {
      error ? outcome->set_exception(error) : outcome->set_value();
    };
    const Completion write = [this, chunk, buffer, finish](const std::exception_ptr& error) {
      error ? finish(error) : store_->write(chunk, buffer, finish);
    };
    read_first ? store_->read(chunk, buffer, write) : write(nullptr);
  }
  for (std::future<void>& future : written) future.get();
}

}  // namespace tiercel
