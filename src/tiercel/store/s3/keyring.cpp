#include "tiercel/store/s3/keyring.h"

#include <unistd.h>

namespace tiercel {

S3Keyring::~S3Keyring() {
  if (refusals_descriptor_ >= 0) close(refusals_descriptor_);
}

void S3Keyring::renew(S3Credentials credentials) {
  const std::lock_guard lock(mutex_);
  credentials_ = std::move(credentials);
}

void S3Keyring::advise(std::string advice) {
  const std::lock_guard lock(mutex_);
  advice_ = std::move(advice);
}

void S3Keyring::report_refusals_to(int descriptor) {
  const std::lock_guard lock(mutex_);
  refusals_descriptor_ = descriptor;
}

S3Credentials S3Keyring::credentials() const {
  const std::lock_guard lock(mutex_);
  return credentials_;
}

void S3Keyring::mark_accepted() {
  const std::lock_guard lock(mutex_);
  was_accepted_ = true;
}

bool S3Keyring::report_refusal(const S3Credentials& refused) {
  const std::lock_guard lock(mutex_);
  if (refused != credentials_) return true;
  if (!was_accepted_ || refusals_descriptor_ < 0) return false;
  // A full pipe has said it already.
  [[maybe_unused]] const ssize_t written = write(refusals_descriptor_, "!", 1);
  return true;
}

std::string S3Keyring::advice() const {
  const std::lock_guard lock(mutex_);
  return was_accepted_ ? advice_ : "";
}

}  // namespace tiercel
