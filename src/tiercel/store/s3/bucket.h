#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "tiercel/store/s3/listing.h"

namespace tiercel {

/// Puts and deletes objects so that nothing else stays behind, even in a bucket with versioning.
/// It learns of versioning from the answers, which takes no permission. Any thread may use it.
///
/// A `folder` is the start of some keys, and is empty or ends in a slash.
class Bucket {
 public:
  using Filter = std::function<bool(const Listed&)>;

  /// `patience` is for listing and deleting.
  Bucket(S3Settings settings, Patience patience);

  const S3Settings& settings() const { return settings_; }
  S3Client& client() const { return *client_; }
  bool keeps_versions() const { return keeps_versions_; }
  /// For a store that gives out version ids, and has no versions to list or delete.
  void disregard_versions();

  /// Then deletes the version that this replaces.
  void put(const std::string& key, std::span<const std::byte> bytes, Patience patience,
           S3Client::Done done);
  /// For a key that was put, and never will be again while this is under way.
  void remove(const std::string& key, S3Client::Done done);

  // The rest wait for the store. Those that delete give the first failure, if any.

  /// With versions and delete markers, if the bucket has them.
  Listing list(const std::string& prefix, Filter is_wanted) const;
  /// Notices suspended versioning by the delete marker of a `key` that was removed, since MinIO's
  /// answers do not show it. Nothing is learned if versions may not be listed.
  void look_for_marker(const std::string& key);
  S3Response remove_all(const std::string& folder, const std::string& name_start,
                        const Filter& is_unwanted);
  /// Deletes what failed and repeated requests may have left in the folder that `put` is used on.
  S3Response sweep(const std::string& folder, const Filter& may_be_ours);

 private:
  void remove_version(const std::string& key, const std::string& version, S3Client::Done done);
  S3Response remove_listed(const std::string& folder, const std::vector<Listed>& entries);

  const S3Settings settings_;
  const Patience patience_;
  std::atomic<bool> keeps_versions_ = false;
  std::atomic<bool> disregards_versions_ = false;
  std::atomic<bool> needs_sweep_ = false;
  std::mutex mutex_;
  /// Of the keys that were put and not removed. Empty until an upload has succeeded.
  std::map<std::string, std::string> versions_;
  const std::unique_ptr<S3Client> client_;  ///< Last, so that its thread ends before the rest goes.
};

}  // namespace tiercel
