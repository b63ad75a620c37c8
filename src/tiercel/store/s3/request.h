#pragma once

#include <cstddef>
#include <functional>
#include <future>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tiercel {

/// How long to go on trying.
struct Patience {
  int attempts = 3;                 ///< A request that is throttled gets twice as many.
  double first_wait_seconds = 0.2;  ///< The most before the second attempt. It then doubles.
  int stall_seconds = 30;           ///< An attempt that moves next to nothing for so long fails.
};

struct S3Request {
  enum class Method { kGet, kPut, kDelete };

  Method method = Method::kGet;
  std::string key;  ///< Not encoded. Empty for the bucket itself.
  std::map<std::string, std::string> query;
  std::span<const std::byte> upload;
  std::span<std::byte> download;  ///< If given, the object must fill it exactly.
  Patience patience;
};

struct S3Response {
  long status = 0;  ///< HTTP's, or 0 if there was no whole answer.
  std::string transport_error;
  std::map<std::string, std::string> headers;  ///< By lower-case name.
  std::string body;                            ///< Unless it went to `download`.
  bool has_wrong_size = false;                 ///< A whole answer did not fit `download`.
  int attempts = 0;

  bool ok() const { return status >= 200 && status < 300; }
  bool is_throttled() const { return status == 429 || status == 503; }
  /// S3's name for the error, such as "NoSuchBucket", or an empty string.
  std::string error_code() const;
  /// By its lower-case name. Empty if there is none.
  std::string header(const std::string& name) const;
  /// Whether other credentials might be accepted.
  bool refuses_credentials() const;
  /// What went wrong. Leaves out the server's own text, which may repeat credentials.
  std::string problem() const;
};

using S3Done = std::function<void(S3Response)>;

/// Makes a call that ends by an S3Done, and gives what it will end with.
std::future<S3Response> future_response(const std::function<void(S3Done)>& call);

/// The content of each `<tag>` element in one of S3's answers, with entities left as they are.
std::vector<std::string_view> xml_elements(std::string_view xml, std::string_view tag);
/// The text of the first `<tag>` element, or an empty string.
std::string xml_text(std::string_view xml, std::string_view tag);

}  // namespace tiercel
