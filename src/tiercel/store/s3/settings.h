#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "tiercel/store/s3/keyring.h"

namespace tiercel {

struct S3Settings {
  std::string bucket_url;
  std::string region;
  std::string ca_bundle;  ///< Empty for the system's certificates.
  std::shared_ptr<S3Keyring> keyring;
};

/// Works out how to reach a bucket, or throws a UserError. It is called on the thread that opens a
/// store. `region` is empty unless the store has said that the bucket is in another.
using S3Connector = std::function<S3Settings(const std::string& bucket, const std::string& region)>;

/// Replaces the connector of this process, before any store is opened. The default reads the AWS_*
/// environment variables alone, and the Python package installs one that asks botocore.
void set_s3_connector(S3Connector connector);

/// The connector's answer, with neither credentials nor a final slash in the URL.
S3Settings connect_to_bucket(const std::string& bucket, const std::string& region = "");

/// Percent-encodes all but letters, digits, "-._~" and `kept`, as SigV4 wants it.
std::string uri_encode(std::string_view text, std::string_view kept = "");

}  // namespace tiercel
