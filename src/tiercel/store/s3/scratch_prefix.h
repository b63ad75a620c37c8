#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tiercel/core/error.h"
#include "tiercel/store/lease.h"
#include "tiercel/store/s3/client.h"

namespace tiercel {

/// This run's leased prefix in a bucket, and the client that reaches it.
class ScratchPrefix {
 public:
  /// Writes a lease under s3://bucket/prefix, and removes what dead runs left there.
  /// Throws a UserError if objects cannot be written, read and listed.
  ScratchPrefix(const std::string& location, Warn warn);
  /// Removes this run's objects.
  ~ScratchPrefix();

  S3Client& client() const { return *client_; }
  const std::string& bucket_url() const { return bucket_url_; }
  std::string piece_key(int64_t number) const;

 private:
  /// Throws a UserError that explains a failed response.
  S3Response require(S3Response response, const char* verb) const;
  S3Response put_lease() const;
  void remove_abandoned() const;

  const std::string location_;
  const Warn warn_;
  std::string parent_;  ///< Empty, or ends in a slash, like the next.
  std::string own_;
  std::string own_url_;
  std::string bucket_url_;
  std::unique_ptr<S3Client> client_;
  std::optional<LeaseRenewal> renewal_;
};

}  // namespace tiercel
