#pragma once

#include <curl/curl.h>

#include <memory>

#include "tiercel/store/s3/request.h"
#include "tiercel/store/s3/settings.h"

namespace tiercel {

/// One attempt at a request: a libcurl handle, set up and signed. `request` must outlive it.
class Exchange {
 public:
  Exchange(const S3Request& request, const S3Settings& settings);
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  CURL* handle() const { return handle_.get(); }
  const S3Credentials& credentials() const { return credentials_; }
  /// Call once, when libcurl is done with the handle.
  S3Response finish(CURLcode result);

 private:
  template <typename Value>
  void set(CURLoption option, Value value) {
    curl_easy_setopt(handle(), option, value);
  }
  void set_method();
  void set_signing(const S3Settings& settings);
  long status() const;

  static size_t on_upload(char* data, size_t, size_t bytes, void* self);
  static int on_seek(void* self, curl_off_t offset, int);
  static size_t on_header(char* data, size_t, size_t bytes, void* self);
  static size_t on_download(char* data, size_t, size_t bytes, void* self);

  const S3Request& request_;
  const S3Credentials credentials_;
  S3Response response_;
  size_t uploaded_bytes_ = 0;
  size_t downloaded_bytes_ = 0;
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers_;
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle_;
};

/// Whether an attempt that ended so may succeed if it is repeated.
bool is_worth_retrying(CURLcode result, const S3Response& response);

}  // namespace tiercel
