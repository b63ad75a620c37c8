#pragma once

#include "tiercel/data/batches.h"
#include "tiercel/data/row_fill.h"
#include "tiercel/engine/train_options.h"
#include "tiercel/model/config.h"

namespace tiercel {

/// What decides the result of a run, checked, with every default filled in.
struct Settings {
  ModelConfig model;
  GridShape grid{};
  DType precision = DType::bf16;
  BatchOptions batches;
  OptimizerSettings optimizer;
  RowFill fill;  ///< Of full rows until the data is opened. It decides only what a step costs.
};

/// Reads the model's configuration, and throws a UserError for any option that cannot work.
Settings resolve_settings(const TrainOptions& options, int ranks);

}  // namespace tiercel
