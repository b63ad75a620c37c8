#pragma once

#include "tiercel/model/weights/weights.h"

namespace tiercel {

/// The norm of what rounding `merged` to `dtype` changes, over the norm of its difference from
/// `base`, on a sample of rows. It is 1 if all of an adapter is rounded away.
double merge_rounding_error(const ModelConfig& config, WeightSource& base, WeightSource& merged,
                            DType dtype);

}  // namespace tiercel
