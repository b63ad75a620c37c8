#include "store/fixtures.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <future>
#include <random>

#include "tiercel/core/hash.h"
#include "tiercel/core/stopwatch.h"
#include "tiercel/store/lease.h"
#include "tiercel/store/tier/open_store.h"

namespace tiercel::testing {
namespace {

std::future<void> launch(const std::function<void(Completion)>& start) {
  const auto ended = std::make_shared<std::promise<void>>();
  std::future<void> future = ended->get_future();
  start([ended](const std::exception_ptr& error) {
    error ? ended->set_exception(error) : ended->set_value();
  });
  return future;
}

bool same_bytes(const Pages& left, const Pages& right) {
  return std::memcmp(left.data(), right.data(), left.size()) == 0;
}

}  // namespace

Pages noise(int64_t bytes, uint64_t seed) {
  Pages pages(bytes);
  const uint64_t first = mix_bits(seed);
  for (int64_t at = 0; at < bytes; at += sizeof first) {
    const uint64_t word = mix_bits(first + at);
    std::memcpy(pages.data() + at, &word, sizeof word);
  }
  return pages;
}

void await(const std::function<void(Completion)>& start) { launch(start).get(); }

bool comes_true(const std::function<bool()>& condition, const std::function<void()>& step) {
  for (const Stopwatch clock; !condition(); step()) {
    if (clock.seconds() > 60) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

std::vector<std::filesystem::path> scratch_folders(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> found;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (is_scratch_name(entry.path().filename().native())) found.push_back(entry.path());
  }
  return found;
}

std::string lease_of_ended_process() {
  const pid_t child = fork();
  if (child == 0) _exit(0);
  waitpid(child, nullptr, 0);
  std::string lease = own_lease();
  const std::string own_line = fmt::format("\npid {}\n", getpid());
  return lease.replace(lease.find(own_line), own_line.size(), fmt::format("\npid {}\n", child));
}

ScopedVariables::ScopedVariables(const Values& values) {
  for (const auto& [name, value] : values) {
    const char* const before = std::getenv(name.c_str());
    before_[name] = before == nullptr ? std::nullopt : std::optional<std::string>(before);
    setenv(name.c_str(), value.c_str(), 1);
  }
}

ScopedVariables::~ScopedVariables() {
  for (const auto& [name, value] : before_) {
    value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
  }
}

void StoreTest::open(std::vector<std::string> paths, int host_ranks) {
  store_.reset();
  const Warn warn = [this](const std::string& warning) {
    const std::lock_guard lock(warnings_mutex_);
    // Some systems keep their temporary folder in RAM.
    if (warning.find("tmpfs") == std::string::npos) warnings_.push_back(warning);
  };
  store_ = open_chunk_store({.paths = std::move(paths),
                             .host_ranks = host_ranks,
                             .warn = warn,
                             .timeout_seconds = timeout_seconds_},
                            [this](const std::string& name, std::unique_ptr<Path> path) {
                              return std::make_unique<FaultyPath>(std::move(path), faults(name));
                            });
}

std::filesystem::path StoreTest::chunks_file(const std::string& name) const {
  return scratch_folders(folder(name)).at(0) / "chunks";
}

int StoreTest::warnings_with(const std::string& fragment) {
  const std::lock_guard lock(warnings_mutex_);
  return static_cast<int>(std::ranges::count_if(warnings_, [&](const std::string& warning) {
    return warning.find(fragment) != std::string::npos;
  }));
}

void StoreTest::put(ChunkId chunk, int64_t bytes, uint64_t seed) {
  const Pages content = noise(bytes, seed);
  await([&](Completion done) { store_->write(chunk, content.span(), std::move(done)); });
}

bool StoreTest::holds(ChunkId chunk, int64_t bytes, uint64_t seed) {
  const Pages content(bytes);
  await([&](Completion done) { store_->read(chunk, content.span(), std::move(done)); });
  return same_bytes(content, noise(bytes, seed));
}

void StoreTest::exercise(uint64_t seed, int rounds, int64_t largest_bytes) {
  constexpr int kChunks = 8;
  std::mt19937_64 random(seed);
  std::vector<Pages> expected(kChunks);
  for (int round = 0; round < rounds; ++round) {
    std::vector<Pages> read_back(kChunks);
    std::vector<std::future<void>> transfers;
    for (ChunkId chunk = 0; chunk < kChunks; ++chunk) {
      if (expected[chunk].size() > 0 && (random() % 2 == 0 || round == rounds - 1)) {
        read_back[chunk] = Pages(expected[chunk].size());
        transfers.push_back(
            launch([&](auto done) { store_->read(chunk, read_back[chunk].span(), done); }));
      } else if (random() % 8 == 0) {
        store_->discard(chunk);
        expected[chunk] = {};
      } else {
        const uint64_t most_pages = random() % 4 == 0 ? 4 : largest_bytes / kPageBytes;
        const auto pages = static_cast<int64_t>(1 + random() % most_pages);
        expected[chunk] = noise(pages * kPageBytes, random());
        transfers.push_back(
            launch([&](auto done) { store_->write(chunk, expected[chunk].span(), done); }));
      }
    }
    for (const auto& transfer : transfers) transfer.wait();
    for (auto& transfer : transfers) transfer.get();
    for (ChunkId chunk = 0; chunk < kChunks; ++chunk) {
      ASSERT_TRUE(read_back[chunk].size() == 0 || same_bytes(read_back[chunk], expected[chunk]))
          << "seed " << seed << ", round " << round << ", chunk " << chunk;
    }
  }
}

}  // namespace tiercel::testing
