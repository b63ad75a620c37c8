#pragma once

#include "tiercel/comm/communicator.h"
#include "tiercel/job/observer.h"
#include "tiercel/job/train_options.h"

namespace tiercel {

class Device;

/// Throws the UserError that `train` would for the options, the model and the output folder. It
/// is quick, writes nothing and ignores `tokens`, so it can run before the data is prepared.
void check_training(const TrainOptions& options, int ranks);

/// Trains, and leaves the model and metrics.jsonl in `options.out`, or a checkpoint if it is
/// paused: `Observer::ended` tells which. Every rank of `job` calls it. A UserError comes before
/// the first step, and on all ranks alike. Any other error may come on one rank alone, and the
/// caller must then end the job.
void train(const TrainOptions& options, Communicator& job, Observer& observer);

/// The same on a device of the caller's, whatever `options.device` says.
void train(const TrainOptions& options, Device& device, Communicator& job, Observer& observer);

}  // namespace tiercel
