#include "tiercel/store/s3/client.h"

#include <algorithm>
#include <cmath>
#include <csignal>
#include <list>
#include <mutex>
#include <random>
#include <thread>

#include "tiercel/core/error.h"
#include "tiercel/core/interruption.h"
#include "tiercel/core/stopwatch.h"
#include "tiercel/store/s3/exchange.h"

namespace tiercel {
namespace {

constexpr double kLongestWaitSeconds = 10;
/// An upload that is broken off may still be stored, after the scratch was removed.
constexpr double kGraceSeconds = 1;
constexpr double kIdleSeconds = 3600;
/// After more, the user would wait for minutes with no word of the cause.
constexpr int kMostStalls = 2;

struct Call {
  S3Request request;
  S3Client::Done done;
  int attempts = 0;
  int stalls = 0;
  double due_seconds = 0;  ///< When the next attempt may start, or a cancelled one must end.
  bool cancelled = false;
  std::unique_ptr<Exchange> exchange;  ///< While an attempt is under way.
};

class CurlClient final : public S3Client {
 public:
  explicit CurlClient(S3Settings settings) : settings_(std::move(settings)) {
    curl_multi_setopt(multi_, CURLMOPT_MAXCONNECTS, long{kConnections});
    thread_ = std::thread([this] { serve(); });
  }

  ~CurlClient() override {
    post([this] {
      cancel_calls(0);
      stopping_ = true;
    });
    thread_.join();
    curl_multi_cleanup(multi_);
  }

  void start(S3Request request, Done done) override {
    post([this, request = std::move(request), done = std::move(done)] {
      calls_.push_back({.request = request, .done = done});
    });
  }
  void cancel() override {
    post([this] { cancel_calls(kGraceSeconds); });
  }

 private:
  using Calls = std::list<Call>;

  /// Everything but the inbox belongs to the client's thread.
  void post(std::function<void()> action) {
    const std::lock_guard lock(mutex_);
    inbox_.push_back(std::move(action));
    curl_multi_wakeup(multi_);
  }

  std::vector<std::function<void()>> take_inbox() {
    const std::lock_guard lock(mutex_);
    return std::exchange(inbox_, {});
  }

  void serve() {
    sigset_t broken_pipe;
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, nullptr);
    for (;;) {
      for (const auto& action : take_inbox()) action();
      int count = 0;
      curl_multi_perform(multi_, &count);
      while (const CURLMsg* message = curl_multi_info_read(multi_, &count)) {
        end_attempt(message->easy_handle, message->data.result);
      }
      const double sleep_seconds = advance_calls();
      if (stopping_) return;
      curl_multi_poll(multi_, nullptr, 0, static_cast<int>(std::ceil(sleep_seconds * 1e3)),
                      nullptr);
    }
  }

  /// Starts and ends the calls that are due. Returns the time until the next one is.
  double advance_calls() {
    const double now_seconds = clock_.seconds();
    double sleep_seconds = kIdleSeconds;
    for (auto next = calls_.begin(); next != calls_.end();) {
      const auto call = next++;
      if (call->due_seconds > now_seconds) {
        sleep_seconds = std::min(sleep_seconds, call->due_seconds - now_seconds);
      } else if (call->cancelled) {
        if (call->exchange) detach(*call);
        complete(call, {.transport_error = "the request was cancelled"});
      } else if (!call->exchange && active_ < kConnections) {
        call->exchange = std::make_unique<Exchange>(call->request, settings_);
        curl_multi_add_handle(multi_, call->exchange->handle());
        ++call->attempts;
        ++active_;
      }
    }
    return sleep_seconds;
  }

  void end_attempt(CURL* handle, CURLcode result) {
    const auto call = std::find_if(calls_.begin(), calls_.end(), [&](const Call& candidate) {
      return candidate.exchange && candidate.exchange->handle() == handle;
    });
    S3Response response = call->exchange->finish(result);
    const bool may_be_renewed = response.refuses_credentials() &&
                                settings_.keyring->report_refusal(call->exchange->credentials());
    detach(*call);
    const Patience& patience = call->request.patience;
    if (result == CURLE_OPERATION_TIMEDOUT) ++call->stalls;
    // While S3 adapts to a new load, it refuses a share of all requests for many minutes.
    const int most_attempts = response.is_throttled() ? 2 * patience.attempts : patience.attempts;
    if (call->cancelled || call->attempts >= most_attempts || call->stalls >= kMostStalls ||
        !(may_be_renewed || is_worth_retrying(result, response))) {
      return complete(call, std::move(response));
    }
    // Random, so that requests which failed together do not come back together.
    const int doublings = std::min(call->attempts, patience.attempts) - 1;
    const double most_seconds =
        std::min(std::ldexp(patience.first_wait_seconds, doublings), kLongestWaitSeconds);
    call->due_seconds =
        clock_.seconds() + most_seconds * std::uniform_real_distribution(0.5, 1.0)(random_);
  }

  void cancel_calls(double grace_seconds) {
    for (Call& call : calls_) {
      const double deadline = call.exchange ? clock_.seconds() + grace_seconds : 0;
      call.due_seconds = call.cancelled ? std::min(call.due_seconds, deadline) : deadline;
      call.cancelled = true;
    }
  }

  void detach(Call& call) {
    curl_multi_remove_handle(multi_, call.exchange->handle());
    call.exchange.reset();
    --active_;
  }

  void complete(Calls::iterator call, S3Response response) {
    response.attempts = call->attempts;
    call->done(std::move(response));
    calls_.erase(call);
  }

  std::mutex mutex_;
  std::vector<std::function<void()>> inbox_;

  CURLM* const multi_ = curl_multi_init();
  const Stopwatch clock_;
  const S3Settings settings_;
  Calls calls_;
  int active_ = 0;
  bool stopping_ = false;
  std::minstd_rand random_{std::random_device()()};
  std::thread thread_;
};

}  // namespace

std::unique_ptr<S3Client> S3Client::open(S3Settings settings) {
  static const CURLcode initialized = curl_global_init(CURL_GLOBAL_DEFAULT);
  const curl_version_info_data* const library = curl_version_info(CURLVERSION_NOW);
  if (initialized != CURLE_OK || library->version_num < CURL_VERSION_BITS(7, 88, 0)) {
    throw UserError("s3:// paths need a working libcurl 7.88 or later, and this is {}. Upgrade it.",
                    library->version);
  }
  return std::make_unique<CurlClient>(std::move(settings));
}

S3Response S3Client::await(std::future<S3Response> response) {
  try {
    do {
      check_interruption();
    } while (response.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready);
  } catch (...) {
    cancel();
    response.wait();  // The request may use the caller's memory.
    throw;
  }
  return response.get();
}

}  // namespace tiercel
