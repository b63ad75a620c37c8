#pragma once

#include "tiercel/job/observer.h"
#include "tiercel/job/train_options.h"

namespace tiercel {

/// Writes the checkpoint `options.model`, or the newest whole one of the run there, as a Hugging
/// Face or peft folder in `options.out`, a few rows at a time. Of the other options, `overwrite`
/// and `save_dtype` count. Returns the checkpoint's step.
int64_t export_checkpoint(const TrainOptions& options, Observer& observer);

}  // namespace tiercel
