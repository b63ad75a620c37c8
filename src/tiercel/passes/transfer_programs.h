#pragma once

#include <functional>
#include <span>

#include "tiercel/passes/step_program.h"

namespace tiercel {

/// Gives or takes the fp32 master weights of this rank's shard of a parameter, padding included.
using ShardPort = std::function<void(ParameterId parameter, std::span<float> master)>;

enum class MomentArray : uint8_t { first, second, scales };
/// Fills one of a shard's arrays, in the format of its tensor.
using MomentPort = std::function<void(ParameterId parameter, MomentArray which, Tensor target)>;

/// Creates the state from what the ports give, which must outlive the program. If `read_moments` is
/// empty when that runs, the moments start at zero.
Program make_load_program(const TrainingJob& job, const ShardPort& read,
                          const MomentPort& read_moments);

/// Applies the pending update, and hands every trained shard to `write`. That uses the state up.
Program make_save_program(const TrainingJob& job, const StepPorts& ports, const ShardPort& write);

}  // namespace tiercel
