#include "tiercel/store/s3/s3_path.h"

#include <algorithm>
#include <cmath>
#include <mutex>

#include "tiercel/core/units.h"
#include "tiercel/store/s3/objects.h"
#include "tiercel/store/s3/remedy.h"
#include "tiercel/store/s3/scratch_prefix.h"

namespace tiercel {
namespace {

constexpr int64_t kSmallestS3PieceBytes = kMiB;
/// Far below the 5 GiB that one request may upload, so nothing is sent in parts.
constexpr int64_t kLargestS3PieceBytes = 4 * kMiB;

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

std::exception_ptr outcome_of(const S3Response& response, const Bucket& bucket) {
  if (response.ok()) return nullptr;
  return PathFailure{
      .cause = response.problem(),
      .remedy = response.has_wrong_size ? "" : remedy_for(response, *bucket.settings().keyring),
      .may_pass = !response.has_wrong_size && response.error_code() != "NoSuchKey",
      .attempts = std::max(response.attempts, 1)}
      .as_error();
}

class S3Path final : public Path {
 public:
  S3Path(const std::string& location, const Warn& warn, double timeout_seconds)
      : patience_(patience_within(timeout_seconds)),
        scratch_(location, warn, patience_),
        bucket_(scratch_.bucket()),
        traits_{
            .device = bucket_.settings().bucket_url,
            .volume = location,
            .free_bytes = kUnknownFreeBytes,
            .smallest_piece_bytes = kSmallestS3PieceBytes,
            .largest_piece_bytes = kLargestS3PieceBytes,
            .depth = S3Client::kConnections,
            .overhead_bytes = client_bytes(bucket_.settings().bucket_url.starts_with("https"))} {}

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
    bucket_.put(scratch_.piece_key(place.address), {bytes, static_cast<size_t>(place.bytes)},
                patience_, [this, place, done = std::move(done)](const S3Response& response) {
                  if (!response.ok() || response.attempts > 1) {
                    change_objects([&] { objects_.retire(place.address); });
                  }
                  done(outcome_of(response, bucket_));
                });
  }
  void read(Place place, std::byte* bytes, Completion done) override {
    bucket_.client().start({.key = scratch_.piece_key(place.address),
                            .download = {bytes, static_cast<size_t>(place.bytes)},
                            .patience = patience_},
                           [this, done = std::move(done)](const S3Response& response) {
                             done(outcome_of(response, bucket_));
                           });
  }
  void cancel() override { bucket_.client().cancel(); }

 private:
  template <typename Change>
  void change_objects(Change change) {
    const std::lock_guard lock(mutex_);
    change();
    for (const int64_t number : objects_.take_unwanted()) {
      bucket_.remove(scratch_.piece_key(number), [](const S3Response&) {});
    }
  }

  const Patience patience_;
  std::mutex mutex_;
  Objects objects_;
  ScratchPrefix scratch_;
  Bucket& bucket_;
  const PathTraits traits_;
};

}  // namespace

double expected_s3_requests(int64_t chunk_bytes, double share) {
  const double bytes = static_cast<double>(chunk_bytes) * share;
  // A share that is too small for a piece is saved up over several chunks.
  const auto smallest =
      static_cast<double>(std::clamp<int64_t>(chunk_bytes, 1, kSmallestS3PieceBytes));
  return bytes < smallest ? bytes / smallest : std::ceil(bytes / kLargestS3PieceBytes);
}

std::unique_ptr<Path> open_s3_path(const std::string& location, const Warn& warn,
                                   double timeout_seconds) {
  return std::make_unique<S3Path>(location, warn, timeout_seconds);
}

}  // namespace tiercel
