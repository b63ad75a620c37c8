#pragma once

#include <optional>

#include "tiercel/data/batches.h"
#include "tiercel/data/data_size.h"
#include "tiercel/data/row_fill.h"
#include "tiercel/job/inference_options.h"
#include "tiercel/job/train_options.h"
#include "tiercel/model/config.h"

namespace tiercel {

/// Which settings were left to the defaults, and what those went by.
struct ChosenDefaults {
  std::optional<DataSize> data;  ///< Of the training side, once there is a token file.
  bool row_length = false;
  bool batch_rows = false;
  bool epochs = false;
  bool warmup = false;
  bool rate = false;
  bool router_loss = false;
};

/// What decides the result of a run, checked, with every default filled in.
struct Settings {
  ModelConfig model;
  GridShape grid{};
  DType precision = DType::bf16;
  BatchOptions batches;
  OptimizerSettings optimizer;
  ChosenDefaults chosen;
  RowFill fill;  ///< Of full rows until the data is opened. It decides only what a step costs.
};

/// Reads the model's configuration, and throws a UserError for any option that cannot work. The
/// defaults follow the data. Without a token file the rows are those of inference.
Settings resolve_settings(const TrainOptions& options, int ranks);

/// `grid`, with as many ranks moved from Z to D as it takes for Z to divide `experts`.
GridShape with_z_dividing(GridShape grid, int64_t experts);

/// The same for passes that train nothing: rows of the usual length, and enough for every rank.
Settings resolve_inference_settings(const InferenceOptions& options, const RowOptions& rows,
                                    int ranks);

}  // namespace tiercel
