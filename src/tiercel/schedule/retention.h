#pragma once

#include <vector>

#include "tiercel/schedule/usage.h"

namespace tiercel {

/// What spare memory is spent on.
enum class Saving : uint8_t {
  traffic,             ///< The fewest bytes to and from storage.
  forward_traffic,     ///< The fewest during the forward pass, which the update crowds.
  activation_traffic,  ///< Activations alone, so that all state has its home on storage.
};

/// By chunk and gap, whether the content stays in memory. A state chunk that stays across the ends
/// of the program has its home there, and then stays across every gap.
using Retention = std::vector<std::vector<bool>>;

/// The most that the work at hand takes: the chunks in use, and those that the same stage or the
/// next uses again. It does not grow with the number of layers.
int64_t working_set_bytes(const Usage& usage);

/// Fills `capacity_bytes` with whatever saves the most transfers for its size. `homes` says which
/// state chunks have their home in memory; if it is null, that is chosen too.
Retention choose_retention(const Usage& usage, int64_t capacity_bytes, Saving saving,
                           const std::vector<bool>* homes);

}  // namespace tiercel
