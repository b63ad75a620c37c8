#include "tiercel/plan/forecast/experts_in_place.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "tiercel/model/blocks/branch_sum.h"
#include "tiercel/model/blocks/experts.h"
#include "tiercel/plan/search/step_sketch.h"

namespace tiercel {
namespace {

/// The rest of a master weight, and two moments in fp32.
constexpr double kOptimizerBytesPerValue = 10;

/// The experts of all layers.
struct ExpertStacks {
  int64_t count = 0;  ///< In a layer, like the next.
  int64_t chosen = 0;
  int64_t layers = 0;
  double values_of_one = 0;  ///< Over all layers.
};

/// Leaves one expert, which gets all the rows: the same arithmetic with next to no weights.
void take_experts(BlockConfig& block, int64_t hidden, ExpertStacks& stacks) {
  if (const auto* sum = dynamic_cast<const BranchSumConfig*>(block.body.get())) {
    BranchSumConfig changed = *sum;
    for (BlockConfig& branch : changed.branches) take_experts(branch, hidden, stacks);
    block = block.around(std::move(changed));
  } else if (const auto* experts = dynamic_cast<const ExpertsConfig*>(block.body.get())) {
    stacks = {experts->count, experts->chosen, stacks.layers + 1,
              stacks.values_of_one + static_cast<double>(3 * experts->width * hidden)};
    ExpertsConfig changed = *experts;
    changed.count = 1;
    block = block.around(std::move(changed));
  }
}

enum class MessageSizes : uint8_t { bounded, exact };

/// What keeping the experts in place adds to the step of a model without them, on one grid.
class InPlaceCoster {
 public:
  InPlaceCoster(const JobShape& shape, const ExpertStacks& stacks, const Network& network)
      : shape_(shape), stacks_(stacks), network_(network) {}

  Surcharge surcharge(MessageSizes sizes) const {
    Surcharge surcharge = of_state();
    const auto tokens =
        static_cast<double>(shape_.grid.batch_share(shape_.batch_rows).size() * shape_.row_length) *
        shape_.fill.tokens;
    const double trips = 2 * static_cast<double>(stacks_.layers);
    const double micro_batches = std::ceil(
        tokens / static_cast<double>(micro_batch_tokens(shape_.model, shape_.has_device)));
    surcharge.pass_seconds = trips * (micro_batches * network_.link(peers_).latency_seconds +
                                      tokens * token_bytes() * seconds_per_byte(sizes));
    if (sizes == MessageSizes::bounded) {
      // One row from each peer, and the results for it.
      surcharge.held_bytes +=
          2 * token_bytes() * static_cast<double>(shape_.row_length * peers_.size);
    }
    return surcharge;
  }

 private:
  double token_bytes() const {
    return static_cast<double>(shape_.model.hidden * size_of(shape_.precision)) /
           shape_.grid.size(Axis::y);
  }

  /// For a byte of a rank's own tokens, one way.
  double seconds_per_byte(MessageSizes sizes) const {
    const double to_all = (peers_.size - 1) / network_.link(peers_).gathered_bytes_per_second;
    if (sizes == MessageSizes::bounded) return to_all;
    // A token goes once to each host that it needs, or within a host to each rank.
    const int on_a_host = std::max(1, network_.ranks_per_host / peers_.stride);
    const double places = network_.crosses_hosts(peers_)
                              ? std::max(2.0, static_cast<double>(peers_.size) / on_a_host)
                              : peers_.size;
    const double needs_one = 1 - std::pow(1 - 1 / places, static_cast<double>(stacks_.chosen));
    return to_all * needs_one;
  }

  /// D holds replicas, which share the optimizer's state as they do for any other weights.
  Surcharge of_state() const {
    const Grid& grid = shape_.grid;
    const double values = stacks_.values_of_one *
                          static_cast<double>(ceil_div(stacks_.count, peers_.size)) / peers_.stride;
    const double bytes = values * static_cast<double>(size_of(shape_.precision));
    if (shape_.model.frozen) return {.held_bytes = bytes};
    const double replicas = grid.size(Axis::d);
    const double optimizer_bytes = values * kOptimizerBytesPerValue / replicas;
    const Link link = network_.link(RankGroup::on(grid, Axis::d));
    return {.held_bytes = bytes + (replicas > 1 ? 2 : 1) * bytes / replicas + optimizer_bytes,
            .optimizer_bytes = optimizer_bytes,
            .summed_bytes = values * static_cast<double>(size_of(DType::f32)),
            .sharing_seconds = bytes * (1 - 1 / replicas) / link.gathered_bytes_per_second};
  }

  const JobShape& shape_;
  const ExpertStacks& stacks_;
  const Network& network_;
  RankGroup peers_ = RankGroup::on(shape_.grid, Axis::z);
};

/// No step with the surcharge is shorter.
double least_seconds_with(const Surcharge& surcharge, double arithmetic_seconds) {
  return 2 * surcharge.pass_seconds + std::max(arithmetic_seconds, 2 * surcharge.sharing_seconds);
}

}  // namespace

std::optional<ExpertsInPlace> sketch_experts_in_place(const JobShape& shape, const Arenas& arenas,
                                                      const Machine& machine, const Pins& pins) {
  JobShape rest = shape;
  ExpertStacks stacks;
  for (auto& layer : rest.model.layers) {
    for (BlockConfig& block : layer.blocks) take_experts(block, shape.model.hidden, stacks);
  }
  std::vector<GridShape> grids = possible_grids(shape);
  // Splitting layers over more than a host would only add traffic to the trips.
  std::erase_if(grids, [&](const GridShape& grid) {
    const auto [x, y, z, d] = grid;
    return z == 1 || z > stacks.count || y > 1 || x > machine.network.ranks_per_host;
  });
  if (grids.empty()) return std::nullopt;
  const double arithmetic_seconds =
      6 *
      static_cast<double>(active_parameter_count(shape.model) -
                          shape.model.vocabulary * shape.model.hidden) *
      static_cast<double>(shape.batch_rows * shape.row_length) * shape.fill.tokens /
      shape.grid.ranks() / (shape.has_device ? machine.device : machine.host).flops_per_second *
      (shape.model.frozen ? 2.0 / 3 : 1);

  const auto best_with = [&](MessageSizes sizes) {
    std::vector<std::pair<GridShape, Surcharge>> candidates;
    for (const GridShape& grid : grids) {
      rest.grid = {grid};
      candidates.emplace_back(grid, InPlaceCoster(rest, stacks, machine.network).surcharge(sizes));
    }
    const auto bound = [&](const auto& one) {
      return least_seconds_with(one.second, arithmetic_seconds);
    };
    std::ranges::stable_sort(candidates, {}, bound);
    CostedGrid best{.seconds = std::numeric_limits<double>::infinity()};
    for (const auto& one : candidates) {
      if (bound(one) >= best.seconds) break;
      rest.grid = {one.first};
      const double seconds = sketch_seconds(rest, arenas, machine, pins, one.second);
      if (seconds < best.seconds) best = {one.first, seconds};
    }
    return best;
  };
  return ExpertsInPlace{best_with(MessageSizes::bounded), best_with(MessageSizes::exact)};
}

}  // namespace tiercel
