#pragma once

#include "tiercel/backend/backend.h"
#include "tiercel/comm/grid.h"
#include "tiercel/model/config.h"

// Limits that all blocks of a model have a say in.

namespace tiercel {

/// The most parts that the model can be split into on X or on Y.
int64_t most_parts(const ModelConfig& model, Axis axis);

/// What a back end must be ready for, when the model is split over `parts` ranks on X.
Workload workload_of(const ModelConfig& model, DType precision, int64_t row_length, int parts = 1);

/// 0 for a model without any. Experts can stay in place if Z divides this.
int64_t experts_in_a_layer(const ModelConfig& config);

}  // namespace tiercel
