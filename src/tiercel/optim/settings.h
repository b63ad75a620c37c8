#pragma once

#include <cstdint>
#include <optional>

#include "tiercel/backend/operations.h"

namespace tiercel {

enum class LearningRateSchedule : uint8_t { cosine, linear, constant };

struct OptimizerSettings {
  /// The peak rate. Unset, it follows from the model, and comes with a warm-up.
  std::optional<double> learning_rate;
  double min_learning_rate = 0;
  int64_t warmup_steps = 0;
  LearningRateSchedule schedule = LearningRateSchedule::cosine;
  double weight_decay = 0;  ///< Not applied to biases and norms.
  double clip = 1;          ///< The largest gradient norm; 0 is no limit.
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  MomentFormat moments = MomentFormat::fp32;
};

}  // namespace tiercel
