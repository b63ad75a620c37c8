#pragma once

#include "tiercel/job/train_options.h"
#include "tiercel/model/weights/weights.h"

namespace tiercel {

/// The model's configuration, with the adapters that `options` train. Throws a UserError for
/// settings of LoRA that cannot work.
ModelConfig resolve_model(const TrainOptions& options);

/// The weights of `options.model`, with its adapter as `open_weights` applies it.
std::unique_ptr<WeightSource> open_model_weights(const TrainOptions& options,
                                                 const ModelConfig& model, const Warn& warn);

/// The weights that a run computes with at its start, those of `model`'s adapters among them.
std::unique_ptr<WeightSource> open_starting_weights(const TrainOptions& options,
                                                    const ModelConfig& model, const Warn& warn);

/// Where the result of a run goes, and what it takes along from the model that it started from.
ModelFolderOptions output_folder(const TrainOptions& options, const WeightSource& weights);

}  // namespace tiercel
