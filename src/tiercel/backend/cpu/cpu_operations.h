#pragma once

#include "tiercel/backend/cpu/workers.h"
#include "tiercel/backend/expert_operations.h"
#include "tiercel/backend/operations.h"

/// Puts an item before those of a list in parentheses: `TIERCEL_PREPEND(a, (b, c))` is `(a, b, c)`.
#define TIERCEL_PREPEND(first, list) (first, TIERCEL_ITEMS list)
#define TIERCEL_ITEMS(...) __VA_ARGS__

namespace tiercel::cpu {

// The CPU has a function for each operation, which takes the workers first. Most are in simd/.
#define TIERCEL_OPERATION(name, parameters, arguments) \
  void name TIERCEL_PREPEND(Workers& workers, parameters);
#include "tiercel/backend/operation_list.h"

}  // namespace tiercel::cpu
