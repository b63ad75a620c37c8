#pragma once

#include <functional>
#include <string>

#include "tiercel/comm/communicator.h"
#include "tiercel/job/observer.h"

namespace tiercel {

/// A save on all ranks. It returns why it failed, or nothing, and all ranks get the same answer.
using SaveAttempt = std::function<std::string()>;

/// Pauses all ranks after a save has failed, and tries it again.
struct StorageWait {
  Communicator& job;
  Observer& observer;
  double timeout_seconds;
  /// Asked ten times a second. If it holds on any rank, all give up.
  std::function<bool()> is_cut_short;

  /// Returns the last failure, or nothing once an attempt has worked. An empty `failure` is none.
  std::string retry(std::string failure, const SaveAttempt& attempt) const;
};

}  // namespace tiercel
