#include <mpi.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "tiercel/comm/transport.h"

namespace tiercel {
namespace {

// MPI belongs to the whole process, and so does what is known about it.
std::atomic<bool> abandoned = false;
std::atomic<double> exit_limit_seconds = 0;

constexpr double kAbortSeconds = 10;

void check(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw std::runtime_error(std::string(call) + " failed: " + text.data());
}

/// Neither MPI_Finalize nor MPI_Abort can be interrupted.
void end_process_after(double seconds, int exit_status, const char* message) {
  std::thread([=] {
    std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
    (void)std::fputs(message, stderr);
    _exit(exit_status);
  }).detach();
}

/// The thread that starts MPI, and that must therefore end it. It is never destroyed.
class MpiThread {
 public:
  MpiThread() {
    // A poll that yields would give a whole time slice to the thread that computes.
    setenv("OMPI_MCA_mpi_yield_when_idle", "0", 0);
    // Under another library's launcher, come up alone without starting a daemon.
    setenv("OMPI_MCA_ess_singleton_isolated", "1", 0);
    on_exit([](int status, void* self) { static_cast<MpiThread*>(self)->leave(status); }, this);
    thread_ = std::thread([this] {
      int provided = 0;
      status_ = MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
      has_started_ = true;
      finalizing_.get_future().wait();
      MPI_Finalize();
    });
  }

  bool has_started() const {
    if (!has_started_) return false;
    check(status_, "MPI_Init_thread");
    return true;
  }

 private:
  /// MPI_Finalize waits for every rank, so only a process that ends well may call it.
  void leave(int exit_status) {
    if (getpid() != process_) return;
    (void)std::fflush(nullptr);
    const int failure = exit_status == 0 ? 1 : exit_status;
    if (!has_started_) _exit(failure);  // The library must not be unloaded under the thread.
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized != 0 || status_ != MPI_SUCCESS) return;
    if (abandoned) {
      end_process_after(kAbortSeconds, failure, "");
      MPI_Abort(MPI_COMM_WORLD, failure);
    } else if (exit_status == 0) {
      if (exit_limit_seconds > 0) {
        end_process_after(exit_limit_seconds, failure,
                          "error: the work is done, but this rank timed out waiting for the others "
                          "to exit (TIERCEL_COLLECTIVE_TIMEOUT)\n");
      }
      finalizing_.set_value();
      thread_.join();
    }
  }

  pid_t process_ = getpid();
  int status_ = MPI_SUCCESS;
  std::atomic<bool> has_started_ = false;
  std::promise<void> finalizing_;
  std::thread thread_;
};

class MpiTransport final : public Transport {
 public:
  /// The communicator is never freed: a later one could take over its number, and with it the
  /// messages that a failed job left behind.
  explicit MpiTransport(Request& opened) {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks_);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    opened = take_slot();
    check(MPI_Comm_idup(MPI_COMM_WORLD, &world_, &requests_[opened]), "MPI_Comm_idup");
  }

  int rank() const override { return rank_; }
  int ranks() const override { return ranks_; }

  Request send(int to_rank, int tag, std::span<const std::byte> bytes) override {
    const Request slot = take_slot();
    check(MPI_Isend(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, to_rank, tag, world_,
                    &requests_[slot]),
          "MPI_Isend");
    return slot;
  }

  Request receive(int from_rank, int tag, std::span<std::byte> bytes) override {
    const Request slot = take_slot();
    check(MPI_Irecv(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE,
                    from_rank == kAnyRank ? MPI_ANY_SOURCE : from_rank, tag, world_,
                    &requests_[slot]),
          "MPI_Irecv");
    return slot;
  }

  void poll() override {
    // Open MPI looks for ended requests first and moves data second.
    if (test_requests() == 0) test_requests();
  }

  bool collect(Request request) override {
    if (requests_[request] != MPI_REQUEST_NULL) return false;
    free_slots_.push_back(request);
    return true;
  }

  void withdraw(Request receive) override {
    if (requests_[receive] != MPI_REQUEST_NULL) {
      check(MPI_Cancel(&requests_[receive]), "MPI_Cancel");
    }
  }

  void abandon() override { abandoned = true; }

 private:
  Request take_slot() {
    if (free_slots_.empty()) {
      requests_.push_back(MPI_REQUEST_NULL);
      ended_.push_back(0);
      statuses_.emplace_back();
      return static_cast<Request>(requests_.size()) - 1;
    }
    const Request slot = free_slots_.back();
    free_slots_.pop_back();
    return slot;
  }

  int test_requests() {
    int count = 0;
    const int status = MPI_Testsome(static_cast<int>(requests_.size()), requests_.data(), &count,
                                    ended_.data(), statuses_.data());
    if (status == MPI_ERR_IN_STATUS) {
      for (int i = 0; i < count; ++i) check(statuses_[i].MPI_ERROR, "an MPI transfer");
    }
    check(status, "MPI_Testsome");
    return count;
  }

  MPI_Comm world_ = MPI_COMM_NULL;
  int rank_ = 0;
  int ranks_ = 0;
  std::vector<MPI_Request> requests_;
  std::vector<Request> free_slots_;
  std::vector<int> ended_;
  std::vector<MPI_Status> statuses_;
};

class Module final : public MpiModule {
 public:
  bool start() override {
    if (thread_ == nullptr) {
      int by_the_program = 0;
      MPI_Initialized(&by_the_program);
      if (by_the_program != 0) return true;
      thread_ = new MpiThread;
    }
    return thread_->has_started();
  }

  void limit_wait_at_exit(double seconds) override { exit_limit_seconds = seconds; }

  std::unique_ptr<Transport> open(Transport::Request& opened) override {
    if (abandoned) throw std::runtime_error("an earlier job of this process lost a rank");
    int level = 0;
    check(MPI_Query_thread(&level), "MPI_Query_thread");
    if (level < MPI_THREAD_SERIALIZED) {
      throw std::runtime_error("MPI was started without MPI_THREAD_SERIALIZED");
    }
    return std::make_unique<MpiTransport>(opened);
  }

 private:
  MpiThread* thread_ = nullptr;
};

}  // namespace
}  // namespace tiercel

extern "C" __attribute__((visibility("default"))) tiercel::MpiModule* tiercel_mpi_module_v2() {
  static tiercel::Module module;
  return &module;
}
