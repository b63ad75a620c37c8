#pragma once

#include <exception>
#include <string>

namespace tiercel {

/// Why a transfer of a Path failed. It holds no credentials.
struct PathFailure {
  std::string cause;
  std::string remedy;    ///< A sentence, or empty.
  bool may_pass = true;  ///< False if waiting cannot help, as when the data is gone.
  int attempts = 1;      ///< That the path has made by itself.

  /// As a RunError, for a Completion.
  std::exception_ptr as_error() const;
  /// Any other kind of error is taken to be one that may pass.
  static PathFailure of(const std::exception_ptr& error);
};

}  // namespace tiercel
