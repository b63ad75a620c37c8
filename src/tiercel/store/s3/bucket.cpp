#include "tiercel/store/s3/bucket.h"

#include <deque>
#include <utility>

namespace tiercel {
namespace {

/// S3's name for the one version of an object that was put while versioning was off or suspended.
constexpr const char* kNullVersion = "null";

bool is_gone(const S3Response& deletion) { return deletion.ok() || deletion.status == 404; }

}  // namespace

Bucket::Bucket(S3Settings settings, Patience patience)
    : settings_(std::move(settings)), patience_(patience), client_(S3Client::open(settings_)) {}

void Bucket::disregard_versions() {
  disregards_versions_ = true;
  keeps_versions_ = false;
}

void Bucket::put(const std::string& key, std::span<const std::byte> bytes, Patience patience,
                 S3Client::Done done) {
  {
    const std::lock_guard lock(mutex_);
    versions_.try_emplace(key);
  }
  client_->start(
      {.method = S3Request::Method::kPut, .key = key, .upload = bytes, .patience = patience},
      [this, key, done = std::move(done)](S3Response response) {
        // An attempt that failed may have been stored all the same.
        if (!response.ok() || response.attempts > 1) needs_sweep_ = true;
        if (!response.ok()) return done(std::move(response));
        std::string version = response.header("x-amz-version-id");
        if (version.empty() || disregards_versions_) version = kNullVersion;
        if (version != kNullVersion) keeps_versions_ = true;
        std::unique_lock lock(mutex_);
        const std::string replaced = std::exchange(versions_[key], version);
        lock.unlock();
        if (!replaced.empty() && replaced != version) {
          remove_version(key, replaced, [](const S3Response&) {});
        }
        done(std::move(response));
      });
}

void Bucket::remove(const std::string& key, S3Client::Done done) {
  std::unique_lock lock(mutex_);
  const auto entry = versions_.extract(key);
  lock.unlock();
  // Without a version, nothing is known to be stored, and the sweep will see.
  if (entry.empty() || entry.mapped().empty()) return done({.status = 204});
  remove_version(key, keeps_versions_ ? entry.mapped() : "", std::move(done));
}

void Bucket::remove_version(const std::string& key, const std::string& version,
                            S3Client::Done done) {
  S3Request request{.method = S3Request::Method::kDelete, .key = key, .patience = patience_};
  if (!version.empty()) request.query["versionId"] = version;
  client_->start(std::move(request), [this, is_plain = version.empty(),
                                      done = std::move(done)](S3Response response) {
    // This is how suspended versioning shows.
    const bool left_marker = is_plain && response.header("x-amz-delete-marker") == "true";
    if (left_marker) keeps_versions_ = true;
    if (left_marker || !is_gone(response)) needs_sweep_ = true;
    done(std::move(response));
  });
}

Listing Bucket::list(const std::string& prefix, Filter is_wanted) const {
  return list_objects(*client_, {prefix, keeps_versions_, std::move(is_wanted), patience_});
}

void Bucket::look_for_marker(const std::string& key) {
  const auto is_marker = [](const Listed& entry) { return !entry.is_current; };
  if (!list_objects(*client_, {key, true, is_marker, patience_}).entries.empty()) {
    keeps_versions_ = true;
  }
}

S3Response Bucket::remove_all(const std::string& folder, const std::string& name_start,
                              const Filter& is_unwanted) {
  for (std::string first_before;;) {
    const bool kept_versions = keeps_versions_;
    const Listing listing = list(folder + name_start, is_unwanted);
    if (!listing.last.ok() || listing.entries.empty()) return listing.last;
    const std::string first = listing.entries[0].name + "/" + listing.entries[0].version;
    if (std::exchange(first_before, first) == first) {
      return {.transport_error = "the store still lists what it has deleted"};
    }
    S3Response response = remove_listed(folder, listing.entries);
    if (!response.ok() || (!listing.has_more && kept_versions == keeps_versions_)) return response;
  }
}

S3Response Bucket::remove_listed(const std::string& folder, const std::vector<Listed>& entries) {
  std::deque<std::future<S3Response>> under_way;
  for (auto next = entries.begin(); next != entries.end() || !under_way.empty();) {
    // Few at a time, so that transfers can come in between.
    for (; next != entries.end() && under_way.size() < 2 * S3Client::kConnections; ++next) {
      under_way.push_back(future_response([&](S3Client::Done done) {
        remove_version(folder + next->name, next->version, std::move(done));
      }));
    }
    S3Response response = client_->await(std::move(under_way.front()));
    under_way.pop_front();
    if (!is_gone(response)) return response;
  }
  return {.status = 204};
}

S3Response Bucket::sweep(const std::string& folder, const Filter& may_be_ours) {
  if (!needs_sweep_.exchange(false)) return {.status = 204};
  S3Response response = remove_all(folder, "", [&](const Listed& entry) {
    const std::lock_guard lock(mutex_);
    return may_be_ours(entry) && !(entry.is_current && versions_.contains(folder + entry.name));
  });
  if (!response.ok()) needs_sweep_ = true;
  return response;
}

}  // namespace tiercel
