#include "tiercel/store/s3/remedy.h"

#include <fmt/core.h>

#include "tiercel/store/s3/settings.h"

namespace tiercel {

std::string remedy_for(const S3Response& response) {
  const std::string code = response.error_code();
  const std::string region = value_of(response.headers, "x-amz-bucket-region");
  if (response.status == 0) return "Check AWS_ENDPOINT_URL, AWS_CA_BUNDLE and the network.";
  if (response.status == 429 || response.status == 503) {
    return "The store is busy or down. If it throttles this run, give the path a lower rate=.";
  }
  if (response.status == 507 || code.find("Quota") != std::string::npos) {
    return "Free some space in the store, or raise the bucket's quota.";
  }
  if (response.status >= 500) return "Check the state of the store.";
  if (code == "NoSuchKey") return "Let no lifecycle rule or clean-up remove a run's scratch.";
  if (code == "NoSuchBucket") return "Create the bucket, or check its name.";
  if (code == "RequestTimeTooSkewed") return "Set this machine's clock.";
  if (response.status / 100 == 3 || code == "AuthorizationHeaderMalformed") {
    return fmt::format("Set AWS_REGION to {}.",
                       region.empty() ? "the bucket's region" : uri_encode(region));
  }
  if (code == "AccessDenied") {
    return "Use credentials that may put, get, list and delete objects there.";
  }
  if (response.status == 401 || response.status == 403 || code.ends_with("Token")) {
    return "Check the credentials: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and "
           "AWS_SESSION_TOKEN, or AWS_PROFILE.";
  }
  return "Check the path, and that AWS_ENDPOINT_URL names a working S3 server.";
}

}  // namespace tiercel
