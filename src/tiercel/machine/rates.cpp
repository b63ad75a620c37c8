#include "tiercel/machine/rates.h"

#include <algorithm>
#include <string_view>

#include "tiercel/core/hash.h"

namespace tiercel {
namespace {

/// Softmax and masked blocks keep fused attention at about two thirds of a matmul's rate.
constexpr double kAttentionSlowness = 1.5;

}  // namespace

uint64_t signature_of(const Operation& operation) {
  auto hash = static_cast<uint64_t>(operation.work.flops);
  for (const char letter : std::string_view(operation.work.name)) hash = hash * 131 + letter;
  for (const auto& [value, access] : operation.operands) {
    if (!value) continue;
    hash = mix_bits(
        hash ^ static_cast<uint64_t>(value.expected_rows() << 8 | static_cast<int>(value.dtype)));
    hash = mix_bits(hash ^ static_cast<uint64_t>(value.expected_cols()));
  }
  return hash;
}

double Processor::modelled_seconds(const Operation& operation) const {
  int64_t bytes = 0;
  for (const Operand& operand : operation.operands) {
    bytes += operand.value.expected_bytes() * (operand.access == Access::modify ? 2 : 1);
  }
  const double moving = static_cast<double>(bytes) / memory_bytes_per_second;
  const bool attends = std::string_view(operation.work.name).starts_with("attention");
  const double arithmetic =
      operation.work.flops / flops_per_second * (attends ? kAttentionSlowness : 1);
  // A GPU loads operands while it multiplies, and a CPU packs them first.
  return launch_seconds +
         (operation.queue == Queue::device ? std::max(arithmetic, moving) : arithmetic + moving);
}

double Processor::seconds(const Operation& operation) const {
  if (!timed_seconds.empty()) {
    const auto timed = timed_seconds.find(signature_of(operation));
    if (timed != timed_seconds.end()) return timed->second;
  }
  const auto factor = slowness.find(std::string_view(operation.work.name));
  return modelled_seconds(operation) * (factor != slowness.end() ? factor->second : 1);
}

Link Network::link(RankGroup group) const {
  if (const auto known = groups.find(group); known != groups.end()) return known->second;
  const bool crosses = crosses_hosts(group);
  Link link = crosses ? between_hosts : within_host;
  const int sharers = crosses ? std::min(group.stride, ranks_per_host) : 1;
  link.gathered_bytes_per_second /= sharers;
  link.reduced_bytes_per_second /= sharers;
  link.latency_seconds += seconds_per_peer * (group.size - 1);
  return link;
}

double Network::seconds(const Operation& collective, const Grid& grid) const {
  const RankGroup group = RankGroup::on(grid, axis_of(collective.queue));
  const Link rates = link(group);
  const bool scatters = collective.collective == CollectiveKind::reduce_scatter;
  const bool gathers = collective.collective == CollectiveKind::all_gather;
  const Value& whole = collective.operands[scatters ? 0 : 1].value;
  const int64_t idle_rows = whole.used_rows != nullptr ? whole.used_rows->idle : 0;
  const int64_t bytes = whole.expected_bytes() + idle_rows * whole.cols * size_of(whole.dtype);
  const double sent = static_cast<double>(bytes) * (group.size - 1) / group.size;
  // An all-reduce is a reduce-scatter and then an all-gather.
  return (gathers ? 0 : rates.latency_seconds + sent / rates.reduced_bytes_per_second) +
         (scatters ? 0 : rates.latency_seconds + sent / rates.gathered_bytes_per_second);
}

}  // namespace tiercel
