#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tiercel/core/error.h"
#include "tiercel/store/lease.h"
#include "tiercel/store/s3/bucket.h"

namespace tiercel {

/// This run's leased prefix in a bucket.
class ScratchPrefix {
 public:
  /// Writes a lease under s3://bucket/prefix, and removes what dead runs left there. Throws a
  /// UserError if objects cannot be written, read, listed and deleted for good.
  ScratchPrefix(const std::string& location, Warn warn, Patience patience);
  /// Removes this run's objects, or warns of them.
  ~ScratchPrefix();

  Bucket& bucket() { return *bucket_; }
  std::string piece_key(int64_t number) const;

 private:
  void connect(const std::string& bucket_name);
  void check_reading_and_deleting();
  /// Throws a UserError that explains a failed response.
  void require(const S3Response& response, const char* verb) const;
  S3Response put_lease();
  S3Response get_lease(const std::string& scratch) const;
  void remove_abandoned();
  /// Gives the first failure, if any.
  S3Response remove_scratch(const std::string& scratch);
  void renew();

  const std::string location_;
  const Warn warn_;
  Patience patience_;
  std::string parent_;  ///< Empty, or ends in a slash, like the next.
  std::string own_;
  std::string own_url_;
  bool has_told_of_sweep_ = false;
  std::optional<Bucket> bucket_;
  std::optional<LeaseRenewal> renewal_;
};

}  // namespace tiercel
