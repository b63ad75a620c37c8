#include "tiercel/store/s3/settings.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <initializer_list>

#include "tiercel/core/error.h"
#include "tiercel/store/text.h"

namespace tiercel {
namespace {

/// The value of the first of these environment variables that has one.
std::string first_variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* const value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
    if (value != nullptr && *value != '\0') return value;
  }
  return "";
}

bool is_printable(std::string_view text) {
  return std::all_of(text.begin(), text.end(),
                     [](unsigned char letter) { return std::iscntrl(letter) == 0; });
}

S3Credentials credentials_in_environment() {
  S3Credentials found{first_variable({"AWS_ACCESS_KEY_ID"}),
                      first_variable({"AWS_SECRET_ACCESS_KEY"}),
                      first_variable({"AWS_SESSION_TOKEN"})};
  if (found.access_key_id.empty() || found.secret_access_key.empty()) {
    throw UserError(
        "no S3 credentials were found. Set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.");
  }
  if (!is_printable(found.access_key_id + found.secret_access_key + found.session_token)) {
    throw UserError("the S3 credentials hold a line break or control character. Copy them again.");
  }
  return found;
}

/// Drops any user name and password: requests are signed instead, and the URL is shown.
std::string plain_endpoint(std::string url) {
  const size_t host =
      url.starts_with("http://") ? 7 : (url.starts_with("https://") ? 8 : std::string::npos);
  if (const size_t at = url.rfind('@');
      host != std::string::npos && at < url.find_first_of("/?#", host)) {
    url.erase(host, at + 1 - host);
  }
  while (url.ends_with('/')) url.pop_back();
  if (host >= url.size() || url.find_first_of("@?# ") != std::string::npos || !is_printable(url)) {
    throw UserError(
        "the S3 endpoint is not a URL. Set AWS_ENDPOINT_URL to one such as https://host:9000.");
  }
  return url;
}

std::string aws_bucket_url(const std::string& bucket, const std::string& region) {
  const std::string host =
      fmt::format("s3.{}.amazonaws.com{}", region, region.starts_with("cn-") ? ".cn" : "");
  // A name with dots would not match the host's certificate.
  const bool fits_host =
      bucket.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") == std::string::npos;
  return fits_host ? fmt::format("https://{}.{}", bucket, host)
                   : fmt::format("https://{}/{}", host, bucket);
}

S3Settings settings_in_environment(const std::string& bucket, const std::string& given_region) {
  std::string region = given_region;
  if (region.empty()) region = first_variable({"AWS_REGION", "AWS_DEFAULT_REGION"});
  if (region.empty()) region = "us-east-1";
  if (uri_encode(region) != region || region.find('.') != std::string::npos) {
    throw UserError("the S3 region is not a name. Set AWS_REGION to one such as us-east-1.");
  }
  const std::string endpoint = first_variable({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"});
  return {.bucket_url = endpoint.empty() ? aws_bucket_url(bucket, region)
                                         : plain_endpoint(endpoint) + "/" + bucket,
          .region = region,
          .ca_bundle = expand_home(first_variable({"AWS_CA_BUNDLE"}), first_variable({"HOME"})),
          .keyring = std::make_shared<S3Keyring>(credentials_in_environment())};
}

S3Connector& installed_connector() {
  static S3Connector connector = settings_in_environment;
  return connector;
}

}  // namespace

void set_s3_connector(S3Connector connector) { installed_connector() = std::move(connector); }

S3Settings connect_to_bucket(const std::string& bucket, const std::string& region) {
  S3Settings settings = installed_connector()(bucket, region);
  settings.bucket_url = plain_endpoint(settings.bucket_url);
  return settings;
}

std::string uri_encode(std::string_view text, std::string_view kept) {
  std::string encoded;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    const bool plain = (byte < 128 && std::isalnum(byte) != 0) ||
                       std::string_view("-._~").find(letter) != std::string::npos ||
                       kept.find(letter) != std::string::npos;
    encoded += plain ? std::string(1, letter) : fmt::format("%{:02X}", byte);
  }
  return encoded;
}

}  // namespace tiercel
