#pragma once

#include <functional>
#include <memory>
#include <string>

#include "tiercel/comm/communicator.h"

namespace tiercel {

class Transport;

/// Why a job ended early.
struct Failure {
  int rank = 0;
  int exit_code = 1;
  std::string message;
};

/// What a failed job's ranks have settled on.
struct Verdict {
  Failure cause;
  /// True on one rank, which tells the user.
  bool reports = false;
};

/// A Communicator whose ranks watch each other. Once one fails, cancels a collective or falls
/// silent, the job has stopped: every rank's transfers end with a RunError, then and later.
class Job : public Communicator {
 public:
  /// Throws if the job has stopped, for a rank that is busy with something other than transfers.
  virtual void throw_if_stopped() const = 0;

  /// Says what this rank does from now on, such as "loading", for the message of a time-out.
  virtual void enter_stage(std::string_view stage) = 0;

  /// Stops the job. Each rank calls this when it has caught an error and cleaned up, and waits for
  /// the others to do so, though only for seconds. If all did, the process may join another job.
  virtual Verdict fail(int exit_code, std::string_view message) = 0;
};

/// $TIERCEL_COLLECTIVE_TIMEOUT, or an hour.
double default_collective_timeout_seconds();
/// $TIERCEL_PEER_TIMEOUT, or 20 seconds.
double default_peer_timeout_seconds();

struct JobOptions {
  /// How long a rank waits for others to join, and later while no rank makes progress. 0 is the
  /// default above.
  double collective_timeout_seconds = 0;
  /// How long a rank may give no sign of life. 0 is the default above.
  double peer_timeout_seconds = 0;
  /// Called about ten times a second on a thread that waits for other ranks. It may throw.
  std::function<void()> while_waiting;
};

/// Joins the processes that a launcher started, which all call this. Starts MPI the first time, and
/// ends it when the process exits. A process is in one job at a time. Throws a UserError if there
/// is no MPI, or if it counts other ranks than the launcher does.
std::unique_ptr<Job> join_job(const JobOptions& options = {});

/// Joins the ranks that `transport` connects, without MPI or a launcher.
std::unique_ptr<Job> join_job(std::unique_ptr<Transport> transport, const JobOptions& options);

/// As a process exits, MPI waits until all the others do. This gives that wait the last job's time
/// limit. Call it if the program ends with the job: otherwise a late rank may be at other work.
void limit_wait_at_exit();

}  // namespace tiercel
