#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <utility>

#include "tiercel/backend/expert_operations.h"
#include "tiercel/backend/operations.h"

namespace tiercel {

class MatmulChoices;

/// The sizes that decide how much private memory a back end needs, and which kernels it runs.
struct Workload {
  DType dtype = DType::bf16;  ///< Of matmul operands and attention.
  int64_t row_length = 0;
  int64_t head_dim = 0;
  int64_t widest_row = 0;      ///< The most columns in a norm or a column sum.
  int64_t group_size = 1;      ///< The query heads that share a key head.
  bool splits_groups = false;  ///< Whether some of those are on different ranks.
  /// Each `head_dim` and `group_size` that some layer has. The members above are the largest.
  std::set<std::pair<int64_t, int64_t>> head_shapes;
  bool caps_scores = false;
  int64_t delta_key_dim = 0;  ///< The widest of the delta rule's heads, or 0 if there are none.
  int64_t delta_value_dim = 0;
};

/// All arithmetic of a training step, on one device. operation_list.h has the operations.
///
/// One thread calls it, and operations take effect in order. A result depends only on the
/// operands' values, shapes and strides and on the thread count: never on addresses, timing or
/// what an output held before.
class Backend {
 public:
  virtual ~Backend() = default;

  /// A bound on the resident memory that operations of this workload add to the process, that of
  /// the libraries beneath included. It does not grow with the size of a matmul.
  virtual int64_t workspace_bytes(const Workload& workload) const = 0;
  /// Sets that memory aside, so that operations within the workload allocate no buffer.
  virtual void reserve(const Workload& workload) = 0;

  /// The choices among matmuls that round differently, or null if it makes none.
  virtual MatmulChoices* matmul_choices() { return nullptr; }

  /// Which kernel runs this workload's attention, and why, in words for the plan.
  virtual std::string describe_attention(const Workload& /*workload*/) const {
    return "Tiercel's own kernel";
  }

#define TIERCEL_OPERATION(name, parameters, arguments) virtual void name parameters = 0;
#include "tiercel/backend/operation_list.h"
};

}  // namespace tiercel
