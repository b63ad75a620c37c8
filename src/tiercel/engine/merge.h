#pragma once

#include "tiercel/job/observer.h"
#include "tiercel/job/shared_options.h"
#include "tiercel/model/weights/weights.h"
#include "tiercel/plan/budget/least_memory.h"

namespace tiercel {

struct MergeOptions {
  ModelPaths paths;
  OutputOptions output;
};

/// Writes a new folder from `weights`, a few rows at a time, and shows that as `phase`.
void write_model(const ModelConfig& config, WeightSource& weights, const ModelFolderOptions& folder,
                 std::string_view phase, Observer& observer);

/// Lets an audit of `folder` find the canaries that the model in `source` was trained on.
void keep_canary_id(const std::filesystem::path& source, ModelFolderOptions& folder);

/// Writes the model with its adapter added to it as a plain model, a few rows at a time. Without a
/// `save_dtype` it has its base's, or fp32 if that would round too much of the adapter away.
void merge_adapter(const MergeOptions& options, Observer& observer);

/// What the merged model's files will take, which is nothing unless they are in RAM.
LeastMemory least_for_merging(const MergeOptions& options);

}  // namespace tiercel
