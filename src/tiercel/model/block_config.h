#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "tiercel/backend/operations.h"
#include "tiercel/model/role.h"

namespace tiercel {

class Body;
class BlockSettings;
class TensorDeclarer;
struct Assembly;
struct Workload;

// A `module` is the name of a PyTorch module within its layer, such as "mlp.up_proj".

struct NormConfig {
  std::string_view module;
  NormKind kind = NormKind::rms;  ///< A layer norm has a bias.
  float epsilon = 0;
  float weight_offset = 0;  ///< It multiplies by this plus its weight, which together start at 1.
};

/// A matrix that multiplies activations. Those that share a module are stored as one tensor, with
/// their outputs in the order in which they are declared.
struct Projection {
  std::string_view module;
  bool bias = false;
  bool transposed = false;  ///< Stored as inputs × outputs.
  float init_divisor = 1;   ///< Of the deviation of its random values.
  int64_t turns = 1;        ///< As in TensorSpec, like the next.
  std::string_view of_one_expert;
};

/// Of the norms that a block may have around a body.
struct NormRoles {
  Role before;
  Role after;
};

/// What a block computes between its norms, such as attention. All that the rest of Tiercel knows
/// of a body comes through this interface.
class BodyConfig {
 public:
  virtual ~BodyConfig() = default;

  virtual std::string_view kind() const = 0;
  virtual NormRoles norm_roles() const = 0;
  virtual void declare(TensorDeclarer& tensors) const = 0;
  /// Lists all that changes its arithmetic and does not show in the shapes of its tensors.
  virtual void list(BlockSettings& settings) const = 0;
  /// The most ranks on X that it can be split over.
  virtual int64_t most_parts() const = 0;
  /// Raises the workload's bounds to its own, when it is split over `parts` ranks on X.
  virtual void widen(Workload& workload, int parts) const = 0;
  /// One rank's part of it.
  virtual std::unique_ptr<Body> build(Assembly& assembly, int layer) const = 0;
};

/// x + scale · norm_after(body(norm_before(x)))
struct BlockConfig {
  std::optional<NormConfig> norm_before;
  std::optional<NormConfig> norm_after;
  float scale = 1;
  std::shared_ptr<const BodyConfig> body;
  /// Its body takes the same x as that of the block before it, and both are added to that x.
  bool beside_previous = false;

  /// These settings, around a copy of `own_body`.
  template <typename Config>
  BlockConfig around(Config own_body) const {
    BlockConfig block = *this;
    block.body = std::make_shared<Config>(std::move(own_body));
    return block;
  }
};

}  // namespace tiercel
