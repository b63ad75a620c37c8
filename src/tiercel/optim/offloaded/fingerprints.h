#pragma once

#include <cstdint>

#include "tiercel/backend/cpu/workers.h"
#include "tiercel/backend/operations.h"

namespace tiercel {

/// The remainders of bf16 weights belong to the values that the last step left, and the caller may
/// have written others since, by means that leave no trace. So each block of weights has a hash,
/// its fingerprint. One of zeros stands for weights that are not known, as after a load.
inline constexpr int64_t kFingerprintedValues = kMomentBlockValues;
inline constexpr int64_t kFingerprintBytes = 4;

/// Zeroes the remainders of each block whose weights do not match their known fingerprint.
void clear_stale_remainders(const cpu::Workers& workers, Tensor weights, Tensor fingerprints,
                            Tensor remainder);

void take_fingerprints(const cpu::Workers& workers, Tensor weights, Tensor fingerprints);

}  // namespace tiercel
