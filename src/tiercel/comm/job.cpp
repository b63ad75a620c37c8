#include "tiercel/comm/job.h"

#include <sys/utsname.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <future>
#include <numeric>
#include <utility>

#include "tiercel/comm/launcher.h"
#include "tiercel/comm/mpi_loader.h"
#include "tiercel/comm/pacing.h"
#include "tiercel/comm/progress.h"
#include "tiercel/comm/transport.h"
#include "tiercel/core/cpus.h"
#include "tiercel/core/interruption.h"
#include "tiercel/core/outage.h"

namespace tiercel {
namespace {

/// Operations only read what they send.
template <typename Value>
std::span<std::byte> bytes_of(std::span<Value> values) {
  return {const_cast<std::byte*>(std::as_bytes(values).data()), values.size_bytes()};
}

std::string host_name() {
  utsname system{};
  uname(&system);
  return system.nodename;
}

class WatchedJob final : public Job {
 public:
  WatchedJob(std::unique_ptr<Transport> transport, const JobOptions& options)
      : rank_(transport->rank()),
        ranks_(transport->ranks()),
        while_waiting_(options.while_waiting),
        progress_(std::move(transport), options),
        hosts_(ranks_) {
    try {
      hosts_ = WatchedJob::exchange(host_name());
    } catch (const RunError&) {
      // A quicker rank has already failed. The next call says so, and `fail` learns why.
    }
  }

  int rank() const override { return rank_; }
  int ranks() const override { return ranks_; }

  std::vector<int> host_ranks() const override {
    std::vector<int> neighbours;
    for (int other = 0; other < ranks_; ++other) {
      if (hosts_[other] == hosts_[rank_]) neighbours.push_back(other);
    }
    return neighbours;
  }

  /// Bruck's algorithm: each round doubles the number of messages that a rank knows.
  std::vector<std::string> exchange(std::string_view message) override {
    std::vector<int64_t> sizes{std::ssize(message)};
    std::string known(message);
    for (int distance = 1; distance < ranks_; distance *= 2) {
      const int to_rank = (rank_ + ranks_ - distance) % ranks_;
      const int from_rank = (rank_ + distance) % ranks_;
      const int count = std::min(distance, ranks_ - distance);
      const auto total = [&](int first) {
        return std::reduce(sizes.begin() + first, sizes.begin() + first + count);
      };
      sizes.resize(distance + count);
      transfer({{to_rank, bytes_of(std::span(sizes).first(count))}},
               {{from_rank, bytes_of(std::span(sizes).last(count))}});
      known.resize(known.size() + total(distance));
      transfer({{to_rank, bytes_of(std::span(known).first(total(0)))}},
               {{from_rank, bytes_of(std::span(known).last(total(distance)))}});
    }
    std::vector<std::string> messages(ranks_);
    int64_t offset = 0;
    for (int i = 0; i < ranks_; offset += sizes[i++]) {
      messages[(rank_ + i) % ranks_] = known.substr(offset, sizes[i]);
    }
    return messages;
  }

  void send(int to_rank, std::span<const std::byte> bytes) override {
    transfer({{to_rank, bytes_of(bytes)}}, {});
  }
  void receive(int from_rank, std::span<std::byte> bytes) override {
    transfer({}, {{from_rank, bytes}});
  }

  void form_grid(const GridShape& shape) override {
    TIERCEL_ASSERT(Grid{shape}.ranks() == ranks_);
    grid_ = {shape, rank_};
  }

  void start(const Collective& collective, Completion done) override {
    TIERCEL_ASSERT(grid_.ranks() == ranks_);
    const int lane = static_cast<int>(collective.axis);
    MessageSet operation(collective, grid_);
    bytes_sent_[lane] += operation.bytes_to_send();
    progress_.submit({lane, std::move(operation), std::move(done)});
  }

  void cancel() override { progress_.cancel(); }

  std::array<int64_t, 4> bytes_sent() const override {
    return {bytes_sent_[0], bytes_sent_[1], bytes_sent_[2], bytes_sent_[3]};
  }

  int64_t overhead_bytes() const override {
    return mpi_staging_bytes(ranks_, std::ssize(host_ranks()));
  }

  bool has_advanced_within(double seconds) const override {
    return progress_.quiet_seconds() < seconds;
  }

  void enter_stage(std::string_view stage) override { progress_.enter_stage(stage); }

  void throw_if_stopped() const override {
    if (const std::exception_ptr error = progress_.stop_error()) std::rethrow_exception(error);
  }

  Verdict fail(int exit_code, std::string_view message) override {
    return progress_.fail({rank_, exit_code, std::string(message)});
  }

 private:
  void transfer(std::vector<Message> sends, std::vector<Message> receives) {
    const auto promise = std::make_shared<std::promise<std::exception_ptr>>();
    std::future<std::exception_ptr> ended = promise->get_future();
    progress_.submit({kTransferLane, MessageSet(std::move(sends), std::move(receives)),
                      [promise](const std::exception_ptr& error) { promise->set_value(error); }});
    try {
      while (ended.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready) {
        check_interruption();
        if (while_waiting_) while_waiting_();
      }
    } catch (...) {
      progress_.cancel();
      throw;
    }
    if (const std::exception_ptr error = ended.get()) std::rethrow_exception(error);
  }

  int rank_;
  int ranks_;
  Grid grid_;
  std::array<std::atomic<int64_t>, 4> bytes_sent_{};
  std::function<void()> while_waiting_;
  Progress progress_;
  std::vector<std::string> hosts_;
};

double seconds_from(const char* variable, double fallback) {
  const char* text = std::getenv(variable);
  if (text == nullptr || *text == '\0') return fallback;
  char* end = nullptr;
  const double seconds = std::strtod(text, &end);
  if (*end != '\0' || !(seconds > 0)) {
    throw UserError("{} is \"{}\", but must be a number of seconds above 0", variable, text);
  }
  return seconds;
}

JobOptions with_default_limits(JobOptions options) {
  if (options.collective_timeout_seconds == 0) {
    options.collective_timeout_seconds = default_collective_timeout_seconds();
  }
  if (options.peer_timeout_seconds == 0) {
    options.peer_timeout_seconds = default_peer_timeout_seconds();
  }
  return options;
}

/// The limit of the last job that this process joined through MPI, or 0.
std::atomic<double> last_limit_seconds = 0;

/// Ranks cannot watch each other yet, so the late one has no name.
template <typename Condition>
void await_joining(const JobOptions& options, Condition has_joined) {
  for (double waited_seconds = 0; !has_joined();) {
    if (waited_seconds > options.collective_timeout_seconds) {
      throw RunError(
          "timed out after {:g} s of waiting for the other ranks to join the job. One of them is "
          "suspended, cannot be reached, or runs something else. If a rank can be so late, set "
          "TIERCEL_COLLECTIVE_TIMEOUT to more seconds",
          options.collective_timeout_seconds);
    }
    const Stopwatch turn;
    std::this_thread::sleep_for(std::chrono::duration<double>(pause_seconds(waited_seconds)));
    check_interruption();
    if (options.while_waiting) options.while_waiting();
    waited_seconds += std::min(turn.seconds(), kLongestGapSeconds);
  }
}

/// The libraries under MPI take over signals that ask a run to stop. UCX, for one, makes SIGHUP
/// switch on its debug log.
class StopHandlers {
 public:
  StopHandlers() {
    for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], nullptr, &handlers_[i]);
  }
  void restore() const {
    for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &handlers_[i], nullptr);
  }

 private:
  static constexpr std::array kSignals{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};
  std::array<struct sigaction, kSignals.size()> handlers_{};
};

std::unique_ptr<Transport> open_transport(const JobOptions& options) {
  const StopHandlers programs_handlers;
  MpiModule& module = load_mpi_module();
  last_limit_seconds = options.collective_timeout_seconds;
  const auto explained = [](auto call) {
    try {
      return call();
    } catch (const std::runtime_error& error) {
      throw RunError("could not join the job: {}", error.what());
    }
  };
  await_joining(options, [&] {
    const bool has_started = explained([&] { return module.start(); });
    programs_handlers.restore();
    return has_started;
  });

  Transport::Request opened = 0;
  std::unique_ptr<Transport> transport = explained([&] { return module.open(opened); });
  try {
    await_joining(options, [&] {
      transport->poll();
      return transport->collect(opened);
    });
  } catch (...) {
    transport->abandon();
    throw;
  }
  return transport;
}

}  // namespace

double default_collective_timeout_seconds() {
  // A file server that is away blocks a rank without any error, and deserves the same patience.
  return seconds_from("TIERCEL_COLLECTIVE_TIMEOUT", kDefaultStorageTimeoutSeconds);
}

double default_peer_timeout_seconds() { return seconds_from("TIERCEL_PEER_TIMEOUT", 20); }

std::unique_ptr<Job> join_job(const JobOptions& options) {
  const JobOptions settled = with_default_limits(options);
  const std::optional<Launch> launch = find_launch();
  if (launch && !launch->serves_mpi) {
    throw UserError(
        "srun started {} tasks without MPI support, so each would train alone. Add --mpi=pmix for "
        "Open MPI or --mpi=pmi2 for MPICH, or start the ranks with mpirun",
        launch->tasks);
  }
  use_own_cpus();
  std::unique_ptr<Transport> transport = open_transport(settled);
  const int ranks = transport->ranks();
  if (launch && (launch->tasks == 0 ? launch->task >= ranks : launch->tasks != ranks)) {
    throw UserError(
        "{} started {} tasks, but MPI counts {}. The launcher does not belong to the MPI that "
        "Tiercel was built with: use {}, or srun with the --mpi= that suits it",
        launch->launcher, launch->tasks == 0 ? "several" : std::to_string(launch->tasks), ranks,
        mpi_launcher().string());
  }
  return join_job(std::move(transport), settled);
}

std::unique_ptr<Job> join_job(std::unique_ptr<Transport> transport, const JobOptions& options) {
  return std::make_unique<WatchedJob>(std::move(transport), with_default_limits(options));
}

void limit_wait_at_exit() {
  if (last_limit_seconds > 0) load_mpi_module().limit_wait_at_exit(last_limit_seconds);
}

}  // namespace tiercel
