#pragma once

#include <stdexcept>
#include <string>

#include "tiercel/comm/communicator.h"

// Trouble with a checkpoint's files ends no run, so the ranks pass it around as text.

namespace tiercel {

/// The error of a save, with a message that says how to go on.
class SaveError : public RunError {
 public:
  using RunError::RunError;
};

/// Why `action` failed, or nothing. Python's exceptions pass through.
template <typename Action>
std::string failure_of(Action action) {
  try {
    action();
    return {};
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

/// All ranks run `action`, and all get the failure of the first rank that had one.
template <typename Action>
std::string failure_on_any_rank(Communicator& job, Action action) {
  for (std::string& failure : job.exchange(failure_of(action))) {
    if (!failure.empty()) return failure;
  }
  return {};
}

}  // namespace tiercel
