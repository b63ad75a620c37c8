#pragma once

#include <fmt/core.h>

#include <exception>
#include <functional>
#include <stdexcept>
#include <string>
#include <utility>

namespace tiercel {

/// A mistake that the user can mend. The message names the cause and the remedy.
class UserError : public std::runtime_error {
 public:
  template <typename... Args>
  explicit UserError(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

/// A failure during a run: a disk, a peer, or arithmetic that diverged.
class RunError : public std::runtime_error {
 public:
  template <typename... Args>
  explicit RunError(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

/// Receives a warning for the user.
using Warn = std::function<void(const std::string&)>;

/// Ends an asynchronous operation: called exactly once, from any thread, with null on success.
/// It may start further operations, so it is called with no lock held.
using Completion = std::function<void(std::exception_ptr)>;

/// For a message that is quoted within another, and may or may not end in a full stop.
inline std::string as_sentence(std::string message) {
  if (!message.ends_with('.')) message += '.';
  return message;
}

/// The system's words for an `errno` value.
std::string system_message(int error_number);

[[noreturn]] void fail_assertion(const char* condition, const char* file, int line);

}  // namespace tiercel

/// Checks an invariant in every build. Throws, because a library must not end its host process.
#define TIERCEL_ASSERT(condition) \
  ((condition) ? void() : ::tiercel::fail_assertion(#condition, __FILE__, __LINE__))
