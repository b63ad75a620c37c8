#include "tiercel/store/s3/s3_path.h"

#include <algorithm>
#include <mutex>

#include "tiercel/core/units.h"
#include "tiercel/store/s3/objects.h"
#include "tiercel/store/s3/remedy.h"
#include "tiercel/store/s3/scratch_prefix.h"

namespace tiercel {
namespace {

using Method = S3Request::Method;

/// Each connection has buffers, and with TLS a copy of the trusted certificates.
int64_t client_bytes(bool encrypted) {
  return 4 * kMiB + S3Client::kConnections * (encrypted ? 2 * kMiB : kMiB / 2);
}

/// The client gets over a few failed requests without a word, in a second or two by default. What
/// lasts longer is for the tier to wait out.
Patience patience_within(double timeout_seconds) {
  const double seconds = timeout_seconds > 0 ? std::clamp(timeout_seconds / 36000, 1e-3, 0.1) : 0.1;
  return {.attempts = 5, .first_wait_seconds = seconds};
}

std::exception_ptr outcome_of(const S3Response& response) {
  if (response.ok()) return nullptr;
  return PathFailure{.cause = response.problem(),
                     .remedy = response.has_wrong_size ? "" : remedy_for(response),
                     .may_pass = !response.has_wrong_size && response.error_code() != "NoSuchKey",
                     .attempts = std::max(response.attempts, 1)}
      .as_error();
}

class S3Path final : public Path {
 public:
  S3Path(const std::string& location, const Warn& warn, double timeout_seconds)
      : patience_(patience_within(timeout_seconds)),
        scratch_(location, warn),
        traits_{.device = scratch_.bucket_url(),
                .volume = location,
                .free_bytes = kUnknownFreeBytes,
                .smallest_piece_bytes = kMiB,
                .largest_piece_bytes = 4 * kMiB,
                .depth = S3Client::kConnections,
                .overhead_bytes = client_bytes(scratch_.bucket_url().starts_with("https"))} {}

  const PathTraits& traits() const override { return traits_; }

  Place allocate(int64_t bytes, int64_t limit_bytes) override {
    Place place;
    change_objects([&] { place = objects_.allocate(bytes, limit_bytes); });
    return place;
  }
  void release(Place place) override {
    change_objects([&] { objects_.release(place); });
  }
  void trim() override {
    change_objects([&] { objects_.trim(); });
  }

  void write(Place place, const std::byte* bytes, Completion done) override {
    scratch_.client().start({.method = Method::kPut,
                             .key = scratch_.piece_key(place.address),
                             .upload = {bytes, static_cast<size_t>(place.bytes)},
                             .patience = patience_},
                            [this, place, done = std::move(done)](const S3Response& response) {
                              if (!response.ok() || response.attempts > 1) {
                                change_objects([&] { objects_.retire(place.address); });
                              }
                              done(outcome_of(response));
                            });
  }
  void read(Place place, std::byte* bytes, Completion done) override {
    scratch_.client().start(
        {.key = scratch_.piece_key(place.address),
         .download = {bytes, static_cast<size_t>(place.bytes)},
         .patience = patience_},
        [done = std::move(done)](const S3Response& response) { done(outcome_of(response)); });
  }
  void cancel() override { scratch_.client().cancel(); }

 private:
  template <typename Change>
  void change_objects(Change change) {
    const std::lock_guard lock(mutex_);
    change();
    for (const int64_t number : objects_.take_unwanted()) {
      // One that this fails to delete goes with the rest, at the end.
      scratch_.client().start({.method = Method::kDelete,
                               .key = scratch_.piece_key(number),
                               .patience = {.attempts = 1}},
                              [](const S3Response&) {});
    }
  }

  const Patience patience_;
  std::mutex mutex_;
  Objects objects_;
  ScratchPrefix scratch_;
  const PathTraits traits_;
};

}  // namespace

std::unique_ptr<Path> open_s3_path(const std::string& location, const Warn& warn,
                                   double timeout_seconds) {
  return std::make_unique<S3Path>(location, warn, timeout_seconds);
}

}  // namespace tiercel
