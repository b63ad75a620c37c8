#include "tiercel/store/s3/remedy.h"

namespace tiercel {

std::string remedy_for(const S3Response& response, const S3Keyring& keyring) {
  const std::string code = response.error_code();
  if (response.status == 0)
    return "Check the network, the store, and AWS_ENDPOINT_URL and AWS_CA_BUNDLE.";
  if (response.is_throttled()) {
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
    return "Set AWS_REGION to the bucket's region.";
  }
  if (code == "MissingContentMD5" || response.body.find("Object Lock") != std::string::npos) {
    return "Use a bucket without Object Lock, which would keep all that a run writes.";
  }
  if (code == "AccessDenied") {
    return "Use credentials that may put, get, list and delete objects there.";
  }
  if (response.refuses_credentials()) {
    const std::string advice = keyring.advice();
    return !advice.empty() ? advice
                           : "Check the credentials: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and "
                             "AWS_SESSION_TOKEN, or AWS_PROFILE.";
  }
  return "Check the path, and that AWS_ENDPOINT_URL names a working S3 server.";
}

}  // namespace tiercel
