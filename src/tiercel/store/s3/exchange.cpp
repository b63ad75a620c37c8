#include "tiercel/store/s3/exchange.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "tiercel/core/error.h"
#include "tiercel/core/units.h"
#include "tiercel/store/text.h"

namespace tiercel {
namespace {

constexpr long kBufferBytes = 128 << 10;
constexpr long kStalledBytesPerSecond = 1024;
constexpr size_t kLargestBodyBytes = 4 * kMiB;

/// libcurl signs the URL as it stands, so this is SigV4's canonical form: sorted and encoded.
std::string url_of(const S3Request& request, const S3Settings& settings) {
  std::string url = settings.bucket_url;
  if (!request.key.empty()) url += "/" + uri_encode(request.key, "/");
  char separator = '?';
  for (const auto& [name, value] : request.query) {
    url += fmt::format("{}{}={}", std::exchange(separator, '&'), name, uri_encode(value));
  }
  return url;
}

/// A wheel's libcurl looks for certificates where the system that built it kept them. If they are
/// not there, this is the file of this system. Otherwise it is empty.
const std::string& stand_in_ca_bundle() {
  static const std::string bundle = []() -> std::string {
    const char* built_in = curl_version_info(CURLVERSION_NOW)->cainfo;
    if (built_in == nullptr || access(built_in, R_OK) == 0) return "";
    for (const char* usual : {"/etc/ssl/certs/ca-certificates.crt",  // Debian, Ubuntu and Arch
                              "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  // Red Hat
                              "/etc/ssl/ca-bundle.pem"}) {                          // SUSE
      if (access(usual, R_OK) == 0) return usual;
    }
    return "";
  }();
  return bundle;
}

/// S3 may have sent its status of 200 before it fails.
bool is_failure_in_disguise(const S3Request& request, std::string_view body) {
  body = trimmed(body);
  const bool is_listing = request.query.contains("prefix");
  return is_listing ? !body.ends_with("Result>") : body.ends_with("</Error>");
}

}  // namespace

Exchange::Exchange(const S3Request& request, const S3Settings& settings)
    : request_(request),
      credentials_(settings.keyring->credentials()),
      headers_(nullptr, curl_slist_free_all),
      handle_(curl_easy_init(), curl_easy_cleanup) {
  set(CURLOPT_URL, url_of(request, settings).c_str());
  // HTTP/2 would put all requests on one connection, and stores limit each connection's rate.
  set(CURLOPT_HTTP_VERSION, static_cast<long>(CURL_HTTP_VERSION_1_1));
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_CONNECTTIMEOUT, static_cast<long>(request.patience.stall_seconds));
  set(CURLOPT_LOW_SPEED_TIME, static_cast<long>(request.patience.stall_seconds));
  set(CURLOPT_LOW_SPEED_LIMIT, kStalledBytesPerSecond);
  set(CURLOPT_BUFFERSIZE, kBufferBytes);
  set(CURLOPT_UPLOAD_BUFFERSIZE, kBufferBytes);
  set(CURLOPT_HEADERFUNCTION, on_header);
  set(CURLOPT_HEADERDATA, this);
  set(CURLOPT_WRITEFUNCTION, on_download);
  set(CURLOPT_WRITEDATA, this);
  const std::string& ca_bundle =
      settings.ca_bundle.empty() ? stand_in_ca_bundle() : settings.ca_bundle;
  if (!ca_bundle.empty()) set(CURLOPT_CAINFO, ca_bundle.c_str());
  set_method();
  set_signing(settings);
}

void Exchange::set_method() {
  switch (request_.method) {
    case S3Request::Method::kGet:
      break;
    case S3Request::Method::kPut:
      set(CURLOPT_UPLOAD, 1L);
      set(CURLOPT_INFILESIZE_LARGE, static_cast<curl_off_t>(request_.upload.size()));
      set(CURLOPT_READFUNCTION, on_upload);
      set(CURLOPT_READDATA, this);
      set(CURLOPT_SEEKFUNCTION, on_seek);
      set(CURLOPT_SEEKDATA, this);
      break;
    case S3Request::Method::kDelete:
      set(CURLOPT_CUSTOMREQUEST, "DELETE");
      break;
  }
}

void Exchange::set_signing(const S3Settings& settings) {
  set(CURLOPT_AWS_SIGV4, fmt::format("aws:amz:{}:s3", settings.region).c_str());
  set(CURLOPT_USERNAME, credentials_.access_key_id.c_str());
  set(CURLOPT_PASSWORD, credentials_.secret_access_key.c_str());
  // SHA-256 of each piece would cost a core, and the tier checks content itself.
  curl_slist* headers = curl_slist_append(nullptr, "x-amz-content-sha256: UNSIGNED-PAYLOAD");
  if (!credentials_.session_token.empty()) {
    headers =
        curl_slist_append(headers, ("x-amz-security-token: " + credentials_.session_token).c_str());
  }
  headers_.reset(headers);
  set(CURLOPT_HTTPHEADER, headers);
}

long Exchange::status() const {
  long status = 0;
  curl_easy_getinfo(handle(), CURLINFO_RESPONSE_CODE, &status);
  return status;
}

S3Response Exchange::finish(CURLcode result) {
  const long status = this->status();
  if (status >= 300) {
    response_.status = status;  // It says more than the broken upload that may follow it.
  } else if (result == CURLE_WRITE_ERROR) {
    response_.transport_error = "the answer is longer than it should be";
    response_.has_wrong_size = true;
  } else if (result != CURLE_OK) {
    response_.transport_error = curl_easy_strerror(result);
  } else if (downloaded_bytes_ < request_.download.size()) {
    response_.transport_error = "the object was cut short";
    // With no length given, a broken connection looks like the end of the object.
    response_.has_wrong_size = response_.headers.contains("content-length");
  } else if (is_failure_in_disguise(request_, response_.body)) {
    response_.transport_error = "the answer holds an error, or is not whole";
  } else {
    response_.status = status;
  }
  return std::move(response_);
}

size_t Exchange::on_upload(char* data, size_t, size_t bytes, void* self) {
  Exchange& exchange = *static_cast<Exchange*>(self);
  const std::span<const std::byte> rest =
      exchange.request_.upload.subspan(exchange.uploaded_bytes_);
  bytes = std::min(bytes, rest.size());
  if (bytes > 0) std::memcpy(data, rest.data(), bytes);
  exchange.uploaded_bytes_ += bytes;
  return bytes;
}

/// libcurl starts over by itself when a connection that it kept has been closed.
int Exchange::on_seek(void* self, curl_off_t offset, int) {
  static_cast<Exchange*>(self)->uploaded_bytes_ = offset;
  return CURL_SEEKFUNC_OK;
}

size_t Exchange::on_header(char* data, size_t, size_t bytes, void* self) {
  const std::string_view line(data, bytes);
  if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
    static_cast<Exchange*>(self)->response_.headers[lower_case(line.substr(0, colon))] =
        trimmed(line.substr(colon + 1));
  }
  return bytes;
}

size_t Exchange::on_download(char* data, size_t, size_t bytes, void* self) {
  Exchange& exchange = *static_cast<Exchange*>(self);
  const std::span<std::byte> download = exchange.request_.download;
  if (download.empty() || exchange.status() >= 300) {
    if (exchange.response_.body.size() + bytes > kLargestBodyBytes) return 0;
    exchange.response_.body.append(data, bytes);
  } else {
    if (exchange.downloaded_bytes_ + bytes > download.size()) return 0;
    std::memcpy(download.data() + exchange.downloaded_bytes_, data, bytes);
    exchange.downloaded_bytes_ += bytes;
  }
  return bytes;
}

bool is_worth_retrying(CURLcode result, const S3Response& response) {
  const std::string code = response.error_code();
  // A signature grows old while a process is stopped, and each attempt is signed anew.
  for (const char* passing : {"RequestTimeTooSkewed", "RequestTimeout", "IncompleteBody",
                              "OperationAborted", "ConditionalRequestConflict", "SlowDown"}) {
    if (code == passing) return true;
  }
  switch (response.status) {
    case 0:
      return !response.has_wrong_size && result != CURLE_URL_MALFORMAT &&
             result != CURLE_PEER_FAILED_VERIFICATION && result != CURLE_SSL_CACERT_BADFILE;
    case 408:
    case 429:
    case 500:
    case 502:
    case 503:
    case 504:
      return true;
    default:
      return false;
  }
}

}  // namespace tiercel
