#include "tiercel/optim/offloaded/fingerprints.h"

#include <algorithm>
#include <cstring>

#include "tiercel/store/checksum.h"

namespace tiercel {
namespace {

/// Calls `visit(values, stored fingerprint, present fingerprint)` for each block.
template <typename Visit>
void for_fingerprints(const cpu::Workers& workers, Tensor weights, Tensor fingerprints,
                      const Visit& visit) {
  const int64_t count = fingerprints.size() / kFingerprintBytes;
  workers.for_parts(count, kFingerprintedValues, [&](Range blocks, float* /*scratch*/) {
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const Range values = cpu::piece({0, weights.size()}, kFingerprintedValues, block);
      const std::span<const uint16_t> bits(weights.row<uint16_t>(0) + values.begin, values.size());
      const auto present = static_cast<uint32_t>(checksum(std::as_bytes(bits)));
      static_assert(sizeof(present) == kFingerprintBytes);
      visit(values, fingerprints.row<uint8_t>(0) + block * kFingerprintBytes, present | 1U);
    }
  });
}

}  // namespace

void clear_stale_remainders(const cpu::Workers& workers, Tensor weights, Tensor fingerprints,
                            Tensor remainder) {
  for_fingerprints(workers, weights, fingerprints,
                   [&](Range values, const uint8_t* stored, uint32_t present) {
                     uint32_t known = 0;
                     std::memcpy(&known, stored, sizeof(known));
                     if (known == 0 || known == present) return;
                     std::fill_n(remainder.row<int16_t>(0) + values.begin, values.size(), 0);
                   });
}

void take_fingerprints(const cpu::Workers& workers, Tensor weights, Tensor fingerprints) {
  for_fingerprints(workers, weights, fingerprints,
                   [](Range /*values*/, uint8_t* stored, uint32_t present) {
                     std::memcpy(stored, &present, sizeof(present));
                   });
}

}  // namespace tiercel
