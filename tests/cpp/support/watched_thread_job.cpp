#include "support/watched_thread_job.h"

#include <algorithm>
#include <atomic>
#include <list>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "tiercel/comm/transport.h"

namespace tiercel::testing {
namespace {

struct Letter {
  int from_rank = 0;
  int tag = 0;
  std::vector<std::byte> bytes;
};

struct Inbox {
  std::mutex mutex;
  std::list<Letter> letters;
  std::atomic<bool> is_cut_off = false;
};

/// A send copies its message, and so ends at once.
class ThreadTransport final : public Transport {
 public:
  ThreadTransport(std::vector<Inbox>& inboxes, int rank) : inboxes_(inboxes), rank_(rank) {}

  int rank() const override { return rank_; }
  int ranks() const override { return static_cast<int>(inboxes_.size()); }

  Request send(int to_rank, int tag, std::span<const std::byte> bytes) override {
    if (!inboxes_[rank_].is_cut_off) {
      const std::scoped_lock lock(inboxes_[to_rank].mutex);
      inboxes_[to_rank].letters.push_back({rank_, tag, {bytes.begin(), bytes.end()}});
    }
    return next_request_++;
  }

  Request receive(int from_rank, int tag, std::span<std::byte> bytes) override {
    receives_[next_request_] = {from_rank, tag, bytes};
    return next_request_++;
  }

  void poll() override {
    Inbox& inbox = inboxes_[rank_];
    if (inbox.is_cut_off) return;
    const std::scoped_lock lock(inbox.mutex);
    std::erase_if(receives_, [&](const auto& entry) {
      const Receive& wanted = entry.second;
      const auto letter = std::ranges::find_if(inbox.letters, [&](const Letter& one) {
        return one.tag == wanted.tag &&
               (wanted.from_rank == kAnyRank || wanted.from_rank == one.from_rank);
      });
      if (letter == inbox.letters.end()) return false;
      TIERCEL_ASSERT(letter->bytes.size() <= wanted.bytes.size());
      std::ranges::copy(letter->bytes, wanted.bytes.begin());
      inbox.letters.erase(letter);
      return true;
    });
  }

  bool collect(Request request) override { return !receives_.contains(request); }
  void withdraw(Request receive) override { receives_.erase(receive); }
  void abandon() override {}

 private:
  struct Receive {
    int from_rank = 0;
    int tag = 0;
    std::span<std::byte> bytes;
  };

  std::vector<Inbox>& inboxes_;
  int rank_;
  Request next_request_ = 0;
  std::map<Request, Receive> receives_;  ///< In the order of their start.
};

}  // namespace

void run_watched_thread_job(int ranks, const JobOptions& options,
                            const std::function<void(Job&, const FallSilent&)>& rank_main) {
  std::vector<Inbox> inboxes(ranks);
  std::vector<std::jthread> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      const auto job = join_job(std::make_unique<ThreadTransport>(inboxes, rank), options);
      rank_main(*job, [&] { inboxes[rank].is_cut_off = true; });
    });
  }
}

}  // namespace tiercel::testing
