#pragma once

#include <mutex>
#include <string>

namespace tiercel {

/// Never put these in a message.
struct S3Credentials {
  std::string access_key_id;
  std::string secret_access_key;
  std::string session_token;

  bool operator==(const S3Credentials&) const = default;
};

/// The credentials that requests are signed with. Whoever can renew them does so from a thread of
/// their own, so no call here waits or calls back. Any thread may use it.
class S3Keyring {
 public:
  explicit S3Keyring(S3Credentials credentials = {}) : credentials_(std::move(credentials)) {}
  ~S3Keyring();

  // For the side that renews.

  void renew(S3Credentials credentials);
  /// What the user should do if the credentials are refused in mid-run.
  void advise(std::string advice);
  /// Takes over the writing end of a pipe that does not block. It gets a byte for each refusal.
  void report_refusals_to(int descriptor);

  // For the side that signs.

  S3Credentials credentials() const;
  /// Until this is called, a refusal is a mistake in the settings, and renewing is no remedy.
  void mark_accepted();
  /// Whether other credentials than `refused` are there, or may come soon.
  bool report_refusal(const S3Credentials& refused);
  /// Empty if there is none.
  std::string advice() const;

 private:
  mutable std::mutex mutex_;
  S3Credentials credentials_;
  std::string advice_;
  int refusals_descriptor_ = -1;
  bool was_accepted_ = false;
};

}  // namespace tiercel
