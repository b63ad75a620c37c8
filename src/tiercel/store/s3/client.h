#pragma once

#include <functional>
#include <future>
#include <memory>

#include "tiercel/store/s3/request.h"
#include "tiercel/store/s3/settings.h"

namespace tiercel {

/// Runs requests to one bucket on a thread of its own, many at once and about in order, and
/// repeats those that fail for a passing reason. Any thread may call it.
class S3Client {
 public:
  static constexpr int kConnections = 16;
  using Done = S3Done;

  /// Throws a UserError if the installed libcurl cannot sign requests.
  static std::unique_ptr<S3Client> open(S3Settings settings);
  /// Requests that have not ended fail.
  virtual ~S3Client() = default;

  /// `done` is called once, on the client's thread.
  virtual void start(S3Request request, Done done) = 0;
  std::future<S3Response> launch(S3Request request) {
    return future_response([&](Done done) { start(std::move(request), std::move(done)); });
  }
  /// Waits for the response, and can be interrupted. Not for use inside a `done`.
  S3Response await(std::future<S3Response> response);
  S3Response run(S3Request request) { return await(launch(std::move(request))); }
  /// Gives the requests started so far a moment to end, and then fails them.
  virtual void cancel() = 0;
};

}  // namespace tiercel
