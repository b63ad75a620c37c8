#pragma once

#include "tiercel/job/observer.h"
#include "tiercel/job/train_options.h"
#include "tiercel/model/weights/weights.h"

namespace tiercel {

/// Writes a new folder from `weights`, a few rows at a time, and shows that as `phase`.
void write_model(const ModelConfig& config, WeightSource& weights, const ModelFolderOptions& folder,
                 std::string_view phase, Observer& observer);

/// Lets an audit of `folder` find the canaries that the model in `source` was trained on.
void keep_canary_id(const std::filesystem::path& source, ModelFolderOptions& folder);

/// Writes `options.model` with `options.adapter` added to it as a plain model in `options.out`, a
/// few rows at a time. Of the other options, `overwrite` and `save_dtype` count. Without that,
/// the model has its base's dtype, or fp32 if that would round too much of the adapter away.
void merge_adapter(const TrainOptions& options, Observer& observer);

}  // namespace tiercel
