#include "tiercel/data/row_fill.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "tiercel/data/batches.h"

namespace tiercel {
namespace {

constexpr int64_t kSampledRows = 512;
constexpr double kSharesPerOctave = 16;

double rounded_share(double part, double whole) {
  const double share = std::clamp(part, 1.0, whole) / whole;
  return std::exp2(std::round(kSharesPerOctave * std::log2(share)) / kSharesPerOctave);
}

}  // namespace

RowFill measure_fill(const Batches& batches, const BatchOptions& options) {
  const int64_t length = options.row_length;
  const int64_t rows = batches.steps() * options.batch_rows;
  const int64_t samples = std::min(rows, kSampledRows);
  std::vector<int32_t> ids(length);
  std::vector<int32_t> positions(length);
  std::vector<int32_t> targets(length);
  double token_count = 0;
  double target_count = 0;
  double position_sum = 0;
  for (int64_t sample = 0; sample < samples; ++sample) {
    const int64_t place = rows / samples * sample + rows % samples * sample / samples;
    const int64_t row = place % options.batch_rows;
    batches.fill(place / options.batch_rows, {row, row + 1}, {ids, positions, targets});
    const int64_t used = used_length(targets);
    token_count += static_cast<double>(used);
    for (int64_t token = 0; token < used; ++token) {
      target_count += targets[token] >= 0 ? 1 : 0;
      position_sum += positions[token];
    }
  }
  const auto places = static_cast<double>(samples * length);
  return {rounded_share(token_count, places), rounded_share(target_count, places),
          rounded_share(2 * position_sum / std::max(token_count, 1.0) + 1,
                        static_cast<double>(length))};
}

int64_t used_length(std::span<const int32_t> targets) {
  int64_t end = std::ssize(targets);
  while (end > 0 && targets[end - 1] < 0) --end;
  return end == 0 ? 0 : std::min(end + 1, std::ssize(targets));
}

}  // namespace tiercel
